"""Values, whose operators append statements to the kernel being built.

The builder keeps program order. It folds constants, and reuses a pure result that is in scope.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, Union

from tilegrad._graph.dtypes import HALVES, DType
from tilegrad._lang import ir
from tilegrad._lang.ir import Type

T = TypeVar("T")
Operand = Union["Value", float]
Condition = Union["Value", bool]


class Builder:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.block = kernel.body
        self.local_end = 0
        self.unrounded: dict[tuple[Value, DType], Value] = {}
        self.known: dict[Hashable, Any] = {}
        self.literals: dict[Hashable, Value] = {}

    @contextmanager
    def inside(self, block: list[ir.Statement]) -> Iterator[None]:
        """Append to `block` for a while, then forget what was computed there."""
        outer, count = self.block, len(self.known)
        self.block = block
        yield
        self.block = outer
        while len(self.known) > count:
            self.known.popitem()


building: ContextVar[Builder] = ContextVar("building")


def emit(statement: ir.Statement) -> None:
    building.get().block.append(statement)


def memoize(key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, unless its result for `key` is still in scope."""
    known = building.get().known
    if key not in known:
        known[key] = make()
    result: T = known[key]
    return result


def memoized() -> dict[Hashable, Any]:
    """What `memoize` holds. An entry is forgotten at the end of the block that added it."""
    return building.get().known


def _binary(op: str, *, swap: bool = False) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        return compute(op, other, self) if swap else compute(op, self, other)

    return method


class Value(ir.Register):
    """Operands of one type combine lane by lane; a scalar joins every lane."""

    __slots__ = ()

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    equals, differs = _binary("eq"), _binary("ne")

    def __neg__(self) -> "Value":
        return compute("neg", self)

    def __invert__(self) -> "Value":
        return self ^ (True if self.type is Type.BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("a device value has no truth while the kernel is built; use when()")

    def __getitem__(self, lane: int) -> "Value":
        return self if self.lanes == 1 else shuffle([self], [lane])

    def to(self, kind: Type) -> "Value":
        """The same number in another type. Floats truncate towards zero."""
        if kind is self.type:
            return self
        if kind is Type.BOOL:
            return self.differs(0)
        if self.constant is not None and not self.type.is_float and kind is not Type.U32:
            return literal(self.constant, kind)
        return _pure("convert", kind, self.lanes, (self,))

    def bits_as(self, kind: Type) -> "Value":
        return _pure("reinterpret", kind, self.lanes, (self,))

    def spread(self, lanes: int) -> "Value":
        """A scalar in each of `lanes`."""
        return self if self.lanes == lanes else _pure("splat", self.type, lanes, (self,))


def literal(number: Operand, kind: Type) -> Value:
    if isinstance(number, Value):
        return number
    number = float(number) if kind.is_float else int(number)
    literals = building.get().literals
    key = kind, repr(number)
    if key not in literals:
        literals[key] = Value(kind, constant=number)
    return literals[key]


def _pure(
    op: str, kind: Type, lanes: int, operands: tuple[Value, ...], detail: Any = None
) -> Value:
    builder = building.get()
    key = op, kind, lanes, operands, detail
    result: Value | None = builder.known.get(key)
    if result is None:
        result = builder.known[key] = Value(kind, lanes)
        builder.block.append(ir.Compute(result, op, operands, detail))
    return result


_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1}


def compute(op: str, *given: Operand, detail: Any = None, kind: Type | None = None) -> Value:
    """The operation `op`. Python numbers take the values' type, as by default does the result."""
    result = Type.BOOL if op in _COMPARISONS else kind
    kind = next(each.type for each in given if isinstance(each, Value))
    operands = [literal(each, kind) for each in given]
    assert all(each.type is kind for each in operands), f"{op} of mixed types"
    if len(operands) == 2:
        a, b = operands
        if op in _COMPARISONS and a.constant is not None and b.constant is not None:
            return literal(_COMPARISONS[op](a.constant, b.constant), Type.BOOL)
        if kind is Type.BOOL and op in ("and", "or"):
            for fixed, other in (a, b), (b, a):
                if fixed.constant is not None:
                    return other if bool(fixed.constant) == (op == "and") else fixed
        if not kind.is_float and op in _NEUTRAL and b.constant == _NEUTRAL[op]:
            return a
    lanes = max(each.lanes for each in operands)
    spread = tuple(each.spread(lanes) for each in operands)
    return _pure(op, result or kind, lanes, spread, detail)


def settled(condition: Condition) -> Condition:
    """`condition` as a Python bool, if it is known already."""
    if isinstance(condition, Value) and condition.constant is not None:
        return bool(condition.constant)
    return condition


def where(condition: Condition, chosen: Operand, otherwise: Operand) -> Value:
    kind = next((each.type for each in (chosen, otherwise) if isinstance(each, Value)), Type.F32)
    a, b = literal(chosen, kind), literal(otherwise, kind)
    condition = settled(condition)
    if isinstance(condition, bool):
        return a if condition else b
    lanes = max(condition.lanes, a.lanes, b.lanes)
    result = _pure("select", kind, lanes, (condition, a.spread(lanes), b.spread(lanes)))
    unrounded = building.get().unrounded
    for half in HALVES if kind is Type.F32 else ():
        if all(each.constant == 0 or (each, half) in unrounded for each in (a, b)):
            unrounded[result, half] = result
    return result


def all_of(*conditions: Condition) -> Condition:
    result: Condition = True
    for each in map(settled, conditions):
        if each is False:
            return False
        if each is not True:
            result = each if result is True else result & each
    return result


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c. No other product and sum are ever fused, so results do not vary by kernel."""
    return compute("fma", a, b, c)


def round_to(half: DType, x: Value) -> Value:
    """The nearest 16-bit float, still as a float32. Nothing is rounded twice, even by a store."""
    unrounded = building.get().unrounded
    if (x, half) in unrounded:
        return x
    result = compute(half.value, x)
    unrounded[result, half] = x
    return result


def pack(scalars: Sequence[Value]) -> Value:
    """The vector of `scalars`."""
    if len(scalars) == 1:
        return scalars[0]
    return _pure("pack", scalars[0].type, len(scalars), tuple(scalars))


def shuffle(sources: Sequence[Value], lanes: Sequence[int]) -> Value:
    """The given `lanes` of one vector, or of two equally long ones laid end to end."""
    return _pure("shuffle", sources[0].type, len(lanes), tuple(sources), tuple(lanes))


class Variable:
    """A register that can be assigned again."""

    def __init__(self, initial: Value, name: str) -> None:
        self.register = Value(initial.type, initial.lanes, name)
        emit(ir.Assign(self.register, initial, declares=True))

    def get(self) -> Value:
        result = Value(self.register.type, self.register.lanes)
        emit(ir.Compute(result, "read", (self.register,)))
        return result

    def set(self, value: Value) -> None:
        emit(ir.Assign(self.register, value.spread(self.register.lanes), declares=False))


def zeros(lanes: int, name: str, kind: Type = Type.F32) -> Variable:
    return Variable(literal(0, kind).spread(lanes), name)
