"""Turns a data set's samples into batches."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, Generic

import numpy as np

from tilegrad._runtime import tape
from tilegrad._tensor.factories import tensor
from tilegrad._tensor.functions import stack
from tilegrad._tensor.seeds import Generator, HostRandom
from tilegrad._tensor.tensor import Tensor
from tilegrad.utils.data._datasets import Sample, Subset, TensorDataset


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
        return tensor(np.stack(arrays))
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


class DataLoader(Generic[Sample]):
    """`num_workers` are threads, which fetch `prefetch_factor` batches ahead each.

    They share the data set itself, so they are as good as `persistent_workers`. Uploads need no
    `pin_memory`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        generator: Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise TypeError(f"a data set needs __getitem__ and __len__, unlike {type(dataset)}")
        self.prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
        if min(operator.index(batch_size), self.prefetch_factor, num_workers + 1) < 1:
            raise ValueError("batch_size and prefetch_factor start at 1, and num_workers at 0")
        if shuffle and sampler is not None:
            raise ValueError("give either shuffle or a sampler, which sets the order itself")
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self._sampler = sampler
        self.num_workers, self.collate_fn = num_workers, collate_fn or default_collate
        self.generator, self._shuffle = generator, shuffle

    @property
    def sampler(self) -> Any:
        """The data set is measured anew each time, since it may grow."""
        return range(len(self.dataset)) if self._sampler is None else self._sampler

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def _numbers(self) -> Iterator[list[int]]:
        order = iter(self.sampler)
        if self._shuffle:
            order = iter(
                HostRandom.generator(self.generator).permutation(len(self.dataset)).tolist()
            )
        while numbers := list(islice(order, self.batch_size)):
            if len(numbers) == self.batch_size or not self.drop_last:
                yield numbers

    def _batch(self, numbers: list[int]) -> Any:
        dataset = self.dataset
        while type(dataset) is Subset:
            numbers = [dataset.indices[each] for each in numbers]
            dataset = dataset.dataset
        if type(dataset) is TensorDataset and self.collate_fn is default_collate:
            return list(dataset[np.array(numbers)])  # One kernel for each tensor.
        samples = []
        for number in numbers:
            samples.append(dataset[number])
            tape.flush_untracked()  # Samples share a few programs, and random batches would not.
        return self.collate_fn(samples)

    def _finished_batch(self, numbers: list[int]) -> Any:
        """For a worker, which runs what it has recorded and reports its own bad indices."""
        batch = self._batch(numbers)
        tape.flush()
        tape.raise_failed_checks()
        return batch

    def __iter__(self) -> Iterator[Any]:
        tape.needs_python("a loader is read")
        if not self.num_workers:
            yield from map(self._batch, self._numbers())
            return
        with ThreadPoolExecutor(self.num_workers) as workers:
            ahead: deque[Future[Any]] = deque()
            for numbers in self._numbers():
                ahead.append(workers.submit(self._finished_batch, numbers))
                if len(ahead) > self.num_workers * self.prefetch_factor:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
