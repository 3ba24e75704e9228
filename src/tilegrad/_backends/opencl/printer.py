"""The OpenCL C dialect."""

import re
from collections.abc import Iterator, Sequence

from tilegrad._backends.interface import Places
from tilegrad._lang.c_printer import ELEMENTS, CPrinter
from tilegrad._lang.ir import Buffer, Compute, Kernel, Type

_DOUBLES = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"
_HALVES = """\
float from_float16(ushort bits) { return vload_half(0, (const half*)&bits); }
uint pack_float16(float low, float high) {
  uint both;
  vstore_half2_rte((float2)(low, high), 0, (half*)&both);
  return both;
}
"""
_HARDWARE_FMA = """\
float exact_fma(float a, float b, float c) { return fma(a, b, c); }
"""
_DEKKER_FMA = """\
float exact_fma(float a, float b, float c) {
  const float a_high = as_float(as_uint(a) & 0xfffff000u), a_low = a - a_high;
  const float b_high = as_float(as_uint(b) & 0xfffff000u), b_low = b - b_high;
  const float product = a * b, sum = product + c;
  const float lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
  return fabs(product) > 1e-30f && fabs(lost) < fabs(product) ? sum + lost : sum;
}
"""
"""Halves of 12 bits multiply exactly, and give what the product's rounding has lost."""

_REFINED = """\
float refined(float x, float change) { return fabs(change) < fabs(x) ? x + change : x; }
float refined_quotient(float a, float b) {
  const float guess = a / b;
  return refined(guess, exact_fma(-guess, b, a) / b);
}
float refined_sqrt(float x) {
  const float guess = sqrt(x);
  return refined(guess, 0.5f * exact_fma(-guess, guess, x) / guess);
}
"""
"""OpenCL lets a quotient or a root be 3 units off in the last place, so 41 / 41 may be below 1.

One Newton step makes every result exact that a float can hold. It skips 0, infinity and NaN.
"""


def by_slot(kernel: Kernel, places: Places) -> dict[int, list[Buffer]]:
    slots: dict[int, list[Buffer]] = {}
    for buffer in kernel.buffers:
        slots.setdefault(places[buffer].slot, []).append(buffer)
    return slots


class OpenClPrinter(CPrinter):
    """The arguments are a memory object for each slot, and then each buffer's offset in its own.

    Offsets count units of 256 bytes. Every memory object adds about 4% to the cost of a launch.

    A kernel that runs `in_slices` finds a slice's first group in the launch's global offset.
    Without `has_fma` it uses `mad`, since an emulated `fma` takes minutes to compile.
    """

    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
    prelude = """\
#pragma OPENCL FP_CONTRACT OFF
typedef long int64;
float maximum(float a, float b) { return a < b || b != b ? b : a; }
uint to_bfloat16(float x) {
  return x != x ? 0x7fffu : (as_uint(x) + 0x7fffu + (as_uint(x) >> 16 & 1u)) >> 16;
}
uint pack_bfloat16(float low, float high) { return to_bfloat16(low) | to_bfloat16(high) << 16; }
"""

    def __init__(self, kernel: Kernel, places: Places, *, in_slices: bool, has_fma: bool) -> None:
        super().__init__(kernel)
        self.has_fma = has_fma
        self.slots, self.in_slices = by_slot(kernel, places), in_slices

    def source(self) -> str:
        """A device without doubles refuses even the pragma, so only their users get it."""
        text = super().source()
        text = _HALVES + text if "_float16(" in text else text
        return _DOUBLES + text if re.search(r"\bdouble\b", text) else text

    def opening(self) -> Iterator[str]:
        kernel = self.kernel
        yield (_HARDWARE_FMA if self.has_fma else _DEKKER_FMA) + _REFINED
        memories = {x: f"memory{n}" for n, each in enumerate(self.slots.values()) for x in each}
        parameters = [f"\n    __global uint4* {name}" for name in dict.fromkeys(memories.values())]
        parameters += [f"\n    uint {self.names[buffer]}_offset" for buffer in kernel.buffers]
        yield f"__kernel __attribute__((reqd_work_group_size({kernel.threads}, 1, 1)))"
        yield f"void run({','.join(parameters)}) {{"
        if kernel.locals:
            yield f"  __local uint4 scratch[{-(-kernel.local_bytes // 16)}];"
        first = f"get_global_offset(0) / {kernel.threads} + " * self.in_slices
        yield f"  const int group = {first}get_group_id(0);"
        yield "  const int thread = get_local_id(0);"
        for buffer, name in self.names.items():
            pointer = self.pointer(buffer, ELEMENTS[buffer.dtype])
            if buffer.local_at is None:
                start = f"{memories[buffer]} + 16 * (size_t){name}_offset"
                yield f"  {pointer} restrict {name} = ({pointer})({start});"
            else:
                yield f"  {pointer} {name} = ({pointer})(scratch + {buffer.local_at // 16});"

    def template(self, statement: Compute) -> str:
        if statement.result.type is Type.F64:
            return super().template(statement)
        match statement.op, statement.detail:
            case "fma", "exact":
                return "exact_fma({0}, {1}, {2})"
            case "fma", None if not self.has_fma:
                return "mad({0}, {1}, {2})"
            case "div", None if statement.result.type is Type.F32:
                return "refined_quotient({0}, {1})"
            case "sqrt", None:
                return "refined_sqrt({0})"
        return super().template(statement)

    def pointer(self, buffer: Buffer, element: str) -> str:
        if buffer.local_at is not None:
            return f"__local {element}*"
        return f"__global {'' if buffer in self.kernel.written else 'const '}{element}*"

    def vector(self, kind: str, parts: Sequence[str]) -> str:
        return f"({kind})({', '.join(parts)})"
