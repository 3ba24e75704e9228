"""Cells: the memory that a tensor and its views share."""

import sys
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilegrad._backends.interface import Allocation, Device
from tilegrad._compiler.frozen import state_order
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Shape
from tilegrad._runtime.operations import TensorType, type_of
from tilegrad._runtime.storage import Storage, layout_of, undisturbed

UNSHARED = (lambda holder: sys.getrefcount(holder.thing))(SimpleNamespace(thing=object()))
"""What `sys.getrefcount(a.b)` gives if nothing but `a` refers to `b`."""


class Pending(Protocol):
    def flush(self) -> None: ...


class Emulated(NamedTuple):
    """PyTorch's `strides` unless they are row-major, and 8 or 16 `bits` for its int8 or int16."""

    strides: Shape | None
    bits: int | None


class Cell:
    """Its value is in `storage` or, while `tape` is set, still to be computed in `slot` of that.

    A cell that has storage keeps it, and programs update it in place. Those who need the old
    values hold a snapshot.
    """

    __slots__ = ("__weakref__", "device", "emulated", "exposure", "slot", "storage", "tape", "type")

    def __init__(self, device: Device, type: TensorType, storage: Storage | None) -> None:
        self.device, self.type, self.storage = device, type, storage
        self.tape: Pending | None = None
        self.slot = 0
        self.exposure: Exposure | None = None
        self.emulated: Emulated | None = None

    @staticmethod
    def holding(storage: Storage) -> "Cell":
        layout = storage.layout
        return Cell(layout.device, type_of(layout.shape, layout.dtype), storage)

    @staticmethod
    def of_state(device: Device, shape: Shape, dtype: DType) -> "Cell":
        """Zeros, laid out as kernels want weights to be."""
        order = state_order(len(shape))
        return Cell.holding(Storage.zeros(device, shape, dtype, order, is_state=True))

    @property
    def is_state(self) -> bool:
        return self.storage is not None and self.storage.layout.is_state

    def current(self) -> Storage:
        """Its storage, brought up to date."""
        if self.tape is not None:
            self.tape.flush()
        storage, exposure = self.storage, self.exposure
        if storage is None:
            raise RuntimeError("this tensor has no value, since the program to compute it failed")
        if exposure is not None:
            if exposure.is_mirror:
                storage.upload(exposure.array)
            else:
                storage.prepare_to_write()
            if not exposure.is_held():
                self.exposure = None
        return storage

    def load(self, array: Array) -> None:
        """Take values from the host, without a kernel. They are converted to the cell's type."""
        shape, dtype = self.type.shape, self.type.dtype
        assert array.shape == shape
        self.make_writable()
        if self.storage is None:
            self.storage = Storage.zeros(self.device, shape, dtype, tuple(range(len(shape))))
        self.storage.upload(array)
        self.tape = None
        self.publish()

    def make_writable(self) -> None:
        """Called before each write. If another library's memory is read-only, it is copied."""
        if self.exposure is not None:
            self.exposure.writes += 1
            if not self.exposure.array.flags.writeable:
                self.storage, self.exposure = self.current().copy(), None

    def publish(self) -> None:
        """After a write to the storage, let another library see it."""
        if self.exposure is not None and self.exposure.is_mirror:
            assert self.storage is not None
            self.exposure.array[...] = self.storage.download()

    def keep_as_state(self) -> None:
        """Lay the values out as kernels want weights to be."""
        old, undisturbed.replay = self.current(), None
        if not old.layout.is_state:
            order = state_order(len(old.shape))
            layout = layout_of(self.device, old.shape, old.dtype, order, True)
            if order == old.order:
                old.layout = layout
            elif self.exposure is None or self.device.name == "cpu":
                self.storage = Storage(layout)
                self.storage.upload(old.download())
                if self.exposure is not None:
                    self.exposure.is_mirror = True

    def expose(self, *, row_major: bool) -> Array:
        """An array in which another library sees this cell's values, and may change them."""
        storage, undisturbed.replay = self.current(), None
        if self.exposure is None:
            storage.prepare_to_write()
            is_mirror = row_major and not storage.is_row_major
            self.exposure = Exposure(storage.download() if is_mirror else _over(storage), is_mirror)
        return self.exposure.array[...]


class Exposure:
    """Another library's access to a cell, through `array`.

    That lies in the cell's own memory or, if it `is_mirror`, is copied in before each read and out
    after each write. An array over a GPU's memory only describes it, and is never read.
    `writes` counts our own, which tells them from the other library's.
    """

    __slots__ = ("array", "is_mirror", "writes")

    def __init__(self, array: Array, is_mirror: bool) -> None:
        self.array, self.is_mirror, self.writes = array, is_mirror, 0

    def is_held(self) -> bool:
        """Whether anything but this object may still reach the array's memory."""
        if sys.getrefcount(self.array) > UNSHARED or not self.array.flags.writeable:
            return True
        array = self.array
        while isinstance(array.base, np.ndarray):
            if sys.getrefcount(array.base) > UNSHARED:
                return True
            array = array.base
        return not (array.base is None or isinstance(array.base, _Description))


class _Description:
    """Memory as NumPy takes it. It keeps `owner` alive."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = {"version": 3, **interface}, owner


def _described(address: int, storage: Storage, owner: object) -> Array:
    dtype, strides = dtypes.to_numpy(storage.dtype), ops.dense_strides(storage.shape, storage.order)
    interface = {
        "data": (address, False),
        "shape": storage.shape,
        "strides": tuple(each * dtype.itemsize for each in strides),
        "typestr": np.dtype(f"u{dtype.itemsize}").str,
    }
    return np.asarray(_Description(interface, owner)).view(dtype)


def _over(storage: Storage) -> Array:
    allocation = storage.allocation
    return _described(storage.device.address(allocation.memory), storage, allocation)


class _Borrowed(Allocation):
    """Another library's memory. It goes back once our kernels are done with it."""

    __slots__ = ("owner",)

    def __init__(self, device: Device, memory: Any, owner: Exposure) -> None:
        super().__init__(device, memory, owner.array.nbytes)
        self.owner = owner

    def __del__(self) -> None:
        self.device.synchronize()


def copy_on_write(storage: Storage) -> Cell:
    """A cell that reads the storage's memory, which is the host's, until it is first written."""
    array = _over(storage)
    array.flags.writeable = False
    return borrowing(array, storage.device) or Cell.holding(storage.copy())


def borrowing(array: Array, device: Device) -> Cell | None:
    """A cell in the array's memory, if that holds one of our types, aligned and without gaps."""
    dtype, order = dtypes.held_exactly(array.dtype), tuple(range(array.ndim))
    if not array.flags.c_contiguous:
        order = tuple(sorted(order, key=lambda axis: -array.strides[axis]))
    fits = array.dtype == dtypes.to_numpy(dtype) and array.flags.aligned and array.size
    if not (fits and array.transpose(order).flags.c_contiguous):
        return None
    exposure, blank = Exposure(array, False), Storage.zeros(device, array.shape, dtype, order)
    # The memory is described afresh, so that only the exposure refers to the array.
    memory = device.over(_described(array.ctypes.data, blank, None).transpose(order))
    cell = Cell.holding(Storage(blank.layout, _Borrowed(device, memory, exposure)))
    cell.exposure = exposure
    return cell
