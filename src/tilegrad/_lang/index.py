"""Indices: integer expressions that know their range, and simplify as they are built.

An index is a constant plus multiples of atoms. An atom is a run-time value, the number of a
vector's lane, or a digit `x // divisor % modulus` of another index. Ranges remove most divisions
and bounds checks, and the coefficient of the lane tells a contiguous access from a gather.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Union

from tilegrad._lang import values
from tilegrad._lang.ir import Type
from tilegrad._lang.values import Condition, Value

Integer = Union["Index", int]


class Atom:
    """Lies between zero and `high`."""

    __slots__ = ("hash", "high", "key", "lanes")

    def __init__(self, key: tuple[Any, ...], high: int, lanes: int) -> None:
        self.key, self.hash, self.high, self.lanes = key, hash(key), high, lanes

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key


class Symbol(Atom):
    __slots__ = ("value",)

    def __init__(self, value: Value, high: int) -> None:
        super().__init__((0, value.serial), high, value.lanes)
        self.value = value


class Digit(Atom):
    """`index // divisor % modulus`, of an index that is never negative. Modulus 0 is none."""

    __slots__ = ("divisor", "index", "modulus")

    def __init__(self, index: "Index", divisor: int, modulus: int) -> None:
        high = modulus - 1 if modulus else index.high // divisor
        super().__init__((1, index.key, divisor, modulus), high, index.lanes)
        self.index, self.divisor, self.modulus = index, divisor, modulus


class Lane(Atom):
    __slots__ = ()

    def __init__(self, lanes: int) -> None:
        super().__init__((2, lanes), lanes - 1, lanes)


class Index:
    """Division rounds down. Comparisons give a Python bool when the ranges decide them."""

    __slots__ = ("constant", "high", "key", "lanes", "low", "terms")

    def __init__(self, constant: int = 0, terms: Iterable[tuple[Atom, int]] = ()) -> None:
        ordered = sorted([(atom.key, factor, atom) for atom, factor in terms if factor])
        self.terms = {atom: factor for _, factor, atom in ordered}
        self.constant = low = high = constant
        lanes = 1
        for _, factor, atom in ordered:
            if factor > 0:
                high += factor * atom.high
            else:
                low += factor * atom.high
            if atom.lanes > 1:
                lanes = atom.lanes
        self.low, self.high, self.lanes = low, high, lanes
        self.key = constant, tuple([term[:2] for term in ordered])

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __add__(self, other: Integer) -> "Index":
        if isinstance(other, int):
            return Index(self.constant + other, self.terms.items()) if other else self
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Index(self.constant + other.constant, terms.items())

    def __mul__(self, factor: int) -> "Index":
        if factor == 1:
            return self
        return Index(self.constant * factor, ((a, f * factor) for a, f in self.terms.items()))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Integer) -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        if divisor == 1:
            return self, ZERO
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole, rest
        # A low part that cannot carry stays out of the division: this is what frees the lane.
        for unit in sorted({math.gcd(divisor, f) for f in rest.terms.values()} - {1}, reverse=True):
            upper, lower = rest._split(unit)
            if lower.high < unit:
                quotient, remainder = divmod(upper, divisor // unit)
                return whole + quotient, remainder * unit + lower
        source, below, modulus = rest, 1, 0
        atom, factor = next(iter(rest.terms.items()))
        alone = len(rest.terms) == 1 and factor == 1 and not rest.constant
        if alone and isinstance(atom, Digit) and atom.modulus % divisor == 0:
            source, below, modulus = atom.index, atom.divisor, atom.modulus
        quotient = _digit(source, below * divisor, modulus // divisor)
        return whole + quotient, _digit(source, below, divisor)

    def _split(self, unit: int) -> tuple["Index", "Index"]:
        """(whole, rest) with self = whole * unit + rest, and rest's least value in [0, unit)."""
        rest = Index(self.constant, ((a, f) for a, f in self.terms.items() if f % unit))
        carry = rest.low // unit
        whole = Index(carry, ((a, f // unit) for a, f in self.terms.items() if f % unit == 0))
        return whole, rest - carry * unit

    def __lt__(self, bound: Integer) -> Condition:
        if isinstance(bound, Index):
            return self - bound < 0
        if self.high < bound or self.low >= bound:
            return self.high < bound
        if self.lanes > 1 and (vectors := (self - bound) // self.lanes).lanes == 1:
            return vectors < 0
        return (self - self.constant).value() < bound - self.constant

    def __ge__(self, bound: Integer) -> Condition:
        below = self < bound
        return not below if isinstance(below, bool) else ~below

    def within(self, size: int) -> Condition:
        return values.all_of(self >= 0, self < size)

    def equals(self, number: int) -> Condition:
        if self.low == self.high or not self.low <= number <= self.high:
            return self.low == number == self.high
        return self.value().equals(number)

    @property
    def alignment(self) -> int:
        """A power of two that divides every value."""
        return math.gcd(1 << 20, self.constant, *self.terms.values())

    def run_start(self) -> Union["Index", None]:
        """The first lane's value, if the lanes count up from it one by one."""
        start = self - lane(self.lanes)
        return start if start.lanes == 1 else None

    def at_lane(self, number: int) -> "Index":
        result = Index(self.constant, (term for term in self.terms.items() if term[0].lanes == 1))
        for atom, factor in self.terms.items():
            if isinstance(atom, Lane):
                result += factor * number
            elif isinstance(atom, Symbol) and atom.lanes > 1:
                result += symbol(atom.value[number], atom.high + 1) * factor
            elif isinstance(atom, Digit) and atom.lanes > 1:
                quotient = atom.index.at_lane(number) // atom.divisor
                result += (quotient % atom.modulus if atom.modulus else quotient) * factor
        return result

    def value(self) -> Value:
        """Emit the arithmetic. The constant comes last, where it can become an immediate."""
        constant = values.literal(self.constant, Type.INDEX)
        if not self.terms:
            return constant
        terms = (_atom_value(atom) * factor for atom, factor in self.terms.items())
        return values.memoize(self.key[1], lambda: functools.reduce(operator.add, terms)) + constant


ZERO = Index()


def _atom_value(atom: Atom) -> Value:
    if isinstance(atom, Symbol):
        return atom.value
    if isinstance(atom, Digit):
        result = atom.index.value()
        if atom.divisor > 1:
            result = values.compute("quotient", result, atom.divisor)
        return values.compute("remainder", result, atom.modulus) if atom.modulus else result
    return values.pack([values.literal(each, Type.INDEX) for each in range(atom.lanes)])


def _digit(index: Index, divisor: int, modulus: int) -> Index:
    if index.high // divisor < modulus:
        modulus = 0
    if divisor == 1 and not modulus:
        return index
    return ZERO if index.high < divisor else Index(0, [(Digit(index, divisor, modulus), 1)])


def as_index(number: Integer) -> Index:
    return Index(number) if isinstance(number, int) else number


def symbol(value: Value, count: int) -> Index:
    """The index for a run-time integer `value` that lies in [0, count)."""
    value = value.to(Type.INDEX)
    if value.constant is not None:
        return Index(value.constant)
    return ZERO if count == 1 else Index(0, [(Symbol(value, count - 1), 1)])


@functools.cache
def lane(lanes: int) -> Index:
    """The vector 0, 1, ... lanes - 1."""
    return ZERO if lanes == 1 else Index(0, [(Lane(lanes), 1)])


def unravel(index: Integer, shape: Sequence[int]) -> tuple[Index, ...]:
    """The coordinates of a row-major position. An index past the end overflows the first."""
    rest, coordinates = as_index(index), []
    for size in reversed(shape[1:]):
        rest, coordinate = divmod(rest, size)
        coordinates.append(coordinate)
    return (rest, *reversed(coordinates)) if shape else ()


def dot(coordinates: Iterable[Integer], strides: Iterable[int]) -> Index:
    """The sum of coordinates times strides, with neighbouring digits joined up again."""
    result = ZERO
    for coordinate, stride in zip(coordinates, strides, strict=True):
        result += coordinate * stride
    while (joined := _join_digits(result)) is not None:
        result = joined
    return result


def _join_digits(index: Index) -> Index | None:
    digits = [(atom, factor) for atom, factor in index.terms.items() if isinstance(atom, Digit)]
    for lower, factor in digits:
        for upper, upper_factor in digits:
            if (
                upper_factor == factor * lower.modulus
                and upper.divisor == lower.divisor * lower.modulus
                and upper.index == lower.index
            ):
                both = _digit(lower.index, lower.divisor, lower.modulus * upper.modulus)
                return index - Index(0, [(lower, factor), (upper, upper_factor)]) + both * factor
    return None
