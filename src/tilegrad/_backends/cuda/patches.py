"""Where the pixels under a tile of windows lie: in the image, and in a patch of shared memory.

A patch is [pixel][channel], and holds the halo that the tile's windows reach into. Its channels are
padded with zeros to whole runs of 8, so a window's elements count through (r, s, run).
"""

import math
from dataclasses import dataclass
from functools import cached_property

from tilegrad import _lang as tl
from tilegrad._backends.cuda.shared_tiles import Locate
from tilegrad._graph.ops import Shape
from tilegrad._kernels.machine import ceil_div, round_up
from tilegrad._kernels.matmul.problem import Windows


@dataclass(frozen=True)
class Patch:
    """The pixels under a tile of `shape` (images, rows, columns) of the windows of `a`."""

    a: Windows
    shape: Shape

    @staticmethod
    def choose(a: Windows, windows: int) -> "Patch":
        """Of the tiles with so many windows, the one that has the least fetched and multiplied."""
        sides = [n for n in range(1, windows + 1) if windows % n == 0]
        widths = [n for n in sides if n % 8 == 0 or n & (n - 1) == 0]
        shapes = [
            (windows // (p * q), p, q)
            for p in sides
            for q in widths[::-1]
            if windows % (p * q) == 0
        ]
        return min((Patch(a, x) for x in shapes), key=lambda x: x.count * (x.pixels + windows))

    @cached_property
    def extent(self) -> Shape:
        window = self.a.window
        steps = zip(self.shape[1:], window.stride, window.size, window.dilation, strict=True)
        return self.shape[0], *((n - 1) * s + (size - 1) * d + 1 for n, s, size, d in steps)

    @property
    def pixels(self) -> int:
        return math.prod(self.extent)

    @property
    def grid(self) -> Shape:
        return tuple(map(ceil_div, self.a.rows.shape, self.shape))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def channels(self) -> int:
        return round_up(self.a.shape[1], 8)

    @property
    def runs(self) -> int:
        return self.a.window.taps * self.channels // 8

    def _corner(self, tile: tl.Index) -> list[tl.Index]:
        return [x * size for x, size in zip(tl.unravel(tile, self.grid), self.shape, strict=True)]

    def window(self, tile: tl.Index, row: tl.Index) -> tuple[tl.Index, tl.Condition]:
        """The number of a tile's window among all, and whether there is such a one."""
        whole = self.a.rows.shape
        at = [x + y for x, y in zip(self._corner(tile), tl.unravel(row, self.shape), strict=True)]
        inside = tl.all_of(*(x < size for x, size in zip(at, whole, strict=True)))
        return tl.dot(at, (whole[1] * whole[2], whole[2], 1)), inside

    def locator(self, group: tl.Index, tile: tl.Index) -> Locate:
        """Pixels that no window covers are absent, since they may hold anything."""
        a, window, (image, *first) = self.a, self.a.window, self._corner(tile)

        def locate(pixel: tl.Index, channel: tl.Index) -> tuple[tl.Index, tl.Condition]:
            own, *place = tl.unravel(pixel, self.extent)
            tests = [image + own < a.shape[0], channel < a.shape[1]]
            for axis in range(2):
                place[axis] += first[axis] * window.stride[axis] - window.padding[axis]
                reach = (window.positions[axis] - 1) * window.stride[axis] - window.padding[axis]
                reach += (window.size[axis] - 1) * window.dilation[axis]
                tests.append(place[axis].within(min(a.shape[2 + axis], reach + 1)))
            offset = a.groups.locate(group) + tl.dot((image + own, channel, *place), a.strides)
            return a.offset + offset, tl.all_of(*tests)

        return locate

    def element(self, row: tl.Index, run: tl.Integer) -> tuple[tl.Index, tl.Index]:
        """The (pixel, channel) at which one of a window's runs begins."""
        window, (_, height, width) = self.a.window, self.extent
        image, p, q = tl.unravel(row, self.shape)
        r, s, part = tl.unravel(run, (*window.size, self.channels // 8))
        h = p * window.stride[0] + r * window.dilation[0]
        w = q * window.stride[1] + s * window.dilation[1]
        return (image * height + h) * width + w, part * 8

    def unpadded(self, k: tl.Index) -> tuple[tl.Index, tl.Condition]:
        """The column of `a` that is column `k` here, and whether there is one."""
        tap, channel = divmod(k, self.channels)
        inside = tl.all_of(tap < self.a.window.taps, channel < self.a.shape[1])
        return tap * self.a.shape[1] + channel, inside
