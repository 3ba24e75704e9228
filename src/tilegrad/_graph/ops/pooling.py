"""Max and average pooling."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph.composite import Composite, MaxBackward
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Gradients, Node, Operand, cast, constant, reshape, where, widen
from tilegrad._graph.ops.activations import keeps_order
from tilegrad._graph.ops.elementwise import apply
from tilegrad._graph.ops.movement import iota
from tilegrad._graph.ops.reductions import reduce
from tilegrad._graph.ops.windows import Window, fold, patches
from tilegrad._graph.outputs import MultiOutput, Types, outputs_of


def _over_taps(kind: str, seen: Node) -> Node:
    return reshape(reduce(kind, seen, [4]), seen.shape[:4])


def _has_won(winners: Node, window: Window) -> Node:
    """Whether each tap of each window is its winner, as [n, c, p, q, taps]."""
    return apply("eq", iota((*winners.shape[:4], window.taps), 4, winners.dtype), winners)


def _first_tap_inside(winners: Node, window: Window) -> Node:
    """For each window, the first tap that does not lie in the padding."""

    def skipped(axis: int) -> Node:
        position, step = iota(winners.shape, 2 + axis, winners.dtype), window.dilation[axis]
        before = apply("maximum", position * -window.stride[axis] + window.padding[axis], 0)
        return apply("floordiv", before + (step - 1), step) if step > 1 else before

    return skipped(0) * window.size[1] + skipped(1)


def _lowest(dtype: DType) -> float:
    if dtype.is_floating_point:
        return -math.inf
    return -(1 << (8 * dtype.itemsize - 1)) if dtype.itemsize > 1 else 0


@dataclass(frozen=True)
class MaxPool(Composite, MultiOutput):
    """Images to (maxima [n, c, p, q], the tap that won [n, c, p, q, 1]).

    Padding never wins, and NaN always does. Of equal values, the first wins.
    """

    window: Window

    def types(self, *inputs: Node) -> Types:
        (x,), tap_type = inputs, DType.uint8 if self.window.taps <= 256 else DType.int32
        shape = *x.shape[:2], *self.window.positions
        return (shape, x.dtype), ((*shape, 1), tap_type)

    def decompose(self, node: Node) -> list[Node]:
        (x,), window = node.inputs, self.window
        seen = patches(x, window, _lowest(x.dtype))
        largest, winners = reduce("max", seen, [4]), reduce("argmax", seen, [4])
        if any(window.padding):  # Among values of -inf, padding comes first but may not win.
            winners = apply("maximum", winners, _first_tap_inside(winners, window))
        winners = cast(winners, self.types(x)[1][1])
        return [reshape(largest, largest.shape[:4]), winners]

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        (x,), (g, _), (_, winners) = node.inputs, given, outputs_of(node)
        assert g is not None
        return [x.over([g, winners], MaxPoolBackward(self.window))]

    def reference(self, node: Node, *inputs: Array) -> Any:
        seen = self.window.gather(inputs[0], _lowest(node.inputs[0].dtype))
        first_inside = self.window.gather(np.ones(inputs[0].shape)).argmax(4, keepdims=True)
        return seen.max(4), np.maximum(seen.argmax(4, keepdims=True), first_inside)


@dataclass(frozen=True)
class MaxPoolBackward(MaxBackward):
    """(gradient [n, c, p, q], winners) to images: each window's gradient goes to its winner."""

    window: Window

    def density(self, node: Node) -> float:
        return 1 / math.prod(self.window.stride)

    def decompose(self, node: Node) -> Node:
        g, winners = node.inputs
        terms = where(_has_won(winners, self.window), reshape(g, winners.shape), 0)
        return fold(terms, self.window, node.shape[2:])

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        (g,) = given
        assert g is not None
        return [at_winners(g, node.inputs[1], self.window), None]


@dataclass(frozen=True)
class AtWinners(Composite):
    """(images, winners) to each window's winning pixel: MaxPoolBackward transposed."""

    window: Window

    def decompose(self, node: Node) -> Node:
        x, winners = node.inputs
        terms = where(_has_won(winners, self.window), patches(x, self.window), 0)
        return cast(_over_taps("sum", terms), x.dtype)

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        (x, winners), (g,) = node.inputs, given
        assert g is not None
        return [x.over([g, winners], MaxPoolBackward(self.window)), None]


def at_winners(x: Node, winners: Node, window: Window) -> Node:
    return Node(AtWinners(window), (x, winners), winners.shape[:4], x.dtype)


def max_pool(x: Node, window: Window) -> Node:
    """A monotonic activation of `x` is moved after the pooling, where elements are fewer."""
    if keeps_order(x):
        largest, _ = MaxPool(window)(x.inputs[0])
        if isinstance(x.op, Composite):
            return largest.over([largest, *x.inputs[1:]], x.op)
        return largest.over([largest], x.op)
    return MaxPool(window)(x)[0]


@dataclass(frozen=True)
class AvgPool(Composite):
    """(images, divisor) to each window's sum over the divisor, which broadcasts to [p, q]."""

    window: Window

    def decompose(self, node: Node) -> Node:
        x, divisor = node.inputs
        return _over_taps("sum", patches(x, self.window)) / divisor

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        """Each pixel works out the share of every window over it, so that must take no division."""
        (x, divisor), (g,) = node.inputs, given
        assert g is not None
        return [fold(reshape(g * (1 / divisor), (*g.shape, 1)), self.window, x.shape[2:]), None]

    def reference(self, node: Node, *inputs: Array) -> Any:
        return self.window.gather(inputs[0]).sum(4) / inputs[1]


def avg_pool(x: Node, window: Window, divisor: Operand) -> Node:
    """The result is widened."""
    x = widen(x)
    divisor = (
        cast(divisor, x.dtype) if isinstance(divisor, Node) else constant(divisor, (), x.dtype)
    )
    return Node(AvgPool(window), (x, divisor), (*x.shape[:2], *window.positions), x.dtype)
