"""Methods that repeat, reverse, roll or mask elements. Their results are not views."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilegrad._graph import ops
from tilegrad._graph.node import Node, expand, reshape, where
from tilegrad._tensor.core import Core, Sizes, axes_of, axis_of, integers, result

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor


def repeated(x: Node, counts: Sequence[int]) -> Node:
    if len(counts) < x.rank or min(counts, default=0) < 0:
        raise ValueError(
            f"to repeat shape {list(x.shape)}, give a count from 0 up for every "
            f"dimension, not {list(counts)}"
        )
    pairs = list(zip(counts, (1,) * (len(counts) - x.rank) + x.shape, strict=True))
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    copies = expand(spaced, [n for pair in pairs for n in pair])
    return reshape(copies, [count * size for count, size in pairs])


def flipped(x: Node, axes: Sequence[int]) -> Node:
    starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    steps = [-1 if axis in axes else 1 for axis in range(x.rank)]
    return ops.strided(x, starts, steps, x.shape)


def interleaved(x: Node, axis: int, count: int) -> Node:
    """Each element `count` times in a row."""
    head, (size, *tail) = x.shape[:axis], x.shape[axis:]
    copies = expand(reshape(x, (*head, size, 1, *tail)), (*head, size, count, *tail))
    return reshape(copies, (*head, size * count, *tail))


class Rearranging(Core):
    def repeat(self, *repeats: Sizes) -> "Tensor":
        return result(repeated(self._read(), integers(repeats)), self)

    def flip(self, *given: Sizes, dims: Sizes | None = None) -> "Tensor":
        listed = integers(given, dims)
        axes = axes_of(listed, self.shape) if listed else []
        return result(flipped(self._read(), axes), self)

    def tril(self, diagonal: int = 0) -> "Tensor":
        return self._band(-math.inf, diagonal)

    def triu(self, diagonal: int = 0) -> "Tensor":
        return self._band(diagonal, math.inf)

    def _band(self, low: float, high: float) -> "Tensor":
        rows, columns = (axis_of(dim, self.shape, scalar=False) for dim in (-2, -1))
        offset = ops.iota(self.shape, columns) - ops.iota(self.shape, rows)
        inside = offset <= high if math.isinf(low) else offset >= low
        return result(where(inside, self._read(), False), self)

    def roll(self, shifts: Sizes, dims: Sizes | None = None) -> "Tensor":
        axes = () if dims is None else integers([dims])
        x = self._read() if axes else reshape(self._read(), [self.numel()])
        for shift, dim in zip(integers([shifts]), axes or [0], strict=True):
            size = x.shape[axis := axis_of(dim, x.shape, scalar=False)]
            cut = -shift % max(size, 1)
            parts = ops.narrow(x, axis, cut, size - cut), ops.narrow(x, axis, 0, cut)
            x = ops.concat(parts, axis)
        return result(reshape(x, self.shape), self)

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> "Tensor":
        """Every element is repeated equally often."""
        x = reshape(self._read(), [self.numel()]) if dim is None else self._read()
        axis, (count,) = axis_of(dim or 0, x.shape, scalar=False), integers([repeats])
        return result(interleaved(x, axis, count), self)
