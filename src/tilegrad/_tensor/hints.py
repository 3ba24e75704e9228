"""PyTorch's settings that cannot change a result here, and so are only checked."""

import enum


class memory_format(enum.Enum):
    """The compiler chooses each tensor's order in memory, whichever of these is asked for."""

    contiguous_format = enum.auto()
    channels_last = enum.auto()
    preserve_format = enum.auto()


def check_format(given: object) -> None:
    if not (given is None or isinstance(given, memory_format)):
        raise TypeError(f"memory_format is one such as tg.channels_last, not {given!r}")


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Results always repeat."""


def set_float32_matmul_precision(precision: str) -> None:
    """Each setting allows full float32, which is what products of float32 keep."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"the precision is 'highest', 'high' or 'medium', not {precision!r}")
