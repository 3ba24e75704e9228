"""What kernels need to know about the hardware, and the arithmetic of covering work with it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A CPU, or a GPU.

    units               cores or multiprocessors
    local_bytes         the memory that a group shares, or a core's L2 cache
    threads             those of an ordinary group
    most_threads        those of a group that takes a long row, if it may have more
    warp                the threads that can read each other's registers
    lanes, registers    the float32 vector registers of a core, or the scalar ones of a GPU's thread
    most_registers      those that a GPU's thread can have, if that is more
    multipliers         float32 multiply-adds a cycle on one unit of a GPU
    pair_speedup        a CPU's bfloat16 dot product over its float32 multiply-add; 0 without one
    balance             how many float32 operations take as long as moving a byte of memory
    has_fma             a fused multiply-add is one instruction, and is not emulated
    in_order            launches never overlap, and the host pays for each one
    saves_registers     its compiler cannot be told that a kernel may take all the registers
    emulated            a CPU behind an OpenCL driver. Those compile long kernels slowly, and
                        PoCL 3.1 miscompiles barriers within branches
    """

    units: int
    local_bytes: int
    gpu: bool = False
    threads: int = 1
    most_threads: int = 0
    warp: int = 1
    lanes: int = 4
    registers: int = 128
    most_registers: int = 0
    multipliers: int = 128
    pair_speedup: float = 0
    balance: float = 16
    fast_local_memory: bool = True
    has_fma: bool = True
    has_float64: bool = True
    in_order: bool = False
    saves_registers: bool = False
    emulated: bool = False
    most_arguments: int = 1 << 20
    largest_allocation: int = 1 << 62

    def memory_cycles(self, nbytes: float) -> float:
        """Of a GPU with tensor cores, each of whose units gets about 12 bytes a cycle."""
        return nbytes / (12 * self.units)

    @property
    def launch_cycles(self) -> int:
        return 12000 if self.in_order else 4000


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def power_of_two_below(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def lanes_for(inner: int, total: int, most: int) -> int:
    """A vector width that divides the innermost axis or, if that would be narrow, the whole."""
    lanes = math.gcd(inner, most)
    return lanes if lanes >= min(4, most) else math.gcd(total, most)
