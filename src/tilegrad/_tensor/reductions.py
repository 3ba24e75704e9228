"""Sums, extremes and statistics over some or all dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, detach, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arithmetic import inverted, power
from tilegrad._tensor.core import Core, Dims, axes_of, axis_of, checked_dtype, floats, result

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor

Axes = Sequence[int]


class Extremes(NamedTuple):
    values: "Tensor"
    indices: "Tensor"


def reversed_order(x: Node) -> Node:
    """Its own inverse. Unlike negation, flipping an integer's bits cannot overflow."""
    return -x if x.dtype.is_floating_point else inverted(x)


def _statistic_type(dtype: DType) -> DType:
    """Under mixed precision, sums and statistics stay float32."""
    return DType.float32 if dtype is effects.precision().operands else dtype


def _root(x: Node, degree: float) -> Node:
    """The root of a sum of powers. At zero its gradient is zero."""
    zero = apply("eq", x, 0)
    return where(zero, 0, power(where(zero, 1, x), 1 / degree))


def vector_norm(x: Node, p: float, axes: Axes) -> Node:
    """Float32, with `axes` kept as ones."""
    x = widen(x)
    if math.isinf(p):
        sign = math.copysign(1, p)
        return ops.reduce("max", apply("abs", x) * sign, axes) * sign
    if p == 0:
        return ops.reduce("sum", widen(apply("ne", x, 0)), axes)
    total = ops.reduce("sum", power(x if p == 2 else apply("abs", x), p), axes)
    return total if p == 1 else _root(total, p)


def log_sum_exp(x: Node, axes: Axes) -> Node:
    x = widen(x)
    top = ops.reduce("max" if x.size else "sum", detach(x), axes)
    top = where(apply("abs", top) < math.inf, top, 0)
    return apply("log", ops.reduce("sum", apply("exp", x - top), axes)) + top


