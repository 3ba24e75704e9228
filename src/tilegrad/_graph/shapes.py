"""Operations that move, pick or combine elements, each with its shape rule."""

import math
from collections.abc import Iterable, Sequence

from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Node,
    cast,
    constant,
    detach,
    expand,
    number,
    reshape,
    with_derivative,
)


def squeezed(shape: Iterable[int]) -> ops.Shape:
    return tuple(size for size in shape if size != 1)


def inverse(axes: Sequence[int]) -> ops.Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def dense_strides(shape: ops.Shape, order: Sequence[int]) -> ops.Shape:
    """Strides that pack `shape` with its axes in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def iota(shape: Sequence[int], axis: int, dtype: DType = DType.int32) -> Node:
    return Node(ops.Iota(axis), (), shape, dtype)


def permute(x: Node, axes: Sequence[int]) -> Node:
    if sorted(axes) != list(range(x.rank)):
        raise ValueError(f"{list(axes)} is not an order of the axes of shape {list(x.shape)}")
    if isinstance(x.op, ops.Permute) and x.data is None:
        return permute(x.inputs[0], [x.op.axes[axis] for axis in axes])
    if list(axes) == sorted(axes):
        return x
    return Node(ops.Permute(tuple(axes)), (x,), [x.shape[axis] for axis in axes], x.dtype)


def transposed(x: Node) -> Node:
    """`x` with its last two axes exchanged."""
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def strided(x: Node, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Node:
    """The slice of `shape` that begins at `starts`. Steps may be negative."""
    if tuple(shape) == x.shape and all(step == 1 for step in steps):
        return x
    return Node(ops.Slice(tuple(starts), tuple(steps)), (x,), shape, x.dtype)


def narrow(x: Node, axis: int, start: int, length: int) -> Node:
    starts = [start if each == axis else 0 for each in range(x.rank)]
    shape = [length if each == axis else size for each, size in enumerate(x.shape)]
    return strided(x, starts, [1] * x.rank, shape)


def pad(
    x: Node,
    starts: Sequence[int],
    shape: Sequence[int],
    *,
    steps: Sequence[int] | None = None,
    fill: float = 0,
) -> Node:
    """`x` laid at `starts` into a tensor of `shape`, inside which it must fit."""
    steps = tuple(steps or [1] * x.rank)
    if tuple(shape) == x.shape and all(step == 1 for step in steps):
        return x
    if x.size == 0:
        return constant(fill, shape, x.dtype)
    return Node(ops.Pad(tuple(starts), steps, number(fill, x.dtype)), (x,), shape, x.dtype)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    others = {(part.rank, part.shape[:axis] + part.shape[axis + 1 :]) for part in parts}
    if len(others) > 1:
        listed = ", ".join(str(list(part.shape)) for part in parts)
        raise ValueError(f"cannot join {listed} along axis {axis}: all other sizes must be equal")
    dtype = dtypes.promote(*(part.dtype for part in parts))
    parts = [cast(part, dtype) for part in parts if part.shape[axis]] or [cast(first, dtype)]
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return parts[0] if len(parts) == 1 else Node(ops.Concat(axis), parts, shape, dtype)


def take(table: Node, indices: Node) -> Node:
    """The rows `indices` of `table`."""
    if indices.dtype not in (DType.int64, DType.int32, DType.uint8):
        raise TypeError(f"indices must be integers, not {indices.dtype}; convert with .long()")
    if indices.size and not table.shape[0]:
        raise IndexError(f"cannot take rows from an empty tensor of shape {list(table.shape)}")
    return Node(ops.Take(), (table, indices), indices.shape + table.shape[1:], table.dtype)


def scatter_add(values: Node, indices: Node, shape: Sequence[int]) -> Node:
    """Zeros of `shape`, to whose rows `indices` the rows of `values` are added."""
    width = math.prod(shape[1:])
    inputs = reshape(values, (indices.size, width)), reshape(indices, (indices.size,))
    return reshape(Node(ops.ScatterAdd(), inputs, (shape[0], width), DType.float32), shape)


def reduce(kind: str, x: Node, axes: Iterable[int]) -> Node:
    """Reduce `axes` to size one. Sums and moments of floats are float32, and indices int32."""
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    dtype = DType.float32
    if kind in ("max", "argmax"):
        dtype = x.dtype if kind == "max" else DType.int32
        if any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"an empty axis of shape {list(x.shape)} has no largest element")
    elif kind == "sum" and not x.dtype.is_floating_point:
        dtype = DType.int64
    if not axes:
        return constant(0, shape, dtype) if kind in ("argmax", "variance") else cast(x, dtype)
    if x.size == 0:
        value = constant(0 if kind == "sum" or 0 in shape else math.nan, shape, dtype)
        keeps_history = x.tracked and kind != "argmax"
        return with_derivative(value, [x], lambda _: [detach(x)]) if keeps_history else value
    source = x if kind in ("max", "argmax") else cast(x, dtype)
    if kind == "mean":
        return reduce("sum", source, axes) / (x.size // math.prod(shape))
    return Node(ops.Reduce(kind, axes), (source,), shape, dtype)


def total(x: Node) -> Node:
    """The sum of all elements, as a scalar."""
    return reshape(reduce("sum", x, range(x.rank)), ())


def any_of(x: Node) -> Node:
    """Whether any element is true, as a scalar."""
    if x.size == 0:
        return constant(False, (), DType.bool)
    return reshape(reduce("max", x, range(x.rank)), ())


def matmul(a: Node, b: Node, precision: DType, dtype: DType) -> Node:
    """Batched matrix product of two tensors whose leading axes are already equal."""
    return Node(ops.MatMul(precision), (a, b), (*a.shape[:-1], b.shape[-1]), dtype)


def patches(x: Node, window: ops.Window, fill: float = 0) -> Node:
    shape = (*x.shape[:2], *window.positions, window.taps)
    return Node(ops.Patches(window, number(fill, x.dtype)), (x,), shape, x.dtype)


def fold(x: Node, window: ops.Window, image: Sequence[int]) -> Node:
    """Add up windows, given in any shape that broadcasts to [n, c, p, q, taps]."""
    x = expand(x, (*x.shape[:2], *window.positions, window.taps))
    return Node(ops.Fold(window), (x,), (*x.shape[:2], *image), x.dtype)
