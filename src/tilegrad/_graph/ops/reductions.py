"""Maxima, means and variances. Like sums, they keep their axes, with size 1."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tilegrad._graph import dtypes
from tilegrad._graph.composite import Composite, MaxBackward
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import (
    Gradients,
    Node,
    Reduce,
    Shape,
    cast,
    constant,
    custom_vjp,
    detach,
    expand,
    reduced_shape,
    reshape,
    sum_over,
    where,
    widen,
)
from tilegrad._graph.ops.elementwise import apply
from tilegrad._graph.ops.movement import iota
from tilegrad._graph.outputs import MultiOutput, Types, outputs_of


def _terms(node: Node) -> int:
    """How many of its input's elements go into each of a reduction's."""
    return node.inputs[0].size // max(node.size, 1)


@dataclass(frozen=True)
class Max(Reduce):
    """NaN wins. Equal elements share the gradient."""

    kind = "max"

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        (x,) = node.inputs
        return Node(SharedMaxBackward(self.axes), (g, x, node), x.shape, widen(g).dtype)

    def reference(self, node: Node, *inputs: Array) -> Any:
        return inputs[0].max(self.axes, keepdims=True)


@dataclass(frozen=True)
class SharedMaxBackward(MaxBackward):
    """(gradient, x, its maxima) to the gradient of x."""

    axes: Shape

    def decompose(self, node: Node) -> Node:
        g, x, largest = node.inputs
        winners = apply("eq", x, largest)
        return where(winners, widen(g) / sum_over(cast(winners, node.dtype), self.axes), 0)


@dataclass(frozen=True)
class ArgMax(Reduce):
    """The maximum's index along one axis, as int32. NaN counts as largest. Ties give the first."""

    kind = "argmax"

    def reference(self, node: Node, *inputs: Array) -> Any:
        return inputs[0].argmax(self.axes[0], keepdims=True)


@dataclass(frozen=True)
class MaxWithIndex(Composite, MultiOutput):
    """x to (its maxima, their indices) along one axis. The winner takes the whole gradient."""

    axis: int

    def types(self, *inputs: Node) -> Types:
        _, shape = reduced_shape(inputs[0], [self.axis])
        return (shape, inputs[0].dtype), (shape, DType.int32)

    def decompose(self, node: Node) -> list[Node]:
        indices = reduce("argmax", node.inputs[0], [self.axis])
        return [reduce("max", node.inputs[0], [self.axis]), indices]

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        (x,), (g, _), (_, indices) = node.inputs, given, outputs_of(node)
        assert g is not None
        return [x.over([g, indices], IndexedMaxBackward(self.axis))]


@dataclass(frozen=True)
class IndexedMaxBackward(MaxBackward):
    """(gradient, indices) to the gradient at those indices along `axis`."""

    axis: int

    def decompose(self, node: Node) -> Node:
        g, indices = node.inputs
        return where(apply("eq", iota(node.shape, self.axis), indices), g, 0)


def largest_with_place(x: Node, axes: Iterable[int]) -> tuple[Node, Node]:
    """The maxima along one axis, or along none of a scalar, and their indices."""
    axes = list(axes)
    if not axes or not x.size:
        return reduce("max", x, axes), reduce("argmax", x, axes)
    values, indices = MaxWithIndex(axes[0])(x)
    return values, indices


@dataclass(frozen=True)
class Mean(Composite):
    axes: Shape

    def decompose(self, node: Node) -> Node:
        return sum_over(node.inputs[0], self.axes) / _terms(node)

    def reference(self, node: Node, *inputs: Array) -> Any:
        return inputs[0].mean(self.axes, keepdims=True)


@dataclass(frozen=True)
class Variance(Reduce):
    """The biased variance, by Welford's method."""

    kind = "variance"

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        (x,) = node.inputs
        return (x - reduce("mean", x, self.axes)) * (g * (2 / _terms(node)))

    def reference(self, node: Node, *inputs: Array) -> Any:
        return inputs[0].var(self.axes, keepdims=True)


@dataclass(frozen=True)
class WelfordMean(Reduce):
    """The mean that a variance of the same input has at hand, at no further cost."""

    kind = "mean"

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return expand(g / _terms(node), node.inputs[0].shape)

    def reference(self, node: Node, *inputs: Array) -> Any:
        return inputs[0].mean(self.axes, keepdims=True)


def moments(x: Node, axes: Iterable[int]) -> tuple[Node, Node]:
    """The mean and the biased variance, from one pass."""
    axes = list(axes)
    variance = reduce("variance", x, axes)
    if not isinstance(variance.op, Variance):
        return reduce("mean", x, axes), variance
    return variance.over(variance.inputs, WelfordMean(variance.op.axes)), variance


def reduce(kind: str, x: Node, axes: Iterable[int]) -> Node:
    """The sum, max, argmax, mean or variance over `axes`. Sums and moments are widened."""
    if kind == "sum":
        return sum_over(x, axes)
    axes, shape = reduced_shape(x, axes)
    dtype = {"max": x.dtype, "argmax": DType.int32}.get(kind, dtypes.accumulator(x.dtype))
    picks = kind in ("max", "argmax")
    if picks and any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"an empty axis of shape {list(x.shape)} has no largest element")
    if not axes:
        return constant(0, shape, dtype) if kind in ("argmax", "variance") else cast(x, dtype)
    if x.size == 0:
        value = constant(0 if 0 in shape else math.nan, shape, dtype)
        return custom_vjp(value, [x], lambda g, y, x: [detach(x)]) if x.tracked else value
    op = {"max": Max, "argmax": ArgMax, "mean": Mean, "variance": Variance}[kind](axes)
    return Node(op, (x if picks else widen(x),), shape, dtype)


def total(x: Node) -> Node:
    """The sum of all elements, as a scalar."""
    return reshape(sum_over(x, range(x.rank)), ())


def any_of(x: Node) -> Node:
    """Whether any element is true, as a scalar."""
    if x.size == 0:
        return constant(False, (), DType.bool)
    return reshape(reduce("max", x, range(x.rank)), ())
