"""The orders in which a loader fetches samples."""

import operator
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from tilegrad._tensor.seeds import Generator, HostRandom
from tilegrad._tensor.tensor import Tensor

Key = TypeVar("Key", covariant=True)


def _count(name: str, value: int) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"values of {name} start at 1, so it cannot be {value}")
    return operator.index(value)


class Sampler(Generic[Key]):
    """Subclass it, and define `__iter__` and, if the loader is to have a length, `__len__`."""

    def __iter__(self) -> Iterator[Key]:
        raise NotImplementedError(f"{type(self).__name__} has no order: define its __iter__")


class SequentialSampler(Sampler[int]):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Without `replacement`, it gives as many permutations as `num_samples` needs."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = None if num_samples is None else _count("num_samples", num_samples)

    @property
    def num_samples(self) -> int:
        return self._num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        stream, size, left = HostRandom.generator(self.generator), len(self.data_source), len(self)
        if left and not size:
            raise ValueError(f"{left} samples cannot be drawn from an empty data set")
        while left:
            if self.replacement:
                order = stream.integers(size, size=min(left, 4096))
            else:
                order = stream.permutation(size)[:left]
            left -= len(order)
            yield from order.tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        order = RandomSampler(self.indices, generator=self.generator)
        return (self.indices[place] for place in order)

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Draws each index in proportion to its weight."""

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        self.weights = values = np.array(weights, np.float64)
        self.num_samples = _count("num_samples", num_samples)
        self.replacement, self.generator = replacement, generator
        if values.ndim != 1 or not ((values >= 0).all() and 0 < values.sum() < np.inf):
            raise ValueError("weights must be one finite number from 0 up a sample, and not all 0")
        if not replacement and num_samples > (possible := np.count_nonzero(values)):
            raise ValueError(
                f"only {possible} weights are above 0, so {num_samples} samples need replacement"
            )

    def __iter__(self) -> Iterator[int]:
        stream, weights = HostRandom.generator(self.generator), np.asarray(self.weights, np.float64)
        order = stream.choice(len(weights), len(self), self.replacement, weights / weights.sum())
        yield from order.tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Gives another sampler's indices in lists."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler: Any = sampler
        self.batch_size, self.drop_last = _count("batch_size", batch_size), drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        order = iter(self.sampler)
        while batch := list(islice(order, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + 1 if rest and not self.drop_last else whole
