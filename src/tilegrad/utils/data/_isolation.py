"""A worker's own copy of a data set. As in a forked process, what it changes there stays there."""

import ctypes
import mmap
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._runtime.cell import Cell
from tilegrad._tensor import host
from tilegrad._tensor.tensor import Tensor
from tilegrad.utils.data._datasets import Dataset

MOST_ITEMS_AT_ONCE = 256
"""The items of a longer list or dict are copied when they are first read."""


class Copier:
    """Copies attributes, lists, tuples and dicts, and `budget` bytes of arrays and CPU tensors.

    Beyond that it shares memory, and then `has_shared`: a tensor is copied at its first write, and
    an array is read-only. Objects of other kinds, such as files, are left as they are.
    """

    def __init__(self, budget: float) -> None:
        self._budget, self.has_shared = budget, False
        self._copies: dict[int, tuple[object, Any]] = {}

    def dataset(self, dataset: Any) -> Any:
        """One that is more than its attributes, or that cleans up after itself, is shared."""
        kind: Any = type(dataset)
        if kind in (list, tuple, dict, np.ndarray, Tensor) or id(dataset) in self._copies:
            return self.copy(dataset)
        has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
        is_plain = kind.__new__ is object.__new__ and hasattr(dataset, "__dict__")
        if not is_plain or has_slots or hasattr(kind, "__del__"):
            return dataset
        twin = self._noted(dataset, object.__new__(kind))
        for name, held in vars(dataset).items():
            if name == "datasets" and type(held) is list:
                vars(twin)[name] = list(map(self.dataset, held))
            else:
                vars(twin)[name] = self.dataset(held) if name == "dataset" else self.copy(held)
        return twin

    def copy(self, thing: Any) -> Any:
        kind = type(thing)
        if id(thing) in self._copies:
            return self._copies[id(thing)][1]
        if kind is np.ndarray and thing.flags.writeable and not _is_shared_by_processes(thing):
            return self._noted(thing, self._array(thing))
        if kind is Tensor and thing.device == "cpu" and not thing.requires_grad:
            return self._noted(thing, Tensor._over(self._cell(thing._cell), thing._views))
        if kind is tuple:
            return tuple(map(self.copy, thing))
        if kind is list:
            return self._list(thing)
        if kind is dict:
            return self._dict(thing)
        return self.dataset(thing) if isinstance(thing, Dataset) else thing

    def _noted(self, original: object, twin: Any) -> Any:
        """Both are kept, so that their ids stay their own. A copy is not copied again."""
        self._copies[id(original)] = self._copies[id(twin)] = original, twin
        return twin

    def _affords(self, nbytes: int) -> bool:
        if nbytes > self._budget:
            self.has_shared = True
            return False
        self._budget -= nbytes
        return True

    def _array(self, array: Array) -> Array:
        if self._affords(array.nbytes):
            return array.copy(order="K")
        view = array.view()
        view.flags.writeable = False
        return view

    def _cell(self, cell: Cell) -> Any:
        if id(cell) not in self._copies:
            is_small = self._affords(cell.type.nbytes)
            self._noted(cell, host.duplicate(cell, lazily=not is_small))
        return self._copies[id(cell)][1]

    def _list(self, items: list[Any]) -> Any:
        if len(items) > MOST_ITEMS_AT_ONCE:
            are_values = isinstance(items[0], int | float | str | bytes | np.generic | None)
            return self._noted(items, list(items) if are_values else _LazyList(items, self))
        twin = self._noted(items, [])
        twin += map(self.copy, items)
        return twin

    def _dict(self, items: dict[Any, Any]) -> Any:
        if len(items) > MOST_ITEMS_AT_ONCE:
            return self._noted(items, _LazyDict(items, self))
        twin = self._noted(items, {})
        twin |= {key: self.copy(item) for key, item in items.items()}
        return twin


def _is_shared_by_processes(array: Array) -> bool:
    """A forked worker's writes to a mapped file or to shared memory do last."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return isinstance(owner, mmap.mmap | ctypes.Array)


class _LazyList(list[Any]):
    def __init__(self, items: list[Any], copier: Copier) -> None:
        super().__init__(items)
        self._copier = copier

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self[n] for n in range(len(self))[index]]
        return self._copier.copy(super().__getitem__(index))

    def __iter__(self) -> Iterator[Any]:
        return map(self._copier.copy, super().__iter__())

    def __reduce__(self) -> Any:
        return list, (list(self),)


class _LazyDict(dict[Any, Any]):
    def __init__(self, items: dict[Any, Any], copier: Copier) -> None:
        super().__init__(items)
        self._copier = copier

    def __getitem__(self, key: Any) -> Any:
        return self._copier.copy(super().__getitem__(key))

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
