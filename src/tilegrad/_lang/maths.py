"""Elementary functions of float32 from plain arithmetic: the same on every device.

Each reduces its argument to a short interval and sums a series there, to a few units in the last
place. Results below 2^-126 may become zero. float64 takes the device's own library.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from tilegrad._lang.control import when
from tilegrad._lang.ir import Type
from tilegrad._lang.values import (
    Operand,
    Value,
    Variable,
    building,
    compute,
    fma,
    literal,
    memoize,
    pack,
    where,
)

Function = Callable[..., Value]
_LN2_HEAD = 22713 / 32768  # So few bits that its products with exponents are exact.
_LN2_TAIL = math.log(2) - _LN2_HEAD


def _exact_fma(a: Operand, b: Operand, c: Operand) -> Value:
    """For a sum that cancels. Hardware without a fused instruction rounds a plain fma's product."""
    return compute("fma", a, b, c, detail="exact")


def _rough_quotient(a: Operand, b: Operand) -> Value:
    """a / b, which may be a few units off in the last place where that is faster."""
    return compute("div", a, b, detail="rough")


def _or_library(name: str) -> Callable[[Function], Function]:
    """For float64, C's function `name` takes the place of the one decorated."""

    def decorate(series: Function) -> Function:
        @functools.wraps(series)
        def either(*operands: Value) -> Value:
            if operands[0].type is not Type.F64:
                return series(*operands)
            lanes = range(max(each.lanes for each in operands))
            return pack([compute("library", *(x[n] for x in operands), detail=name) for n in lanes])

        return either

    return decorate


def absolute(x: Value) -> Value:
    return compute("abs", x) if x.type.is_float else where(x < 0, -x, x)


def floor(x: Value) -> Value:
    return compute("floor", x) if x.type.is_float else x


def sqrt(x: Value) -> Value:
    return compute("sqrt", x)


def is_nan(x: Value) -> Value:
    return x.differs(x)


def maximum(a: Value, b: Operand) -> Value:
    """NaN wins, as in PyTorch."""
    if a.type is Type.F32:
        return compute("maximum", a, b)
    if a.type is Type.F64:
        return where((a > b) | is_nan(a), a, b)
    return a | b if a.type is Type.BOOL else where(a > b, a, b)


def minimum(a: Value, b: Operand) -> Value:
    if a.type.is_float:
        return -maximum(-a, -b)
    return a & b if a.type is Type.BOOL else where(a < b, a, b)


def clamp(x: Value, low: float, high: float) -> Value:
    return where(x < low, low, where(x > high, high, x))


def floor_divide(a: Value, b: Value) -> Value:
    """Integers give 0 where the hardware would trap: for a divisor of zero."""
    if a.type.is_float:
        quotient = floor(a / b)
        left = where(quotient.equals(0), a, _exact_fma(-quotient, b, a))
        result = where(left * b < 0, quotient - 1, quotient)  # Rounding may have lifted a / b.
        return where(absolute(a).equals(math.inf) & b.differs(0), math.nan, result)
    risky = b.equals(0) | b.equals(-1)
    quotient = compute("div", a, where(risky, 1, b))
    left = a - quotient * b
    return where(risky, a * b, where(left.differs(0) & ((left ^ b) < 0), quotient - 1, quotient))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = literal(coefficients[-1], Type.F32)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _expm1_near_zero(x: Value) -> Value:
    return fma(x * x, _polynomial(x, [1 / math.factorial(n) for n in range(2, 8)]), x)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bits_as(Type.F32)


def _exp_from_parts(twos: Value, rest: Value) -> Value:
    """2^twos * e^rest, for a whole `twos` and a `rest` near zero."""
    whole = twos.to(Type.I32)
    half = whole >> 1  # Scaling in two steps reaches both infinity and zero.
    return (_expm1_near_zero(rest) + 1) * _power_of_two(half) * _power_of_two(whole - half)


@_or_library("exp")
def exp(x: Value) -> Value:
    bounded = where(x > -104, where(x < 89, x, 89), -104)
    twos = floor(fma(bounded, 1 / math.log(2), 0.5))
    rest = fma(twos, -_LN2_TAIL, fma(twos, -_LN2_HEAD, bounded))
    return where(is_nan(x), x, _exp_from_parts(twos, rest))


def exp2(x: Value) -> Value:
    """A GPU has an instruction for it. A CPU, whose groups have one thread, sums a series."""
    if building.get().kernel.threads > 1:
        return compute("exp2", x)
    bounded = where(x < -127, -127, where(x > 128, 128, x))
    shifted = bounded + (1.5 * 2**23 + 127)  # Its low bits are now the nearest power's exponent.
    rest = bounded - (shifted - (1.5 * 2**23 + 127))
    series = _polynomial(rest, [math.log(2) ** n / math.factorial(n) for n in range(7)])
    return series * (shifted.bits_as(Type.I32) << 23).bits_as(Type.F32)


def rough_exp(x: Value) -> Value:
    """Its error grows with |x|, since the product is rounded. It overflows from 88.4 on."""
    return exp2(x * math.log2(math.e))


def rough_reciprocal(x: Value) -> Value:
    return compute("div", 1, x, detail="fast")


def rough_sigmoid(x: Value) -> Value:
    return rough_reciprocal(exp2(x * -math.log2(math.e)) + 1)


@_or_library("expm1")
def expm1(x: Value) -> Value:
    return where(absolute(x) < 0.35, _expm1_near_zero(x), exp(x) - 1)


