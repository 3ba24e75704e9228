"""Batch, layer, group and instance normalization: one operation, over different axes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.composite import Composite
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import (
    Gradients,
    Node,
    Shape,
    cast,
    constant,
    expand,
    reduced_shape,
    reshape,
    sum_over,
    sum_to,
    widen,
)
from tilegrad._graph.ops.elementwise import apply
from tilegrad._graph.ops.reductions import moments
from tilegrad._graph.outputs import MultiOutput, Types, outputs_of


@dataclass(frozen=True)
class _Normalizing(Composite, MultiOutput):
    """Statistics are taken over `axes`, and over each run of `group` channels along axis 1."""

    axes: Shape
    epsilon: float
    group: int = 1

    def _count(self, x: Node) -> int:
        return math.prod(x.shape[axis] for axis in self.axes) * self.group

    def _group_sums(self, x: Node) -> Node:
        """Every channel gets the sum over its group."""
        if self.group == 1:
            return x
        grouped = reshape(x, (x.shape[0], x.shape[1] // self.group, self.group, *x.shape[2:]))
        return reshape(expand(sum_over(grouped, [2]), grouped.shape), x.shape)

    def _inverse_deviation(self, variance: Node) -> Node:
        return 1 / apply("sqrt", variance + self.epsilon)


@dataclass(frozen=True)
class Norm(_Normalizing):
    """(x, weight, bias) to ((x - mean) / deviation * weight + bias, mean, biased variance)."""

    def types(self, *inputs: Node) -> Types:
        x = inputs[0]
        statistic = reduced_shape(x, self.axes)[1], dtypes.accumulator(x.dtype)
        return (x.shape, x.dtype), statistic, statistic

    def decompose(self, node: Node) -> list[Node]:
        x, weight, bias = node.inputs
        mean, variance = moments(widen(x), self.axes)
        if self.group > 1:  # Each channel's moments come first: that pass suits any layout.
            own, mean = mean, self._group_sums(mean) / self.group
            variance = self._group_sums(variance + (own - mean) * (own - mean)) / self.group
        scale = self._inverse_deviation(variance) * weight
        return [cast(apply("fma", widen(x) - mean, scale, bias), x.dtype), mean, variance]

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        (x, weight, _), (g, of_mean, of_variance) = node.inputs, given
        _, mean, variance = outputs_of(node)
        backward = NormBackward(self.axes, self.epsilon, self.group)
        dx, dweight, dbias = backward(g or constant(0, x.shape, x.dtype), x, mean, variance, weight)
        if of_mean is not None:
            dx = dx + self._group_sums(of_mean) / self._count(x)
        if of_variance is not None:
            dx = dx + self._group_sums(of_variance) * (2 / self._count(x)) * (widen(x) - mean)
        return [dx, dweight, dbias]

    def reference(self, node: Node, *inputs: Array) -> Any:
        x, weight, bias = inputs

        def average(values: Array) -> Array:
            means: Array = values.mean(self.axes, keepdims=True)
            if self.group == 1:
                return means
            grouped = means.reshape(len(x), -1, self.group, *means.shape[2:])
            return np.repeat(grouped.mean(2), self.group, 1)

        mean = average(x)
        variance = average((x - mean) ** 2)
        return (x - mean) / np.sqrt(variance + self.epsilon) * weight + bias, mean, variance


@dataclass(frozen=True)
class NormBackward(_Normalizing):
    """(gradient, x, mean, variance, weight) to the gradients of x, the weight and the bias."""

    def types(self, *inputs: Node) -> Types:
        _, x, mean, _, weight = inputs
        return (x.shape, mean.dtype), (weight.shape, mean.dtype), (weight.shape, mean.dtype)

    def decompose(self, node: Node) -> list[Node]:
        g, x, *_ = node.inputs
        return self.with_terms(node, g, x)

    def with_terms(self, node: Node, g_terms: Node, x_terms: Node) -> list[Node]:
        """The decomposition, with its sums taken over `g_terms`, and over `g_terms` * `x_terms`.

        Those may leave out any elements where the gradient is zero. The sums run first over the
        axes that the weight does not vary along.
        """
        g, x, mean, variance, weight = node.inputs
        inverse_deviation = self._inverse_deviation(variance)
        first = [axis for axis in self.axes if weight.shape[axis] == 1]
        of_bias = sum_over(widen(g_terms), first)
        centred = widen(x_terms) - mean
        of_weight = sum_over(widen(g_terms) * centred, first) * inverse_deviation
        # Unless they have been summed, these terms are as large as x, and better not shared.
        terms = of_weight * weight if first else of_bias * weight * (centred * inverse_deviation)

        def correction(weighted: Node) -> Node:
            total = self._group_sums(sum_over(weighted, self.axes))
            return total * inverse_deviation * (-1 / max(self._count(x), 1))

        slope, shift = correction(terms) * inverse_deviation, correction(of_bias * weight)
        through_statistics = apply("fma", widen(x) - mean, slope, shift)
        dx = apply("fma", widen(g), inverse_deviation * weight, through_statistics)
        return [dx, sum_to(of_weight, weight.shape), sum_to(of_bias, weight.shape)]


def norm(
    x: Node,
    axes: Iterable[int],
    weight: Node | None,
    bias: Node | None,
    epsilon: float,
    *,
    group: int = 1,
) -> list[Node]:
    """(the result, the mean, the biased variance). `weight` and `bias` broadcast alike to `x`."""
    shape = next((each.shape for each in (weight, bias) if each is not None), ())
    shape, wide = (1,) * (x.rank - len(shape)) + shape, dtypes.accumulator(x.dtype)
    weight, bias = (
        constant(default, shape, wide) if each is None else reshape(cast(each, wide), shape)
        for each, default in ((weight, 1), (bias, 0))
    )
    return Norm(tuple(axes), epsilon, group)(x, weight, bias)


@dataclass(frozen=True)
class BatchNormInference(Composite):
    """(x, weight, bias, mean, variance), where the last four have one value for each channel."""

    epsilon: float

    def decompose(self, node: Node) -> Node:
        x, weight, bias, mean, variance = map(widen, node.inputs)
        scale = weight / apply("sqrt", variance + self.epsilon)
        return cast(apply("fma", x, scale, bias - mean * scale), node.dtype)


def batch_norm_inference(
    x: Node, weight: Node, bias: Node, mean: Node, variance: Node, epsilon: float
) -> Node:
    return x.over([x, weight, bias, mean, variance], BatchNormInference(epsilon))
