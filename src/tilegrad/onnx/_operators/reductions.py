"""Sums, extremes and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, custom_vjp, detach, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._tensor.arguments import axes_of, axis_of
from tilegrad._tensor.operations.rearranging import flipped
from tilegrad._tensor.operations.reductions import log_sum_exp, product, reversed_order, vector_norm
from tilegrad.onnx._operators.shaping import flatten
from tilegrad.onnx._scope import Scope

Axes = Sequence[int]


def _without(x: Node, axes: Axes) -> Node:
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _reduction(function: Callable[[Node, Axes], Node]) -> Callable[..., Node]:
    def reduce(
        x: Node, axes: Axes = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Node:
        axes = [] if noop_with_empty_axes and not axes else axes_of(axes, x.shape)
        y = cast(function(x, axes), x.dtype)
        return y if keepdims else _without(y, axes)

    return reduce


def _sum(x: Node, axes: Axes) -> Node:
    return ops.reduce("sum", x, axes)


def _mean(x: Node, axes: Axes) -> Node:
    return ops.reduce("mean", x, axes)


def _max(x: Node, axes: Axes) -> Node:
    if not x.size and (x.dtype.is_floating_point or x.dtype is DType.bool):
        return constant(-math.inf if x.dtype.is_floating_point else 0, _sum(x, axes).shape, x.dtype)
    return ops.reduce("max", x, axes)


def arg_max(x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    axis = axis_of(axis, x.shape)
    place = ops.reduce("argmax", flipped(detach(x), [axis] if select_last_index else []), [axis])
    place = cast(x.shape[axis] - 1 - place if select_last_index else place, DType.int64)
    return place if keepdims else _without(place, [axis])


def arg_min(x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    x = reversed_order(x)
    return arg_max(x, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


def _log_softmax(x: Node, axis: int) -> Node:
    """The largest element's 1 stays out of the sum, so that results near zero keep their digits."""
    shifted = widen(detach(x)) - _max(detach(x), [axis])
    largest = apply("eq", shifted, 0)
    rest = _sum(where(largest, 0, apply("exp", shifted)), [axis]) + (_sum(largest, [axis]) - 1)
    y = shifted - apply("log1p", rest)
    return custom_vjp(y, [x], lambda g, y, _: [g - apply("exp", y) * _sum(g, [axis])])


def _along(layer: Callable[[Node, int], Node]) -> Callable[..., Node]:
    def normalise(scope: Scope, x: Node, *, axis: int | None = None) -> Node:
        if scope.opset < 13:  # Then it spans all the axes from `axis` on.
            return reshape(layer(flatten(x, axis=1 if axis is None else axis), 1), x.shape)
        return layer(x, axis_of(-1 if axis is None else axis, x.shape))

    return normalise


OPERATORS: dict[str, Callable[..., Any]] = {
    "ArgMax": arg_max,
    "ArgMin": arg_min,
    "GlobalAveragePool": lambda x: _mean(x, range(2, x.rank)),
    "GlobalMaxPool": lambda x: _max(x, range(2, x.rank)),
    "LogSoftmax": _along(_log_softmax),
    "ReduceL1": _reduction(lambda x, axes: vector_norm(x, 1, axes)),
    "ReduceL2": _reduction(lambda x, axes: vector_norm(x, 2, axes)),
    "ReduceLogSum": _reduction(lambda x, axes: apply("log", _sum(x, axes))),
    "ReduceLogSumExp": _reduction(log_sum_exp),
    "ReduceMax": _reduction(_max),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(lambda x, axes: reversed_order(_max(reversed_order(x), axes))),
    "ReduceProd": _reduction(product),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda x, axes: _sum(x * x, axes)),
    "Softmax": _along(ops.softmax),
}
