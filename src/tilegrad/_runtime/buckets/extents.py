"""Axes whose size is known only when a program runs, and how to move elements along them.

A padded tensor has its true elements at the start of each axis. The rest may hold anything, so
whatever combines elements masks it first.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, reshape, where
from tilegrad._graph.ops import apply

Integer = int | Node
"""A number, or an int32 scalar that holds it."""


class Extent(NamedTuple):
    """An axis has room for `capacity` elements, of which the first `size` count."""

    capacity: int
    size: Integer

    @property
    def varies(self) -> bool:
        return isinstance(self.size, Node)


def fixed(size: int) -> Extent:
    return Extent(size, size)


def capacities(extents: Iterable[Extent]) -> ops.Shape:
    return tuple(each.capacity for each in extents)


def merged(extents: Sequence[Extent]) -> Extent:
    """One axis for all their elements."""
    size: Integer = math.prod(x.size for x in extents if isinstance(x.size, int))
    for each in extents:
        size = each.size * size if isinstance(each.size, Node) else size
    return Extent(math.prod(capacities(extents)), size)


def resized(x: Node, shape: Sequence[int], fill: float = 0) -> Node:
    """`x`, cut or filled up at the end of each axis."""
    if isinstance(x.op, ops.Constant) and all(map(int.__le__, shape, x.shape)):
        return Node(x.op, (), shape, x.dtype)
    starts, common = [0] * x.rank, list(map(min, x.shape, shape))
    return ops.pad(ops.strided(x, starts, [1] * x.rank, common), starts, shape, fill=fill)


def positions(count: int, axis: int, rank: int) -> Node:
    """0 to `count` - 1, shaped to broadcast along `axis`."""
    return reshape(ops.iota((count,), 0), (count,) + (1,) * (rank - 1 - axis))


def masked(x: Node, extents: Sequence[Extent], axes: Iterable[int], fill: float = 0) -> Node:
    """`x` with `fill` beyond the sizes of these axes."""
    for axis in axes:
        if extents[axis].varies:
            inside = positions(x.shape[axis], axis, x.rank) < extents[axis].size
            x = where(inside, x, ops.constant(fill, x.shape, x.dtype))
    return x


def taken(x: Node, axis: int, indices: Node) -> Node:
    """The elements at a vector of `indices` along `axis`, which are clamped."""
    order = [axis, *range(axis), *range(axis + 1, x.rank)]
    return ops.permute(ops.take(ops.permute(x, order), indices), ops.inverse(order))


def reshaped(x: Node, old: Sequence[Extent], new: Sequence[Extent]) -> Node:
    """The true elements in the same order, under other axes.

    Axes that both sides begin or end with stay as they are. Between them, elements move only if
    there is padding amid the true ones.
    """
    shape = capacities(new)
    old, new = ([each for each in side if each.capacity != 1] for side in (old, new))
    outer = inner = 1
    while old and new and old[0] == new[0]:
        outer *= old.pop(0).capacity
        new.pop(0)
    while old and new:
        if old[-1] == new[-1]:
            inner *= old.pop().capacity
            new.pop()
        elif (common := _common_factor(old[-1], new[-1])) > 1:
            inner *= common
            for side in old, new:
                if (rest := side.pop().capacity // common) > 1:
                    side.append(fixed(rest))
        else:
            break
    before, after = (math.prod(capacities(side)) for side in (old, new))
    if not any(each.varies for each in (*old[1:], *new[1:])):
        return reshape(resized(reshape(x, (outer, before, inner)), (outer, after, inner)), shape)
    rows = _places(old, new) + positions(outer, 0, 1 + len(new)) * before
    return reshape(ops.take(reshape(x, (outer * before, inner)), rows), shape)


def _common_factor(first: Extent, second: Extent) -> int:
    return 1 if first.varies or second.varies else math.gcd(first.capacity, second.capacity)


def _places(old: Sequence[Extent], new: Sequence[Extent]) -> Node:
    """For each element under the new axes, its place in the padded elements under the old."""
    number = ops.constant(0, (), DType.int32)
    for axis, each in enumerate(new):
        number = number * each.size + positions(each.capacity, axis, len(new))
    place, stride = ops.constant(0, (), DType.int32), 1
    for each in reversed(old[1:]):
        quotient = apply("floordiv", number, each.size)
        place += (number - quotient * each.size) * stride
        number, stride = quotient, stride * each.capacity
    return place + number * stride
