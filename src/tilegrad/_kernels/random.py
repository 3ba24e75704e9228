"""Counter-based random numbers: Philox 2x32 with ten rounds (Salmon et al., 2011).

The counter follows from an element's position and the number of the draw, so a value depends on
neither the device nor the layout, and a backward pass can draw a mask again instead of keeping it.
"""

import math
from collections.abc import Sequence

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._graph.ops.random import KEY_STEP, MATRIX_STEP, MULTIPLIER, ROUNDS
from tilegrad._lang import maths


def _word(value: tl.Value) -> tl.Value:
    return value.to(tl.Type.U32)


def philox(key: tl.Value, position: tl.Value, draw: tl.Value) -> tuple[tl.Value, tl.Value]:
    key, left, right = map(_word, (key, position, draw))
    for _ in range(ROUNDS):
        left, right = tl.compute("multiply_high", left, MULTIPLIER) ^ key ^ right, left * MULTIPLIER
        key += KEY_STEP
    return left, right


def _unit(word: tl.Value) -> tl.Value:
    return (word >> 8).to(tl.Type.I32).to(tl.Type.F32) * 2**-24


def _position(at: Sequence[tl.Index], shape: ops.Shape) -> tl.Value:
    return tl.dot(at, ops.dense_strides(shape, range(len(shape)))).value()


def sample(node: Node, at: Sequence[tl.Index], key: tl.Value, draw: tl.Value) -> tl.Value:
    """Uniform in [0, 1), or standard normal by Box and Muller's method."""
    assert isinstance(node.op, ops.Random)
    if node.op.kind == "scores":
        stream = _word(key) + _word(_position(at[:-2], node.shape[:-2])) * MATRIX_STEP
        return _for_score(stream, at[-2], at[-1], draw)
    first, second = philox(key, _position(at, node.shape), draw)
    if node.op.kind == "uniform":
        return _unit(first)
    radius = maths.sqrt(maths.absolute(maths.log(1 - _unit(first)) * 2))
    return radius * maths.cos(_unit(second) * (2 * math.pi))


def _for_score(stream: tl.Value, row: tl.Index, column: tl.Index, draw: tl.Value) -> tl.Value:
    """(16 bits + 1/2) / 2^16, with no conversion: the bits go into the mantissa of a one."""
    down, across, share = ops.square_of(row, column)
    words = philox(stream, (_word(down.value()) << 16) + _word(across.value()), draw)
    bits = (tl.where(share < 2, *words) >> _word((share % 2 * 16).value())) & 0xFFFF
    return ((bits << 7) | 0x3F800040).bits_as(tl.Type.F32) - 1
