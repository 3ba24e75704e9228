"""Sorting, running sums and sampling, built from elementwise passes."""

import math
from typing import TYPE_CHECKING

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, detach, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._tensor.core import axis_of, result
from tilegrad._tensor.indexing import gathered, selected
from tilegrad._tensor.reductions import Extremes, Reductions

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor


def _precedes(x: Node, axis: int, a: Node, b: Node, descending: bool) -> Node:
    """Of two places. NaN is the largest value, equals keep their order, and padding comes last."""
    size = x.shape[axis]
    low, high = (gathered(x, axis, apply("minimum", each, size - 1)) for each in (a, b))
    low, high = (high, low) if descending else (low, high)
    is_nan = [apply("ne", each, each) for each in (low, high)]
    tied = apply("eq", low, high) | (is_nan[0] & is_nan[1]) | (a >= size) | (b >= size)
    return where(tied, a < b, (low < high) | is_nan[1])


class Ordering(Reductions):
    def _sorting_order(self, x: Node, axis: int, descending: bool) -> Node:
        """Batcher's bitonic network. Who meets whom is data, so that the passes share a kernel."""
        if not x.size:
            return ops.iota(x.shape, axis)
        levels = (x.shape[axis] - 1).bit_length()
        own = ops.iota([1 << levels], 0)
        places = ops.iota((*x.shape[:axis], own.size, *x.shape[axis + 1 :]), axis)
        for level in range(levels):
            # Mirroring a block first makes all comparisons point the same way.
            for mask in (2 << level) - 1, *(1 << bit for bit in reversed(range(level))):
                partner = apply(
                    "xor", own, leaf(Storage.of(np.array(mask, np.int32), self._device))
                )
                theirs = selected(places, axis, partner)
                is_first = reshape(own < partner, (own.size,) + (1,) * (x.rank - 1 - axis))
                keeps = apply("eq", _precedes(x, axis, places, theirs, descending), is_first)
                places = result(where(keeps, places, theirs), self)._read()
        return ops.narrow(places, axis, 0, x.shape[axis])

    def _first(self, count: int, dim: int, descending: bool) -> Extremes:
        x, axis = reshape(self._read(), self.shape or (1,)), axis_of(dim, self.shape)
        if not 0 <= count <= x.shape[axis]:
            raise ValueError(f"dimension {dim} of {list(self.shape)} has no {count} elements")
        places = ops.narrow(self._sorting_order(detach(x), axis, descending), axis, 0, count)
        parts = gathered(x, axis, places), cast(places, DType.int64)
        return Extremes(*(result(reshape(y, y.shape[: self.ndim]), self) for y in parts))

    def sort(self, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Extremes:
        """It is always stable."""
        return self._first((self.shape or (1,))[axis_of(dim, self.shape)], dim, descending)

    def argsort(self, dim: int = -1, descending: bool = False, *, stable: bool = False) -> "Tensor":
        return self.sort(dim, descending).indices

    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
        """They are always sorted."""
        return self._first(k, dim, largest)

    def cumsum(self, dim: int, *, dtype: DType | None = None) -> "Tensor":
        """Each pass adds what lies twice as far back as in the pass before."""
        x, axis = self._read_as(dtype), axis_of(dim, self.shape)
        dtype, size = dtype or self._sum_type(x), x.shape[axis] if x.shape else 1
        x = widen(x) if x.dtype.is_floating_point else cast(x, DType.int64)
        for level in range(max(size - 1, 0).bit_length()):
            earlier = ops.narrow(x, axis, 0, size - (1 << level))
            x = x + ops.pad(earlier, [(each == axis) << level for each in range(x.rank)], x.shape)
        return result(cast(x, dtype), self)

    def multinomial(self, num_samples: int, replacement: bool = False) -> "Tensor":
        """The winners of a race between exponential waiting times, at each row's rates."""
        rates = widen(detach(self._read()))
        if rates.rank not in (1, 2) or num_samples < 1:
            raise ValueError(
                f"multinomial draws one or more samples from a vector or the rows of a matrix, "
                f"not {num_samples} from {list(rates.shape)}"
            )
        last = rates.rank - 1
        total = ops.reduce("sum", where(rates >= 0, rates, math.nan), [last])
        failed = apply("eq", (total > 0) & (total < math.inf), False)
        message = "multinomial needs finite weights from 0 up, with a positive sum"
        effects.check(failed, message, self._device)
        races = (*rates.shape[:-1], num_samples if replacement else 1, rates.shape[-1])
        waits = -apply("log", effects.draw(races, self._device) * (1 - 2**-23) + 2**-24)
        speeds = result(reshape(rates, (*races[:-2], 1, races[-1])) / waits, self)
        if replacement or num_samples == 1:
            return speeds.argmax(-1)
        return speeds.squeeze(-2).topk(num_samples).indices
