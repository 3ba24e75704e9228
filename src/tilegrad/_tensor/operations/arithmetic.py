"""Elementwise arithmetic and logic, and products of matrices."""

import math

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Node,
    Operand,
    cast,
    constant,
    custom_vjp,
    detach,
    expand,
    reshape,
    result_type,
    where,
    widen,
)
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.axis_orders import like_input, ordered, row_major

MOST_FACTORS = 8
"""Whole powers up to this one are products, which are faster and more exact than `pow`."""
_SAVE_THEIR_RESULT = "exp", "expm1", "relu", "sigmoid", "sqrt", "tanh"


def unary(name: str, x: Node) -> Node:
    if name == "neg":
        effects.saves_nothing()
    elif name in _SAVE_THEIR_RESULT:
        effects.saves_result(instead_of=x)
    else:
        effects.saves_operands(x)
    return apply(name, x)


def binary(name: str, a: Operand, b: Operand) -> Node:
    if name in ("add", "sub"):
        effects.saves_nothing()
    elif name == "div" and not isinstance(a, Node):  # PyTorch scales the reciprocal.
        effects.saves_operands(b, how=effects.Saved.NOT)
    else:
        effects.saves_operands(a, b)
    return apply(name, a, b)


def reflected(name: str, a: Operand, b: Operand) -> Node:
    return binary(name, b, a)


def scaled_sum(name: str, a: Node, b: Operand, alpha: Operand) -> Node:
    return binary(name, a, b * alpha)


@ordered(like_input)
def converted(x: Node, dtype: DType) -> Node:
    effects.saves_nothing()
    return cast(x, dtype)


def as_type_of(x: Node, values: Operand) -> Node:
    """Values that are to be stored in `x`."""
    return cast(values, x.dtype) if isinstance(values, Node) else constant(values, (), x.dtype)


def overwritten(x: Node, values: Operand) -> Node:
    """`values` in the shape and type of `x`, whose gradient is then zero and not missing."""
    effects.saves_nothing()
    values = expand(as_type_of(x, values), x.shape)
    return where(constant(True, (), DType.bool), values, x) if x.tracked else values


@ordered(row_major)
def masked_fill(x: Node, mask: Node, values: Operand) -> Node:
    return where(operand(mask), as_type_of(x, values), x)


def chosen(condition: Node, a: Operand, b: Operand) -> Node:
    return where(operand(condition), a, b)


def inverted(x: Node) -> Node:
    """Every bit flipped."""
    return apply("xor", x, {DType.bool: True, DType.uint8: 255}.get(x.dtype, -1))


def has_own_formula(exponent: float) -> bool:
    """Whether `power` does better than `pow` for a float base and this exponent."""
    return exponent == 0.5 or (abs(exponent) <= MOST_FACTORS and exponent % 1 == 0)


def power(base: Operand, exponent: Operand) -> Node:
    dtype = result_type(base, exponent)
    if not isinstance(exponent, Node):
        effects.saves_operands(base)
    if isinstance(base, Node) and not isinstance(exponent, Node):
        if exponent == 0.5:
            return apply("sqrt", base)
        if not dtype.is_floating_point and exponent >= 0:
            return _product(cast(base, dtype), int(exponent))
        if dtype.is_floating_point and has_own_formula(exponent):
            product = _product(widen(base), int(abs(exponent)))
            return cast(1 / product if exponent < 0 else product, dtype)
    if not isinstance(exponent, Node):
        if not dtype.is_floating_point:
            raise TypeError("an integer's exponent must be 0 or more; convert with .float()")
        return apply("pow", base, exponent)
    x = cast(base, dtype) if isinstance(base, Node) else constant(base, (), dtype)
    if not dtype.is_floating_point:
        return _integer_power(x, exponent)
    return _exact_if_whole(apply("pow", base, exponent), detach(widen(x)), detach(widen(exponent)))


def _by_squaring(x: Node, exponent: Node, bits: int) -> Node:
    """For whole exponents of so many binary digits."""
    total = constant(1, (), x.dtype)
    for _ in range(bits):
        half = apply("floordiv", exponent, 2)
        total = where(apply("ne", half * 2, exponent), total * x, total)
        x, exponent = x * x, half
    return total


