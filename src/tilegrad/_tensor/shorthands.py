"""Methods that are a step or two of others."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from tilegrad._graph import shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import apply, constant, expand, reshape
from tilegrad._tensor.arithmetic import Arithmetic
from tilegrad._tensor.core import Other, axis_of, checked_dtype, integers, result
from tilegrad._tensor.reshaping import Reshaping, Sizes
from tilegrad._tensor.updates import Updates

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor


class Shorthands(Arithmetic, Reshaping, Updates):
    clip = Arithmetic.clamp

    def clamp_min(self, min: Other) -> "Tensor":
        return self.clamp(min=min)

    def clamp_max(self, max: Other) -> "Tensor":
        return self.clamp(max=max)

    def reciprocal(self) -> "Tensor":
        return 1 / self

    def log2(self) -> "Tensor":
        return self.log() / math.log(2)

    def log10(self) -> "Tensor":
        return self.log() / math.log(10)

    def logical_not(self) -> "Tensor":
        return self.eq(0)

    def logical_and(self, other: "Tensor") -> "Tensor":
        return self.ne(0) & other.ne(0)

    def logical_or(self, other: "Tensor") -> "Tensor":
        return self.ne(0) | other.ne(0)

    def exp_(self) -> Self:
        return self._update(lambda x: apply("exp", x))

    def masked_fill_(self, mask: "Tensor", value: Other) -> Self:
        return self._update(lambda _: self.masked_fill(mask, value)._read())

    def new_full(
        self,
        size: Sequence[int],
        fill_value: float,
        *,
        dtype: DType | None = None,
        device: str | None = None,
    ) -> "Tensor":
        """Of this tensor's type and on its device, unless told otherwise."""
        scalar = constant(fill_value, (), checked_dtype(dtype or self.dtype))
        return result(expand(scalar, integers([size])), self).to(device)

    def new_zeros(self, *size: Sizes, **options: Any) -> "Tensor":
        return self.new_full(integers(size), 0, **options)

    def new_ones(self, *size: Sizes, **options: Any) -> "Tensor":
        return self.new_full(integers(size), 1, **options)

    def roll(self, shifts: Sizes, dims: Sizes | None = None) -> "Tensor":
        x = reshape(self._read(), [self.numel()]) if dims is None else self._read()
        for shift, dim in zip(integers([shifts]), integers([dims or 0]), strict=True):
            size = x.shape[axis := axis_of(dim, x.shape, scalar=False)]
            cut = -shift % max(size, 1)
            parts = shapes.narrow(x, axis, cut, size - cut), shapes.narrow(x, axis, 0, cut)
            x = shapes.concat(parts, axis)
        return result(reshape(x, self.shape), self)

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> "Tensor":
        """Every element is repeated equally often."""
        x = reshape(self._read(), [self.numel()]) if dim is None else self._read()
        axis, (count,) = axis_of(dim or 0, x.shape, scalar=False), integers([repeats])
        head, (size, *tail) = x.shape[:axis], x.shape[axis:]
        copies = expand(reshape(x, (*head, size, 1, *tail)), (*head, size, count, *tail))
        return result(reshape(copies, (*head, size * count, *tail)), self)
