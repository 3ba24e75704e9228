"""Makes a batch on the device from stored pictures: warped, tiled as a mosaic, and recoloured.

The host only draws a few numbers for each tile, its *view*. Places are shares of the width and
height, so that a view does not depend on the size at which a picture is stored or used.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, cast, reshape, where
from tilegrad._graph.ops import apply
from tilegrad._trace.purity import Immutable

MATRIX, COLOUR, FILL, CUT = slice(0, 6), slice(6, 9), slice(9, 12), slice(12, 14)
VIEW_SIZE = 14
"""A view holds a 2x3 matrix from a place (x, y, 1) in the result to one in the picture; a shift of
hue in turns, and factors for saturation and value; the bytes that lie around the picture; and the
point at which a mosaic's four tiles meet.
"""


def random_scales(limit: float, uniform: Array) -> Array:
    """Uniform from 1 to `limit`, and inverted half the time."""
    signed = 2 * uniform - 1
    return np.asarray((1 + np.abs(signed) * (limit - 1)) ** np.sign(signed))


@dataclass(frozen=True)
class ColourJitter(Immutable):
    """The largest shift of hue, as a share of a turn, and the largest factors."""

    hue: float = 0
    saturation: float = 1
    exposure: float = 1

    def __bool__(self) -> bool:
        return self != ColourJitter()

    def drawn(self, uniform: Array) -> Array:
        """A view's `COLOUR`, from three numbers along the last axis."""
        hue, saturation, exposure = np.moveaxis(uniform, -1, 0)
        scales = random_scales(self.saturation, saturation), random_scales(self.exposure, exposure)
        return np.stack([(2 * hue - 1) * self.hue, *scales], -1)


def _by_tile(values: Node, is_right: Node, is_below: Node) -> Node:
    """From [count, tiles] to each pixel's. Four tiles go left to right, then top to bottom."""
    count, tiles = values.shape
    each = [reshape(ops.narrow(values, 1, tile, 1), (count, 1, 1)) for tile in range(tiles)]
    if tiles == 1:
        return each[0]
    return where(is_below, where(is_right, each[3], each[2]), where(is_right, each[1], each[0]))


def _taps(share: Node, size: int) -> tuple[Node, Node, Node]:
    """The pixels on either side of a place, and the second one's weight."""
    place = ops.clamped(share * size - 0.5, 0, size - 1)
    before = cast(place, DType.int32)
    return before, apply("minimum", before + 1, size - 1), place - before


def _sampled(pixels: Node, row: Node, x: Node, y: Node) -> list[Node]:
    """Each channel, interpolated linearly."""
    _, height, width, channels = pixels.shape
    flat = reshape(pixels, (pixels.size,))
    (left, right, across), (top, bottom, down) = _taps(x, width), _taps(y, height)

    def along(line: Node, channel: int) -> Node:
        places = (((row * height + line) * width + each) * channels for each in (left, right))
        first, second = (cast(ops.take(flat, each + channel), DType.float32) for each in places)
        return first + (second - first) * across

    pairs = ((along(top, channel), along(bottom, channel)) for channel in range(channels))
    return [upper + (lower - upper) * down for upper, lower in pairs]


def _recoloured(planes: Sequence[Node], shift: Node, saturation: Node, exposure: Node) -> Node:
    """Changes the planes' HSV, and gives [count, height, width, channels]."""
    high = functools.reduce(functools.partial(apply, "maximum"), planes)
    value = apply("minimum", high * exposure, 1)
    if len(planes) == 1:
        return _with_channel(value)
    red, green, blue = planes
    chroma = high - functools.reduce(functools.partial(apply, "minimum"), planes)
    from_green = where(green >= high, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = where(red >= high, green - blue, from_green) / apply("maximum", chroma, 1e-9)
    new_chroma = value * apply("minimum", chroma * saturation / apply("maximum", high, 1e-9), 1)
    angle = _with_channel(sixths + 6 * shift) + (5 - 2 * ops.iota((3,), 0, DType.float32))
    angle -= 6 * apply("floor", angle * (1 / 6))
    depth = ops.clamped(apply("minimum", angle, 4 - angle), 0, 1)
    return _with_channel(value) - _with_channel(new_chroma) * depth


def _with_channel(plane: Node) -> Node:
    return reshape(plane, (*plane.shape, 1))


def warped(pixels: Node, rows: Node, views: Node, size: tuple[int, int], recolours: bool) -> Node:
    """Floats from 0 to 1, as [count, channels, height, width] for the height and width `size`.

    `pixels` are bytes, [pictures, height, width, channels]. `rows` are [count, tiles] and say
    which picture each tile shows, and `views` are [count, tiles, VIEW_SIZE].
    """
    columns = [reshape(ops.narrow(views, 2, n, 1), rows.shape) for n in range(VIEW_SIZE)]
    across = (ops.iota((1, size[1]), 1, DType.float32) + 0.5) / size[1]
    down = (ops.iota((size[0], 1), 0, DType.float32) + 0.5) / size[0]
    cut_x, cut_y = (reshape(ops.narrow(x, 1, 0, 1), (rows.shape[0], 1, 1)) for x in columns[CUT])
    row, *view = (_by_tile(each, across >= cut_x, down >= cut_y) for each in (rows, *columns))
    a, b, c, d, e, f = view[MATRIX]
    x, y = a * across + b * down + c, d * across + e * down + f
    is_inside = (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)
    pairs = zip(_sampled(pixels, row, x, y), view[FILL], strict=False)
    planes = [where(is_inside, plane, fill) * (1 / 255) for plane, fill in pairs]
    if recolours:
        return ops.permute(_recoloured(planes, *view[COLOUR]), (0, 3, 1, 2))
    return ops.permute(ops.concat([_with_channel(each) for each in planes], 3), (0, 3, 1, 2))
