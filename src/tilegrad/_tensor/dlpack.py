"""DLPack: other libraries' arrays as tensors, and tensors as theirs, in the same memory.

NumPy makes and consumes the capsules, and so keeps each side's memory alive for the other. It
knows neither GPUs nor bfloat16, so for it a capsule's header is relabelled as host memory that
holds integers. An array over GPU memory only describes it, and is never read.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilegrad._backends import registry
from tilegrad._backends.interface import Allocation, Device
from tilegrad._compiler.frozen import check_size
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.ops import dense_strides
from tilegrad._runtime.storage import Storage

VERSION = 1, 0
HOST = 1, 0
_KINDS = {"cpu": 1, "cuda": 2, "opencl": 4}
_PINNED = 3
_UNSIGNED, _BFLOAT = 1, 4
_VERSIONED_PREFIX = 32
"""The bytes of a version, an owner, a deleter and flags, which newer capsules begin with."""


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("kind", ctypes.c_int32),
        ("number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _header(capsule: object) -> _Header:
    name = _name_of(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise BufferError("this capsule is used up; give from_dlpack the array itself")
    return _Header.from_address(
        _pointer_in(capsule, name) + _VERSIONED_PREFIX * (name != b"dltensor")
    )


def device_code(device: Device) -> tuple[int, int]:
    kind, _, number = device.name.partition(":")
    return _KINDS[kind], int(number or 0)


def _device(kind: int, number: int) -> Device:
    if kind not in (_KINDS["cpu"], _KINDS["cuda"], _PINNED):
        raise BufferError(
            f"DLPack's device type {kind} cannot be shared; move the array to the CPU"
        )
    return registry.device(f"cuda:{number}" if kind == _KINDS["cuda"] else "cpu")


def described(storage: Storage, owner: object, *, writable: bool = False) -> Array:
    """An array over `storage`, which keeps `owner` alive. bfloat16 appears as its bits."""
    dtype = (
        np.dtype(np.uint16) if storage.dtype is DType.bfloat16 else dtypes.to_numpy(storage.dtype)
    )
    interface = {
        "version": 3,
        "data": (storage.device.address(storage.allocation.memory), not writable),
        "shape": storage.shape,
        "strides": tuple(n * dtype.itemsize for n in dense_strides(storage.shape, storage.order)),
        "typestr": dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def lend(storage: Storage, owner: object, version: tuple[int, int] | None, *, is_copy: bool) -> Any:
    """A capsule. Only from version 1.0 on can it say that the memory is not to be written."""
    storage.device.synchronize()
    writable = is_copy or not version or version < VERSION
    capsule = described(storage, owner, writable=writable).__dlpack__(max_version=version)
    header = _header(capsule)
    header.kind, header.number = device_code(storage.device)
    if storage.dtype is DType.bfloat16:
        header.code = _BFLOAT
    return capsule


class _Borrowed(Allocation):
    """Another library's memory. It goes back once our kernels are done with it."""

    __slots__ = ("owner",)

    def __init__(self, device: Device, memory: Any, owner: Array) -> None:
        super().__init__(device, memory, owner.nbytes)
        self.owner = owner

    def __del__(self) -> None:
        self.device.synchronize()


def _capsule(source: Any) -> object:
    """The producer makes our stream wait for its own work."""
    if type(source).__name__ == "PyCapsule":
        return source
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"a {type(source).__name__} does not support DLPack; use tg.tensor(data)")
    stream = _device(*source.__dlpack_device__()).stream_handle()
    try:
        return source.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # The protocol's way to find out that a producer is older than 1.0.
        return source.__dlpack__(stream=stream)


@contextlib.contextmanager
def _as_host_memory(header: _Header) -> Iterator[None]:
    original = header.kind, header.number, header.code
    header.kind, header.number = HOST
    header.code = _UNSIGNED if header.code == _BFLOAT else header.code
    try:
        yield
    finally:
        header.kind, header.number, header.code = original


def borrow(source: Any, copy: bool | None) -> Storage:
    """In the source's memory, if that holds one of our types without gaps."""
    header = _header(capsule := _capsule(source))
    device = _device(header.kind, header.number)
    with _as_host_memory(header):
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    if header.code == _BFLOAT:
        array = array.view(dtypes.to_numpy(DType.bfloat16))
    check_size(array.shape, array.size)
    dtype, order = dtypes.from_numpy(array.dtype), tuple(range(array.ndim))
    if not array.flags.c_contiguous:
        order = tuple(sorted(order, key=lambda axis: -array.strides[axis]))
    if not array.size:
        return Storage.empty(device, array.shape, dtype, order)
    packed = array.transpose(order)
    if array.dtype == dtypes.to_numpy(dtype) and packed.flags.c_contiguous and array.flags.aligned:
        allocation = _Borrowed(device, device.over(packed), array)
        storage = Storage(allocation, array.shape, dtype, order)
        if not copy and array.ctypes.data % device.ALIGNMENT == 0:
            return storage
        if copy is not False:
            return storage.copy()
    elif copy is not False and device.name == "cpu":
        return Storage.of(array, device)
    raise BufferError(
        f"on {device.name}, an array of {array.dtype} with strides {array.strides} cannot be "
        f"shared; make a contiguous copy of it, of type {dtype.value}"
    )
