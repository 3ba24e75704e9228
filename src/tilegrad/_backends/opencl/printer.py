"""The OpenCL C dialect."""

from collections.abc import Iterator, Sequence

from tilegrad._backends.interface import Places
from tilegrad._lang.c_printer import ELEMENTS, CPrinter
from tilegrad._lang.ir import Buffer, Kernel


def by_slot(kernel: Kernel, places: Places) -> dict[int, list[Buffer]]:
    slots: dict[int, list[Buffer]] = {}
    for buffer in kernel.buffers:
        slots.setdefault(places[buffer].slot, []).append(buffer)
    return slots


class OpenClPrinter(CPrinter):
    """The arguments are a memory object for each slot, and then each buffer's offset in its own.

    Offsets count units of 256 bytes. Every memory object adds about 4% to the cost of a launch.

    A kernel that runs `in_slices` finds a slice's first group in the launch's global offset.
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

    def __init__(self, kernel: Kernel, places: Places, *, in_slices: bool) -> None:
        super().__init__(kernel)
        self.slots, self.in_slices = by_slot(kernel, places), in_slices

    def opening(self) -> Iterator[str]:
        kernel = self.kernel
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

    def pointer(self, buffer: Buffer, element: str) -> str:
        if buffer.local_at is not None:
            return f"__local {element}*"
        return f"__global {'' if buffer in self.kernel.written else 'const '}{element}*"

    def vector(self, kind: str, parts: Sequence[str]) -> str:
        return f"({kind})({', '.join(parts)})"
