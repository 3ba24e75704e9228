"""Resizing sequences, images and volumes, one axis at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array, to_numpy
from tilegrad._graph.node import Node, Shape, cast, reshape, widen
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import Sizes, floats, operand
from tilegrad._tensor.axis_orders import Order, Strided, input_format, ordered
from tilegrad._tensor.operations.indexing import selected
from tilegrad._tensor.operations.rearranging import interleaved
from tilegrad._tensor.tensor import Tensor, record
from tilegrad.nn._module import Layer
from tilegrad.nn._windows.adaptive_pooling import adaptive_average
from tilegrad.nn._windows.images import per_axis, pooled_order

Factor = float | Sequence[float]
_BLENDING_MODES = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
"""Each with its number of dimensions."""
_OTHER_MODES = "nearest", "nearest-exact", "area"


def _picked(x: Node, axis: int, indices: Array) -> Node:
    rows = effects.table(np.clip(indices, 0, x.shape[axis] - 1).astype(np.int32))
    return selected(x, axis, rows)


def _nearest(x: Node, axis: int, size: int, step: float, offset: float) -> Node:
    # In float32, since PyTorch's rounding decides between two neighbours.
    indices = np.floor((np.arange(size, dtype=np.float32) + offset) * np.float32(step))
    copies = size // x.shape[axis]
    if np.array_equal(indices, np.arange(x.shape[axis]).repeat(copies)):
        return interleaved(x, axis, copies)
    return _picked(x, axis, indices)


def _linear(x: Node, axis: int, size: int, step: float, align_corners: bool) -> Node:
    if align_corners:
        positions = np.linspace(0, x.shape[axis] - 1, size)
    else:
        positions = np.maximum((np.arange(size) + 0.5) * step - 0.5, 0)
    below = np.floor(positions)
    weights = effects.table(
        (positions - below).astype(to_numpy(x.dtype)).reshape(-1, *[1] * (x.rank - 1 - axis))
    )
    first, second = (_picked(x, axis, below + ahead) for ahead in range(2))
    return first * (1 - weights) + second * weights


def cubic_near(distance: Any, slope: float = -0.75) -> Any:
    """Keys' cubic kernel, of arrays or nodes, up to a distance of one, where it has `slope`."""
    return (distance * (slope + 2) - (slope + 3)) * distance * distance + 1


def cubic_far(distance: Any, slope: float = -0.75) -> Any:
    """The same, from one to two."""
    return (((distance - 5) * distance + 8) * distance - 4) * slope


def _blended(x: Node, axis: int, indices: Array, weights: Array) -> Node:
    """Each new pixel is the weighted sum of the old ones in its row of `indices` and `weights`."""
    table = effects.table(weights.astype(to_numpy(x.dtype)))
    terms = _picked(x, axis, indices) * reshape(table, table.shape + (1,) * (x.rank - 1 - axis))
    y = ops.sum_over(terms, [axis + 1])
    return reshape(y, y.shape[: axis + 1] + y.shape[axis + 2 :])


def _cubic(x: Node, axis: int, size: int, step: float, align_corners: bool) -> Node:
    centres = (np.arange(size) + 0.5) * step - 0.5
    if align_corners:
        centres = np.linspace(0, x.shape[axis] - 1, size)
    indices = np.floor(centres)[:, None] + np.arange(-1, 3)
    distances = np.abs(indices - centres[:, None])
    weights = np.where(distances <= 1, cubic_near(distances), cubic_far(distances))
    return _blended(x, axis, indices, weights)


def _antialiased(
    x: Node, axis: int, size: int, step: float, align_corners: bool, cubic: bool
) -> Node:
    """As in Pillow: when shrinking, the kernel widens by the step. It ends at the image's edge."""
    length = x.shape[axis]
    if align_corners:
        step = (length - 1) / (size - 1) if size > 1 else 0
    width, centres = max(step, 1), (np.arange(size)[:, None] + 0.5) * step
    reach = width * (2 if cubic else 1)
    first = np.maximum(np.floor(centres - reach + 0.5), 0)
    ends = np.minimum(np.floor(centres + reach + 0.5), length)
    indices = first + np.arange((ends - first).max())
    distances = np.abs(indices + 0.5 - centres) / width
    weights = np.maximum(1 - distances, 0)
    if cubic:
        far = np.where(distances < 2, cubic_far(distances, -0.5), 0)
        weights = np.where(distances < 1, cubic_near(distances, -0.5), far)
    weights = np.where(indices < ends, weights, 0)
    return _blended(x, axis, np.minimum(indices, ends - 1), weights / weights.sum(1, keepdims=True))


