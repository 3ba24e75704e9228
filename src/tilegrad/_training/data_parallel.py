"""How the ranks that mpiexec started share a run. With one rank, nothing here does anything."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import Array, DType
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.ranks import world
from tilegrad._tensor.tensor import Tensor
from tilegrad.distributed import get_rank, get_world_size

LEAST_SHARE = 2
"""Batch norm cannot train on fewer samples."""

_T = TypeVar("_T")


class Sharding:
    """Deals each batch out. If it is too short for all, the last ranks stand by: they compute on
    samples that others have too, and count for nothing.
    """

    def __init__(self, device: Device) -> None:
        self.rank, self.size = get_rank(), get_world_size()
        self._counts, self._counting = Cell(device, (), DType.int32), False

    def _takers(self, batch: Array) -> int:
        return min(self.size, max(len(batch) // LEAST_SHARE, 1))

    def share(self, batch: Array) -> Array:
        takers = self._takers(batch)
        return batch[self.rank :: takers] if self.rank < takers else batch[:LEAST_SHARE]

    def begin(self, batch: Array) -> None:
        if (counting := self.rank < self._takers(batch)) != self._counting:
            self._counting = counting
            self._counts.load(np.array(counting))

    def counted(self, amount: Tensor) -> Tensor:
        """In a step: `amount`, or zero while this rank stands by."""
        return amount if self.size == 1 else amount * Tensor._holding(self._counts)

    def weighted(self, mean_loss: Tensor, samples: int, full: int) -> Tensor:
        """The loss whose gradient, averaged over the ranks, counts each sample 1 / `full` times."""
        return self.counted(mean_loss * (samples * self.size / full))

    def total(self, *numbers: float) -> list[float]:
        """Sums over the ranks."""
        return ranks.total(*numbers) if (ranks := world()) else list(numbers)


def all_gather(number: float) -> list[float]:
    if (ranks := world()) is None:
        return [number]
    return ranks.total(*(number * (rank == ranks.rank) for rank in range(ranks.size)))


def broadcast_object(thing: _T) -> _T:
    if (ranks := world()) is None:
        return thing
    own = np.frombuffer(bytearray(pickle.dumps(thing)), np.uint8)
    size = int(all_gather(own.size)[0])
    ranks.broadcast(content := np.empty(size, np.uint8) if ranks.rank else own)
    return pickle.loads(content.data) if ranks.rank else thing


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """All ranks end if the block fails on one, and what fails on rank 0 is reported only there."""
    if (ranks := world()) is None:
        yield
        return
    try:
        yield
    except Exception:
        if ranks.total(1, ranks.rank == 0)[1] and ranks.rank:
            raise SystemExit(2) from None
        raise
    if ranks.total(0, 0)[0]:
        raise SystemExit(2)
