"""Cells: the state that programs update in place."""

import weakref
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._compiler.frozen import state_order
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Shape
from tilegrad._runtime.storage import Storage, leaf


class Changes:
    """Counts whatever could make a trace stale. While it stands still, a replay checks nothing."""

    count: ClassVar[int] = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


class Cell:
    """Values read from a cell never change: if one is still held, the cell writes to a copy.

    A gradient's cell outlives `zero_grad`, which only makes it not `present` and calls `on_clear`.
    A cell starts as zeros, which take no memory until they are needed. If it `has_dependants`, a
    program keeps values derived from it, and must hear of changes from elsewhere.
    """

    def __init__(self, device: Device, shape: Shape, dtype: DType, *, present: bool = True) -> None:
        self.device, self.shape, self.dtype, self.present = device, shape, dtype, present
        self.order = state_order(len(shape))
        self.has_dependants = False
        self.on_clear: Callable[[], None] | None = None
        self._storage: Storage | None = None
        self._lent: weakref.ref[Node] | None = None

    @staticmethod
    def of(array: Array, device: Device) -> "Cell":
        cell = Cell(device, array.shape, dtypes.from_numpy(array.dtype))
        cell.load(array)
        return cell

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            zeros = np.zeros([self.shape[axis] for axis in self.order], dtypes.to_numpy(self.dtype))
            self._storage = Storage.empty(self.device, self.shape, self.dtype, self.order)
            self._storage.upload(zeros.transpose(np.argsort(self.order)))
        return self._storage

    def snapshot(self) -> Node:
        """The present value, for good."""
        node = self._lent() if self._lent else None
        if node is None:
            node = leaf(self.storage)
            self._lent = weakref.ref(node)
            Changes.note()
        return node

    def writable(self) -> Storage:
        if self._lent and self._lent():
            self._replace(self.storage.copy())
        self._lent = None
        return self.storage

    def load(self, array: Array) -> None:
        """Take new values from the host. They are converted to the cell's type."""
        assert array.shape == self.shape
        if self._storage is None or (self._lent and self._lent()):
            self._replace(Storage.empty(self.device, self.shape, self.dtype, self.order))
        self.storage.upload(array)
        if self.has_dependants:
            Changes.note()

    def move(self, device: Device) -> None:
        if device is not self.device:
            old, self.device = self._storage, device
            self._replace(old and Storage.of(old.download(), device, self.order))

    def clear(self) -> None:
        on_clear, self.on_clear = self.on_clear, None
        if on_clear:
            on_clear()

    def set_present(self, present: bool) -> None:
        if present != self.present:
            self.present = present
            Changes.note()

    def _replace(self, storage: Storage | None) -> None:
        self._storage, self._lent = storage, None
        Changes.note()
