"""Elementary functions and rounding, element by element."""

import math
from typing import TYPE_CHECKING

from tilegrad._graph.node import Node, cast, detach, where, widen
from tilegrad._graph.ops import apply
from tilegrad._tensor.arithmetic import power, rounded, signs
from tilegrad._tensor.core import Core, result

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor


def _logarithm(x: Node, base: int) -> Node:
    """A result within rounding of a whole number becomes it, so that powers of `base` are exact."""
    y = apply("log", widen(x)) / math.log(base)
    gap = detach(rounded(y) - y)
    y = where(apply("abs", gap) <= apply("abs", y) * 2**-23, y + gap, y)
    return cast(y, x.dtype) if x.dtype.is_floating_point else y


class Elementary(Core):
    def exp(self) -> "Tensor":
        return self._unary("exp")

    def expm1(self) -> "Tensor":
        return self._unary("expm1")

    def log(self) -> "Tensor":
        return self._unary("log")

    def log1p(self) -> "Tensor":
        return self._unary("log1p")

    def sqrt(self) -> "Tensor":
        return self._unary("sqrt")

    def rsqrt(self) -> "Tensor":
        return result(1 / apply("sqrt", self._read()), self)

    def square(self) -> "Tensor":
        return result(power(self._read(), 2), self)

    def sin(self) -> "Tensor":
        return self._unary("sin")

    def cos(self) -> "Tensor":
        return self._unary("cos")

    def erf(self) -> "Tensor":
        return self._unary("erf")

    def tanh(self) -> "Tensor":
        return self._unary("tanh")

    def sigmoid(self) -> "Tensor":
        return self._unary("sigmoid")

    def relu(self) -> "Tensor":
        return self._unary("relu")

    def floor(self) -> "Tensor":
        x = self._read()
        return result(apply("floor", x) if self.is_floating_point() else x, self)

    def ceil(self) -> "Tensor":
        x = self._read()
        return result(-apply("floor", -x) if self.is_floating_point() else x, self)

    def round(self) -> "Tensor":
        return result(rounded(self._read()), self)

    def sign(self) -> "Tensor":
        return result(signs(self._read()), self)

    def reciprocal(self) -> "Tensor":
        return result(1 / self._read(), self)

    def log2(self) -> "Tensor":
        return result(_logarithm(self._read(), 2), self)

    def log10(self) -> "Tensor":
        return result(_logarithm(self._read(), 10), self)
