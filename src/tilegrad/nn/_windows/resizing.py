"""Resizing images and sequences, one axis at a time."""

import math
from collections.abc import Sequence

import numpy as np

from tilegrad._graph.dtypes import Array, to_numpy
from tilegrad._graph.node import Node, cast, widen
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import Sizes, floats, operand
from tilegrad._tensor.operations.indexing import selected
from tilegrad._tensor.operations.rearranging import interleaved
from tilegrad._tensor.tensor import Tensor, recorded
from tilegrad.nn._module import Layer
from tilegrad.nn._windows.images import per_axis

Factor = float | Sequence[float]
_LINEAR_MODES = {"linear": 1, "bilinear": 2, "trilinear": 3}


def _picked(x: Node, axis: int, places: Array) -> Node:
    rows = effects.table(np.minimum(places, x.shape[axis] - 1).astype(np.int32))
    return selected(x, axis, rows)


def _nearest(x: Node, axis: int, size: int, step: float, offset: float) -> Node:
    # In float32, since PyTorch's rounding decides between two neighbours.
    places = np.floor((np.arange(size, dtype=np.float32) + offset) * np.float32(step))
    copies = size // x.shape[axis]
    if np.array_equal(places, np.arange(x.shape[axis]).repeat(copies)):
        return interleaved(x, axis, copies)
    return _picked(x, axis, places)


def _linear(x: Node, axis: int, size: int, step: float, corners: bool) -> Node:
    if corners:
        places = np.linspace(0, x.shape[axis] - 1, size)
    else:
        places = np.maximum((np.arange(size) + 0.5) * step - 0.5, 0)
    below = np.floor(places)
    shares = effects.table(
        (places - below).astype(to_numpy(x.dtype)).reshape(-1, *[1] * (x.rank - 1 - axis))
    )
    first, second = (_picked(x, axis, below + ahead) for ahead in range(2))
    return first * (1 - shares) + second * shares


@recorded
def interpolate(
    input: Node,
    size: Sizes | None = None,
    scale_factor: Factor | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Node:
    """Resize the dimensions after [batch, channels], to `size` or by `scale_factor`."""
    x = operand(input)
    lengths, linear = x.shape[2:], mode in _LINEAR_MODES
    if not linear and (mode not in ("nearest", "nearest-exact") or align_corners is not None):
        raise ValueError(
            f"mode is one of {list(_LINEAR_MODES)} or, without align_corners, "
            f"'nearest' or 'nearest-exact'; not {mode!r}"
        )
    if not lengths or len(lengths) != _LINEAR_MODES.get(mode, len(lengths)):
        raise ValueError(
            f"mode {mode!r} resizes [batch, channels] and {_LINEAR_MODES.get(mode, 'some')} "
            f"more dimensions, not shape {list(x.shape)}"
        )
    sizes, steps = _plan(lengths, size, scale_factor, bool(recompute_scale_factor))
    y = widen(floats(x, f"{mode} resizing")) if linear else x
    for axis, (count, step) in reversed(list(enumerate(zip(sizes, steps, strict=True), 2))):
        # PyTorch sets the factor aside where a size stays or, for "nearest", doubles.
        if count == x.shape[axis] and mode != "nearest-exact":
            continue
        if mode == "nearest" and count == 2 * x.shape[axis]:
            step = 0.5
        if linear:
            y = _linear(y, axis, count, step, bool(align_corners))
        else:
            y = _nearest(y, axis, count, step, 0.5 * (mode == "nearest-exact"))
    return cast(y, x.dtype)


def _plan(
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