def _integer_power(x: Node, exponent: Node) -> Node:
    """Beyond the exponents from 0 to 63, only those of 1 and -1 give a result other than 0."""
    exponent = cast(exponent, DType.int64)
    is_unit = apply("eq", apply("abs", x), 1)
    return where(is_unit | ((exponent >= 0) & (exponent < 64)), _by_squaring(x, exponent, 6), 0)


def _exact_if_whole(y: Node, x: Node, exponent: Node) -> Node:
    """`y`, or the product if `x` and the exponent are whole, so that it can become an integer."""
    are_whole = apply("eq", apply("floor", x), x) & apply("eq", apply("floor", exponent), exponent)
    product = cast(_by_squaring(x, exponent, 5), y.dtype)
    exact = where(are_whole & (exponent >= 0) & (exponent < 32), product, y)
    return custom_vjp(exact, [y], lambda g, *_: [g]) if y.tracked else exact


def rounded(x: Node) -> Node:
    """Halves go to the even neighbour."""
    if not x.dtype.is_floating_point:
        return x
    below = apply("floor", widen(x))
    rest, odd = widen(x) - below, apply("ne", apply("floor", below * 0.5) * 2, below)
    return cast(where((rest > 0.5) | (apply("eq", rest, 0.5) & odd), below + 1, below), x.dtype)


def floor(x: Node) -> Node:
    return apply("floor", x) if x.dtype.is_floating_point else x


def ceiling(x: Node) -> Node:
    return -apply("floor", -x) if x.dtype.is_floating_point else x


def signs(x: Node) -> Node:
    return cast(where(x > 0, 1, where(x < 0, -1, _flat(0, widen(x)))), x.dtype)


def _flat(value: int, x: Node) -> Node:
    """A constant that still depends on `x`, whose gradient is then zero and not missing."""
    return where(constant(True, (), DType.bool), value, x)


def _product(x: Node, factors: int) -> Node:
    if factors == 0:
        return _flat(1, x)
    if factors == 1:
        return x
    half = _product(x, factors // 2)
    return half * half * x if factors % 2 else half * half


def reciprocal(x: Node) -> Node:
    return 1 / x


def reciprocal_root(x: Node) -> Node:
    return 1 / apply("sqrt", x)


def logarithm(x: Node, base: int) -> Node:
    """A result within rounding of a whole number becomes it, so that powers of `base` are exact."""
    y = apply("log", widen(x)) / math.log(base)
    gap = detach(rounded(y) - y)
    rounding = 2.0 ** (-51 if y.dtype.itemsize == 8 else -23)
    y = where(apply("abs", gap) <= apply("abs", y) * rounding, y + gap, y)
    return cast(y, x.dtype) if x.dtype.is_floating_point else y


def remainder(a: Operand, b: Operand) -> Node:
    return a - apply("floordiv", a, b) * b


def lerp(start: Node, end: Node, weight: Operand) -> Node:
    """Measured from the nearer end, so that the weights 0 and 1 give the ends exactly."""
    gap = operand(end) - start
    near, far = start + gap * weight, end - gap * (1 - weight)
    if isinstance(weight, Node):
        return where(weight < 0.5, near, far)
    return near if weight < 0.5 else far


def is_nan(x: Node) -> Node:
    return apply("ne", x, x)


def is_infinite(x: Node) -> Node:
    return apply("eq", apply("abs", widen(x)), math.inf)


def is_finite(x: Node) -> Node:
    return apply("abs", widen(x)) < math.inf


def matmul(a: Node, b: Node, rank: int | None = None) -> Node:
    """With `rank`, both must have so many dimensions, and neither is broadcast."""
    b = operand(b)
    if rank and (a.rank != rank or b.rank != rank or a.shape[:-2] != b.shape[:-2]):
        raise ValueError(
            f"this product takes two tensors of {rank} dimensions and does not broadcast "
            f"{list(a.shape)} and {list(b.shape)}; use matmul"
        )
    if rank or b.rank <= a.rank <= 2:
        effects.saves_factors(a, b)
    return ops.matmul(a, b, effects.precision())


def outer(a: Node, b: Node) -> Node:
    if a.rank != 1 or operand(b).rank != 1:
        raise ValueError(f"outer takes two vectors, not {list(a.shape)} and {list(b.shape)}")
    return reshape(a, (a.size, 1)) * b
