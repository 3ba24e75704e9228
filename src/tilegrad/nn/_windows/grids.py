"""Sampling images and volumes at the points of a grid, as a spatial transformer does.

A point is (x, y) or (x, y, z), from -1 to 1 across the image. Its value is a weighted sum of the
pixels around it, which are rows of the table [n * pixels, channels].
"""

import math
from collections.abc import Sequence

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType, to_numpy
from tilegrad._graph.node import Node, cast, constant, detach, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.tensor import recorded
from tilegrad.nn._windows.resizing import cubic_far, cubic_near

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
"""How many pixels count along each axis."""
_PADDING_MODES = "zeros", "border", "reflection"


def _floor(x: Node) -> Node:
    return apply("floor", detach(x))


def _is_odd(whole: Node) -> Node:
    return apply("ne", whole, _floor(whole * 0.5) * 2)


def _nearest_even(x: Node) -> Node:
    below = _floor(x)
    fraction = detach(x) - below
    return where((fraction > 0.5) | (apply("eq", fraction, 0.5) & _is_odd(below)), below + 1, below)


def _reflected(x: Node, low: float, span: float) -> Node:
    if not span:
        return x * 0
    distance = where(x < low, low - x, x - low)
    turns = _floor(distance / span)
    rest = distance - turns * span
    return where(_is_odd(turns), span - rest, rest) + low


def _apply_padding(x: Node, length: int, padding_mode: str, corners: bool) -> Node:
    """Coordinates moved inside the image. Those on the border get no gradient, and NaN gives 0."""
    if padding_mode == "zeros":
        return x
    if padding_mode == "reflection":
        x = _reflected(x, 0, length - 1) if corners else _reflected(x, -0.5, length)
    return where(x > 0, where(x < length - 1, x, length - 1), 0)


def _neighbours(
    point: Node, length: int, mode: str, padding_mode: str, corners: bool
) -> tuple[Node, Node]:
    """Along one axis, for points [count, 1]: their pixels as floats, and the weight of each."""
    x = (point + 1) * ((length - 1) / 2) if corners else ((point + 1) * length - 1) * 0.5
    tap = cast(ops.iota((1, _TAPS[mode]), 1), x.dtype)
    if mode == "bicubic":
        offset = tap - 1 - (x - _floor(x))
        distance = where(tap < 2, -offset, offset)
        weights = where((tap < 1) | (tap > 2), cubic_far(distance), cubic_near(distance))
        return _apply_padding(_floor(x) + tap - 1, length, padding_mode, corners), weights
    x = _apply_padding(x, length, padding_mode, corners)
    if mode == "nearest":  # The grid's gradient is zero, and not absent.
        return _nearest_even(x), where(constant(True, (), DType.bool), 1, x)
    fraction = x - _floor(x)
    return _floor(x) + tap, where(tap > 0, fraction, 1 - fraction)


def _check_sampling(x: Node, grid: Node, mode: str, padding_mode: str) -> None:
    if mode not in _TAPS or padding_mode not in _PADDING_MODES:
        raise ValueError(
            f"mode is one of {list(_TAPS)} and padding_mode one of {list(_PADDING_MODES)}; "
            f"not {mode!r} and {padding_mode!r}"
        )
    fits = x.rank == grid.rank in (4, 5) and 0 not in x.shape[2:]
    if not fits or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2):
        raise ValueError(
            "grid_sample takes images [n, c, h, w] with a grid [n, rows, columns, 2], or volumes "
            f"with a grid [n, planes, rows, columns, 3]; not {list(x.shape)} and {list(grid.shape)}"
        )
    if mode == "bicubic" and x.rank == 5:
        raise ValueError("bicubic sampling takes images; for volumes, use mode='bilinear'")


@recorded
def grid_sample(
    input: Node,
    grid: Node,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Node:
    """[n, c, *image] at the points [n, *size, len(image)], to [n, c, *size]."""
    x, grid = floats(input, "grid_sample"), widen(floats(grid, "grid_sample"))
    _check_sampling(x, grid, mode, padding_mode)
    (batch, channels, *image), size = x.shape, grid.shape[1:-1]
    count, axes = batch * math.prod(size), len(image)
    points = reshape(grid, (count, axes))
    rows = reshape(ops.iota((batch, math.prod(size)), 0), (count,) + (1,) * axes)
    weights, inside = constant(1, (), grid.dtype), constant(True, (), DType.bool)
    for axis, length in enumerate(image):
        point = ops.narrow(points, 1, axes - 1 - axis, 1)
        shape = [count, *(_TAPS[mode] if each == axis else 1 for each in range(axes))]
        found = _neighbours(point, length, mode, padding_mode, bool(align_corners))
        pixels, axis_weights = (reshape(each, shape) for each in found)
        exists = (pixels >= 0) & (pixels < length)
        rows = rows * length + cast(where(exists, pixels, 0), DType.int32)
        weights, inside = weights * axis_weights, inside & exists
    table = reshape(ops.permute(x, (0, *range(2, x.rank), 1)), (batch * math.prod(image), channels))
    taps = (count, _TAPS[mode] ** axes, 1)
    values = widen(ops.take(table, reshape(rows, taps[:2])))
    inside = reshape(inside, taps)
    terms = where(inside, values, 0) * where(inside, reshape(weights, taps), 0)
    y = reshape(cast(ops.sum_over(terms, [1]), x.dtype), (batch, *size, channels))
    return ops.permute(y, (0, y.rank - 1, *range(1, y.rank - 1)))


@recorded
def affine_grid(theta: Node, size: Sequence[int], align_corners: bool | None = None) -> Node:
    """The grid for `size` = [n, c, *image] of the matrices [n, len(image), len(image) + 1].

    It is computed in float32 at least: 16 bits are too few to address pixels.
    """
    matrices, image = floats(theta, "affine_grid"), tuple(size[2:])
    axes = len(image)
    if axes not in (2, 3) or matrices.shape != (size[0], axes, axes + 1) or min(size) < 1:
        raise ValueError(
            "affine_grid takes matrices [n, 2, 3] with a size [n, c, h, w], or [n, 3, 4] with "
            f"[n, c, d, h, w], all positive; not {list(matrices.shape)} and {list(size)}"
        )
    wide, shape = widen(matrices), (size[0], *[1] * axes, axes)
    grid = reshape(ops.narrow(wide, 2, axes, 1), shape)
    for axis, length in enumerate(image):
        end = 0 if length == 1 else 1 if align_corners else (length - 1) / length
        line = np.linspace(-end, end, length, dtype=to_numpy(wide.dtype))
        places = effects.table(line.reshape(-1, *[1] * (axes - axis)))
        grid = grid + reshape(ops.narrow(wide, 2, axes - 1 - axis, 1), shape) * places
    return cast(grid, matrices.dtype)
