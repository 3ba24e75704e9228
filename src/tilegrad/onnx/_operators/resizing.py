"""Resize, one axis at a time: each new pixel is a weighted sum of a few old ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, cast, expand, reshape, where
from tilegrad._graph.ops import clamped
from tilegrad._tensor.arguments import axis_of
from tilegrad._tensor.operations.arithmetic import rounded
from tilegrad._tensor.operations.indexing import selected
from tilegrad.onnx._scope import Scope

LONGEST = 2**20
Transformation = Literal[
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _places(mode: str, old: int, new: int, scale: float, start: float, end: float) -> Array:
    """Where the new pixels lie among the old ones.

    A scale is inexact, so quotients are rounded to float32: a whole one must not fall just short.
    """
    pixels = np.arange(new)
    corners, centres = (np.array([pixels, pixels + 0.5]) / scale).astype(np.float32).astype(float)
    centres = centres - 0.5
    spread = pixels * (old - 1) / (new - 1) if new > 1 else np.full(1, (old - 1) / 2)
    places: dict[str, Array] = {
        "align_corners": spread * (new > 1),
        "asymmetric": corners,
        "half_pixel": centres,
        "half_pixel_symmetric": centres + (old - new / scale) / 2,
        "pytorch_half_pixel": centres * (new > 1),
        "tf_crop_and_resize": start * (old - 1) + spread * (end - start),
        "tf_half_pixel_for_nn": centres + 0.5,
    }
    return places[mode]


def _taps(places: Array, cubic: float | None, narrowing: float) -> tuple[Array, Array]:
    """The old pixels around each place, and their weights. A `narrowing` below 1 antialiases."""
    reach = math.ceil((1 if cubic is None else 2) / narrowing)
    pixels = np.floor(places)[:, None] + np.arange(1 - reach, 1 + reach)
    d = np.abs(pixels - places[:, None]) * narrowing
    if cubic is None:
        return pixels, np.maximum(1 - d, 0)
    near, far = ((cubic + 2) * d - cubic - 3) * d * d + 1, cubic * (d - 1) * (d - 2) ** 2
    return pixels, np.where(d <= 1, near, np.where(d < 2, far, 0))


def _picked(scope: Scope, x: Node, axis: int, pixels: Array) -> Node:
    head, (length, *tail) = x.shape[:axis], x.shape[axis:]
    pixels, copies = pixels.clip(0, length - 1).astype(np.int32), len(pixels) // length
    if not np.array_equal(pixels, np.arange(length).repeat(copies)):
        return selected(x, axis, scope.constant(pixels))
    repeated = expand(reshape(x, (*head, length, 1, *tail)), (*head, length, copies, *tail))
    return reshape(repeated, (*head, len(pixels), *tail))


def _blended(scope: Scope, x: Node, axis: int, pixels: Array, weights: Array) -> Node:
    head, tail = x.shape[:axis], x.shape[axis + 1 :]
    shares = (weights / weights.sum(1, keepdims=True)).reshape(weights.shape + (1,) * len(tail))
    terms = _picked(scope, x, axis, pixels) * scope.constant(shares)
    return reshape(ops.reduce("sum", terms, [axis + 1]), (*head, len(pixels), *tail))


def _sizes_and_scales(
    lengths: Sequence[int], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> tuple[Sequence[int], Sequence[float]]:
    if len(given := sizes or scales) != len(lengths):
        raise ValueError(f"{list(given)} is not a size or scale for each of {len(lengths)} axes")
    if not sizes:
        return [int(np.float32(n * x)) for n, x in zip(lengths, scales, strict=True)], scales
    scales = [new / old for new, old in zip(sizes, lengths, strict=True)]
    if policy == "stretch":
        return sizes, scales
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [int(n * scale + 0.5) for n in lengths], [scale] * len(lengths)


def resize(
    scope: Scope,
    x: Node,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Node:
    transformation, dtype = coordinate_transformation_mode, x.dtype
    if is_old := scope.opset < 11:  # Then scales are the second input, and there are no choices.
        roi, scales, transformation = (), roi or scales, "asymmetric"
    sizes = sizes if axes else scope.rebatched(x, list(sizes))
    axes = [axis_of(axis, x.shape) for axis in axes or range(x.rank)]
    lengths = [x.shape[axis] for axis in axes]
    sizes, scales = _sizes_and_scales(lengths, scales, sizes, keep_aspect_ratio_policy)
    if not 1 <= min(sizes) <= max(sizes) <= LONGEST:
        raise ValueError(f"it resizes to {list(sizes)}; each size must be from 1 to {LONGEST:,}")
    crops = transformation == "tf_crop_and_resize"
    for number, (axis, new, scale) in enumerate(zip(axes, sizes, scales, strict=True)):
        old, after = x.shape[axis], (1,) * (x.rank - axis - 1)
        start, end = roi[number :: len(axes)] if crops else (0, 1)
        places = _places(transformation, old, new, scale, start, end)
        if np.array_equal(places, np.arange(old)):
            continue
        if mode == "nearest":
            rounding = ("ceil" if scale < 1 else "floor") if is_old else nearest_mode
            x = _picked(scope, x, axis, _ROUNDINGS[rounding](places))
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            pixels, weights = _taps(places, cubic, min(scale, 1) if antialias else 1)
            weights *= (pixels >= 0) & (pixels < old) if exclude_outside else 1
            x = _blended(scope, x, axis, pixels, weights)
        if crops:
            outside = scope.constant(((places < 0) | (places > old - 1)).reshape(new, *after))
            x = where(outside, extrapolation_value, x)
    if x.dtype.is_floating_point and not dtype.is_floating_point:
        x = rounded(clamped(x, 0, 255) if dtype is DType.uint8 else x)
    return cast(x, dtype)


def upsample(
    scope: Scope,
    x: Node,
    scales: Sequence[float],
    *,
    mode: Literal["nearest", "linear"] = "nearest",
) -> Node:
    return resize(scope, x, (), scales, mode=mode)


OPERATORS: dict[str, Callable[..., Any]] = {"Resize": resize, "Upsample": upsample}
