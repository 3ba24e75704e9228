"""A tensor's elements in device memory."""

import functools
import itertools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._backends.interface import Allocation, Device
from tilegrad._compiler.frozen import check_size
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Shape

counter = itertools.count()
"""Gives out serials and versions, none of them twice."""


class Undisturbed:
    """Lets a compiled function that is called again and again skip most of its checks.

    `replay` is the serial of the replay that ran last. It is reset by anything that could make it
    stale: an operation's read, another program, or a change in what a tensor is made of.
    """

    __slots__ = ("replay",)

    def __init__(self) -> None:
        self.replay: int | None = None


undisturbed = Undisturbed()


@dataclass(frozen=True, eq=False)
class Layout:
    """All that a program needs to know of an input. It compares by identity, for speed.

    State, such as a parameter, is expected to come again with the same values.
    """

    device: Device
    shape: Shape
    dtype: DType
    order: Shape
    is_state: bool

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


layout_of = functools.lru_cache(maxsize=1 << 16)(Layout)


class Storage:
    """The elements are packed with their axes in `order`, outermost first.

    `serial` identifies its memory, and `version` its present values. Without an allocation it
    holds zeros, which take no memory until they are needed.
    """

    __slots__ = ("__weakref__", "_allocation", "layout", "serial", "shared_with", "version")

    def __init__(self, layout: Layout, allocation: Allocation | None = None) -> None:
        self.layout, self._allocation = layout, allocation
        self.serial = self.version = next(counter)
        self.shared_with: weakref.ref[Snapshot] | None = None

    @staticmethod
    def zeros(
        device: Device, shape: Shape, dtype: DType, order: Shape, *, is_state: bool = False
    ) -> "Storage":
        check_size(shape, math.prod(shape))
        return Storage(layout_of(device, tuple(shape), dtype, order, is_state))

    @staticmethod
    def empty(device: Device, shape: Shape, dtype: DType, order: Shape) -> "Storage":
        storage = Storage.zeros(device, shape, dtype, order)
        storage._reserve()
        return storage

    @staticmethod
    def of(array: Array, device: Device, order: Shape | None = None) -> "Storage":
        order = tuple(range(array.ndim)) if order is None else order
        storage = Storage.zeros(device, array.shape, dtypes.held_exactly(array.dtype), order)
        storage.upload(array)
        return storage

    @property
    def device(self) -> Device:
        return self.layout.device

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def order(self) -> Shape:
        return self.layout.order

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def is_row_major(self) -> bool:
        long = [axis for axis in self.order if self.shape[axis] > 1]
        return long == sorted(long)

    @property
    def allocation(self) -> Allocation:
        if self._allocation is None and self.nbytes:
            self.device.upload(self._reserve().memory, np.zeros(self.nbytes, np.uint8))
        return self._reserve()

    def _reserve(self) -> Allocation:
        if self._allocation is None:
            self._allocation = self.device.allocate(self.nbytes)
        return self._allocation

    def snapshot(self) -> "Snapshot":
        """The present values, for as long as the snapshot is held."""
        undisturbed.replay = None
        snapshot = None if self.shared_with is None else self.shared_with()
        if snapshot is None:
            snapshot = Snapshot(self)
            self.shared_with = weakref.ref(snapshot)
        return snapshot

    @property
    def held_snapshot(self) -> "Snapshot | None":
        return None if self.shared_with is None else self.shared_with()

    def prepare_to_write(self) -> None:
        """Give any snapshot a copy, and note that the values change."""
        if self.shared_with is not None:
            if (snapshot := self.shared_with()) is not None:
                snapshot.storage = self.copy()
            self.shared_with = None
        self.version = next(counter)

    def upload(self, array: Array) -> None:
        packed = np.ascontiguousarray(array.transpose(self.order), dtypes.to_numpy(self.dtype))
        self.prepare_to_write()
        if packed.size:
            self.device.upload(self._reserve().memory, packed.reshape(-1).view(np.uint8))

    def download(self) -> Array:
        if self._allocation is None:
            return np.zeros(self.shape, dtypes.to_numpy(self.dtype))
        packed = np.empty([self.shape[axis] for axis in self.order], dtypes.to_numpy(self.dtype))
        if packed.size:
            self.device.download(self._allocation.memory, packed.reshape(-1).view(np.uint8))
        return np.asarray(packed.transpose(ops.inverse(self.order)), order="C")

    def on_host(self) -> Array | None:
        """The elements where they lie, if the host can use the device's memory directly."""
        memory = self.device.host_bytes(self.allocation.memory)
        if memory is None:
            return None
        packed = memory[: self.nbytes].view(dtypes.to_numpy(self.dtype))
        packed = packed.reshape([self.shape[axis] for axis in self.order])
        return packed.transpose(ops.inverse(self.order))

    def copy(self) -> "Storage":
        other = Storage(self.layout)
        if self._allocation is not None and self.nbytes:
            self.device.copy(other._reserve().memory, self._allocation.memory, self.nbytes)
        return other

    def moved(self, device: Device) -> "Storage":
        """A copy on another device."""
        other = Storage(layout_of(device, self.shape, self.dtype, self.order, self.layout.is_state))
        if self._allocation is not None:
            other.upload(self.download())
        return other

    def grown(self, layout: Layout) -> "Storage":
        """A copy of its packed elements, at the start of a longer vector."""
        other = Storage(layout)
        self.device.copy(other._reserve().memory, self.allocation.memory, self.nbytes)
        return other

    def beginning(self, shape: Shape) -> "Storage":
        """The first elements of this vector, in row-major order. It takes over the memory."""
        layout = layout_of(self.device, shape, self.dtype, tuple(range(len(shape))), False)
        return Storage(layout, self._allocation)

    def part(self, offset: int, shape: Shape) -> "Storage":
        """A copy of `shape`'s elements, from byte `offset` on. Both are in row-major order."""
        other = Storage.empty(self.device, shape, self.dtype, tuple(range(len(shape))))
        self.device.copy(other.allocation.memory, self.allocation.memory, other.nbytes, offset)
        return other


class Snapshot:
    """Values that never change. They share a storage's memory until that is next written."""

    __slots__ = ("__weakref__", "storage")

    def __init__(self, storage: Storage) -> None:
        self.storage = storage


def leaf(data: Any) -> Node:
    """The input node for anything with a shape and a dtype."""
    node = Node(ops.Input(), (), data.shape, data.dtype)
    node.data = data
    return node
