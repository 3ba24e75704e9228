"""Softmax, its logarithm, and cross-entropy. Their results are widened."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.composite import Composite
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Gradients, Node, cast, detach, sum_over, where, widen
from tilegrad._graph.ops.elementwise import apply
from tilegrad._graph.ops.movement import iota
from tilegrad._graph.ops.reductions import reduce


@dataclass(frozen=True)
class _AlongAxis(Composite):
    axis: int

    def _exponentials(self, x: Node) -> tuple[Node, Node, Node]:
        """(x less its maximum, the exponential of that, and the sum of those)"""
        shifted = widen(x) - reduce("max", widen(detach(x)), [self.axis]) if x.size else widen(x)
        powers = apply("rough_exp" if x.dtype.itemsize == 2 else "exp", shifted)
        return shifted, powers, sum_over(powers, [self.axis])

    def _is_label(self, logits: Node, labels: Node) -> Node:
        return apply("eq", iota(logits.shape, self.axis, DType.int32), cast(labels, DType.int32))

    def _reference_logs(self, x: Array) -> Any:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))


@dataclass(frozen=True)
class Softmax(_AlongAxis):
    def decompose(self, node: Node) -> Node:
        _, powers, total = self._exponentials(node.inputs[0])
        return powers / total

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        return [node.over([*filter(None, given), node], SoftmaxBackward(self.axis))]

    def reference(self, node: Node, *inputs: Array) -> Any:
        return np.exp(self._reference_logs(inputs[0]))


@dataclass(frozen=True)
class SoftmaxBackward(_AlongAxis):
    """(gradient, the softmax) to the gradient of its input."""

    def decompose(self, node: Node) -> Node:
        g, y = node.inputs
        return y * (g - sum_over(g * y, [self.axis]))


@dataclass(frozen=True)
class LogSoftmax(_AlongAxis):
    def decompose(self, node: Node) -> Node:
        shifted, _, total = self._exponentials(node.inputs[0])
        return shifted - apply("log", total)

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        return [node.over([*filter(None, given), node], LogSoftmaxBackward(self.axis))]

    def reference(self, node: Node, *inputs: Array) -> Any:
        return self._reference_logs(inputs[0])


@dataclass(frozen=True)
class LogSoftmaxBackward(_AlongAxis):
    """(gradient, the log softmax) to the gradient of its input."""

    def decompose(self, node: Node) -> Node:
        g, y = node.inputs
        return g - apply("exp", y) * sum_over(g, [self.axis])


def softmax(x: Node, axis: int) -> Node:
    return Node(Softmax(axis), (x,), x.shape, dtypes.accumulator(x.dtype))


def log_softmax(x: Node, axis: int) -> Node:
    return Node(LogSoftmax(axis), (x,), x.shape, dtypes.accumulator(x.dtype))


@dataclass(frozen=True)
class CrossEntropy(_AlongAxis):
    """(logits, labels) to each label's negative log probability. Labels have size 1 along `axis`.

    A label that names no class gives a number that means nothing.
    """

    def decompose(self, node: Node) -> Node:
        logits, labels = node.inputs
        shifted, _, total = self._exponentials(logits)
        picked = where(self._is_label(logits, labels), shifted, 0)
        picked = sum_over(picked, [self.axis])
        return apply("log", total) - picked

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        inputs, op = [*filter(None, given), *node.inputs], CrossEntropyBackward(self.axis)
        return [Node(op, inputs, node.inputs[0].shape, node.dtype), None]

    def reference(self, node: Node, *inputs: Array) -> Any:
        logits, labels = inputs
        return -np.take_along_axis(self._reference_logs(logits), labels, self.axis)


@dataclass(frozen=True)
class CrossEntropyBackward(_AlongAxis):
    """(gradient, logits, labels) to the gradient of the logits."""

    def decompose(self, node: Node) -> Node:
        g, logits, labels = node.inputs
        _, powers, total = self._exponentials(logits)
        return powers * (g / total) - where(self._is_label(logits, labels), g, 0)


def cross_entropy(logits: Node, labels: Node, axis: int) -> Node:
    dtype = dtypes.accumulator(logits.dtype)
    return Node(CrossEntropy(axis), (logits, labels), labels.shape, dtype)
