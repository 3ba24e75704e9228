"""Convolution's three passes. They are the derivatives of one form in images, weights and outputs.

In the references, n is the sample, g the group, c the input channel, k the output channel, p and q
the position and t the tap.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node, Pair
from tilegrad._graph.ops.products import Contraction
from tilegrad._graph.ops.windows import Window
from tilegrad._graph.precision import Precision, for_operands


@dataclass(frozen=True)
class ConvPass(Contraction):
    """`roles` says what the result and the two inputs are.

    Over a `sequence`, no result may depend on a pixel outside its window, even by rounding.
    `density` bounds the share of the outputs' gradient that is not zero; it is only a hint.
    The compiler sets `winograd` to the side of the tiles, if the pass's own kernel is to use them.
    """

    roles: ClassVar[tuple[str, str, str]]
    window: Window
    groups: int
    sequence: bool = False
    density: float = 1
    winograd: int = 0

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        known = dict(zip(self.roles, (g, *node.inputs), strict=True))
        kind = next(each for each in _PASSES if each.roles[0] == self.roles[1 + position])
        op = kind(self.precision, self.window, self.groups, self.sequence)
        return node.inputs[position].over([known[role] for role in kind.roles[1:]], op)

    def is_depthwise(self, node: Node) -> bool:
        """Whether there are several groups, each from one channel to one."""
        weights = (node, *node.inputs)[self.roles.index("weights")]
        return self.groups > 1 and weights.shape[:2] == (self.groups, 1)

    def _grouped(self, x: Array) -> Array:
        return self.rounded(x).reshape(len(x), self.groups, x.shape[1] // self.groups, *x.shape[2:])

    def _filters(self, x: Array) -> Array:
        shape = self.groups, len(x) // self.groups, x.shape[1], self.window.taps
        return self.rounded(x).reshape(shape)


@dataclass(frozen=True)
class Conv(ConvPass):
    """(images [n, c, h, w], weights [k, c / groups, r, s]) to [n, k, p, q]."""

    roles = "outputs", "images", "weights"

    def reference(self, node: Node, *inputs: Array) -> Array:
        seen, filters = self._grouped(self.window.gather(inputs[0])), self._filters(inputs[1])
        sums: Array = np.einsum("ngcpqt,gkct->ngkpq", seen, filters, optimize=True)
        return sums.reshape(node.shape)


@dataclass(frozen=True)
class ConvInputGrad(ConvPass):
    """(gradient [n, k, p, q], weights) to [n, c, h, w]."""

    roles = "images", "outputs", "weights"

    def reference(self, node: Node, *inputs: Array) -> Array:
        gradient, filters = self._grouped(inputs[0]), self._filters(inputs[1])
        terms = np.einsum("ngkpq,gkct->ngcpqt", gradient, filters, optimize=True)
        return self.window.scatter(terms.reshape(*node.shape[:2], *terms.shape[3:]), node.shape)


@dataclass(frozen=True)
class ConvWeightGrad(ConvPass):
    """(images, gradient [n, k, p, q]) to [k, c / groups, r, s]."""

    roles = "weights", "images", "outputs"

    def reference(self, node: Node, *inputs: Array) -> Array:
        seen, gradient = self._grouped(self.window.gather(inputs[0])), self._grouped(inputs[1])
        sums: Array = np.einsum("ngcpqt,ngkpq->gkct", seen, gradient, optimize=True)
        return sums.reshape(node.shape)


_PASSES = Conv, ConvInputGrad, ConvWeightGrad


def conv(
    x: Node,
    weight: Node,
    window: Window,
    groups: int,
    precision: Precision,
    *,
    sequence: bool = False,
) -> Node:
    """A window of one row or one column always counts as sliding along a `sequence`."""
    precision = for_operands(precision, "a convolution", x.dtype, weight.dtype)
    op = Conv(precision, window, groups, sequence or 1 in window.size)
    return Node(
        op, (x, weight), (x.shape[0], weight.shape[0], *window.positions), precision.operands
    )


def conv_transpose(
    x: Node, weight: Node, window: Window, image: Pair, groups: int, precision: Precision
) -> Node:
    """The input gradient of the convolution that slides `window` over `image`."""
    precision = for_operands(precision, "a convolution", x.dtype, weight.dtype)
    op = ConvInputGrad(precision, window, groups, 1 in window.size)
    return Node(op, (x, weight), (x.shape[0], weight.shape[1] * groups, *image), precision.operands)
