"""Sums, extremes and statistics over some or all dimensions."""

import math
from collections.abc import Sequence

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, detach, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import Dims, axes_of, axis_of, checked_dtype, floats
from tilegrad._tensor.operations.arithmetic import inverted, power

Axes = Sequence[int]


def reversed_order(x: Node) -> Node:
    """Reverses the order of values. Integers' bits are flipped, since negation can overflow."""
    return -x if x.dtype.is_floating_point else inverted(x)


def _statistic_type(dtype: DType) -> DType:
    """Under mixed precision, sums and statistics stay float32."""
    return DType.float32 if dtype is effects.precision().operands else dtype


def sum_type(x: Node) -> DType:
    return _statistic_type(x.dtype) if x.dtype.is_floating_point else DType.int64


def in_type(x: Node, dtype: DType | None) -> Node:
    return cast(x, checked_dtype(dtype or x.dtype))


def _reduced(node: Node, axes: Axes, keepdim: bool, dtype: DType) -> Node:
    shape = [size for axis, size in enumerate(node.shape) if keepdim or axis not in axes]
    return reshape(cast(node, dtype), shape)


def _root(x: Node, degree: float) -> Node:
    """The root of a sum of powers. At zero its gradient is zero."""
    zero = apply("eq", x, 0)
    return where(zero, 0, power(where(zero, 1, x), 1 / degree))


def vector_norm(x: Node, p: float, axes: Axes) -> Node:
    """Widened, with `axes` kept as ones."""
    x = widen(x)
    if math.isinf(p):
        sign = math.copysign(1, p)
        return ops.reduce("max", apply("abs", x) * sign, axes) * sign
    if p == 0:
        return ops.reduce("sum", widen(apply("ne", x, 0)), axes)
    total = ops.reduce("sum", power(x if p == 2 else apply("abs", x), p), axes)
    return total if p == 1 else _root(total, p)


def log_sum_exp(x: Node, axes: Axes) -> Node:
    x = widen(x)
    top = ops.reduce("max" if x.size else "sum", detach(x), axes)
    top = where(apply("abs", top) < math.inf, top, 0)
    return apply("log", ops.reduce("sum", apply("exp", x - top), axes)) + top


def product(x: Node, axes: Axes) -> Node:
    """Halves are multiplied until one element is left."""
    for axis in axes:
        while (size := x.shape[axis]) != 1:
            half = max(1, -(-size // 2))
            shape = [2 * half if each == axis else n for each, n in enumerate(x.shape)]
            even = ops.pad(x, [0] * x.rank, shape, fill=1)
            x = ops.narrow(even, axis, 0, half) * ops.narrow(even, axis, half, half)
    return x


def total(x: Node, dim: Dims, keepdim: bool, dtype: DType | None) -> Node:
    effects.saves_nothing()
    x, axes = in_type(x, dtype), axes_of(dim, x.shape)
    return _reduced(ops.reduce("sum", x, axes), axes, keepdim, dtype or sum_type(x))


def prod(x: Node, dim: Dims, keepdim: bool, dtype: DType | None) -> Node:
    effects.saves_result()
    x, axes = in_type(x, dtype), axes_of(dim, x.shape)
    dtype = dtype or sum_type(x)
    return _reduced(product(cast(x, dtype), axes), axes, keepdim, dtype)


def mean(x: Node, dim: Dims, keepdim: bool, dtype: DType | None) -> Node:
    effects.saves_nothing()
    x, axes = floats(in_type(x, dtype), "a mean"), axes_of(dim, x.shape)
    return _reduced(ops.reduce("mean", x, axes), axes, keepdim, dtype or _statistic_type(x.dtype))


def variance(x: Node, dim: Dims, correction: float, keepdim: bool, root: bool) -> Node:
    """The variance or, with `root`, the standard deviation."""
    if root:
        effects.saves_result()
    axes = axes_of(dim, x.shape)
    count = math.prod(x.shape[axis] for axis in axes)
    factor = count / (count - correction) if count > correction else math.inf
    y = ops.reduce("variance", floats(x, "a variance"), axes) * factor
    return _reduced(_root(y, 2) if root else y, axes, keepdim, _statistic_type(x.dtype))


def norm(x: Node, p: float | str | None, dim: Dims, keepdim: bool) -> Node:
    if isinstance(p, str) and p != "fro":
        raise ValueError(f"the norm {p!r} is not supported; give a number or 'fro'")
    effects.saves_result()
    axes, degree = axes_of(dim, x.shape), 2 if p is None or isinstance(p, str) else p
    y = vector_norm(floats(x, "a norm"), degree, axes)
    return _reduced(y, axes, keepdim, _statistic_type(x.dtype))


def logsumexp(x: Node, dim: Dims, keepdim: bool) -> Node:
    effects.saves_result()
    axes = axes_of(dim, x.shape)
    dtype = _statistic_type(x.dtype) if x.dtype.is_floating_point else DType.float32
    return _reduced(log_sum_exp(x, axes), axes, keepdim, dtype)


def _ordered(x: Node, smallest: bool) -> Node:
    return reversed_order(x) if smallest else x


def extreme(x: Node, dim: Dims, keepdim: bool, smallest: bool) -> Node:
    """Equal elements share the gradient."""
    effects.saves_result()
    axes = axes_of(dim, x.shape)
    y = _ordered(ops.reduce("max", _ordered(x, smallest), axes), smallest)
    return _reduced(y, axes, keepdim, x.dtype)


def extreme_with_index(x: Node, dim: int, keepdim: bool, smallest: bool) -> list[Node]:
    """The first of equal elements wins, and takes the whole gradient."""
    axes = axes_of([dim], x.shape)
    values, places = ops.largest_with_place(_ordered(x, smallest), axes)
    return [
        _reduced(_ordered(values, smallest), axes, keepdim, x.dtype),
        _reduced(places, axes, keepdim, DType.int64),
    ]


def argmax_or_argmin(x: Node, dim: int | None, keepdim: bool, smallest: bool) -> Node:
    x, axes = _ordered(detach(x), smallest), axes_of(dim, x.shape)
    if dim is None:
        place = reshape(ops.reduce("argmax", reshape(x, [x.size]), [0]), [1] * x.rank)
    else:
        place = ops.reduce("argmax", x, axes)
    return _reduced(place, axes, keepdim, DType.int64)


def any_or_all(x: Node, comparison: str, dim: Dims, keepdim: bool) -> Node:
    """any: the count of nonzero elements is not zero. all: the count of zeros is zero."""
    axes = [] if dim == () else axes_of(dim, x.shape)
    count = ops.reduce("sum", apply(comparison, x, 0), axes)
    dtype = DType.uint8 if x.dtype is DType.uint8 else DType.bool
    return _reduced(apply(comparison, count, 0), axes, keepdim, dtype)


def softmax(x: Node, dim: int, dtype: DType | None, logarithm: bool) -> Node:
    effects.saves_result(instead_of=x)
    x = floats(in_type(x, dtype), "softmax")
    layer = ops.log_softmax if logarithm else ops.softmax
    y = layer(reshape(x, x.shape or (1,)), axis_of(dim, x.shape))
    return reshape(cast(y, dtype or _statistic_type(x.dtype)), x.shape)
