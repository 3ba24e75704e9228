"""PyTorch's settings about speed and memory, which no kernel here depends on."""

import enum
from collections.abc import Sequence


class memory_format(enum.Enum):
    """It decides whether a tensor counts as contiguous. The compiler chooses the true order."""

    contiguous_format = enum.auto()
    channels_last = enum.auto()
    preserve_format = enum.auto()


def check_format(given: object) -> None:
    if not (given is None or isinstance(given, memory_format)):
        raise TypeError(f"memory_format is one such as tg.channels_last, not {given!r}")


def order_of(given: memory_format | None, rank: int) -> Sequence[int] | None:
    """The order of axes that it names, outermost first, or None to keep a tensor's own."""
    check_format(given)
    if given is not memory_format.channels_last:
        return range(rank) if given is memory_format.contiguous_format else None
    if rank != 4:
        raise RuntimeError(f"channels_last is for tensors of 4 dimensions, not {rank}")
    return 0, 2, 3, 1


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Results always repeat."""


def set_float32_matmul_precision(precision: str) -> None:
    """Each setting allows full float32, which is what products of float32 keep."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"the precision is 'highest', 'high' or 'medium', not {precision!r}")
