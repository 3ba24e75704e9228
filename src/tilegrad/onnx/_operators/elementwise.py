"""Arithmetic, comparisons and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, cast, where, widen
from tilegrad._graph.ops import apply, clamped, smooth_relu
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.operations.arithmetic import inverted, power, rounded, signs
from tilegrad.onnx._scope import Scope
from tilegrad.onnx._types import type_of


def _unary(name: str) -> Callable[[Node], Node]:
    return lambda x: apply(name, x)


def _binary(name: str) -> Callable[[Node, Node], Node]:
    return lambda a, b: apply(name, a, b)


def _variadic(name: str) -> Callable[..., Node]:
    return lambda *parts: functools.reduce(_binary(name), parts)


def _ceil(x: Node) -> Node:
    return -apply("floor", -x)


def _toward_zero(a: Node, b: Node) -> Node:
    if a.dtype.is_floating_point:
        return where(a / b < 0, _ceil(a / b), apply("floor", a / b))
    below = apply("floordiv", a, b)
    return where((below < 0) & apply("ne", below * b, a), below + 1, below)


def div(a: Node, b: Node) -> Node:
    return a / b if a.dtype.is_floating_point else _toward_zero(a, b)


def mod(a: Node, b: Node, *, fmod: int = 0) -> Node:
    rest = a - (_toward_zero(a, b) if fmod else apply("floordiv", a, b)) * b
    if not a.dtype.is_floating_point:
        return rest
    endless = apply("eq", apply("abs", b), math.inf) & (apply("abs", a) < math.inf)
    return where(endless, a if fmod else where(a * b < 0, b, a), rest)


def pow(scope: Scope, base: Node, exponent: Node) -> Node:
    if exponent in scope.known and not exponent.shape:
        return cast(power(base, scope.value(exponent)), base.dtype)
    y = apply("pow", widen(base), widen(exponent))
    exact = not (base.dtype.is_floating_point or exponent.dtype.is_floating_point)
    return cast(rounded(y) if exact else y, base.dtype)


def clip(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    return x if min is None and max is None else clamped(x, min, max)


def is_inf(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    below, above = apply("eq", x, -math.inf), apply("eq", x, math.inf)
    return (below & bool(detect_negative)) | (above & bool(detect_positive))


def elu(scope: Scope, x: Node, *, alpha: float = 1) -> Node:
    return ops.activation("elu", floats(x, "Elu"), alpha)


def celu(x: Node, *, alpha: float = 1) -> Node:
    return where(x > 0, x, apply("expm1", where(x > 0, 0, x) / alpha) * alpha)


def selu(
    scope: Scope, x: Node, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Node:
    return elu(scope, x, alpha=alpha) * gamma


def gelu(scope: Scope, x: Node, *, approximate: Literal["none", "tanh"] = "none") -> Node:
    return ops.activation("gelu" if approximate == "none" else "gelu_tanh", floats(x, "Gelu"))


def hard_sigmoid(x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return clamped(x * alpha + beta, 0, 1)


def convert(x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    """`saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    return _converted(x, type_of(to))


def _converted(x: Node, dtype: DType) -> Node:
    return apply("ne", x, 0) if dtype is DType.bool else cast(x, dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _unary(name.lower()) for name in ("Abs", "Neg", "Floor", "Sqrt", "Sin", "Cos", "Erf")},
    **{name: _unary(name.lower()) for name in ("Exp", "Log", "Relu", "Sigmoid", "Tanh")},
    **{name: _binary(name.lower()) for name in ("Add", "Sub", "Mul", "And", "Or", "Xor")},
    **{f"Bitwise{name}": _binary(name.lower()) for name in ("And", "Or", "Xor")},
    "Cast": convert,
    "CastLike": lambda x, like, *, saturate=1, round_mode="up": _converted(x, like.dtype),
    "Ceil": _ceil,
    "Celu": celu,
    "Clip": clip,
    "Div": div,
    "Elu": elu,
    "Equal": _binary("eq"),
    "Gelu": gelu,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: ops.activation("hardswish", floats(x, "HardSwish")),
    "Identity": lambda x: x,
    "IsInf": is_inf,
    "IsNaN": lambda x: apply("ne", x, x),
    "LeakyRelu": lambda x, *, alpha=0.01: where(x > 0, x, x * alpha),
    "Less": _binary("lt"),
    "LessOrEqual": _binary("le"),
    "Max": _variadic("maximum"),
    "Mean": lambda *parts: _variadic("add")(*parts) / len(parts),
    "Min": _variadic("minimum"),
    "Mish": lambda x: ops.activation("mish", floats(x, "Mish")),
    "Mod": mod,
    "Not": inverted,
    "PRelu": lambda x, slope: where(x > 0, x, x * slope),
    "Pow": pow,
    "Reciprocal": lambda x: 1 / x,
    "Round": rounded,
    "Selu": selu,
    "Sign": lambda x: where(apply("ne", x, x), x, signs(x)),
    "Softplus": smooth_relu,
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "Sum": _variadic("add"),
    "Swish": lambda x, *, alpha=1.0: x * apply("sigmoid", x * alpha),
    "ThresholdedRelu": lambda x, *, alpha=1.0: where(x > alpha, x, 0),
    "Where": where,
}