def _check_mode(x: Node, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if mode not in _BLENDING_MODES and (mode not in _OTHER_MODES or align_corners is not None):
        raise ValueError(
            f"mode is one of {list(_BLENDING_MODES)} or, without align_corners, "
            f"of {list(_OTHER_MODES)}; not {mode!r}"
        )
    if x.rank - 2 not in ([_BLENDING_MODES[mode]] if mode in _BLENDING_MODES else (1, 2, 3)):
        raise ValueError(
            f"mode {mode!r} resizes [batch, channels] and {_BLENDING_MODES.get(mode, '1 to 3')} "
            f"more dimensions, not shape {list(x.shape)}"
        )
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"antialias needs the mode 'bilinear' or 'bicubic', not {mode!r}")


def _ignores_factor(mode: str, antialias: bool, sizes: Sequence[int]) -> bool:
    """Whether PyTorch ignores a factor such as 1.1, where that leaves a size as it was.

    For "nearest" it does so on small images only, and then also where a size doubles.
    """
    if mode == "nearest":
        return len(sizes) == 2 and sum(sizes) <= 128
    return antialias or mode not in ("nearest-exact", "bicubic")


def _result_order(
    shape: Shape, input: Strided, size: Any, factor: Any, mode: str, *_: Any
) -> Order:
    if mode == "area":
        return pooled_order(shape, input, len(shape) - 2)
    return input_format(shape, input)


@ordered(_result_order)
def _interpolate(
    input: Node,
    size: Sizes | None,
    scale_factor: Factor | None,
    mode: str,
    align_corners: bool | None,
    recompute: bool,
    antialias: bool,
) -> Node:
    _check_mode(x := operand(input), mode, align_corners, antialias)
    sizes, steps = _sizes_and_steps(x.shape[2:], size, scale_factor, recompute)
    if mode == "area":
        return adaptive_average(x, len(sizes), "area resizing", sizes)
    y = widen(floats(x, f"{mode} resizing")) if mode in _BLENDING_MODES else x
    corners, ignores_factor = bool(align_corners), _ignores_factor(mode, antialias, sizes)
    for axis, (count, step) in reversed(list(enumerate(zip(sizes, steps, strict=True), 2))):
        if ignores_factor and count == x.shape[axis]:
            step = 1
        elif ignores_factor and mode == "nearest" and count == 2 * x.shape[axis]:
            step = 0.5
        if count == x.shape[axis] and (step == 1 or corners):
            continue
        if antialias:
            y = _antialiased(y, axis, count, step, corners, mode == "bicubic")
        elif mode == "bicubic":
            y = _cubic(y, axis, count, step, corners)
        elif mode in _BLENDING_MODES:
            y = _linear(y, axis, count, step, corners)
        else:
            y = _nearest(y, axis, count, step, 0.5 if mode == "nearest-exact" else 0.0)
    return cast(y, x.dtype)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factor | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the dimensions after [batch, channels], to `size` or by `scale_factor`."""
    options = mode, align_corners, bool(recompute_scale_factor), bool(antialias)
    return record(_interpolate, input, size, scale_factor, *options)


def upsample(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factor | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """The older name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def _sizes_and_steps(
    lengths: Sequence[int], size: Sizes | None, factor: Factor | None, recompute: bool
) -> tuple[Sequence[int], list[float]]:
    """The new sizes, and the distance between new pixels, measured in old ones."""
    if size is not None and factor is None:
        sizes, factors = per_axis(size, len(lengths), "size"), None
    elif size is None and factor is not None:
        factors = list(factor) if isinstance(factor, Sequence) else [factor] * len(lengths)
        if len(factors) != len(lengths):
            raise ValueError(f"scale_factor must be one number or {len(lengths)}, not {factor}")
        sizes = tuple(math.floor(n * each) for n, each in zip(lengths, factors, strict=True))
    else:
        raise ValueError("give either size or scale_factor")
    if min(*sizes, *lengths) < 1:
        raise ValueError(f"cannot resize {list(lengths)} to {list(sizes)}: sizes must be positive")
    if factors is None or recompute:
        return sizes, [old / new for old, new in zip(lengths, sizes, strict=True)]
    return sizes, [1 / each for each in factors]


class Upsample(Layer):
    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factor | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, self.size, self.scale_factor, *options)


class UpsamplingNearest2d(Upsample):
    def __init__(self, size: Sizes | None = None, scale_factor: Factor | None = None) -> None:
        super().__init__(size, scale_factor, "nearest")


class UpsamplingBilinear2d(Upsample):
    def __init__(self, size: Sizes | None = None, scale_factor: Factor | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
