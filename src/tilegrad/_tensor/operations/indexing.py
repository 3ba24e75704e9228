"""Picking and assigning elements by tensors of indices.

Several such tensors are combined into one index into the rows of a table, whose first axis is all
the axes that they address.
"""

import bisect
import math
from collections.abc import Sequence

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Gradients,
    Node,
    Operand,
    Shape,
    cast,
    constant,
    custom_vjp,
    expand,
    reshape,
    where,
)
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import axis_of, operand
from tilegrad._tensor.axis_orders import Order, Strided, common_order, ordered
from tilegrad._tensor.operations.arithmetic import as_type_of, overwritten

MOST_ASSIGNED = 2**24 - 1
"""A row's number travels through a float32 sum, which is exact up to here."""
_EXPONENTS = 224
"""How many powers of two `_last_writers` uses, of the 254 that float32 has."""


def checked_indices(indices: Node, size: int, *, negative: bool = False) -> Node:
    """`indices` as int32, with a check on the device that they address an axis of `size`."""
    if operand(indices).dtype not in (DType.int64, DType.int32):
        raise TypeError(f"indices must be int64 or int32, not {indices.dtype}; use .long()")
    low = -size if negative else 0
    message = f"an index is out of range for a dimension of size {size}; use {low} to {size - 1}"
    effects.check((indices < low) | (indices >= size), message)
    indices = cast(indices, DType.int32)
    return where(indices < 0, indices + size, indices) if negative else indices


def selected(x: Node, axis: int, indices: Node) -> Node:
    """`x` with `axis` replaced by the axes of `indices`."""
    taken = ops.take(ops.permute(x, [axis, *range(axis), *range(axis + 1, x.rank)]), indices)
    new, end = indices.rank, indices.rank + axis
    return ops.permute(taken, [*range(new, end), *range(new), *range(end, taken.rank)])


def index_select(x: Node, dim: int, index: Node) -> Node:
    axis = axis_of(dim, x.shape, scalar=False)
    if operand(index).rank > 1:
        raise ValueError(f"index_select takes a vector of indices, not {list(index.shape)}")
    return selected(x, axis, checked_indices(reshape(index, [index.size]), x.shape[axis]))


def _places(x: Node, axis: int, indices: Node) -> Node:
    """Where each of `indices` points in flattened `x`: to its own place, but for `axis`."""
    sizes = enumerate(zip(indices.shape, x.shape, strict=False))
    if indices.rank != x.rank or any(n > size for each, (n, size) in sizes if each != axis):
        raise ValueError(
            f"indices of shape {list(indices.shape)} cannot address {list(x.shape)}: "
            f"they need as many dimensions, and no larger sizes but in dimension {axis}"
        )
    place = constant(0, (), DType.int32)
    for each, size in enumerate(x.shape):
        place = place * size + (indices if each == axis else ops.iota(indices.shape, each))
    return place


def gathered(x: Node, axis: int, indices: Node) -> Node:
    return ops.take(reshape(x, [x.size]), _places(x, axis, indices))


def gather(x: Node, dim: int, index: Node) -> Node:
    axis = axis_of(dim, x.shape, scalar=False)
    return gathered(x, axis, checked_indices(index, x.shape[axis]))


def _scattered(x: Node, dim: int, index: Node, source: Operand) -> tuple[Node, Node]:
    """The places in flattened `x`, and the values for them."""
    axis = axis_of(dim, x.shape, scalar=False)
    places = _places(x, axis, checked_indices(index, x.shape[axis]))
    values = as_type_of(x, source)
    if values.rank:
        sizes = zip(index.shape, values.shape, strict=False)
        if values.rank != index.rank or any(wanted > size for wanted, size in sizes):
            raise IndexError(
                f"indices of shape {list(index.shape)} do not fit values of {list(values.shape)}"
            )
        values = ops.strided(values, [0] * values.rank, [1] * values.rank, index.shape)
    return places, values


def scatter(x: Node, dim: int, index: Node, source: Operand) -> Node:
    places, values = _scattered(x, dim, index, source)
    return reshape(_Rows(reshape(x, [x.size]), {0: places}).assigned(values), x.shape)


