"""Shifts and flips on the device, as one gather with indices from each sample's random numbers."""

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape, where
from tilegrad._graph.ops import apply
from tilegrad.data._sampler import DRAW_RANGE, DRAWS

SHIFT_DIVISOR = 8
"""An image moves by up to an eighth of its size: 4 pixels of 32."""


def shift_and_flip(pixels: Node, rows: Node, picks: Node, *, shift: bool, flip: bool) -> Node:
    """These `rows` of the images, shifted with mirrored borders, and half of them flipped."""
    count, height, width, channels = pixels.shape
    each = rows.size, 1, 1
    down, across, coin = (
        cast(reshape(ops.narrow(picks, 1, 1 + draw, 1), each), DType.float32) * (1 / DRAW_RANGE)
        for draw in range(DRAWS)
    )
    y, x = ops.iota((height, 1), 0), ops.iota((width,), 0)
    if shift:
        y, x = _shifted(y, height, down), _shifted(x, width, across)
    if flip:
        x = where(coin < 0.5, width - 1 - x, x)
    table = reshape(pixels, (count * height * width, channels))
    return ops.take(table, (reshape(rows, each) * height + y) * width + x)


def _shifted(position: Node, size: int, uniform: Node) -> Node:
    reach = size // SHIFT_DIVISOR
    place = apply("abs", position + (cast(uniform * (2 * reach + 1), DType.int32) - reach))
    return apply("minimum", place, 2 * (size - 1) - place)
