"""Arithmetic operators, products of matrices, and bounds."""

from typing import TYPE_CHECKING

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, cast, constant, reshape, result_type, where, widen
from tilegrad._graph.ops import apply, clamped
from tilegrad._runtime import effects
from tilegrad._tensor.core import Core, Other, read, result

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor

MOST_FACTORS = 8
"""Whole powers up to this one are products, which are faster and more exact than `pow`."""


def inverted(x: Node) -> Node:
    """Every bit flipped."""
    return apply("xor", x, {DType.bool: True, DType.uint8: 255}.get(x.dtype, -1))


def power(base: Operand, exponent: Operand) -> Node:
    dtype = result_type(base, exponent)
    if isinstance(base, Node) and not isinstance(exponent, Node):
        if exponent == 0.5:
            return apply("sqrt", base)
        if not dtype.is_floating_point and exponent >= 0:
            return _product(cast(base, dtype), int(exponent))
        if dtype.is_floating_point and abs(exponent) <= MOST_FACTORS and exponent % 1 == 0:
            product = _product(widen(base), int(abs(exponent)))
            return cast(1 / product if exponent < 0 else product, dtype)
    if not dtype.is_floating_point:
        raise TypeError("an integer's exponent must be a number from 0 up; convert with .float()")
    return apply("pow", base, exponent)


def rounded(x: Node) -> Node:
    """Halves go to the even neighbour."""
    if not x.dtype.is_floating_point:
        return x
    below = apply("floor", widen(x))
    rest, odd = widen(x) - below, apply("ne", apply("floor", below * 0.5) * 2, below)
    return cast(where((rest > 0.5) | (apply("eq", rest, 0.5) & odd), below + 1, below), x.dtype)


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


def remainder(a: Operand, b: Operand) -> Node:
    return a - apply("floordiv", a, b) * b


def between(start: Node, end: Node, weight: Operand) -> Node:
    """Measured from the nearer end, so that the weights 0 and 1 give the ends exactly."""
    near, far = start + (end - start) * weight, end - (end - start) * (1 - weight)
    if isinstance(weight, Node):
        return where(weight < 0.5, near, far)
    return near if weight < 0.5 else far


def _scaled(x: Operand, alpha: float) -> Operand:
    return x if alpha == 1 else x * alpha


class Arithmetic(Core):
    def add(self, other: Other, *, alpha: float = 1) -> "Tensor":
        return result(self._read() + _scaled(self._operand(other), alpha), self, other)

    def sub(self, other: Other, *, alpha: float = 1) -> "Tensor":
        return result(self._read() - _scaled(self._operand(other), alpha), self, other)

    def mul(self, other: Other) -> "Tensor":
        return self._binary("mul", other)

    def div(self, other: Other, *, rounding_mode: str | None = None) -> "Tensor":
        if rounding_mode not in (None, "floor"):
            raise ValueError(f"rounding_mode must be None or 'floor', not {rounding_mode!r}")
        return self._binary("floordiv" if rounding_mode else "div", other)

    def pow(self, exponent: Other) -> "Tensor":
        return result(power(self._read(), self._operand(exponent)), self, exponent)

    def matmul(self, other: "Tensor") -> "Tensor":
        return result(ops.matmul(self._read(), read(other), effects.precision()), self, other)

    def mm(self, mat2: "Tensor") -> "Tensor":
        return self._matmul_of_rank(2, mat2)

    def bmm(self, mat2: "Tensor") -> "Tensor":
        return self._matmul_of_rank(3, mat2)

    def _matmul_of_rank(self, rank: int, other: "Tensor") -> "Tensor":
        if self.ndim != rank or other.ndim != rank or self.shape[:-2] != other.shape[:-2]:
            raise ValueError(
                f"this product takes two tensors of {rank} dimensions and does not broadcast "
                f"{list(self.shape)} and {list(other.shape)}; use matmul"
            )
        return self.matmul(other)

    def outer(self, vec2: "Tensor") -> "Tensor":
        a, b = self._read(), read(vec2)
        if a.rank != 1 or b.rank != 1:
            raise ValueError(f"outer takes two vectors, not {list(a.shape)} and {list(b.shape)}")
        return result(reshape(a, (a.size, 1)) * b, self, vec2)

    def lerp(self, end: "Tensor", weight: Other) -> "Tensor":
        return result(between(self._read(), read(end), self._operand(weight)), self, end, weight)

    def neg(self) -> "Tensor":
        return self._unary("neg")

    def abs(self) -> "Tensor":
        return self._unary("abs")

    def clamp(self, min: "Other | None" = None, max: "Other | None" = None) -> "Tensor":
        low, high = (None if each is None else self._operand(each) for each in (min, max))
        return result(clamped(self._read(), low, high), self, min, max)

    clip = clamp

    def clamp_min(self, min: Other) -> "Tensor":
        return self.clamp(min=min)

    def clamp_max(self, max: Other) -> "Tensor":
        return self.clamp(max=max)

    def maximum(self, other: "Tensor") -> "Tensor":
        return self._binary("maximum", other)

    def minimum(self, other: "Tensor") -> "Tensor":
        return self._binary("minimum", other)

    def __rsub__(self, other: Other) -> "Tensor":
        return self._reflected("sub", other)

    def __rtruediv__(self, other: Other) -> "Tensor":
        return self._reflected("div", other)

    def __floordiv__(self, other: Other) -> "Tensor":
        return self._binary("floordiv", other)

    def __rfloordiv__(self, other: Other) -> "Tensor":
        return self._reflected("floordiv", other)

    def __mod__(self, other: Other) -> "Tensor":
        return result(remainder(self._read(), self._operand(other)), self, other)

    def __rmod__(self, other: Other) -> "Tensor":
        return result(remainder(self._operand(other), self._read()), self, other)

    def __rpow__(self, base: Other) -> "Tensor":
        return result(power(self._operand(base), self._read()), self, base)

    def __pos__(self) -> "Tensor":
        return self._view(self._read())

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__ = sub
    __truediv__ = div
    __pow__ = pow
    __matmul__ = matmul
    __neg__ = neg
    __abs__ = abs
    __array_priority__ = 1000  # NumPy's operators then leave `array * tensor` to ours.
