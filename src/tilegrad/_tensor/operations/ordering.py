"""Sorting, running sums and products, and differences, built from elementwise passes."""

from typing import Any

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Shape, cast, detach, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import axis_of
from tilegrad._tensor.axis_orders import Order, Strided, like_input, ordered
from tilegrad._tensor.operations.indexing import gathered, selected
from tilegrad._tensor.operations.reductions import in_type, sum_type


def _precedes(x: Node, axis: int, a: Node, b: Node, descending: bool) -> Node:
    """Of two places. NaN is the largest value, equals keep their order, and padding comes last."""
    size = x.shape[axis]
    low, high = (gathered(x, axis, apply("minimum", each, size - 1)) for each in (a, b))
    low, high = (high, low) if descending else (low, high)
    is_nan = [apply("ne", each, each) for each in (low, high)]
    tied = apply("eq", low, high) | (is_nan[0] & is_nan[1]) | (a >= size) | (b >= size)
    return where(tied, a < b, (low < high) | is_nan[1])


def _sorting_order(x: Node, axis: int, descending: bool) -> Node:
    """Batcher's bitonic network. Who meets whom is data, so that the passes share a kernel."""
    if not x.size:
        return ops.iota(x.shape, axis)
    levels = (x.shape[axis] - 1).bit_length()
    own = ops.iota([1 << levels], 0)
    places = ops.iota((*x.shape[:axis], own.size, *x.shape[axis + 1 :]), axis)
    for level in range(levels):
        # Mirroring a block first makes all comparisons point the same way.
        for mask in (2 << level) - 1, *(1 << bit for bit in reversed(range(level))):
            partner = apply("xor", own, effects.table(np.array(mask, np.int32)))
            theirs = selected(places, axis, partner)
            is_first = reshape(own < partner, (own.size,) + (1,) * (x.rank - 1 - axis))
            keeps = apply("eq", _precedes(x, axis, places, theirs, descending), is_first)
            places = where(keeps, places, theirs)
    return ops.narrow(places, axis, 0, x.shape[axis])


def _topk_order(shape: Shape, x: Strided, count: int | None, *_: Any) -> Order:
    return like_input(shape, x) if count is None else None


@ordered(_topk_order)
def topk(x: Node, count: int | None, dim: int, descending: bool) -> list[Node]:
    """The first `count` values along `dim`, or all, and their indices."""
    shape, axis = x.shape, axis_of(dim, x.shape)
    x = reshape(x, shape or (1,))
    count = x.shape[axis] if count is None else count
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"dimension {dim} of {list(shape)} has no {count} elements")
    places = ops.narrow(_sorting_order(detach(x), axis, descending), axis, 0, count)
    parts = gathered(x, axis, places), cast(places, DType.int64)
    return [reshape(y, y.shape[: len(shape)]) for y in parts]


def cumulative(x: Node, name: str, dim: int, dtype: DType | None) -> Node:
    """Sums by "add", or products by "mul". Each pass reaches twice as far back as the last."""
    if name == "mul":
        effects.saves_result()
    x, axis = in_type(x, dtype), axis_of(dim, x.shape)
    dtype, size = dtype or sum_type(x), x.shape[axis] if x.shape else 1
    x = widen(x) if x.dtype.is_floating_point else cast(x, DType.int64)
    for level in range(max(size - 1, 0).bit_length()):
        starts = [1 << level if each == axis else 0 for each in range(x.rank)]
        earlier = ops.narrow(x, axis, 0, size - (1 << level))
        x = apply(name, x, ops.pad(earlier, starts, x.shape, fill=1 if name == "mul" else 0))
    return cast(x, dtype)


@ordered(like_input)
def differences(x: Node, order: int, dim: int) -> Node:
    """Each element less the one before it, `order` times over. Truth values say if they differ."""
    axis = axis_of(dim, x.shape, scalar=False)
    if order < 0:
        raise ValueError(f"diff takes an order from 0 up, not {order}")
    for _ in range(min(order, x.shape[axis])):
        later, earlier = (ops.narrow(x, axis, start, x.shape[axis] - 1) for start in (1, 0))
        x = apply("ne" if x.dtype is DType.bool else "sub", later, earlier)
    return x
