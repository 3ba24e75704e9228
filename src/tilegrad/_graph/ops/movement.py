"""Operations that only move elements: transposes, slices, padding and concatenation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Constant, Gradients, Node, Op, Shape, View, cast, constant, number


def squeezed(shape: Iterable[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def inverse(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Strides that pack `shape` with its axes in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def _grid(starts: Shape, steps: Shape, shape: Shape) -> Any:
    axes = zip(starts, steps, shape, strict=True)
    return np.ix_(*(start + step * np.arange(size) for start, step, size in axes))


@dataclass(frozen=True)
class Iota(Op):
    """Each element's position along `axis`."""

    axis: int

    def reference(self, node: Node, *inputs: Array) -> Any:
        return np.indices(node.shape)[self.axis]


def iota(shape: Sequence[int], axis: int, dtype: DType = DType.int32) -> Node:
    return Node(Iota(axis), (), shape, dtype)


@dataclass(frozen=True)
class Permute(View):
    axes: Shape

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return permute(g, inverse(self.axes))

    def reference(self, node: Node, *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)


def permute(x: Node, axes: Sequence[int]) -> Node:
    if sorted(axes) != list(range(x.rank)):
        raise ValueError(f"{list(axes)} is not an order of the axes of shape {list(x.shape)}")
    if isinstance(x.op, Permute) and x.data is None:
        return permute(x.inputs[0], [x.op.axes[axis] for axis in axes])
    if list(axes) == sorted(axes):
        return x
    return Node(Permute(tuple(axes)), (x,), [x.shape[axis] for axis in axes], x.dtype)


def transposed(x: Node) -> Node:
    """`x` with its last two axes exchanged."""
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


@dataclass(frozen=True)
class Slice(View):
    """result[i] = input[start + i * step]"""

    starts: Shape
    steps: Shape

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return pad(g, self.starts, node.inputs[0].shape, steps=self.steps)

    def reference(self, node: Node, *inputs: Array) -> Any:
        return inputs[0][_grid(self.starts, self.steps, node.shape)]


def strided(x: Node, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Node:
    """The slice of `shape` that begins at `starts`. Steps may be negative."""
    if tuple(shape) == x.shape and all(step == 1 for step in steps):
        return x
    return Node(Slice(tuple(starts), tuple(steps)), (x,), shape, x.dtype)


def narrow(x: Node, axis: int, start: int, length: int) -> Node:
    starts = [start if each == axis else 0 for each in range(x.rank)]
    shape = [length if each == axis else size for each, size in enumerate(x.shape)]
    return strided(x, starts, [1] * x.rank, shape)


@dataclass(frozen=True)
class Pad(Op):
    """result[start + i * step] = input[i], and `fill` elsewhere: the transpose of a slice."""

    starts: Shape
    steps: Shape
    fill: Constant

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return strided(g, self.starts, self.steps, node.inputs[0].shape)

    def reference(self, node: Node, *inputs: Array) -> Array:
        (x,) = inputs
        result = np.full(node.shape, self.fill.value, x.dtype)
        result[_grid(self.starts, self.steps, x.shape)] = x
        return result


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
    return Node(Pad(tuple(starts), steps, number(fill, x.dtype)), (x,), shape, x.dtype)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        (g,), parts, start = given, [], 0
        assert g is not None
        for x in node.inputs:
            parts.append(narrow(g, self.axis, start, x.shape[self.axis]))
            start += x.shape[self.axis]
        return parts

    def reference(self, node: Node, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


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
    return parts[0] if len(parts) == 1 else Node(Concat(axis), parts, shape, dtype)


@dataclass(frozen=True)
class Relayout(Op):
    """A copy, held with its axes in `order`. Only the compiler makes these."""

    order: Shape

    def reference(self, node: Node, *inputs: Array) -> Array:
        return inputs[0]


@dataclass(frozen=True)
class After(Op):
    """The first input, but not to be computed before the second. Only the compiler makes these."""
