"""Sequences of different lengths, padded or packed for the recurrent layers."""

from collections.abc import Iterable, Sequence

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node, reshape, where
from tilegrad._runtime.tape import thread
from tilegrad._tensor.axis_orders import first_two_swapped
from tilegrad._tensor.emulation import lay_out
from tilegrad._tensor.factories import tensor
from tilegrad._tensor.ragged import Ragged, ragged
from tilegrad._tensor.tensor import Tensor, checked_tensor, record
from tilegrad.nn._packed import PackedSequence, storage_for

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def _moved(x: Node, old: Node, new: Node, lengths: Node, rows: int) -> Node:
    return Node(ops.MoveSegments(), (x, old, new, lengths), (rows, *x.shape[1:]), x.dtype)


def _without_padding(padded: Node, starts: Node, lengths: Node, rows: int) -> Node:
    count, length, *features = padded.shape
    steps = reshape(padded, (count * length, *features))
    return _moved(steps, ops.iota([count], 0) * length, starts, lengths, rows)


def _with_padding(
    values: Node, starts: Node, lengths: Node, length: int, fill: float, left: bool
) -> Node:
    """Ragged rows as [batch, length, ...], with `fill` before each sequence if `left`, or after."""
    count, features = starts.size, values.shape[1:]
    offsets = (length - lengths) * (1 if left else 0)
    steps = _moved(values, starts, ops.iota([count], 0) * length + offsets, lengths, count * length)
    padded = reshape(steps, (count, length, *features))
    step = ops.iota((1, length) + (1,) * len(features), 1) - ops.by_row(offsets, padded.rank)
    inside = (step >= 0) & (step < ops.by_row(lengths, padded.rank))
    return where(inside, padded, ops.constant(fill, (), values.dtype))


def _padded(batch: Ragged, length: int, batch_first: bool, fill: float, left: bool) -> Tensor:
    padded = record(_with_padding, *batch._parts, int(length), fill, left)
    return padded if batch_first else padded.transpose(0, 1).contiguous()


def _order(lengths: Array, enforce_sorted: bool) -> Array | None:
    """The indices that sort the lengths downwards, or None if they must be sorted already."""
    if lengths.min() < 1:
        raise ValueError(f"packed sequences need lengths from 1 up, not {lengths.min()}")
    if not enforce_sorted:
        return np.argsort(-lengths, kind="stable")
    if (np.diff(lengths) > 0).any():
        raise ValueError("the lengths must be in decreasing order; or give enforce_sorted=False")
    return None


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Pack [length, batch, ...] or, with `batch_first`, [batch, length, ...]."""
    given = lengths._values() if isinstance(lengths, Tensor) else [int(n) for n in lengths]
    sizes, shape = np.array(given, np.int64), checked_tensor(input).shape
    if len(shape) < 2 or 0 in shape[:2]:
        raise ValueError(f"cannot pack shape {list(shape)}: it needs a length and a batch")
    padded = input if batch_first else input.transpose(0, 1)
    count, length = padded.shape[:2]
    if sizes.shape != (count,) or sizes.max() > length:
        raise ValueError(
            f"with batch_first={batch_first}, shape {list(shape)} needs {count} lengths of at "
            f"most {length}, not {sizes.tolist()}"
        )
    order = _order(sizes, enforce_sorted)
    starts, kept, rows = storage_for(sizes, input.device)
    values = record(_without_padding, padded, starts, kept, rows)
    return PackedSequence._of(Ragged(values, starts, kept, rows), sizes, order)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch, in its order before packing, and the lengths, on the CPU."""
    if not isinstance(sequence, PackedSequence):
        raise TypeError(f"expected a PackedSequence, not a {type(sequence).__name__}")
    longest = int(sequence._lengths.max())
    if total_length is not None and total_length < longest:
        raise ValueError(f"total_length={total_length} is below the longest length, {longest}")
    settings = total_length or longest, batch_first, padding_value, False
    padded = _padded(sequence._sequences(), *settings)
    if batch_first and sequence._order is None:
        lay_out(padded, first_two_swapped)
    return padded, tensor(sequence._lengths)


def _checked(sequences: Iterable[Tensor]) -> list[Tensor]:
    items = [checked_tensor(each) for each in sequences]
    if len({each.shape[1:] for each in items}) != 1 or not all(each.ndim for each in items):
        raise ValueError(
            "expected one or more tensors [length, ...] that differ only in length, not "
            f"{[list(each.shape) for each in items[:6]]}"
        )
    return items


def pack_sequence(sequences: Iterable[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    items = _checked(sequences)
    lengths = np.array([len(each) for each in items], np.int64)
    order = _order(lengths, enforce_sorted)
    return PackedSequence._of(ragged(items, dtype=items[0].dtype), lengths, order)


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack tensors [length, ...], filled up to the longest."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"padding_side is 'left' or 'right', not {padding_side!r}")
    items, left = _checked(sequences), padding_side == "left"
    first, longest = items[0], max(map(len, items))
    if thread.call or any(each.device != "cpu" or each.requires_grad for each in items):
        return _padded(ragged(items, dtype=first.dtype), longest, batch_first, padding_value, left)
    # As in a loader's collation, samples on the host are copied there, and need no program.
    shape = len(items), longest, *first.shape[1:]
    padded = np.full(shape, padding_value, first._values().dtype)
    for row, each in zip(padded, items, strict=True):
        start = longest - len(each) if left else 0
        row[start : start + len(each)] = each._values()
    return tensor(padded if batch_first else padded.swapaxes(0, 1).copy(), dtype=first.dtype)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False
) -> list[Tensor]:
    padded = padded_sequences if batch_first else padded_sequences.transpose(0, 1)
    sizes = lengths.tolist() if isinstance(lengths, Tensor) else lengths
    return [each[: int(size)].clone() for each, size in zip(padded, sizes, strict=True)]


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    padded, _ = pad_packed_sequence(packed_sequences, batch_first=True)
    return unpad_sequence(padded, packed_sequences._lengths.tolist(), batch_first=True)