def product(x: Node, axes: Axes) -> Node:
    """Halves are multiplied until one element is left."""
    for axis in axes:
        while (size := x.shape[axis]) != 1:
            half = max(1, -(-size // 2))
            shape = [2 * half if each == axis else n for each, n in enumerate(x.shape)]
            even = ops.pad(x, [0] * x.rank, shape, fill=1)
            x = ops.narrow(even, axis, 0, half) * ops.narrow(even, axis, half, half)
    return x


def _variance(x: Node, axes: Axes, unbiased: bool | None, correction: float | None) -> Node:
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise TypeError("give either unbiased or correction, not both")
    count = math.prod(x.shape[axis] for axis in axes)
    factor = count / (count - correction) if count > correction else math.inf
    return ops.reduce("variance", floats(x, "a variance"), axes) * factor


class Reductions(Core):
    def _reduced(self, node: Node, axes: Axes, keepdim: bool, dtype: DType) -> "Tensor":
        shape = [size for axis, size in enumerate(node.shape) if keepdim or axis not in axes]
        return result(reshape(cast(node, dtype), shape), self)

    def _read_as(self, dtype: DType | None) -> Node:
        return cast(self._read(), checked_dtype(dtype or self.dtype))

    def _sum_type(self, x: Node) -> DType:
        return _statistic_type(x.dtype) if x.dtype.is_floating_point else DType.int64

    def sum(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
    ) -> "Tensor":
        x, axes = self._read_as(dtype), axes_of(dim, self.shape)
        total = ops.reduce("sum", x, axes)
        return self._reduced(total, axes, keepdim, dtype or self._sum_type(x))

    def prod(
        self, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None
    ) -> "Tensor":
        x, axes = self._read_as(dtype), axes_of(dim, self.shape)
        dtype = dtype or self._sum_type(x)
        return self._reduced(product(cast(x, dtype), axes), axes, keepdim, dtype)

    def mean(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
    ) -> "Tensor":
        x, axes = floats(self._read_as(dtype), "a mean"), axes_of(dim, self.shape)
        dtype = dtype or _statistic_type(x.dtype)
        return self._reduced(ops.reduce("mean", x, axes), axes, keepdim, dtype)

    def var(
        self,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> "Tensor":
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        axes = axes_of(dim, self.shape)
        variance = _variance(self._read(), axes, unbiased, correction)
        return self._reduced(variance, axes, keepdim, _statistic_type(self.dtype))

    def std(
        self,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> "Tensor":
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        axes = axes_of(dim, self.shape)
        variance = _variance(self._read(), axes, unbiased, correction)
        return self._reduced(_root(variance, 2), axes, keepdim, _statistic_type(self.dtype))

    def norm(
        self, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False
    ) -> "Tensor":
        if isinstance(p, str) and p != "fro":
            raise ValueError(f"the norm {p!r} is not supported; give a number or 'fro'")
        axes = axes_of(dim, self.shape)
        degree = 2 if p is None or isinstance(p, str) else p
        norm = vector_norm(floats(self._read(), "a norm"), degree, axes)
        return self._reduced(norm, axes, keepdim, _statistic_type(self.dtype))

    def logsumexp(self, dim: Dims, keepdim: bool = False) -> "Tensor":
        axes = axes_of(dim, self.shape)
        total = log_sum_exp(self._read(), axes)
        dtype = _statistic_type(self.dtype) if self.is_floating_point() else DType.float32
        return self._reduced(total, axes, keepdim, dtype)

    def amax(self, dim: Dims = (), keepdim: bool = False) -> "Tensor":
        """Equal elements share the gradient."""
        axes = axes_of(dim, self.shape)
        return self._reduced(ops.reduce("max", self._read(), axes), axes, keepdim, self.dtype)

    def amin(self, dim: Dims = (), keepdim: bool = False) -> "Tensor":
        axes = axes_of(dim, self.shape)
        smallest = reversed_order(ops.reduce("max", reversed_order(self._read()), axes))
        return self._reduced(smallest, axes, keepdim, self.dtype)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> "Tensor":
        return self._place_of_largest(detach(self._read()), dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> "Tensor":
        return self._place_of_largest(reversed_order(detach(self._read())), dim, keepdim)

    def _place_of_largest(self, x: Node, dim: int | None, keepdim: bool) -> "Tensor":
        axes = axes_of(dim, self.shape)
        if dim is None:
            place = reshape(ops.reduce("argmax", reshape(x, [x.size]), [0]), [1] * x.rank)
        else:
            place = ops.reduce("argmax", x, axes)
        return self._reduced(place, axes, keepdim, DType.int64)

    def max(self, dim: "int | Tensor | None" = None, keepdim: bool = False) -> Any:
        """The largest element; with `dim`, (values, indices); with a tensor, `maximum`."""
        if isinstance(dim, Core):
            return result(apply("maximum", self._read(), dim._read()), self, dim)
        return self.amax((), keepdim) if dim is None else self._extremes(lambda x: x, dim, keepdim)

    def min(self, dim: "int | Tensor | None" = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Core):
            return result(apply("minimum", self._read(), dim._read()), self, dim)
        if dim is None:
            return self.amin((), keepdim)
        return self._extremes(reversed_order, dim, keepdim)

    def _extremes(self, order: Callable[[Node], Node], dim: int, keepdim: bool) -> Extremes:
        axes = axes_of([dim], self.shape)
        values, places = ops.largest_with_place(order(self._read()), axes)
        return Extremes(
            self._reduced(order(values), axes, keepdim, self.dtype),
            self._reduced(places, axes, keepdim, DType.int64),
        )

    def any(self, dim: Dims = None, keepdim: bool = False) -> "Tensor":
        return self._counted("ne", dim, keepdim)

    def all(self, dim: Dims = None, keepdim: bool = False) -> "Tensor":
        return self._counted("eq", dim, keepdim)

    def _counted(self, comparison: str, dim: Dims, keepdim: bool) -> "Tensor":
        """any: the count of nonzero elements is not zero. all: the count of zeros is zero."""
        axes = [] if dim in ((), []) else axes_of(dim, self.shape)
        count = ops.reduce("sum", apply(comparison, self._read(), 0), axes)
        dtype = DType.uint8 if self.dtype is DType.uint8 else DType.bool
        return self._reduced(apply(comparison, count, 0), axes, keepdim, dtype)

    def softmax(self, dim: int, dtype: DType | None = None) -> "Tensor":
        return self._along(ops.softmax, dim, dtype)

    def log_softmax(self, dim: int, dtype: DType | None = None) -> "Tensor":
        return self._along(ops.log_softmax, dim, dtype)

    def _along(self, layer: Callable[[Node, int], Node], dim: int, dtype: DType | None) -> "Tensor":
        x = floats(self._read_as(dtype), "softmax")
        y = layer(reshape(x, x.shape or (1,)), axis_of(dim, x.shape))
        return result(reshape(cast(y, dtype or _statistic_type(x.dtype)), x.shape), self)
