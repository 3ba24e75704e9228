"""Comparisons, and the operators on truth values and bits."""

import math
from typing import TYPE_CHECKING, Any

from tilegrad._graph.node import widen
from tilegrad._graph.ops import apply
from tilegrad._tensor.arithmetic import inverted
from tilegrad._tensor.core import Core, Other, result

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor


class Logic(Core):
    def isnan(self) -> "Tensor":
        x = self._read()
        return result(apply("ne", x, x), self)

    def isinf(self) -> "Tensor":
        return result(apply("eq", apply("abs", widen(self._read())), math.inf), self)

    def isfinite(self) -> "Tensor":
        return result(apply("abs", widen(self._read())) < math.inf, self)

    def eq(self, other: Other) -> "Tensor":
        return self._binary("eq", other)

    def ne(self, other: Other) -> "Tensor":
        return self._binary("ne", other)

    def lt(self, other: Other) -> "Tensor":
        return self._binary("lt", other)

    def le(self, other: Other) -> "Tensor":
        return self._binary("le", other)

    def gt(self, other: Other) -> "Tensor":
        return self._reflected("lt", other)

    def ge(self, other: Other) -> "Tensor":
        return self._reflected("le", other)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    def __contains__(self, element: Other) -> bool:
        return bool(self.eq(element).any())

    def __hash__(self) -> int:
        return id(self)

    def logical_not(self) -> "Tensor":
        return self.eq(0)

    def logical_and(self, other: "Tensor") -> "Tensor":
        return self.ne(0) & other.ne(0)

    def logical_or(self, other: "Tensor") -> "Tensor":
        return self.ne(0) | other.ne(0)

    def __and__(self, other: Other) -> "Tensor":
        return self._binary("and", other)

    def __or__(self, other: Other) -> "Tensor":
        return self._binary("or", other)

    def __xor__(self, other: Other) -> "Tensor":
        return self._binary("xor", other)

    def __invert__(self) -> "Tensor":
        return result(inverted(self._read()), self)

    __lt__ = lt
    __le__ = le
    __gt__ = gt
    __ge__ = ge
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__