def _added_to_rows(table: Node, rows: Node, values: Node) -> Node:
    if not values.size:
        return table
    if table.dtype.is_floating_point:
        return cast(table + ops.scatter_add(values, rows, table.shape), table.dtype)
    shape = table.shape[0], values.size // rows.size
    terms = reshape(cast(values, DType.int64), (rows.size, shape[1]))
    sums = Node(ops.ScatterAdd(), (terms, reshape(rows, [rows.size])), shape, DType.int64)
    return cast(table + reshape(sums, table.shape), table.dtype)


def scatter_add(x: Node, dim: int, index: Node, source: Node) -> Node:
    places, values = _scattered(x, dim, index, operand(source))
    sums = _added_to_rows(reshape(x, [x.size]), places, expand(values, places.shape))
    return reshape(sums, x.shape)


def index_add(x: Node, dim: int, index: Node, source: Node) -> Node:
    axis = axis_of(dim, x.shape, scalar=False)
    wanted = (*x.shape[:axis], operand(index).size, *x.shape[axis + 1 :])
    if index.rank > 1 or operand(source).shape != wanted:
        raise ValueError(
            f"index_add on {list(x.shape)} takes a vector of indices and a source of shape "
            f"{list(wanted)}, not {list(index.shape)} and {list(source.shape)}"
        )
    order = [axis, *range(axis), *range(axis + 1, x.rank)]
    table, values = ops.permute(x, order), ops.permute(as_type_of(x, source), order)
    sums = _added_to_rows(table, checked_indices(index, x.shape[axis]), values)
    return ops.permute(sums, ops.inverse(order))


def _broadcast_to(values: Node, shape: Sequence[int]) -> Node:
    """Broadcast as in an assignment, where leading ones may go."""
    extra = values.rank - len(shape)
    if extra > 0 and set(values.shape[:extra]) == {1}:
        values = reshape(values, values.shape[extra:])
    return expand(values, shape)


def filled(x: Node, values: Operand) -> Node:
    """`x[...] = values`"""
    return overwritten(x, _broadcast_to(as_type_of(x, values), x.shape))


def filled_where(x: Node, mask: Node, value: Operand) -> Node:
    """`x[mask] = value`, for one value, so that no shape depends on the mask."""
    mask = reshape(mask, mask.shape + (1,) * (x.rank - mask.rank))
    return where(mask, reshape(as_type_of(x, value), ()), x)


class _Rows:
    """`x`, with the axes that `indices` address made into its `rows`."""

    def __init__(self, x: Node, indices: dict[int, Node]) -> None:
        self._x, self._plain = x, [axis for axis in range(x.rank) if axis not in indices]
        self._order = [*indices, *self._plain]
        count = math.prod(x.shape[axis] for axis in indices)
        sizes = [x.shape[axis] for axis in self._plain]
        self._table = reshape(ops.permute(x, self._order), (count, *sizes))
        self._rows = constant(0, (), DType.int32)
        for axis, each in indices.items():
            self._rows = self._rows * x.shape[axis] + each
        # Indexed axes that are neighbours leave their result in place, and others put it first.
        # A scalar tensor counts as an integer does: not at all.
        places = {bisect.bisect(self._plain, axis) for axis, x in indices.items() if x.rank}
        before, rank = places.pop() if len(places) == 1 else 0, self._rows.rank
        axes = list(range(rank + len(self._plain)))
        self._placing = axes[rank:][:before] + axes[:rank] + axes[rank + before :]

    def picked(self) -> Node:
        return ops.permute(ops.take(self._table, self._rows), self._placing)

    def _by_row(self, values: Node) -> Node:
        """Values for what `picked` gives, with one row for each index."""
        rows, rest = self._rows, self._table.shape[1:]
        values = _broadcast_to(values, [(rows.shape + rest)[axis] for axis in self._placing])
        return reshape(ops.permute(values, ops.inverse(self._placing)), (rows.size, *rest))

    def _like_x(self, table: Node) -> Node:
        shape = [self._x.shape[axis] for axis in self._order]
        whole = reshape(expand(table, self._table.shape), shape)
        return ops.permute(whole, ops.inverse(self._order))

    def added(self, values: Node) -> Node:
        rows = reshape(self._rows, [self._rows.size])
        return self._like_x(_added_to_rows(self._table, rows, self._by_row(values)))

    def assigned(self, values: Node) -> Node:
        """Each row finds out which index names it last, and fetches that one's values."""
        table, rows = self._table, self._rows
        column = (table.shape[0],) + (1,) * (table.rank - 1)
        if values.size == 1:
            values = reshape(values, ())
            is_named = ops.scatter_add(constant(1, rows.shape), rows, column) > 0
        elif rows.size > MOST_ASSIGNED:
            raise ValueError(f"one assignment takes {MOST_ASSIGNED:,} indices; use tg.where")
        else:
            values = self._by_row(values)
            if not rows.size:
                return self._x
            writers = _last_writers(reshape(rows, [rows.size]), table.shape[0])
            values = _gradient_for_all(ops.take(values, writers), values, rows)
            is_named = reshape(writers >= 0, column)
        return where(self._like_x(is_named), self._like_x(values), self._x)


