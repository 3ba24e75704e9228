"""Subscripts, by NumPy's rules as PyTorch has them.

Integers, slices and None become one strided slice. Tensors of indices are then combined into one
index into the rows of a table, whose first axis is all the axes that they address.
"""

import bisect
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, expand, reshape, where
from tilegrad._graph.ops import Shape
from tilegrad._runtime import effects
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._runtime.trace import active_trace
from tilegrad._tensor.core import Core, read

MOST_ASSIGNED = 2**24
"""A row's number travels through a float32 sum, which is exact up to here."""


def checked_indices(indices: Node, size: int, device: Device, *, negative: bool = False) -> Node:
    """`indices` as int32, with a check on the device that they address an axis of `size`."""
    if indices.dtype not in (DType.int64, DType.int32):
        raise TypeError(f"indices must be int64 or int32, not {indices.dtype}; use .long()")
    low = -size if negative else 0
    message = f"an index is out of range for a dimension of size {size}; use {low} to {size - 1}"
    effects.check((indices < low) | (indices >= size), message, device)
    indices = cast(indices, DType.int32)
    return where(indices < 0, indices + size, indices) if negative else indices


def is_mask(item: object) -> bool:
    if isinstance(item, Core):
        return item.dtype is DType.bool
    return isinstance(item, np.ndarray) and item.dtype == bool


def _items(key: object, shape: Shape) -> list[Any]:
    """The subscript's items, with the ellipsis spelled out."""
    if isinstance(key, list) and any(isinstance(each, list | tuple | Core) for each in key):
        raise TypeError(
            "a list of lists or tensors is an ambiguous subscript; make it a tuple to index "
            "several dimensions, or one tensor to index the first"
        )
    items: list[Any] = list(key) if isinstance(key, tuple) else [key]
    items = [_listed(item) if isinstance(item, list | tuple | range) else item for item in items]
    if any(isinstance(item, bool) or (is_mask(item) and not item.ndim) for item in items):
        raise TypeError("a single truth value is no index; use None to add a dimension")
    gaps = [place for place, item in enumerate(items) if item is ...]
    named = sum(item.ndim if is_mask(item) else item is not None for item in items) - len(gaps)
    if named > len(shape) or len(gaps) > 1:
        raise IndexError(f"too many indices for a tensor of shape {list(shape)}")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[slice(None)] * (len(shape) - named), *items[gap + 1 :]]


def _listed(items: Sequence[Any]) -> Any:
    return np.array(items) if len(items) else np.zeros(0, np.int64)


