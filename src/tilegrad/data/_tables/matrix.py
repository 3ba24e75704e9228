"""A table's inputs, kept compact and expanded to float32 a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad.data._tables.features import RowEncoder

MOST_BYTES_KEPT = 64_000_000
"""A larger matrix is expanded again in every epoch, unless it is mostly numbers."""


@dataclass(frozen=True, eq=False)
class LazyMatrix:
    """Stands in for a float32 array of `shape`, whose `blocks` of columns lie side by side.

    Indexing it with a slice, or an array of row numbers, gives those rows.
    """

    blocks: Sequence[RowEncoder]
    shape: tuple[int, int]

    dtype = np.dtype(np.float32)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def __getitem__(self, rows: Array | slice) -> Array:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.shape[0]))
        result, start = np.empty((len(rows), self.shape[1]), self.dtype), 0
        for block in self.blocks:
            values = block(rows)
            result[:, start : start + values.shape[1]] = values
            start += values.shape[1]
        return result

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        return self[:]

    def kept_if_small(self) -> "Array | LazyMatrix":
        is_dense = self.shape[1] <= 4 * len(self.blocks)
        is_small = self.size * self.dtype.itemsize <= MOST_BYTES_KEPT
        return np.asarray(self) if is_dense or is_small else self