def _gradient_for_all(table: Node, values: Node, rows: Node) -> Node:
    """As in PyTorch, a value gets its row's gradient even if a later one took its place."""

    def gradients(g: Node, _: Node, values: Node, rows: Node) -> Gradients:
        return ops.take(g, rows), None

    inputs = values, reshape(rows, [rows.size])
    return custom_vjp(table, inputs, gradients) if values.tracked else table


def _last_writers(rows: Node, count: int) -> Node:
    """For each of `count` rows, the last position in `rows` that names it, or -1.

    Only sums are at hand. So positions compete digit by digit, from the highest: each digit weighs
    more than any number of lower ones, and a position drops out if its row's sum shows a higher.
    """
    bits = rows.size.bit_length() + 1
    base = _EXPONENTS // bits
    weights = effects.table(2.0 ** (np.arange(base, dtype=np.float32) * bits - _EXPONENTS // 2))
    position, is_left = ops.iota(rows.shape, 0), constant(True, rows.shape, DType.bool)
    for unit in reversed([base**n for n in range(24) if base**n < rows.size]):
        digit = apply("floordiv", position, unit) - apply("floordiv", position, unit * base) * base
        weight = where(is_left, ops.take(weights, digit), 0)
        is_left = ops.take(ops.scatter_add(weight, rows, (count,)), rows) < weight * 2.0**bits
    numbers = where(is_left, cast(position, DType.float32) + 1, 0)
    return cast(ops.scatter_add(numbers, rows, (count,)), DType.int32) - 1


def _table(x: Node, axes: Shape, indices: Sequence[Node]) -> _Rows:
    pairs = zip(axes, indices, strict=True)
    return _Rows(x, {axis: checked_indices(n, x.shape[axis], negative=True) for axis, n in pairs})


def _picked_order(shape: Shape, x: Strided, axes: Shape, *indices: Strided) -> Order:
    """As for an elementwise operation on the indices and the axes of `x` that they leave."""
    plain = [n for axis, n in enumerate(x.strides) if axis not in axes]
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    rank, after = len(shape) - len(plain), len(plain) - before
    own = (*plain[:before], *[0] * rank, *plain[before:])

    def spread(index: Strided) -> Shape:
        while len(index.shape) < before + rank:
            index = index.unsqueezed(0)
        return Strided(index.shape + (1,) * after, index.strides + (1,) * after).broadcast(shape)

    return common_order(shape, [own, *map(spread, indices)])


@ordered(_picked_order)
def picked(x: Node, axes: Shape, *indices: Node) -> Node:
    """`x[...]`, with a tensor of indices for each of `axes`."""
    return _table(x, axes, indices).picked()


def assigned(x: Node, values: Operand, axes: Shape, *indices: Node) -> Node:
    """`x` after `x[...] = values`. Of several values for one element, the last wins."""
    return _table(x, axes, indices).assigned(as_type_of(x, values))


def added(x: Node, values: Operand, axes: Shape, *indices: Node) -> Node:
    """`x`, with every value added to the element that it would be assigned to."""
    return _table(x, axes, indices).added(as_type_of(x, values))
