"""The threads that fetch a loader's batches ahead."""

import contextlib
import copy
import itertools
import math
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tilegrad._runtime import tape
from tilegrad.utils.data._datasets import IterableDataset
from tilegrad.utils.data._isolation import Copier

MOST_COPIED_BYTES = 1 << 26
"""All workers together copy so much of a data set's arrays, unless they turn out to write more."""

_READ_ONLY = re.compile("read-?only|write?able", re.IGNORECASE)
_END = object()
_own = threading.local()


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    dataset: Any


class Worker:
    """Number `id` of `count` workers, with its own copy of the data set."""

    def __init__(self, id: int, count: int, dataset: Any) -> None:
        self._id, self._count, self._original = id, count, dataset
        self._copy(MOST_COPIED_BYTES // count)

    def _copy(self, budget: float) -> None:
        is_stream = isinstance(self._original, IterableDataset)
        self._copier = Copier(budget)
        dataset = self._copier.dataset(copy.copy(self._original) if is_stream else self._original)
        self.info = WorkerInfo(self._id, self._count, dataset)

    def _wrote_to_shared(self, error: Exception) -> bool:
        return self._copier.has_shared and _READ_ONLY.search(str(error)) is not None

    def fetch(self, function: Callable[[Any, Any], Any], key: Any) -> Any:
        """If the data set writes to a read-only array, it is asked again with full copies."""
        try:
            return function(self.info.dataset, key)
        except Exception as error:
            if not self._wrote_to_shared(error):
                raise
        self._copy(math.inf)
        return function(self.info.dataset, key)

    def stream(self, function: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        """A stream can start again with full copies only if it has given nothing yet."""
        has_begun = False
        try:
            for batch in function(self.info.dataset):
                has_begun = True
                yield batch
            return
        except Exception as error:
            if not self._wrote_to_shared(error):
                raise
            if has_begun:
                raise RuntimeError(
                    "this iterable data set writes to a large array of its own, which its workers "
                    "share; copy each sample before changing it, or use num_workers=0"
                ) from error
        self._copy(math.inf)
        yield from function(self.info.dataset)


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, which one it is. Elsewhere None."""
    worker: Worker | None = getattr(_own, "worker", None)
    return None if worker is None else worker.info


@contextlib.contextmanager
def _threads_for(workers: Sequence[Worker]) -> Iterator[list[ThreadPoolExecutor]]:
    with contextlib.ExitStack() as stack:
        threads = []
        for worker in workers:
            threads.append(ThreadPoolExecutor(1, "loader", setattr, (_own, "worker", worker)))
            stack.callback(threads[-1].shutdown, cancel_futures=True)
        yield threads


def _finished(fetch: Callable[..., Any], *arguments: Any) -> Any:
    """A worker runs what it has recorded, and reports its own bad indices."""
    batch = fetch(*arguments)
    tape.flush()
    tape.raise_failed_checks()
    return batch


def in_order(
    fetch: Callable[[Any, Any], Any], keys: Iterable[Any], workers: Sequence[Worker], ahead: int
) -> Iterator[Any]:
    """`fetch(a worker's data set, key)` for each key, up to `ahead` keys ahead."""
    with _threads_for(workers) as threads:
        waiting: deque[Future[Any]] = deque()
        for number, key in zip(itertools.cycle(range(len(workers))), keys):
            waiting.append(threads[number].submit(_finished, workers[number].fetch, fetch, key))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def in_turn(
    stream: Callable[[Any], Iterator[Any]], workers: Sequence[Worker], ahead: int
) -> Iterator[Any]:
    """An item from each worker's `stream` of its data set in turn, until all end."""
    with _threads_for(workers) as threads:
        streams = [worker.stream(stream) for worker in workers]

        def asked(number: int) -> tuple[int, Future[Any]]:
            return number, threads[number].submit(_finished, next, streams[number], _END)

        waiting = deque(asked(turn % len(workers)) for turn in range(ahead))
        while waiting:
            number, future = waiting.popleft()
            if (batch := future.result()) is not _END:
                waiting.append(asked(number))
                yield batch
