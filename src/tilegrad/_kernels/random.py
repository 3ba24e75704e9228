"""Counter-based random numbers: Philox 2x32 with ten rounds (Salmon et al., 2011).

The counter is (element's row-major position, number of the draw), so a value depends on neither
the device nor the layout, and a backward pass can draw a mask again instead of keeping it.
"""

import math

from tilegrad import _lang as tl
from tilegrad._graph.ops.random import KEY_STEP, MULTIPLIER, ROUNDS
from tilegrad._lang import maths


def philox(key: tl.Value, position: tl.Value, draw: tl.Value) -> tuple[tl.Value, tl.Value]:
    key, left, right = (each.to(tl.Type.U32) for each in (key, position, draw))
    for _ in range(ROUNDS):
        left, right = tl.compute("multiply_high", left, MULTIPLIER) ^ key ^ right, left * MULTIPLIER
        key += KEY_STEP
    return left, right


def _unit(word: tl.Value) -> tl.Value:
    return (word >> 8).to(tl.Type.I32).to(tl.Type.F32) * 2**-24


def sample(key: tl.Value, position: tl.Value, draw: tl.Value, *, normal: bool) -> tl.Value:
    """Uniform in [0, 1), or standard normal by Box and Muller's method."""
    first, second = philox(key, position, draw)
    if not normal:
        return _unit(first)
    radius = maths.sqrt(maths.absolute(maths.log(1 - _unit(first)) * 2))
    return radius * maths.cos(_unit(second) * (2 * math.pi))
