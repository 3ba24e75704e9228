"""Data parallelism over the ranks that mpiexec started. With one rank, it changes nothing."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import Array, DType
from tilegrad._runtime.distributed.ranks import world
from tilegrad._tensor.tensor import Tensor, new_state
from tilegrad.distributed import get_rank, get_world_size

LEAST_SHARE = 2
"""Batch norm cannot train on fewer samples."""

_T = TypeVar("_T")


class Sharding:
    """Splits each batch among the ranks.

    If a batch is too small for all of them, the last ranks idle: they run the step on samples
    that other ranks also have, and their results get a weight of zero.
    """

    def __init__(self, device: Device) -> None:
        self.rank, self.size = get_rank(), get_world_size()
        self._counts, self._counting = new_state(device, (), DType.int32), False

    def _active_ranks(self, batch: Array) -> int:
        return min(self.size, max(len(batch) // LEAST_SHARE, 1))

    def share(self, batch: Array) -> Array:
        """This rank's part of the batch."""
        active = self._active_ranks(batch)
        return batch[self.rank :: active] if self.rank < active else batch[:LEAST_SHARE]

    def begin(self, batch: Array) -> None:
        """Tell the device whether this rank idles for the batch."""
        if (counting := self.rank < self._active_ranks(batch)) != self._counting:
            self._counting = counting
            self._counts._load(np.array(counting))

    def counted(self, amount: Tensor) -> Tensor:
        """In a step: `amount`, or zero while this rank idles."""
        return amount if self.size == 1 else amount * self._counts

    def weighted(self, mean_loss: Tensor, samples: int, full: int) -> Tensor:
        """The loss whose gradient, averaged over the ranks, counts each sample 1 / `full` times."""
        return self.counted(mean_loss * (samples * self.size / full))

    def total(self, *numbers: float) -> list[float]:
        """Sums over the ranks."""
        return ranks.total(*numbers) if (ranks := world()) else list(numbers)


def all_gather(number: float) -> list[float]:
    """Every rank's number, in the order of the ranks."""
    if (ranks := world()) is None:
        return [number]
    return ranks.total(*(number if rank == ranks.rank else 0 for rank in range(ranks.size)))


def broadcast_object(thing: _T) -> _T:
    """Rank 0's `thing`, on every rank."""
    if (ranks := world()) is None:
        return thing
    own = np.frombuffer(bytearray(pickle.dumps(thing)), np.uint8)
    size = int(all_gather(own.size)[0])
    ranks.broadcast(content := np.empty(size, np.uint8) if ranks.rank else own)
    return pickle.loads(content.data) if ranks.rank else thing


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails on any rank, all exit. If it fails on rank 0, only that one reports."""
    if (ranks := world()) is None:
        yield
        return
    try:
        yield
    except Exception:
        _, first_has_failed = ranks.total(1, 1 if ranks.rank == 0 else 0)
        if first_has_failed and ranks.rank != 0:
            raise SystemExit(2) from None
        raise
    if ranks.total(0, 0)[0]:
        raise SystemExit(2)
