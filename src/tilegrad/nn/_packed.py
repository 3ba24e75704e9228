"""PyTorch's packed sequence, held as a ragged batch.

`data` has one row for each step, so nearly every batch would give it a new shape and need new
programs. It is therefore computed only when it is read. From then on it replaces the ragged batch,
because the user may write to it.
"""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from tilegrad._graph.dtypes import Array, DType
from tilegrad._tensor.factories import tensor
from tilegrad._tensor.modes import enable_grad
from tilegrad._tensor.ragged import Ragged, _bucket
from tilegrad._tensor.tensor import Tensor, checked_tensor


def storage_for(lengths: Array, device: str) -> tuple[Tensor, Tensor, int]:
    """The starts, lengths and rows of a ragged batch, as `tg.ragged` lays it out."""
    lengths = lengths.astype(np.int32)
    starts = np.cumsum(lengths, dtype=np.int32) - lengths
    return (
        tensor(starts, device=device),
        tensor(lengths, device=device),
        _bucket(int(lengths.sum())),
    )


class PackedSequence:
    """Like the named tuple (data, batch_sizes, sorted_indices, unsorted_indices).

    `data` holds the first step of every sequence, longest first, then the second steps, and so on.
    """

    _fields = "data", "batch_sizes", "sorted_indices", "unsorted_indices"
    _content: Tensor | Ragged
    _lengths: Array
    """In the order of the batch, before sorting."""
    _order: Array | None

    def __init__(
        self,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> None:
        sizes = checked_tensor(batch_sizes)._values()
        is_valid = sizes.ndim == 1 and sizes.size and (np.diff(sizes) <= 0).all() and sizes[-1] > 0
        if not is_valid or checked_tensor(data).shape[:1] != (sizes.sum(),):
            raise ValueError(
                f"batch_sizes must be positive, never grow, and add up to the rows of the data "
                f"{list(data.shape)}; use pack_padded_sequence to make a PackedSequence"
            )
        lengths = (sizes > np.arange(sizes[0])[:, None]).sum(1)
        order = None if sorted_indices is None else np.array(sorted_indices._values())
        if order is not None:
            undoes = (
                unsorted_indices is None or unsorted_indices.tolist() == order.argsort().tolist()
            )
            if not undoes or sorted(order) != list(range(sizes[0])):
                raise ValueError(
                    f"sorted_indices must be an order of the {sizes[0]} sequences, and "
                    "unsorted_indices its inverse"
                )
            lengths = lengths[order.argsort()]
        self._content, self._lengths, self._order = data, lengths, order

    @classmethod
    def _of(cls, content: Tensor | Ragged, lengths: Array, order: Array | None) -> Self:
        packed = cls.__new__(cls)
        packed._content, packed._lengths, packed._order = content, lengths, order
        return packed

    def _holding(self, content: Tensor | Ragged) -> Self:
        """A packed sequence of the same lengths and order, with another content."""
        return self._of(content, self._lengths, self._order)

    def _rows(self) -> Array:
        """For each row of `data`, its row in the ragged batch."""
        order = slice(None) if self._order is None else self._order
        starts, steps = np.cumsum(self._lengths) - self._lengths, np.arange(self._lengths.max())
        rows: Array = (starts[order] + steps[:, None])[steps[:, None] < self._lengths[order]]
        return rows

    def _sequences(self) -> Ragged:
        """The content as a ragged batch, in the order before sorting."""
        if isinstance(data := self._content, Ragged):
            return data
        starts, lengths, count = storage_for(self._lengths, data.device)
        rows = np.zeros(count, np.int64)
        rows[: len(data)] = self._rows().argsort()
        return Ragged(data[tensor(rows, device=data.device)], starts, lengths, count)

    @property
    def data(self) -> Tensor:
        if isinstance(self._content, Ragged):
            with enable_grad():  # It has the history that it would have had from the start.
                rows = tensor(self._rows(), device=self._content.device)
                self._content = self._content._values[rows]
        return self._content

    @property
    def batch_sizes(self) -> Tensor:
        return tensor((self._lengths > np.arange(self._lengths.max())[:, None]).sum(1))

    @property
    def sorted_indices(self) -> Tensor | None:
        return None if self._order is None else tensor(self._order, device=self._content.device)

    @property
    def unsorted_indices(self) -> Tensor | None:
        if self._order is None:
            return None
        return tensor(self._order.argsort(), device=self._content.device)

    def __len__(self) -> int:
        return len(self._fields)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._fields)

    def __getitem__(self, index: int | slice) -> Any:
        return (
            tuple(self)[index] if isinstance(index, slice) else getattr(self, self._fields[index])
        )

    def __repr__(self) -> str:
        return f"PackedSequence({', '.join(f'{x}={getattr(self, x)!r}' for x in self._fields)})"

    def _replace(self, **changes: Any) -> Self:
        kept = {name: getattr(self, name) for name in self._fields if name not in changes}
        return type(self)(**kept, **changes)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """It takes the arguments of `Tensor.to`."""
        if not isinstance(batch := self._content, Ragged):
            return self._holding(batch.to(*args, **kwargs))
        values = batch._values.to(*args, **kwargs)
        return self._holding(batch._with(values).to(values.device))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def float(self) -> Self:
        return self.to(DType.float32)

    def double(self) -> Self:
        return self.to(DType.float64)

    def half(self) -> Self:
        return self.to(DType.float16)

    def long(self) -> Self:
        return self.to(DType.int64)

    @property
    def is_cuda(self) -> bool:
        return self._content.device.startswith("cuda")
