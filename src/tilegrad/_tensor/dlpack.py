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
from tilegrad._backends.interface import Device
from tilegrad._compiler.frozen import check_size
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._runtime.cell import Cell, borrowing
from tilegrad._runtime.storage import Storage
from tilegrad._tensor import emulation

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


def lend(array: Array, device: Device, version: tuple[int, int] | None) -> Any:
    """A capsule for an array over the device's memory."""
    device.synchronize()
    is_bfloat = dtypes.held_exactly(array.dtype) is DType.bfloat16
    capsule = (array.view(np.uint16) if is_bfloat else array).__dlpack__(max_version=version)
    header = _header(capsule)
    header.kind, header.number = device_code(device)
    if is_bfloat:
        header.code = _BFLOAT
    return capsule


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


def borrow(source: Any, copy: bool | None) -> Cell:
    """In the source's memory, if that holds one of our types without gaps."""
    header = _header(capsule := _capsule(source))
    device = _device(header.kind, header.number)
    says_if_writable = _name_of(capsule) != b"dltensor"
    with _as_host_memory(header):
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    if not says_if_writable:  # NumPy then takes it for read-only, and other libraries do not.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    if header.code == _BFLOAT:
        array = array.view(dtypes.to_numpy(DType.bfloat16))
    check_size(array.shape, array.size)
    cell = _cell_for(array, device, copy)
    cell.emulated = emulation.of_array(array)
    return cell


def _cell_for(array: Array, device: Device, copy: bool | None) -> Cell:
    dtype = dtypes.held_exactly(array.dtype)
    if not array.size:
        return Cell.holding(Storage.zeros(device, array.shape, dtype, tuple(range(array.ndim))))
    if (cell := borrowing(array, device)) is not None:
        if not copy and array.ctypes.data % device.ALIGNMENT == 0:
            return cell
        if copy is not False:
            return Cell.holding(cell.current().copy())
    elif copy is not False and device.name == "cpu":
        return Cell.holding(Storage.of(array, device))
    raise BufferError(
        f"on {device.name}, an array of {array.dtype} with strides {array.strides} cannot be "
        f"shared; make a contiguous copy of it, of type {dtype.value}"
    )
