"""Takes a subscript apart, by NumPy's rules as PyTorch has them.

Integers, slices and None become one view. Tensors of indices then address axes of that view.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Shape
from tilegrad._runtime.operations import TensorType
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.views import ViewStep, slicing

_WHOLE = slice(None)


def mask_shape(item: object) -> Shape | None:
    """Its shape, if it is a tensor or an array of truth values."""
    if isinstance(item, TensorBase):
        return item._type.shape if item._type.dtype is DType.bool else None
    return item.shape if isinstance(item, np.ndarray) and item.dtype == bool else None


def _listed(items: Sequence[Any]) -> Any:
    return np.array(items) if len(items) else np.zeros(0, np.int64)


def _items(key: object, shape: Shape) -> list[Any]:
    """The subscript's items, with the ellipsis spelled out."""
    if isinstance(key, list) and any(isinstance(each, list | tuple | TensorBase) for each in key):
        raise TypeError(
            "a list of lists or tensors is an ambiguous subscript; make it a tuple to index "
            "several dimensions, or one tensor to index the first"
        )
    items: list[Any] = []
    named, gaps = 0, []
    for item in key if isinstance(key, tuple) else (key,):
        if item is ...:
            gaps.append(len(items))
            continue
        if type(item) is int or type(item) is slice:
            named += 1
        elif item is not None:
            item = _listed(item) if isinstance(item, list | tuple | range) else item
            masked = mask_shape(item)
            if isinstance(item, bool) or masked == ():
                raise TypeError("a single truth value is no index; use None to add a dimension")
            named += 1 if masked is None else len(masked)
        items.append(item)
    if named > len(shape) or len(gaps) > 1:
        raise IndexError(f"too many indices for a tensor of shape {list(shape)}")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[_WHOLE] * (len(shape) - named), *items[gap:]]


def parsed(key: object, type: TensorType) -> tuple[ViewStep, dict[int, Any]]:
    """The view, and the tensor or array of indices for each of its axes that has one."""
    source = tuple(type.shape)
    ranges: list[range] = []
    shape: list[int] = []
    indices: dict[int, Any] = {}

    def add_indices(item: Any) -> None:
        indices[len(shape)] = item
        shape.append(source[len(ranges)])
        ranges.append(range(shape[-1]))

    for item in _items(key, source):
        axis = len(ranges)
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            ranges.append(range(source[axis])[item])
            shape.append(len(ranges[-1]))
            if ranges[-1].step < 0:
                raise ValueError(
                    "a slice's step must be positive; to reverse a dimension, use flip"
                )
        elif not isinstance(item, TensorBase | np.ndarray):
            if not -source[axis] <= (position := operator.index(item)) < source[axis]:
                raise IndexError(
                    f"index {position} is out of range for dimension {axis} of {list(source)}"
                )
            ranges.append(range(position % source[axis], position % source[axis] + 1))
        elif (masked := mask_shape(item)) is None:
            add_indices(item)
        elif masked != source[axis : axis + len(masked)]:
            raise IndexError(f"a mask of {list(masked)} does not fit {list(source)}")
        else:  # The result's shape depends on the mask's values, so they are read on the host.
            for positions in np.array(item).nonzero():
                add_indices(positions)
    return slicing(type, ranges, shape), indices
