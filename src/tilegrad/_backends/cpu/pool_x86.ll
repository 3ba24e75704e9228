declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal void @relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal void @restore_denormals(i64 %mode) nounwind {
  %word = alloca i64
  store i64 %mode, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret void
}

; Sets MXCSR's "flush to zero" and "denormals are zero", and returns its old value.
define internal i64 @flush_denormals() nounwind {
  %word = alloca i64
  store i64 0, ptr %word
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %old = load i64, ptr %word
  %new = or i64 %old, 32832
  call void @restore_denormals(i64 %new)
  ret i64 %old
}
