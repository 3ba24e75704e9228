"""Windows that slide over images: what they see, and its transpose, adding them back up."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Constant, Node, Op, Pair, Shape, expand, number


@dataclass(frozen=True)
class Window:
    """A window sliding over height and width. `padding` is that before the first pixel.

    The padding after the last pixel follows from the number of `positions`.
    """

    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    positions: Pair

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def gather(self, images: Array, fill: float = 0) -> Array:
        """The reference of `Patches`."""
        result = np.full((*images.shape[:2], *self.positions, self.taps), fill, images.dtype)
        for positions, pixels in self._by_tap(images.shape[2:]):
            result[positions] = images[pixels]
        return result

    def scatter(self, terms: Array, shape: Shape) -> Array:
        """The reference of `Fold`."""
        result = np.zeros(shape, terms.dtype)
        for positions, pixels in self._by_tap(shape[2:]):
            result[pixels] += terms[positions]
        return result

    def _by_tap(self, image: Shape) -> Iterator[tuple[Any, Any]]:
        """For each tap, the index of the positions where it lies inside, and that of the pixels."""
        for tap, offsets in enumerate(itertools.product(*map(range, self.size))):
            positions, pixels = [], []
            for axis, offset in enumerate(offsets):
                start = offset * self.dilation[axis] - self.padding[axis]
                pixel = start + self.stride[axis] * np.arange(self.positions[axis])
                inside = (pixel >= 0) & (pixel < image[axis])
                positions.append(np.flatnonzero(inside))
                pixels.append(pixel[inside])
            yield (..., *np.ix_(*positions), tap), (..., *np.ix_(*pixels))


def slide(
    image: Sequence[int],
    size: Pair,
    stride: Pair,
    before: Pair,
    after: Pair,
    dilation: Pair,
    *,
    ceil_mode: bool = False,
) -> Window:
    """The window of `size` over an `image` padded with `before` and `after`."""
    if min(*size, *stride, *dilation) < 1 or min(*before, *after) < 0:
        raise ValueError(
            f"kernel size {size}, stride {stride} and dilation {dilation} must be positive, "
            f"and padding {before} not negative"
        )
    positions = []
    for axis in range(2):
        reach = dilation[axis] * (size[axis] - 1) + 1
        room = image[axis] + before[axis] + after[axis] - reach
        count = (room + stride[axis] - 1 if ceil_mode else room) // stride[axis] + 1
        if ceil_mode and (count - 1) * stride[axis] >= image[axis] + before[axis]:
            count -= 1  # A window may not start in the padding after the image.
        if count < 1:
            raise ValueError(
                f"a {size[0]}x{size[1]} kernel with dilation {dilation} spans {reach} pixels, "
                f"more than the {image[0]}x{image[1]} input with padding {before} has; "
                "use a larger input, more padding or a smaller kernel"
            )
        positions.append(count)
    return Window(size, stride, before, dilation, (positions[0], positions[1]))


@dataclass(frozen=True)
class Patches(Op):
    """[n, c, h, w] to [n, c, p, q, taps]: what each position of a window sees."""

    window: Window
    fill: Constant

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return fold(g, self.window, node.inputs[0].shape[2:])

    def reference(self, node: Node, *inputs: Array) -> Array:
        return self.window.gather(inputs[0], self.fill.value)


def patches(x: Node, window: Window, fill: float = 0) -> Node:
    shape = (*x.shape[:2], *window.positions, window.taps)
    return Node(Patches(window, number(fill, x.dtype)), (x,), shape, x.dtype)


@dataclass(frozen=True)
class Fold(Op):
    """[n, c, p, q, taps] to [n, c, h, w], adding where windows overlap: Patches transposed."""

    window: Window

    @property
    def overlap(self) -> int:
        """The most windows that lie over one pixel."""
        return math.prod(math.ceil(self.window.size[n] / self.window.stride[n]) for n in range(2))

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return patches(g, self.window)

    def reference(self, node: Node, *inputs: Array) -> Array:
        return self.window.scatter(inputs[0], node.shape)


def fold(x: Node, window: Window, image: Sequence[int]) -> Node:
    """Add up windows, given in any shape that broadcasts to [n, c, p, q, taps]."""
    x = expand(x, (*x.shape[:2], *window.positions, window.taps))
    return Node(Fold(window), (x,), (*x.shape[:2], *image), x.dtype)
