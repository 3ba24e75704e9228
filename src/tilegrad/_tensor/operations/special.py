"""Trigonometric, hyperbolic and error functions that are built from the kernels' own."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Node,
    broadcast_shapes,
    cast,
    custom_vjp,
    expand,
    result_type,
    where,
    widen,
)
from tilegrad._graph.ops import apply
from tilegrad._tensor.arguments import operand

_SHIFT = 4
"""erfinv(x) / x is a smooth function of log(_SHIFT - log(1 - x^2))."""


def _rounded_like(y: Node, dtype: DType) -> Node:
    return cast(y, dtype) if dtype.is_floating_point else y


def _wide(x: Node) -> Node:
    return widen(x) if x.dtype.is_floating_point else cast(x, DType.float32)


def in_floats(x: Node, function: Callable[[Node], Node]) -> Node:
    """`function`, worked out in float32 or float64."""
    return _rounded_like(function(_wide(x)), x.dtype)


def _is_negative(x: Node) -> Node:
    """True for -0.0 too."""
    return (x < 0) | (1 / x < 0)


def _angle(y: Node, x: Node) -> Node:
    """The angle is folded to within pi / 8 of 0 or pi / 4, where Taylor's series is short."""
    rise, run = apply("abs", y), apply("abs", x)
    is_steep = rise > run
    slope = where(is_steep, run, rise) / where(is_steep, rise, run)
    slope = where(apply("eq", rise, run), cast(rise > 0, x.dtype), slope)  # 0 / 0 and inf / inf
    is_far = slope > math.tan(math.pi / 8)
    near = where(is_far, (slope - 1) / (slope + 1), slope)
    series = near * 0
    for term in reversed(range(21 if x.dtype is DType.float64 else 9)):
        series = 1 / (2 * term + 1) - series * (near * near)
    angle = where(is_far, near * series + math.pi / 4, near * series)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(_is_negative(x), math.pi - angle, angle)
    return where(_is_negative(y), -angle, angle)


def atan2(y: Node, x: Node) -> Node:
    def gradients(g: Node, _: Node, y: Node, x: Node) -> list[Node]:
        squared = x * x + y * y
        share = where(apply("eq", squared, 0), 0, g / squared)
        return [share * x, -(share * y)]

    dtype, shape = result_type(y, operand(x)), broadcast_shapes(y.shape, x.shape)
    y, x = (expand(_wide(cast(each, dtype)), shape) for each in (y, x))
    return _rounded_like(custom_vjp(_angle(y, x), [y, x], gradients), dtype)


def atan(x: Node) -> Node:
    one = where(apply("eq", x, x), 1, x)
    return custom_vjp(_angle(x, one), [x], lambda g, y, x: [g / (x * x + 1)])


def _other_side(x: Node) -> Node:
    """Of a right triangle whose longest side is 1."""
    return apply("sqrt", (1 - x) * (1 + x))


def asin(x: Node) -> Node:
    return custom_vjp(_angle(x, _other_side(x)), [x], lambda g, y, x: [g / _other_side(x)])


def acos(x: Node) -> Node:
    return custom_vjp(_angle(_other_side(x), x), [x], lambda g, y, x: [-g / _other_side(x)])


def tan(x: Node) -> Node:
    return apply("sin", x) / apply("cos", x)


def cosh(x: Node) -> Node:
    """exp(|x|) would overflow before the result does."""
    root = apply("exp", apply("abs", x) * 0.5)
    value = root * 0.5 * root + 0.5 / root / root
    return custom_vjp(value, [x], lambda g, y, x: [g * apply("tanh", x) * y])


def sinh(x: Node) -> Node:
    return custom_vjp(apply("tanh", x) * cosh(x), [x], lambda g, y, x: [g * cosh(x)])


def atanh(x: Node) -> Node:
    return (apply("log1p", x) - apply("log1p", -x)) * 0.5


@functools.cache
def _erfinv_series(is_double: bool) -> tuple[Sequence[float], float, float]:
    """Chebyshev coefficients of erfinv(x) / x, and the ends of the range that they cover."""
    import statistics

    def ratio(place: float) -> float:
        depth = math.exp(place) - _SHIFT
        x = math.sqrt(-math.expm1(-depth))
        tail = math.exp(-depth) / (1 + x)
        return -statistics.NormalDist().inv_cdf(tail / 2) / math.sqrt(2) / x

    deepest, degree = (37, 40) if is_double else (17, 14)  # Those of the last float below 1.
    ends = math.log(_SHIFT), math.log(_SHIFT + deepest)
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(ratio), degree, ends)
    return np.asarray(series.coef, float).tolist(), *ends


def erfinv(x: Node) -> Node:
    (first, *others), low, high = _erfinv_series(x.dtype is DType.float64)
    place = apply("log", _SHIFT - apply("log", (1 - x) * (1 + x)))
    t = (place - (low + high) / 2) * (2 / (high - low))
    last = before = t * 0
    for coefficient in reversed(others):  # Clenshaw's recurrence
        last, before = t * 2 * last - before + coefficient, last
    value = x * where(apply("eq", apply("abs", x), 1), math.inf, t * last - before + first)
    slope = math.sqrt(math.pi) / 2
    return custom_vjp(value, [x], lambda g, y, x: [g * apply("exp", y * y) * slope])
