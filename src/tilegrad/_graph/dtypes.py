"""Element types, and how they combine."""

from enum import Enum
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


class DType(Enum):
    """An element type. Members stand in order of promotion."""

    bool = "bool"
    uint8 = "uint8"
    int32 = "int32"
    int64 = "int64"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"

    __hash__ = object.__hash__  # An enum's own is slow, and each compiled call hashes these.

    def __repr__(self) -> str:
        return f"tilegrad.{self.value}"

    __str__ = __repr__

    @property
    def itemsize(self) -> int:
        return _ITEMSIZE[self.value]

    @property
    def is_floating_point(self) -> Any:
        return self in _FLOATS


HALVES = DType.float16, DType.bfloat16
"""The floats of 16 bits. Kernels hold them as float32."""


_ITEMSIZE = {"bool": 1, "uint8": 1, "int32": 4, "int64": 8}
_ITEMSIZE |= {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_FLOATS = frozenset({DType.float16, DType.bfloat16, DType.float32, DType.float64})
_RANK = {dtype: rank for rank, dtype in enumerate(DType)}
_WIDENED = {
    "float64": DType.float32,
    "float16": DType.float32,
    "int8": DType.int32,
    "int16": DType.int32,
    "uint16": DType.int32,
    "uint32": DType.int64,
}


def promote(*dtypes: DType) -> DType:
    widest = max(dtypes, key=_RANK.__getitem__)
    return DType.float32 if widest is DType.bfloat16 and DType.float16 in dtypes else widest


def accumulator(dtype: DType) -> DType:
    """The floats in which values of `dtype` are summed, and their functions worked out."""
    return dtype if dtype is DType.float64 else DType.float32


def category(dtype: DType) -> int:
    """0 for truth values, 1 for integers, 2 for floats."""
    return 2 if dtype.is_floating_point else int(dtype is not DType.bool)


def of_scalar(value: float) -> DType:
    if isinstance(value, bool):
        return DType.bool
    return DType.int64 if isinstance(value, int) else DType.float32


def to_numpy(dtype: DType) -> np.dtype[Any]:
    name: Any = dtype.value
    if dtype is DType.bfloat16:
        import ml_dtypes

        name = ml_dtypes.bfloat16
    result: np.dtype[Any] = np.dtype(name)
    return result


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The type that holds NumPy data of `dtype`. float64 becomes float32."""
    name = dtype.name
    if name in _WIDENED:
        return _WIDENED[name]
    if name in _ITEMSIZE:
        return DType(name)
    raise TypeError(f"a tensor cannot hold {dtype} data; convert it to one of {list(_ITEMSIZE)}")


def held_exactly(dtype: np.dtype[Any]) -> DType:
    """As `from_numpy`, but floats keep their width."""
    return DType(dtype.name) if dtype.name in _ITEMSIZE else from_numpy(dtype)
