; LLVM calls these on an x86 processor that has no F16C, and no library is sure to have them.

define float @__extendhfsf2(half %x) nounwind {
  %short = bitcast half %x to i16
  %bits = zext i16 %short to i32
  %size = and i32 %bits, 32767
  %shifted = shl i32 %size, 13
  %normal = add i32 %shifted, 939524096              ; The exponent's bias grows by 112.
  %special = or i32 %shifted, 2139095040
  %count = uitofp i32 %size to float
  %small = fmul float %count, 0x3E70000000000000     ; 2^-24
  %subnormal = bitcast float %small to i32
  %is_special = icmp uge i32 %size, 31744
  %is_subnormal = icmp ult i32 %size, 1024
  %large = select i1 %is_special, i32 %special, i32 %normal
  %unsigned = select i1 %is_subnormal, i32 %subnormal, i32 %large
  %sign = xor i32 %bits, %size
  %high_sign = shl i32 %sign, 16
  %signed = or i32 %unsigned, %high_sign
  %result = bitcast i32 %signed to float
  ret float %result
}

define half @__truncsfhf2(float %x) nounwind {
  %bits = bitcast float %x to i32
  %size = and i32 %bits, 2147483647
  %kept = lshr i32 %size, 13
  %odd = and i32 %kept, 1
  %nudged = add i32 %size, %odd                      ; Ties go to even.
  %rebiased = add i32 %nudged, -939520001
  %normal = lshr i32 %rebiased, 13
  %magnitude = bitcast i32 %size to float
  %sum = fadd float %magnitude, 0.5                  ; The sum rounds to a multiple of 2^-24.
  %subnormal = bitcast float %sum to i32
  %is_subnormal = icmp ult i32 %size, 947912704      ; 2^-14
  %is_finite = icmp ult i32 %size, 1199566848        ; 65520
  %is_nan = icmp ugt i32 %size, 2139095040
  %finite = select i1 %is_subnormal, i32 %subnormal, i32 %normal
  %special = select i1 %is_nan, i32 32256, i32 31744
  %unsigned = select i1 %is_finite, i32 %finite, i32 %special
  %high_sign = xor i32 %bits, %size
  %sign = lshr i32 %high_sign, 16
  %signed = or i32 %unsigned, %sign
  %short = trunc i32 %signed to i16
  %result = bitcast i16 %short to half
  ret half %result
}
