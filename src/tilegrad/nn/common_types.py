"""The types with which model files annotate a window's settings."""

from typing import TypeAlias

__all__ = ["_size_1_t", "_size_2_t", "_size_3_t", "_size_any_t"]

_size_1_t: TypeAlias = int | tuple[int]
_size_2_t: TypeAlias = int | tuple[int, int]
_size_3_t: TypeAlias = int | tuple[int, int, int]
_size_any_t: TypeAlias = int | tuple[int, ...]
