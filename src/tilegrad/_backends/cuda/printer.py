"""The CUDA C++ dialect. It needs no headers."""

from collections.abc import Iterator, Sequence
from typing import Any

from tilegrad._lang import ir
from tilegrad._lang.c_printer import ELEMENTS, CPrinter
from tilegrad._lang.ir import Buffer, Register, Type

_CONSTRAINTS = {Type.F32: "f", Type.I64: "l"}
_SINCE_AMPERE = """\
__device__ inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline uint pack_bfloat16(float low, float high) {
  uint both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
__device__ inline uint pack_float16(float low, float high) {
  uint both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
"""
_ON_TURING = """\
__device__ inline float maximum(float a, float b) { return a < b || b != b ? b : a; }
__device__ inline uint to_bfloat16(float x) {
  const uint bits = as_int(x);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}
__device__ inline uint pack_bfloat16(float low, float high) {
  return to_bfloat16(low) | to_bfloat16(high) << 16;
}
__device__ inline uint pack_float16(float low, float high) {
  uint both;
  asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(both) : "f"(low), "f"(high));
  return both;
}
"""


class CudaPrinter(CPrinter):
    barrier = "__syncthreads();"
    prelude = """\
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64;
struct alignas(64) TensorMap { uint words[32]; };
#define as_float(x) __uint_as_float(x)
#define as_int(x) __float_as_int(x)
#define as_uint(x) __float_as_uint(x)
#define mul_hi __umulhi
__device__ inline float rough_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float rough_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float from_float16(ushort bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
"""

    def __init__(self, kernel: ir.Kernel, *, turing: bool) -> None:
        super().__init__(kernel)
        self.turing = turing
        self.maps = {x: self.fresh("map") for x in kernel.arguments if not isinstance(x, Buffer)}

    def opening(self) -> Iterator[str]:
        kernel = self.kernel
        parameters = [
            f"{self.pointer(x, ELEMENTS[x.dtype])} __restrict__ {self.names[x]}"
            if isinstance(x, Buffer)
            else f"const __grid_constant__ TensorMap {self.maps[x]}"
            for x in kernel.arguments
        ]
        bounds = f"{kernel.threads}, {kernel.residents}" if kernel.residents else kernel.threads
        yield _ON_TURING if self.turing else _SINCE_AMPERE
        yield f'extern "C" __global__ void __launch_bounds__({bounds}) run('
        yield "    " + ",\n    ".join(parameters) + ") {"
        yield "  const int group = blockIdx.x, thread = threadIdx.x;"
        if kernel.locals:
            yield "  extern __shared__ __align__(1024) uchar scratch[];"
            yield "  const uint scratch_address = __cvta_generic_to_shared(scratch);"
        for buffer in kernel.locals:
            pointer = self.pointer(buffer, ELEMENTS[buffer.dtype])
            yield f"  {pointer} {self.names[buffer]} = ({pointer})(scratch + {buffer.local_at});"

    def template(self, statement: ir.Compute) -> str:
        match statement.op, statement.detail:
            case "from_lane", None:
                return "__shfl_sync(0xffffffffu, {0}, {1})"
            case "rounded_pair", half:
                return f"pack_{half.value}({{0}}, {{1}})"
            case "exp2", None:
                return "rough_exp2({0})"
            case "div", "fast" if statement.result.type is Type.F32:
                return "{0} * rough_reciprocal({1})"
        return super().template(statement)

    def pointer(self, buffer: Buffer, element: str) -> str:
        constant = buffer.local_at is None and buffer not in self.kernel.written
        return f"{'const ' * constant}{element}*"

    def vector(self, kind: str, parts: Sequence[str]) -> str:
        return f"make_{kind}({', '.join(parts)})"

    def prefetch(self, statement: ir.Prefetch) -> None:
        address = self._input((statement.buffer, statement.offset))[0]
        self.line(f'asm volatile("prefetch.global.L2 [%0];" :: {address});')

    def assembly(self, statement: ir.Assembly) -> None:
        for result in statement.results:
            self.declare(result)
        outputs = [self._registers(each, "=") for each in statement.results]
        outputs += [self._registers(each, "+") for each in statement.updates]
        inputs = [self._input(each) for each in statement.inputs]
        slots, count = [], 0
        for operand in *outputs, *inputs:
            numbers = ", ".join(f"%{count + lane}" for lane in range(len(operand)))
            slots.append(numbers if len(operand) == 1 else f"{{{numbers}}}")
            count += len(operand)
        lists = [", ".join(x for operand in side for x in operand) for side in (outputs, inputs)]
        lists += ['"memory"'] * statement.orders_memory
        self.line(f'asm volatile("{statement.text.format(*slots)}" : {" : ".join(lists)});')

    def _registers(self, register: Register, mode: str = "") -> list[str]:
        constraint = mode + _CONSTRAINTS.get(register.type, "r")
        cast = "(int)" * (register.type is Type.BOOL)
        return [f'"{constraint}"({cast}{name})' for name in self.read(register)]

    def _input(self, operand: Any) -> list[str]:
        if isinstance(operand, Register):
            return self._registers(operand)
        if not isinstance(operand, tuple):
            return [f'"l"(&{self.maps[operand]})']
        buffer, offset = operand[0], self.scalar(operand[1])
        if buffer.local_at is None:
            return [f'"l"({self.names[buffer]} + {offset})']
        return [f'"r"(scratch_address + {buffer.local_at} + {buffer.dtype.itemsize} * {offset})']
