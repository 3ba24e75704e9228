"""Turns a data set's samples into batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic

import numpy as np

from tilegrad._runtime import tape
from tilegrad._tensor.axis_orders import Strided
from tilegrad._tensor.emulation import lay_out
from tilegrad._tensor.factories import tensor
from tilegrad._tensor.functions import stack
from tilegrad._tensor.operations.rearranging import stack_order
from tilegrad._tensor.seeds import Generator
from tilegrad._tensor.tensor import Tensor
from tilegrad.utils.data import _workers
from tilegrad.utils.data._datasets import IterableDataset, Sample, Subset, TensorDataset
from tilegrad.utils.data._samplers import BatchSampler, RandomSampler, SequentialSampler


def default_collate(batch: Sequence[Any]) -> Any:
    """Samples of tensors, arrays and numbers, in any nesting, as one such sample of batches."""
    first = batch[0]
    if isinstance(first, Tensor) and (first.device != "cpu" or first.requires_grad):
        return stack(batch)
    if isinstance(first, Tensor | np.ndarray | np.number | np.bool_ | int | float):
        arrays = [x._values() if isinstance(x, Tensor) else np.asarray(x) for x in batch]
        if other := [each.shape for each in arrays if each.shape != arrays[0].shape]:
            raise ValueError(
                f"samples of shapes {list(arrays[0].shape)} and {list(other[0])} cannot share a "
                "batch; resize them, or give the loader a collate_fn"
            )
        stacked = tensor(np.ascontiguousarray(np.stack(arrays)))
        if arrays[0].ndim > 3:  # Clips and volumes may be channels-last.
            samples = [x if isinstance(x, Tensor) else Strided(x.shape, x.strides) for x in batch]
            lay_out(stacked, stack_order, 0, *samples)
        return stacked
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return {key: default_collate([each[key] for each in batch]) for key in first}
    if isinstance(first, Sequence):
        fields = [default_collate(each) for each in zip(*batch, strict=True)]
        return getattr(first, "_make", list)(fields)
    raise TypeError(
        f"a {type(first).__name__} cannot be batched; have the data set give tensors, arrays or "
        "numbers, or give the loader a collate_fn"
    )


def _converted(sample: Any) -> Any:
    """One sample that is not batched, with its arrays as tensors."""
    if isinstance(sample, np.ndarray | np.generic) and sample.dtype.kind in "biuf":
        return tensor(sample)
    if isinstance(sample, Mapping):
        return {key: _converted(each) for key, each in sample.items()}
    if isinstance(sample, list | tuple):
        return getattr(sample, "_make", list)(map(_converted, sample))
    return sample


def _flushed(samples: Iterable[Any]) -> Iterator[Any]:
    for sample in samples:
        tape.flush_untracked()  # Samples share a few programs, and random batches would not.
        yield sample


class DataLoader(Generic[Sample]):
    """`num_workers` are threads, which fetch `prefetch_factor` batches ahead each.

    Each has its own copy of the data set for one epoch or, with `persistent_workers`, for good.
    Uploads need no `pin_memory`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        generator: Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        self.prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
        if self.prefetch_factor < 1 or num_workers < 0:
            raise ValueError("values of prefetch_factor start at 1, and of num_workers at 0")
        if sum([bool(shuffle), sampler is not None, batch_sampler is not None]) > 1:
            raise ValueError("give either shuffle or a sampler, which sets the order itself")
        if batch_sampler is not None and batch_size != 1:
            raise ValueError("a batch_sampler sets the batches' sizes itself; drop batch_size")
        if drop_last and (batch_size is None or batch_sampler is not None):
            raise ValueError("drop_last needs a batch_size, and no batch_sampler")
        is_ordered = sampler is not None or batch_sampler is not None
        if isinstance(dataset, IterableDataset):
            if shuffle or is_ordered:
                raise ValueError(
                    "an iterable data set has its own order; drop shuffle and samplers"
                )
        elif not (hasattr(dataset, "__getitem__") and (is_ordered or hasattr(dataset, "__len__"))):
            raise TypeError(
                f"a data set needs __getitem__ and __len__, unlike {type(dataset)}; "
                "for a stream, subclass IterableDataset"
            )
        self.dataset, self.drop_last = dataset, drop_last
        self.batch_size = batch_size if batch_sampler is None else None
        self.num_workers, self.generator = num_workers, generator
        self.persistent_workers = persistent_workers
        self._workers: list[_workers.Worker] = []
        if sampler is None:
            sampler = (
                RandomSampler(dataset, generator=generator)
                if shuffle
                else SequentialSampler(dataset)
            )
        if self.batch_size is not None:
            batch_sampler = BatchSampler(sampler, self.batch_size, drop_last)
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.collate_fn = collate_fn or (_converted if batch_sampler is None else default_collate)

    @property
    def _keys(self) -> Any:
        """What names each thing that the loader gives: an index, or a list of them."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        return len(self._keys)

    def _fetch(self, dataset: Any, key: Any) -> Any:
        if self.batch_sampler is None:
            return self.collate_fn(dataset[key])
        numbers = list(key)
        while type(dataset) is Subset:
            numbers = [dataset.indices[each] for each in numbers]
            dataset = dataset.dataset
        if type(dataset) is TensorDataset and self.collate_fn is default_collate:
            return list(dataset[np.array(numbers)])  # One kernel for each tensor.
        return self.collate_fn(list(_flushed(dataset[number] for number in numbers)))

    def _stream(self, dataset: Any) -> Iterator[Any]:
        samples: Iterable[Any] = _flushed(dataset)
        if self.batch_size is not None:
            samples = BatchSampler(samples, self.batch_size, self.drop_last)
        yield from map(self.collate_fn, samples)

    def __iter__(self) -> Iterator[Any]:
        tape.needs_python("a loader is read")
        count, ahead = self.num_workers, self.num_workers * self.prefetch_factor
        workers = self._workers or [_workers.Worker(n, count, self.dataset) for n in range(count)]
        if self.persistent_workers:
            self._workers = workers
        if isinstance(self.dataset, IterableDataset):
            if workers:
                yield from _workers.in_turn(self._stream, workers, ahead)
            else:
                yield from self._stream(self.dataset)
        elif workers:
            yield from _workers.in_order(self._fetch, self._keys, workers, ahead)
        else:
            yield from (self._fetch(self.dataset, key) for key in self._keys)
