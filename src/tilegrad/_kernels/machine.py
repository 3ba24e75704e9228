"""What kernels need to know about the hardware, and the arithmetic of covering work with it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`units` are cores or multiprocessors. `local_bytes` is a group's memory, or a core's L2.

    `balance` is how many float32 operations take as long as moving a byte of memory.
    An `emulated` GPU is a CPU behind an OpenCL driver. Those compile long kernels slowly, and PoCL
    3.1 miscompiles barriers within branches.
    """

    units: int
    local_bytes: int
    threads: int = 1
    gpu: bool = False
    emulated: bool = False
    balance: float = 16
    lanes: int = 4
    registers: int = 32
    most_arguments: int = 1 << 20
    largest_allocation: int = 1 << 62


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
