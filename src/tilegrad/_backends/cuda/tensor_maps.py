"""Descriptions of bfloat16 operands for Hopper's copy engine. Boxes are 64 elements wide."""

from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._kernels.matmul.problem import Windows

BOX = 64
"""128 bytes: the width of the swizzle."""


@dataclass(frozen=True)
class TiledMap:
    """A matrix of `outer` rows, `pitch` apart, each of `inner` elements. A box has `rows` rows."""

    buffer: tl.Buffer
    offset: int
    inner: int
    outer: int
    pitch: int
    rows: int

    def over(self, buffer: tl.Buffer) -> "TiledMap":
        return replace(self, buffer=buffer)

    @property
    def is_valid(self) -> bool:
        return self.offset % 8 == 0 and self.pitch % 8 == 0 and self.pitch > 0


@dataclass(frozen=True)
class HeadsMap:
    """Matrices [batch, heads, rows, size], contiguous along their size. A box has `rows` rows."""

    buffer: tl.Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    rows: int

    def over(self, buffer: tl.Buffer) -> "HeadsMap":
        return replace(self, buffer=buffer)

    @property
    def pitches(self) -> list[int]:
        """From one row, head and batch to the next. Along an axis of size one, any will do."""
        return [self.strides[axis] if self.shape[axis] > 1 else BOX for axis in (2, 1, 0)]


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
        aligned = all(each % 8 == 0 and each > 0 for each in self.pitches)
        near = all(-128 <= each < 128 for corner in self.corners for each in corner)
        reach = max(window.size[axis] * window.dilation[axis] for axis in range(2))
        contiguous = (
            windows.strides[1] == 1 and windows.shape[1] % BOX == 0 and self.offset % 8 == 0
        )
        return aligned and near and contiguous and reach < 256 and max(window.stride) <= 8
