"""A setting as a tuple: one value is repeated, and several stay as they are."""

from collections.abc import Callable, Iterable
from typing import Any

__all__ = ["_ntuple", "_pair", "_quadruple", "_single", "_triple"]


def _ntuple(n: int, name: str = "parse") -> Callable[[Any], tuple[Any, ...]]:
    def as_tuple(x: Any) -> tuple[Any, ...]:
        return tuple(x) if isinstance(x, Iterable) else (x,) * n

    as_tuple.__name__ = name
    return as_tuple


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))