def _log_in_parts(x: Value) -> tuple[Value, Value]:
    """(e, log m), where x = m * 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    bits = x.bits_as(Type.I32)
    exponent = (bits - 0x3F3504F3) >> 23  # The bits of sqrt(1/2).
    mantissa = (bits - exponent * (1 << 23)).bits_as(Type.F32)
    ratio = _rough_quotient(mantissa - 1, mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)])
    return exponent.to(Type.F32), series


@_or_library("log")
def log(x: Value) -> Value:
    twos, series = _log_in_parts(x)
    result = fma(twos, _LN2_HEAD, fma(twos, _LN2_TAIL, series))
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


@_or_library("log1p")
def log1p(x: Value) -> Value:
    rounded = x + 1
    corrected = log(rounded) * (x / (rounded - 1))
    return where(rounded.equals(1) | x.equals(math.inf), x, corrected)


def sigmoid(x: Value) -> Value:
    return 1 / (exp(-x) + 1)


@_or_library("tanh")
def tanh(x: Value) -> Value:
    growth = expm1(clamp(x, -10, 10) * 2)
    return growth / (growth + 2)


@_or_library("erf")
def erf(x: Value) -> Value:
    """Its series below 1, and beyond it formula 7.1.26 of Abramowitz and Stegun."""
    terms = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(11)
    ]
    size = absolute(x)
    t = _rough_quotient(1, fma(size, 0.3275911, 1))
    tail = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = 1 - tail * exp(-(x * x))
    return where(size < 1, x * _polynomial(x * x, terms), where(x < 0, -far, far))


_TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB >> 26
"""2 / pi, with 198 binary places: 94 more than the largest float32 has zeros."""


def _quarters_of_large(x: Value) -> tuple[Value, Value]:
    """(n mod 4, x - n pi / 2) for |x| >= 2^22, by Payne and Hanek's method.

    x is a whole mantissa times a power of two. Only 96 bits of 2 / pi matter to their product:
    earlier ones add whole turns, and later ones too little.
    """
    bits = x.bits_as(Type.U32)
    mantissa, shift = (bits & 0x7FFFFF) | 0x800000, 254 - ((bits >> 23) & 255)
    first, within = (shift >> 5) & 3, shift & 31

    def word(number: int) -> Value:
        found = literal(_TWO_OVER_PI >> 32 * number & 0xFFFFFFFF, Type.U32)
        for skipped in 1, 2, 3:
            later = _TWO_OVER_PI >> 32 * (number + skipped) & 0xFFFFFFFF
            found = where(first.equals(skipped), later, found)
        return found

    low, middle, high = ((word(n) >> within) | (word(n + 1) << 31 - within << 1) for n in range(3))
    wide = mantissa.to(Type.I64)
    places = wide * middle.to(Type.I64) + ((wide * low.to(Type.I64)) >> 32)
    top = mantissa * high + (places >> 32).to(Type.U32)
    quarters = (top + (1 << 29)) >> 30
    fraction = (top - (quarters << 30)).to(Type.I32).to(Type.I64) * 2**32 + (places & 0xFFFFFFFF)
    rest = fma(x, 0, fraction.to(Type.F32) * (math.pi * 2**-63))  # Infinity gives NaN.
    return where(x < 0, 4 - quarters, quarters).to(Type.I32), where(x < 0, -rest, rest)


def _quarters(x: Value) -> tuple[Value, Value]:
    """(n, x - n pi / 2), for the nearest whole n."""
    large = absolute(x) > 2**22
    whole = floor(fma(where(large | is_nan(x), 0, x), 2 / math.pi, 0.5))
    rest, remaining = x, math.pi / 2
    for bits in 23, 46:
        part = round(remaining * 2**bits) / 2**bits
        rest, remaining = _exact_fma(whole, -part, rest), remaining - part
    found = Variable(whole.to(Type.I32), "quarters"), Variable(rest, "rest")
    with when(functools.reduce(operator.or_, (large[n] for n in range(x.lanes)))):
        for variable, value in zip(found, _quarters_of_large(x), strict=True):
            variable.set(where(large, value, variable.get()))
    return found[0].get(), found[1].get()


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2)"""
    quarters, rest = memoize(("quarters", x), lambda: _quarters(x))
    square = rest * rest
    odd = rest * _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])
    even = _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    quadrant = quarters + quarter_turns
    result = where((quadrant & 1).equals(0), odd, even)
    return where((quadrant & 2).equals(0), result, -result)


@_or_library("sin")
def sin(x: Value) -> Value:
    return _sine(x, 0)


@_or_library("cos")
def cos(x: Value) -> Value:
    return _sine(x, 1)


def _positive_power(base: Value, exponent: Value) -> Value:
    """The base's powers of two stay out of the logarithm, whose error would be magnified."""
    rough = exponent * log(base)
    in_range, (twos, series) = absolute(rough) < 100, _log_in_parts(base)
    whole = floor(fma(where(in_range, rough, 0), 1 / math.log(2), 0.5))
    rest = fma(exponent, series, _exact_fma(exponent, twos, -whole) * math.log(2))
    return where(in_range, _exp_from_parts(whole, rest), exp(rough))


@_or_library("pow")
def power(base: Value, exponent: Value) -> Value:
    trivial = exponent.equals(0) | absolute(base).equals(1)
    size = where(trivial, 1, _positive_power(absolute(base), exponent))
    whole = floor(exponent).equals(exponent)
    flips = whole & floor(exponent * 0.5).differs(exponent * 0.5) & (base.bits_as(Type.I32) < 0)
    return where(~whole & (base < 0) & (base > -math.inf), math.nan, where(flips, -size, size))
