"""Descriptions of operands for Hopper's copy engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tilegrad import _lang as tl
from tilegrad._kernels.matmul.problem import Axes, Windows

BOX_BYTES = 128
"""The width of a box, which is that of the swizzle."""

T = TypeVar("T")
_ALONE = Axes((), ())


def box_width(buffer: tl.Buffer) -> int:
    return BOX_BYTES // buffer.dtype.itemsize


def _is_aligned(source: "TiledMap | Im2colMap") -> bool:
    common = math.gcd(source.offset, *source.pitches) * source.buffer.dtype.itemsize
    return common % 16 == 0 and min(source.pitches) > 0


@dataclass(frozen=True)
class TiledMap:
    """Matrices of `outer` rows, `pitch` apart, each of `inner` elements. A box has `rows` rows.

    There is one at each position of `batch`.
    """

    buffer: tl.Buffer
    offset: int
    inner: int
    outer: int
    pitch: int
    rows: int
    batch: Axes = _ALONE

    def over(self, buffer: tl.Buffer) -> "TiledMap":
        return replace(self, buffer=buffer)

    def distinct(self, by_batch_axis: Sequence[T]) -> list[T]:
        """The copy engine knows only the axes along which the matrices differ, innermost first."""
        axes = zip(by_batch_axis, self.batch.shape, self.batch.strides, strict=True)
        return [each for each, size, stride in axes if size > 1 and stride][::-1]

    @property
    def sizes(self) -> list[int]:
        return [self.inner, self.outer, *self.distinct(self.batch.shape)]

    @property
    def pitches(self) -> list[int]:
        return [self.pitch, *self.distinct(self.batch.strides)]

    @property
    def is_valid(self) -> bool:
        return _is_aligned(self) and len(self.sizes) <= 5


@dataclass(frozen=True)
class Im2colMap:
    """Channels-last images. A box is one tap of `rows` consecutive windows."""

    windows: Windows
    rows: int

    def over(self, buffer: tl.Buffer) -> "Im2colMap":
        return replace(self, windows=replace(self.windows, buffer=buffer))

    @property
    def buffer(self) -> tl.Buffer:
        return self.windows.buffer

    @property
    def offset(self) -> int:
        return self.windows.offset

    @property
    def pitches(self) -> list[int]:
        """From one pixel, row and image to the next. An axis of size one gets a packed stride."""
        shape, strides = self.windows.shape, self.windows.strides
        result, packed = [], shape[1]
        for axis in 3, 2, 0:
            result.append(strides[axis] if shape[axis] > 1 else packed)
            packed = result[-1] * shape[axis]
        return result

    @property
    def corners(self) -> tuple[list[int], list[int]]:
        """The first window from the first pixel, and the last window from the last, as (w, h)."""
        window, image = self.windows.window, self.windows.shape[2:]
        last = [(window.positions[a] - 1) * window.stride[a] - window.padding[a] for a in (1, 0)]
        return [-window.padding[1], -window.padding[0]], [
            last[0] - image[1] + 1,
            last[1] - image[0] + 1,
        ]

    @property
    def is_valid(self) -> bool:
        windows, window = self.windows, self.windows.window
        near = all(-128 <= each < 128 for corner in self.corners for each in corner)
        reach = max(window.size[axis] * window.dilation[axis] for axis in range(2))
        wide = 2 * windows.shape[1] >= box_width(self.buffer) and windows.shape[1] % 8 == 0
        usable = windows.strides[1] == 1 and _is_aligned(self) and wide
        return usable and near and reach < 256 and max(window.stride) <= 8
