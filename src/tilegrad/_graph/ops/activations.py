"""Elementwise functions that are formulas in simpler ones: activations, clamps, a bias's sum."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilegrad._graph import dtypes
from tilegrad._graph.composite import Composite
from tilegrad._graph.node import (
    Constant,
    Gradients,
    Node,
    Operand,
    cast,
    constant,
    custom_vjp,
    reshape,
    where,
    widen,
)
from tilegrad._graph.ops.elementwise import apply


def _hardtanh(x: Node, low: float, high: float) -> Node:
    """Unlike in clamp, an element on a bound has no gradient."""
    return where(x <= low, low, where(x >= high, high, x))


def smooth_relu(x: Node) -> Node:
    """log(1 + exp(x)), without overflow, and with the right gradient at zero."""
    positive = x > 0
    return where(positive, x, 0) + apply("log1p", apply("exp", where(positive, -x, x)))


def _gelu_tanh(x: Node, sigmoid: str = "sigmoid") -> Node:
    """(1 + tanh u) / 2 is sigmoid(2u), which keeps its digits where it is small."""
    return x * apply(sigmoid, (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


_TAIL = 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429
"""The normal distribution's tail over its density, in powers of 1 / (1 + 0.2316419 |x|). The tail
is then within 1e-7 (Abramowitz and Stegun, 26.2.17)."""


def _normal_density(x: Node) -> Node:
    return apply("rough_exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def _normal_cdf(x: Node) -> Node:
    t = apply("rough_reciprocal", apply("fma", apply("abs", x), 0.2316419, 1))
    series: Operand = _TAIL[-1]
    for coefficient in reversed(_TAIL[:-1]):
        series = apply("fma", t, series, coefficient)
    tail = _normal_density(x) * t * series
    return custom_vjp(where(x < 0, tail, 1 - tail), [x], lambda g, _, x: [g * _normal_density(x)])


def _gelu(x: Node) -> Node:
    """In float32, the value and the slope each take one exponential, and no error function."""
    if x.dtype is dtypes.DType.float64:
        return x * ((apply("erf", x * math.sqrt(0.5)) + 1) * 0.5)
    return custom_vjp(x * _normal_cdf(x), [x], _gelu_slope)


def _gelu_slope(g: Node, _: Node, x: Node) -> list[Node]:
    return [g * apply("fma", x, _normal_density(x), _normal_cdf(x))]


def _clamp(x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else where(_or_nan(x < low, low), low, x)
    return x if high is None else where(_or_nan(x > high, high), high, x)


def _or_nan(beyond: Node, bound: Operand) -> Node:
    """`beyond`, or true wherever `bound` is NaN."""
    if isinstance(bound, Node) and not isinstance(bound.op, Constant):
        return beyond | apply("ne", bound, bound)
    value = bound.op.value if isinstance(bound, Node) else bound  # type: ignore[attr-defined]
    return beyond | True if math.isnan(value) else beyond


FORMULAS: dict[str, Callable[..., Node]] = {
    "clamp": _clamp,
    "elu": lambda x, alpha: where(x > 0, x, apply("expm1", where(x > 0, 0, x)) * alpha),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) * (1 / 6),
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) * (1 / 6),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "logsigmoid": lambda x: -smooth_relu(-x),
    "mish": lambda x: x * apply("tanh", smooth_relu(x)),
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "silu": lambda x: x * apply("sigmoid", x),
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, smooth_relu(x * beta) / beta),
}
"""Each takes widened floats, and then its settings as scalars."""

_FOR_HALVES: dict[str, Callable[..., Node]] = {
    "gelu_tanh": lambda x: _gelu_tanh(x, "rough_sigmoid"),
    "silu": lambda x: x * apply("rough_sigmoid", x),
}
"""Cheaper forms, whose errors vanish beside the result's rounding. They fit in an epilogue."""


@dataclass(frozen=True)
class Activation(Composite):
    """(x, *settings) to the formula `name`, rounded once, to the type of x."""

    name: str

    def decompose(self, node: Node) -> Node:
        x, *settings = node.inputs
        cheaper = _FOR_HALVES.get(self.name) if x.dtype in dtypes.HALVES else None
        return cast((cheaper or FORMULAS[self.name])(widen(x), *settings), node.dtype)

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        """Leaky ReLU's is taken from its output, which has the input's sign and is kept anyway."""
        (g,) = given
        if g is None or self.name != "leaky_relu" or not keeps_order(node):
            return super().gradients(node, given)
        return [where(node > 0, g, cast(widen(g) * node.inputs[1], g.dtype)), None]


def activation(name: str, x: Node, *settings: Operand) -> Node:
    wide = dtypes.accumulator(x.dtype)
    scalars = [cast(s, wide) if isinstance(s, Node) else constant(s, (), wide) for s in settings]
    return x.over([x, *scalars], Activation(name))


def clamped(x: Node, low: Operand | None, high: Operand | None) -> Node:
    """`x` within the bounds. An element on a bound keeps its gradient, and NaN propagates."""
    if low is None and high is None:
        raise ValueError("clamp needs a min, a max or both")
    if isinstance(low, int | float) and isinstance(high, int | float) and x.dtype.is_floating_point:
        return activation("clamp", x, low, high)
    return _clamp(x, low, high)


def keeps_order(node: Node) -> bool:
    """Whether `node` is a function of its first input that never decreases."""
    if node.data is not None:
        return False
    if not isinstance(node.op, Activation):
        return getattr(node.op, "name", None) in ("relu", "tanh", "sigmoid")
    if node.op.name in ("leaky_relu", "elu"):
        slope = node.inputs[1].op
        return isinstance(slope, Constant) and slope.value > 0
    return node.op.name in ("relu6", "hardsigmoid")


@dataclass(frozen=True)
class BiasAdd(Composite):
    """(x, bias) to their sum in the type of x, so that a float32 bias does not widen it."""

    def decompose(self, node: Node) -> Node:
        x, bias = node.inputs
        return cast(widen(x) + widen(bias), node.dtype)


def add_bias(x: Node, bias: Node) -> Node:
    """`bias` broadcasts to `x`."""
    return x.over([x, bias], BiasAdd())


def per_channel(values: Node, rank: int) -> Node:
    """A vector, shaped to broadcast along axis 1."""
    return reshape(values, (1, values.size) + (1,) * (rank - 2))
