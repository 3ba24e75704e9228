"""The threads that fetch a loader's batches ahead."""

import contextlib
import copy
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from tilegrad._runtime import tape
from tilegrad.utils.data._datasets import Dataset

_END = object()
_own = threading.local()


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    dataset: Any


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, which one it is. Elsewhere None."""
    return getattr(_own, "info", None)


@contextlib.contextmanager
def _started(datasets: Sequence[Any]) -> Iterator[list[ThreadPoolExecutor]]:
    """One thread for each data set."""
    with contextlib.ExitStack() as stack:
        workers = []
        for number, dataset in enumerate(datasets):
            info = WorkerInfo(number, len(datasets), dataset)
            workers.append(ThreadPoolExecutor(1, "loader", setattr, (_own, "info", info)))
            stack.callback(workers[-1].shutdown, cancel_futures=True)
        yield workers


def _own_copy(dataset: Any, copies: dict[int, Any]) -> Any:
    """A shallow copy, down through the data sets that it wraps.

    So what a worker keeps in an attribute, such as a file that it opens on first use, is its own.
    Objects that are more than their attributes, or that clean up after themselves, are shared.
    """
    kind: Any = type(dataset)
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    if kind.__new__ is not object.__new__ or has_slots or hasattr(kind, "__del__"):
        return dataset
    if id(dataset) not in copies and hasattr(dataset, "__dict__"):
        twin = copies[id(dataset)] = object.__new__(kind)
        for name, held in vars(dataset).items():
            if name == "datasets" and type(held) is list:
                held = [_own_copy(each, copies) for each in held]
            elif name == "dataset" or isinstance(held, Dataset):
                held = _own_copy(held, copies)
            vars(twin)[name] = held
    return copies.get(id(dataset), dataset)


def _finished(fetch: Callable[..., Any], *arguments: Any) -> Any:
    """A worker runs what it has recorded, and reports its own bad indices."""
    batch = fetch(*arguments)
    tape.flush()
    tape.raise_failed_checks()
    return batch


def in_order(
    fetch: Callable[[Any, Any], Any], keys: Iterable[Any], dataset: Any, count: int, ahead: int
) -> Iterator[Any]:
    """`fetch(its data set, key)` for each key, by `count` workers up to `ahead` keys ahead."""
    copies = [_own_copy(dataset, {}) for _ in range(count)]
    with _started(copies) as workers:
        waiting: deque[Future[Any]] = deque()
        for number, key in zip(itertools.cycle(range(count)), keys):
            waiting.append(workers[number].submit(_finished, fetch, copies[number], key))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def in_turn(
    stream: Callable[[Any], Iterator[Any]], dataset: Any, count: int, ahead: int
) -> Iterator[Any]:
    """An item from each worker's `stream` of its copy of the data set in turn, until all end."""
    copies = [_own_copy(copy.copy(dataset), {}) for _ in range(count)]
    with _started(copies) as workers:
        streams = [stream(each) for each in copies]

        def asked(number: int) -> tuple[int, Future[Any]]:
            return number, workers[number].submit(_finished, next, streams[number], _END)

        waiting = deque(asked(turn % count) for turn in range(ahead))
        while waiting:
            number, future = waiting.popleft()
            if (batch := future.result()) is not _END:
                waiting.append(asked(number))
                yield batch