class Subscript:
    """`starts`, `steps` and `sizes` are the slice, and `shape` is what it is reshaped to.

    `indices` address axes of `shape`. Only their values differ between calls of a trace.
    """

    def __init__(self, key: object, source: Shape, device: Device) -> None:
        self.source, self.device = source, device
        self.starts: list[int] = []
        self.steps: list[int] = []
        self.sizes: list[int] = []
        self.shape: list[int] = []
        self.indices: dict[int, Node] = {}
        for item in _items(key, source):
            if item is None:
                self.shape.append(1)
            elif isinstance(item, slice):
                self._add_slice(item)
            elif is_mask(item):
                self._add_mask(np.asarray(item))
            elif isinstance(item, Core | np.ndarray):
                self._add_indices(item)
            else:
                self._add_position(operator.index(item))

    def _add_slice(self, item: slice) -> None:
        positions = range(self.source[len(self.starts)])[item]
        if positions.step < 0:
            raise ValueError("a slice's step must be positive; to reverse a dimension, use flip")
        self.starts.append(positions.start)
        self.steps.append(positions.step)
        self.sizes.append(len(positions))
        self.shape.append(len(positions))

    def _add_position(self, position: int) -> None:
        axis = len(self.starts)
        if not -self.source[axis] <= position < self.source[axis]:
            raise IndexError(
                f"index {position} is out of range for dimension {axis} of {list(self.source)}"
            )
        self._add_slice(slice(position, position + 1 or None))
        self.shape.pop()

    def _add_mask(self, mask: Any) -> None:
        """The result's shape depends on the mask's values, so they are read on the host."""
        if mask.shape != self.source[len(self.starts) :][: mask.ndim]:
            raise IndexError(f"a mask of {list(mask.shape)} does not fit {list(self.source)}")
        for positions in mask.nonzero():
            self._add_indices(positions)

    def _add_indices(self, item: Any) -> None:
        self._add_slice(slice(None))
        if isinstance(item, np.ndarray):
            node = leaf(Storage.of(item, self.device))
        else:
            node = read(item.to(self.device.name) if item.device == "cpu" else item)
        size = self.shape[-1]
        self.indices[len(self.shape) - 1] = checked_indices(node, size, self.device, negative=True)

    def _rows(self) -> tuple[list[int], Node]:
        """The order of axes that puts the indexed ones first, and the index into their rows."""
        rows = constant(0, (), DType.int32)
        for axis, indices in self.indices.items():
            rows = rows * self.shape[axis] + indices
        return [*self.indices, *(a for a in range(len(self.shape)) if a not in self.indices)], rows

    def _table(self, x: Node, order: Sequence[int]) -> Node:
        x, count = ops.permute(x, order), len(self.indices)
        return reshape(x, (math.prod(x.shape[:count]), *x.shape[count:]))

    def _placing(self, rows: Node) -> list[int]:
        """Indexed axes that are neighbours leave their result in place; others put it first.

        A scalar tensor counts as an integer does: not at all.
        """
        plain = [axis for axis in range(len(self.shape)) if axis not in self.indices]
        places = {bisect.bisect(plain, axis) for axis, x in self.indices.items() if x.rank}
        before = places.pop() if len(places) == 1 else 0
        axes = list(range(rows.rank + len(plain)))
        return axes[rows.rank :][:before] + axes[: rows.rank] + axes[rows.rank + before :]

    def _sliced(self, x: Node) -> Node:
        return reshape(ops.strided(x, self.starts, self.steps, self.sizes), self.shape)

    def copied(self, x: Node) -> Node | None:
        """Whole rows of a stored tensor, without the kernel that each start would need anew."""
        source = x.data
        if self.indices or x.tracked or active_trace.get() or not isinstance(source, Storage):
            return None
        whole = self.sizes[1:] == list(x.shape[1:]) and set(self.steps) == {1}
        if not whole or source.order != tuple(range(x.rank)) or not math.prod(self.shape):
            return None
        return leaf(source.rows(self.starts[0], tuple(self.shape)))

    def get(self, x: Node) -> Node:
        if not self.indices:
            return self._sliced(x)
        order, rows = self._rows()
        taken = ops.take(self._table(self._sliced(x), order), rows)
        return ops.permute(taken, self._placing(rows))

    def set(self, x: Node, values: Node) -> Node:
        if self.indices:
            values = self._scattered(self._sliced(x), values)

        def laid(part: Node) -> Node:
            part = reshape(_fitted(part, self.shape), self.sizes)
            return ops.pad(part, self.starts, x.shape, steps=self.steps)

        return where(laid(constant(True, (), DType.bool)), laid(values), x)

    def _scattered(self, x: Node, values: Node) -> Node:
        """Each row of the table finds out which index names it, and fetches that one's values."""
        order, rows = self._rows()
        table = self._table(x, order)
        rest, column = table.shape[1:], (table.shape[0],) + (1,) * (table.rank - 1)
        hits = ops.scatter_add(constant(1, rows.shape), rows, column)
        if values.size == 1:
            values = reshape(values, ())
        elif rows.size > MOST_ASSIGNED:
            raise ValueError(f"one assignment takes {MOST_ASSIGNED:,} indices; use tg.where")
        else:
            placing = self._placing(rows)
            values = _fitted(values, [(rows.shape + rest)[axis] for axis in placing])
            values = reshape(ops.permute(values, ops.inverse(placing)), (rows.size, *rest))
            if not rows.size:
                return x
            message = "an assignment names one element twice; remove the repeated indices"
            effects.check(hits > 1, message, self.device)
            numbers = ops.iota([rows.size], 0, DType.float32)
            senders = ops.scatter_add(numbers, rows, table.shape[:1])
            values = ops.take(values, cast(senders, DType.int32))
        changed = reshape(where(hits > 0, values, table), [x.shape[axis] for axis in order])
        return ops.permute(changed, ops.inverse(order))


def _fitted(values: Node, shape: Sequence[int]) -> Node:
    extra = values.rank - len(shape)
    if extra > 0 and set(values.shape[:extra]) == {1}:
        values = reshape(values, values.shape[extra:])
    return expand(values, shape)
