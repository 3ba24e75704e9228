"""Views: the same elements in another shape, or a part of them."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilegrad._graph import ops
from tilegrad._graph.node import expand, reshape
from tilegrad._tensor.core import Core, Dims, Sizes, axes_of, axis_of, integers

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor


def completed(sizes: Sequence[int], shape: Sequence[int]) -> list[int]:
    """`sizes`, with its -1 replaced so that it has as many elements as `shape`."""
    total, known = math.prod(shape), math.prod(size for size in sizes if size != -1)
    if -1 in sizes and (sizes.count(-1) > 1 or known <= 0 or total % known):
        raise ValueError(
            f"cannot reshape {list(shape)} ({total} elements) to {list(sizes)}: "
            "one size may be -1, and the product of the others must divide the elements"
        )
    return [total // known if size == -1 else size for size in sizes]


class Reshaping(Core):
    def reshape(self, *shape: Sizes) -> "Tensor":
        return self._view(reshape(self._read(), completed(integers(shape), self.shape)))

    def view(self, *shape: Sizes) -> "Tensor":
        return self.reshape(*shape)

    def view_as(self, other: "Tensor") -> "Tensor":
        return self.reshape(other.shape)

    reshape_as = view_as

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Tensor":
        shape = self.shape
        start, end = axis_of(start_dim, shape), axis_of(end_dim, shape) + 1
        if start >= end:
            raise ValueError(f"in shape {list(shape)}, dimension {start_dim} is after {end_dim}")
        return self.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Tensor":
        shape, axis = self.shape, axis_of(dim, self.shape, scalar=False)
        return self.reshape(*shape[:axis], *completed(sizes, [shape[axis]]), *shape[axis + 1 :])

    def squeeze(self, dim: Dims = None) -> "Tensor":
        axes = [] if dim in ((), []) else axes_of(dim, self.shape)
        return self.reshape([n for axis, n in enumerate(self.shape) if n != 1 or axis not in axes])

    def unsqueeze(self, dim: int) -> "Tensor":
        axis = axis_of(dim, (*self.shape, 1))
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def permute(self, *given: Sizes, dims: Sizes | None = None) -> "Tensor":
        axes = [axis_of(dim, self.shape) for dim in integers(given, dims)]
        return self._view(ops.permute(self._read(), axes))

    def transpose(self, dim0: int, dim1: int) -> "Tensor":
        first, second = axis_of(dim0, self.shape), axis_of(dim1, self.shape)
        exchanged = {first: second, second: first}
        return self.permute([exchanged.get(axis, axis) for axis in range(self.ndim)])

    def t(self) -> "Tensor":
        if self.ndim > 2:
            raise ValueError(f"t() takes a matrix, not shape {list(self.shape)}; use transpose")
        return self.T

    @property
    def T(self) -> "Tensor":
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> "Tensor":
        return self.transpose(-2, -1)

    def expand(self, *sizes: Sizes) -> "Tensor":
        wanted = integers(sizes)
        own = (-1,) * (len(wanted) - self.ndim) + self.shape
        shape = [old if new == -1 else new for new, old in zip(wanted, own, strict=False)]
        if min(shape, default=0) < 0:
            raise ValueError(
                f"cannot expand {list(self.shape)} to {list(wanted)}: -1 keeps a size, "
                "so a new dimension needs a size of its own"
            )
        return self._view(expand(self._read(), shape))

    def expand_as(self, other: "Tensor") -> "Tensor":
        return self.expand(other.shape)

    def narrow(self, dim: int, start: int, length: int) -> "Tensor":
        axis = axis_of(dim, self.shape, scalar=False)
        first = start + self.shape[axis] if start < 0 else start
        if not 0 <= first <= first + length <= self.shape[axis]:
            raise IndexError(
                f"{length} elements from {start} do not fit dimension {dim} of {list(self.shape)}"
            )
        return self._view(ops.narrow(self._read(), axis, first, length))

    def split(self, split_size: Sizes, dim: int = 0) -> tuple["Tensor", ...]:
        size = self.size(dim)
        if isinstance(split_size, Sequence):
            lengths = list(split_size)
        else:
            starts = range(0, size, max(split_size, 1))
            lengths = [min(split_size, size - start) for start in starts] or [0]
        if sum(lengths) != size:
            raise ValueError(
                f"parts of {split_size} do not add up to dimension {dim} of {list(self.shape)}"
            )
        parts = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
        return tuple(self.narrow(dim, start, length) for start, length in parts)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Tensor", ...]:
        if chunks < 1:
            raise ValueError(f"chunks must be at least 1, not {chunks}")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    def unbind(self, dim: int = 0) -> tuple["Tensor", ...]:
        axis = axis_of(dim, self.shape, scalar=False)
        x, shape = self._read(), self.shape[:axis] + self.shape[axis + 1 :]
        parts = (ops.narrow(x, axis, index, 1) for index in range(self.shape[axis]))
        return tuple(self._view(reshape(part, shape)) for part in parts)
