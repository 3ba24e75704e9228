"""Sorting, running sums and sampling, built from elementwise passes."""

import math

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, detach, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import axis_of
from tilegrad._tensor.operations.indexing import gathered, selected
from tilegrad._tensor.operations.reductions import in_type, place_of_largest, sum_type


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


def first_in_order(x: Node, count: int | None, dim: int, descending: bool) -> list[Node]:
    """The first `count` values along `dim`, or all, and their indices."""
    shape, axis = x.shape, axis_of(dim, x.shape)
    x = reshape(x, shape or (1,))
    count = x.shape[axis] if count is None else count
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"dimension {dim} of {list(shape)} has no {count} elements")
    places = ops.narrow(_sorting_order(detach(x), axis, descending), axis, 0, count)
    parts = gathered(x, axis, places), cast(places, DType.int64)
    return [reshape(y, y.shape[: len(shape)]) for y in parts]


def running_sums(x: Node, dim: int, dtype: DType | None) -> Node:
    """Each pass adds what lies twice as far back as in the pass before."""
    x, axis = in_type(x, dtype), axis_of(dim, x.shape)
    dtype, size = dtype or sum_type(x), x.shape[axis] if x.shape else 1
    x = widen(x) if x.dtype.is_floating_point else cast(x, DType.int64)
    for level in range(max(size - 1, 0).bit_length()):
        starts = [1 << level if each == axis else 0 for each in range(x.rank)]
        x = x + ops.pad(ops.narrow(x, axis, 0, size - (1 << level)), starts, x.shape)
    return cast(x, dtype)


def multinomial(weights: Node, count: int, replacement: bool) -> Node:
    """The winners of a race between exponential waiting times, at each row's rates."""
    rates = widen(detach(weights))
    if rates.rank not in (1, 2) or count < 1:
        raise ValueError(
            f"multinomial draws one or more samples from a vector or the rows of a matrix, "
            f"not {count} from {list(rates.shape)}"
        )
    total = ops.reduce("sum", where(rates >= 0, rates, math.nan), [rates.rank - 1])
    failed = apply("eq", (total > 0) & (total < math.inf), False)
    effects.check(failed, "multinomial needs finite weights from 0 up, with a positive sum")
    races = (*rates.shape[:-1], count if replacement else 1, rates.shape[-1])
    waits = -apply("log", effects.draw(races) * (1 - 2**-23) + 2**-24)
    speeds = reshape(rates, (*races[:-2], 1, races[-1])) / waits
    if replacement or count == 1:
        return place_of_largest(speeds, -1, False, False)
    return first_in_order(reshape(speeds, rates.shape), count, -1, True)[1]
