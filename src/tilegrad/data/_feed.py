"""How batches reach a compiled step."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, cast, reshape
from tilegrad._tensor.ragged import ragged
from tilegrad._tensor.recording import narrowed
from tilegrad._tensor.tensor import Tensor, assign, from_host, record_many
from tilegrad._trace.purity import Immutable
from tilegrad.data._images.augmentation import shift_and_flip
from tilegrad.data._images.images import Images
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._images.stream import Stream
from tilegrad.data._sampler import DRAWS
from tilegrad.data._samples import Samples
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.matrix import LazyMatrix
from tilegrad.data._tables.rows import Rows

Arguments = tuple[Any, ...]


class Feed(ABC):
    """Supplies batches. The host calls a step with what `serve` yields; the step calls `unpack`.

    Batches are those of `_sampler`.
    """

    @abstractmethod
    def serve(self, batches: Sequence[Array]) -> Generator[Arguments, None, None]:
        """The step's arguments for each batch. Each must be used, once and in order."""

    @abstractmethod
    def examples(self, batches: Sequence[Array]) -> Iterable[tuple[int, Arguments]]:
        """Sizes and arguments to compile with, of every shape that these batches need."""

    @abstractmethod
    def unpack(self, *arguments: Any) -> tuple[Arguments, Tensor]:
        """The model's inputs, and the labels."""


@dataclass(frozen=True, eq=False)
class _BatchTransform(Immutable):
    """Augments and preprocesses a batch on the device. `augment` shifts images at random."""

    preprocessing: Preprocessing | Encoding
    augment: bool
    flip: bool

    def _batch(self, values: Node, rows: Node, picks: Node, labels: Node) -> list[Node]:
        if self.augment or self.flip:
            chosen = shift_and_flip(values, rows, picks, shift=self.augment, flip=self.flip)
        else:
            chosen = ops.take(values, rows)
        labels = labels if labels.dtype.is_floating_point else cast(labels, DType.int64)
        return [self.preprocessing.apply(chosen), labels]

    def streamed_batch(self, values: Node, picks: Node, labels: Node) -> list[Node]:
        """The inputs and the labels of a batch that came from the host."""
        return self._batch(values, ops.iota(labels.shape, 0), picks, labels)

    def resident_batch(
        self, size: int, values: Node, picks: Node, labels: Node, cursor: Node
    ) -> list[Node]:
        """The inputs and labels of the `size` picks from `cursor` on, and the next cursor."""
        picks = ops.take(picks, cursor + ops.iota((size,), 0))
        rows = reshape(ops.narrow(picks, 1, 0, 1), (size,))
        return [*self._batch(values, rows, picks, ops.take(labels, rows)), cursor + size]


class ResidentFeed(Feed):
    """All samples stay on the device. So do an epoch's picks, through which each step advances a
    cursor: a step's only argument is its size, and it takes no data from the host.
    """

    def __init__(
        self, values: Array, labels: Array, length: int, transform: _BatchTransform, device: Device
    ) -> None:
        self._transform = transform
        self._values, self._labels = (from_host(narrowed(x), device) for x in (values, labels))
        self._picks = from_host(np.zeros((length, 1 + DRAWS), np.int32), device)
        self._cursor = from_host(np.zeros((), np.int32), device)

    def serve(self, batches: Sequence[Array]) -> Generator[Arguments, None, None]:
        unused = np.zeros((self._picks.shape[0] - sum(map(len, batches)), 1 + DRAWS), np.int32)
        self._picks._load(np.concatenate([*batches, unused]))
        self._cursor._load(np.zeros((), np.int32))
        for batch in batches:
            yield (len(batch),)

    def examples(self, batches: Sequence[Array]) -> Iterable[tuple[int, Arguments]]:
        return {len(batch): (len(batch),) for batch in batches}.items()

    def unpack(self, *arguments: Any) -> tuple[Arguments, Tensor]:
        held = self._values, self._picks, self._labels, self._cursor
        inputs, labels, cursor = record_many(self._transform.resident_batch, *arguments, *held)
        assign((self._cursor, cursor))
        return (inputs,), labels


def take_rows(
    source: Stream | LazyMatrix | Array, wanted: Iterable[Array]
) -> contextlib.closing[Generator[Array, None, None]]:
    """The samples at each array of rows. Leaving the block stops a stream's decoding threads."""
    taken = source.batches(wanted) if isinstance(source, Stream) else (source[x] for x in wanted)
    return contextlib.closing(taken)


class StreamedFeed(Feed):
    """A step's arguments are a batch's values, picks and labels."""

    def __init__(
        self, values: Stream | LazyMatrix | Array, labels: Array, transform: _BatchTransform
    ) -> None:
        self._values, self._labels, self._transform = values, labels, transform

    def serve(self, batches: Sequence[Array]) -> Generator[Arguments, None, None]:
        with take_rows(self._values, (picks[:, 0] for picks in batches)) as decoded:
            for picks, values in zip(batches, decoded, strict=True):
                yield values, picks, self._labels[picks[:, 0]]

    def examples(self, batches: Sequence[Array]) -> Iterable[tuple[int, Arguments]]:
        for size, picks in {len(batch): batch for batch in batches}.items():
            blank = np.zeros((size, *self._values.shape[1:]), self._values.dtype)
            yield size, (blank, picks, self._labels[picks[:, 0]])

    def unpack(self, *arguments: Any) -> tuple[Arguments, Tensor]:
        inputs, labels = record_many(self._transform.streamed_batch, *arguments)
        return (inputs,), labels


class TextFeed(Feed):
    """A step's arguments are a batch's labels, ragged tokens and any other features."""

    def __init__(self, rows: Rows, device: Device) -> None:
        self._rows, self._device = rows, device

    def serve(self, batches: Sequence[Array]) -> Generator[Arguments, None, None]:
        tokens, features, labels = self._rows.tokens or (), self._rows._matrix, self._rows.labels
        labels = labels.astype(np.int64) if labels.dtype.kind == "i" else labels
        for picks in batches:
            rows = picks[:, 0]
            texts = ragged([tokens[row] for row in rows.tolist()], self._device.name)
            yield labels[rows], texts, *([features[rows]] if features.size else [])

    def examples(self, batches: Sequence[Array]) -> Iterable[tuple[int, Arguments]]:
        return zip(map(len, batches), self.serve(batches), strict=True)

    def unpack(self, *arguments: Any) -> tuple[Arguments, Tensor]:
        return arguments[1:], arguments[0]


def room_on(device: Device) -> float:
    """The bytes of samples that may stay on the device. Most of it must remain free."""
    return (device.capacity or math.inf) / 4


def feed_for(
    samples: Samples,
    preprocessing: Preprocessing | Encoding,
    device: Device,
    *,
    augment: bool = False,
    flip: bool = False,
    length: int | None = None,
    memory_limit: int | None = None,
) -> Feed:
    """The feed that suits the samples. `length` is an epoch's picks, if more than the samples."""
    assert isinstance(samples, Images | Rows)
    if isinstance(samples, Rows) and samples.tokens:
        return TextFeed(samples, device)
    transform = _BatchTransform(preprocessing, augment, flip)
    values = samples.pixels if isinstance(samples, Images) else samples._matrix
    if isinstance(values, Stream | LazyMatrix) or memory_limit or values.nbytes > room_on(device):
        return StreamedFeed(values, samples.labels, transform)
    return ResidentFeed(values, samples.labels, length or len(samples), transform, device)
