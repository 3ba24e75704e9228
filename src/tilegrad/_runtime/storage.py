"""A tensor's elements in device memory."""

import math
from typing import Any

import numpy as np

from tilegrad._backends.interface import Allocation, Device
from tilegrad._compiler.frozen import check_size
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Shape, inverse


class Storage:
    """The elements are packed with their axes in `order`, outermost first."""

    __slots__ = ("allocation", "device", "dtype", "order", "shape")

    def __init__(self, allocation: Allocation, shape: Shape, dtype: DType, order: Shape) -> None:
        self.allocation, self.shape, self.dtype, self.order = allocation, shape, dtype, order
        self.device = allocation.device

    @staticmethod
    def empty(device: Device, shape: Shape, dtype: DType, order: Shape) -> "Storage":
        check_size(shape, math.prod(shape))
        return Storage(device.allocate(math.prod(shape) * dtype.itemsize), shape, dtype, order)

    @staticmethod
    def of(array: Array, device: Device, order: Shape | None = None) -> "Storage":
        order = tuple(range(array.ndim)) if order is None else order
        storage = Storage.empty(device, array.shape, dtypes.from_numpy(array.dtype), order)
        storage.upload(array)
        return storage

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def upload(self, array: Array) -> None:
        packed = np.ascontiguousarray(array.transpose(self.order), dtypes.to_numpy(self.dtype))
        if packed.size:
            self.device.upload(self.allocation.memory, packed.reshape(-1).view(np.uint8))

    def download(self) -> Array:
        packed = np.empty([self.shape[axis] for axis in self.order], dtypes.to_numpy(self.dtype))
        if packed.size:
            self.device.download(self.allocation.memory, packed.reshape(-1).view(np.uint8))
        return np.asarray(packed.transpose(inverse(self.order)), order="C")

    def copy(self) -> "Storage":
        other = Storage.empty(self.device, self.shape, self.dtype, self.order)
        if self.nbytes:
            self.device.copy(other.allocation.memory, self.allocation.memory, self.nbytes)
        return other

    def rows(self, start: int, shape: Shape) -> "Storage":
        """A copy of `shape`'s elements, from row `start` on. Both are in row-major order."""
        other = Storage.empty(self.device, shape, self.dtype, tuple(range(len(shape))))
        offset = start * (self.nbytes // self.shape[0])
        self.device.copy(other.allocation.memory, self.allocation.memory, other.nbytes, offset)
        return other


def leaf(data: Any) -> Node:
    """The input node for anything with a shape and a dtype."""
    node = Node(ops.Input(), (), data.shape, data.dtype)
    node.data = data
    return node
