"""Joining, repeating, reversing, rolling and masking elements. The results are not views."""

from collections.abc import Sequence

from tilegrad._graph import dtypes, ops
from tilegrad._graph.node import Node, Shape, cast, expand, reshape, where
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import axes_of, axis_of, operand
from tilegrad._tensor.axis_orders import (
    Order,
    Strided,
    channels_last,
    input_format,
    like_input,
    ordered,
)


def contiguous(x: Node) -> Node:
    effects.saves_nothing()
    return x


def _cat_order(shape: Shape, dim: int, *parts: Strided) -> Order:
    return channels_last(len(shape)) if all(x.is_channels_last for x in parts) else None


@ordered(_cat_order)
def concatenated(dim: int, *given: Node) -> Node:
    effects.saves_nothing()
    dtype = dtypes.promote(*(operand(part).dtype for part in given))
    parts = [part for part in given if part.shape != (0,)] or given  # It joins any shape.
    axis = axis_of(dim, parts[0].shape, scalar=False)
    return ops.concat([cast(part, dtype) for part in parts], axis)


def stack_order(shape: Shape, dim: int, *parts: Strided) -> Order:
    """PyTorch concatenates along `dim` and then splits that axis, unless the new one is last."""
    new, rank = axis_of(dim, shape), len(shape) - 1
    if new == rank:
        return None
    order = [axis + 1 if axis >= new else axis for axis in channels_last(rank)]
    order.insert(order.index(new + 1), new)
    return order if all(x.is_channels_last for x in parts) else None


@ordered(stack_order)
def stacked(dim: int, *parts: Node) -> Node:
    effects.saves_nothing()
    shape = operand(parts[0]).shape
    if other := next((part for part in parts if operand(part).shape != shape), None):
        raise ValueError(f"stack needs equal shapes, not {list(shape)} and {list(other.shape)}")
    axis = axis_of(dim, (*shape, 1))
    return ops.concat([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def repeated(x: Node, counts: Sequence[int]) -> Node:
    if len(counts) < x.rank or min(counts, default=0) < 0:
        raise ValueError(
            f"to repeat shape {list(x.shape)}, give a count from 0 up for every "
            f"dimension, not {list(counts)}"
        )
    effects.saves_nothing()
    pairs = list(zip(counts, (1,) * (len(counts) - x.rank) + x.shape, strict=True))
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    copies = expand(spaced, [n for pair in pairs for n in pair])
    return reshape(copies, [count * size for count, size in pairs])


@ordered(like_input)
def flipped(x: Node, dims: Sequence[int]) -> Node:
    effects.saves_nothing()
    axes = axes_of(dims, x.shape) if dims else []
    starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    steps = [-1 if axis in axes else 1 for axis in range(x.rank)]
    return ops.strided(x, starts, steps, x.shape)


def interleaved(x: Node, dim: int | None, count: int) -> Node:
    """Each element `count` times in a row. Without `dim`, they are flattened first."""
    x = reshape(x, [x.size]) if dim is None else x
    axis = axis_of(dim or 0, x.shape, scalar=False)
    head, (size, *tail) = x.shape[:axis], x.shape[axis:]
    copies = expand(reshape(x, (*head, size, 1, *tail)), (*head, size, count, *tail))
    return reshape(copies, (*head, size * count, *tail))


def triangle(x: Node, diagonal: int, lower: bool) -> Node:
    effects.saves_nothing()
    rows, columns = (axis_of(dim, x.shape, scalar=False) for dim in (-2, -1))
    offset = ops.iota(x.shape, columns) - ops.iota(x.shape, rows)
    return where(offset <= diagonal if lower else offset >= diagonal, x, False)


def _roll_order(shape: Shape, x: Strided, shifts: Shape, dims: Shape) -> Order:
    return input_format(shape, x) if dims else None


@ordered(_roll_order)
def rolled(x: Node, shifts: Shape, dims: Shape) -> Node:
    effects.saves_nothing()
    y = x if dims else reshape(x, [x.size])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = y.shape[axis := axis_of(dim, y.shape, scalar=False)]
        cut = -shift % max(size, 1)
        y = ops.concat([ops.narrow(y, axis, cut, size - cut), ops.narrow(y, axis, 0, cut)], axis)
    return reshape(y, x.shape)
