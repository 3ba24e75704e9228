"""IEEE half precision from integer arithmetic, since many devices have no instruction for it."""

from tilegrad._lang.ir import Type
from tilegrad._lang.values import Value, compute, where

_REBIAS = 127 - 15 << 23
_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F800000, 0x7C00, 0x7E00


def from_bits(bits: Value) -> Value:
    """The float32 that the low 16 bits of an int32 stand for."""
    shifted, exponent = (bits & 0x7FFF) << 13, bits & _HALF_INFINITY
    size = where(exponent.equals(_HALF_INFINITY), shifted | _INFINITY, shifted + _REBIAS)
    subnormal = (bits & 0x3FF).to(Type.F32) * 2**-24
    value = where(exponent.equals(0), subnormal, size.bits_as(Type.F32))
    return where(bits > 0x7FFF, -value, value)


def to_bits(x: Value) -> Value:
    """The bits of the nearest half, with ties to even."""
    bits, size = x.bits_as(Type.I32), compute("abs", x)
    own = size.bits_as(Type.I32)
    normal = (own + (0xFFF - _REBIAS) + ((own >> 13) & 1)) >> 13
    subnormal = (size + 0.5).bits_as(Type.I32) - 0x3F000000  # The sum does the rounding.
    finite = where(size < 2**-14, subnormal, normal)
    result = where(x.differs(x), _HALF_NAN, where(size < 65520, finite, _HALF_INFINITY))
    return result | ((bits >> 16) & 0x8000)


def round_to_float16(x: Value) -> Value:
    """The nearest half, still as a float32."""
    return from_bits(to_bits(x))
