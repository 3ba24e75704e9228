"""Collections of samples that are fetched by number, or come as a stream."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from tilegrad._tensor.seeds import Generator, HostRandom
from tilegrad._tensor.tensor import Tensor

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """Subclass it, and define `__getitem__` and `__len__`."""

    def __getitem__(self, index: int) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} has no samples: define its __getitem__")

    def __add__(self, other: "Dataset[Sample]") -> "Dataset[Sample]":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """Subclass it, and define `__iter__`."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} has no samples: define its __iter__")

    def __add__(self, other: Dataset[Sample]) -> "ChainDataset[Sample]":
        return ChainDataset([self, other])


class ChainDataset(IterableDataset[Sample]):
    """One iterable data set after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Sample]:
        for dataset in self.datasets:
            if not isinstance(dataset, IterableDataset):
                raise TypeError("a ChainDataset holds iterable data sets; use ConcatDataset")
            yield from dataset

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """A sample is one row of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if not all(isinstance(each, Tensor) for each in tensors):
            raise TypeError("a TensorDataset holds tensors; convert arrays with tg.from_numpy")
        if len(lengths := {len(each) for each in tensors}) != 1:
            raise ValueError(f"the tensors must have equally many rows, not {sorted(lengths)}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(each[index] for each in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Sample]):
    def __init__(self, dataset: Dataset[Sample], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Sample]):
    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets: list[Any] = list(datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        number = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[number][index - [0, *self.cumulative_sizes][number]]

    def __len__(self) -> int:
        return max(self.cumulative_sizes, default=0)


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """`lengths` are numbers of samples, or shares that add up to one."""
    total, counts = len(dataset), [int(each) for each in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        for number in range(total - sum(counts)):
            counts[number % len(counts)] += 1
    if sum(counts) != total or min(counts) < 0:
        raise ValueError(f"the lengths {list(lengths)} must add up to {total} samples, or to 1")
    order = HostRandom.generator(generator).permutation(total).tolist()
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [Subset(dataset, order[start:end]) for start, end in bounds]
