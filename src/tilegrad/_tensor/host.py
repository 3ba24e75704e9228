"""Tensors' values on their way to and from NumPy, without a kernel wherever that can be."""

import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import constant
from tilegrad._runtime.calls import Call
from tilegrad._runtime.cell import Cell, Exposure, borrowing, copy_on_write
from tilegrad._runtime.operations import literal
from tilegrad._runtime.overwrites import CellView, Rebinding, SharedValue
from tilegrad._runtime.storage import Storage
from tilegrad._runtime.tape import (
    graphs_using,
    lock,
    needs_python,
    note_overwrite,
    thread,
    undo_later,
)
from tilegrad._tensor import emulation
from tilegrad._tensor.arguments import checked_shape
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.recording import (
    assign,
    from_host,
    host_view,
    is_tracked,
    on_host,
    record_on,
    stored,
)

T = TypeVar("T", bound=TensorBase)


def copy_of(kind: type[TensorBase], tensor: TensorBase) -> Array:
    array, cell = on_host(kind, tensor), tensor._cell
    if emulation.bits_of(tensor):
        return np.array(array, emulation.numpy_type(tensor), order="C")
    is_new = not tensor._views and (cell.exposure is None or not cell.exposure.is_mirror)
    return array if is_new else np.array(array, order="C")


def exposed(tensor: TensorBase, *, row_major: bool) -> Array:
    """An array in the tensor's memory. Each sees what is written to the other."""
    needs_python("a tensor's value is read")
    cell = tensor._cell
    with lock:
        storage = cell.current()
        is_new = cell.exposure is None and cell.device.name == "cpu"
        graphs = graphs_using(cell) if is_new else []
        snapshot = storage.snapshot() if graphs else None
        array = cell.expose(row_major=row_major)
        for graph, uses in graphs:
            assert snapshot is not None
            for slot, views in uses.items():
                graph.overwrites.shared[slot] = SharedValue(CellView(cell, views), snapshot, views)
        thread.tape(cell.device).raise_failed_check()
    return host_view(array, tensor._views)


def sharing(kind: type[T], array: Array, cpu: Device) -> T:
    """A tensor that shares the array's memory, unless its elements have to be converted."""
    cell = borrowing(array, cpu)
    if cell is None:
        cell = Cell.holding(Storage.of(array, cpu))
        if array.dtype == dtypes.to_numpy(cell.type.dtype) and array.size:
            cell.exposure = Exposure(array, is_mirror=True)
    cell.emulated = emulation.of_array(array)
    return stored(kind, cell)


def copied(kind: type[T], array: Array, device: Device) -> T:
    """A tensor with a copy of a user's array."""
    tensor = from_host(kind, array, device)
    tensor._cell.emulated = emulation.of_array(array)
    tensor._cell.emulated = emulation.of_copy(tensor)  # It has none of the array's gaps.
    return tensor


def in_place(tensor: TensorBase) -> Array | None:
    """The tensor's elements for the host to write to, if nothing has to be run or copied first."""
    cell = tensor._cell
    storage, exposure = cell.storage, cell.exposure
    if cell.device.name != "cpu" or cell.tape is not None or thread.call is not None:
        return None
    if storage is None or storage.held_snapshot is not None:
        return None
    whole = storage.on_host() if exposure is None else exposure.array
    assert whole is not None
    part = host_view(whole, tensor._views)
    if not (part.flags.writeable and np.may_share_memory(part, whole)):
        return None
    cell.make_writable()
    storage.prepare_to_write()
    return part


def load(kind: type[TensorBase], tensor: TensorBase, array: Array) -> None:
    """Give the tensor these values, converted to its type. Its gradient takes no notice."""
    needs_python("values are loaded from the host")
    cell = tensor._cell
    with lock:
        if tensor._is_data:
            note_overwrite(cell)
        if not tensor._views:
            undo_later(cell.storage, cell)
            cell.load(array)
        elif (part := in_place(tensor)) is not None:
            part[...] = array
        else:
            values = from_host(kind, array.astype(dtypes.to_numpy(cell.type.dtype)), cell.device)
            assign(kind, (kind._over(cell, tensor._views), values))


def keep_as_state(tensor: TensorBase) -> None:
    """Have programs treat the tensor as a weight. A view stays a part of its base."""
    if not tensor._views and not tensor._cell.is_state:
        needs_python("a parameter or buffer is made")
        with lock:
            tensor._cell.keep_as_state()


def rebind(tensor: TensorBase, other: TensorBase) -> None:
    """For `tensor.data = other`."""
    old, new = weakref.ref(tensor._cell), CellView(other._cell, other._views)
    note_overwrite(
        tensor._cell, Rebinding(weakref.ref(tensor), id(tensor), old, tensor._views, new)
    )
    tensor._become(other)


def move_in_place(kind: type[TensorBase], tensor: TensorBase, device: Device, dtype: DType) -> None:
    """Give the tensor, and its gradient, new memory of this type there. Aliases stay behind."""
    if tensor._cell.device is not device or tensor._type.dtype is not dtype:
        needs_python("a model is moved")
        Call.moves += 1
        cell = Cell.of_state(device, tensor._type.shape, dtype)
        cell.load(on_host(kind, tensor))
        cell.emulated = emulation.of_copy(tensor)
        tensor._become(kind._over(cell))
        if tensor._grad is not None:
            move_in_place(kind, tensor._grad, device, dtype)


def full(kind: type[T], size: Sequence[Any], value: Any, dtype: DType, device: Device) -> T:
    """A constant tensor. It is part of a compiled function's program, or filled by the host."""
    shape = checked_shape([size])
    value = value.item() if hasattr(value, "item") else value
    if thread.call is not None:
        made: T = record_on(kind, device, constant, [literal(value), shape, dtype])
        return made
    storage = Storage.zeros(device, shape, dtype, tuple(range(len(shape))))
    if (element := _element(value, dtype)).tobytes().strip(b"\0"):
        storage.upload(np.broadcast_to(element, shape))
    return kind._over(Cell.holding(storage))


def _element(value: float, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return np.array(ops.number(value, dtype).value).astype(dtypes.to_numpy(dtype))


def duplicate(cell: Cell, *, lazily: bool = False) -> Cell:
    """A copy. One that is made `lazily`, on the CPU, shares memory until its own first write."""
    needs_python("a tensor is copied")
    with lock:
        storage = cell.current()
        twin = copy_on_write(storage) if lazily else Cell.holding(storage.copy())
    twin.emulated = cell.emulated
    return twin


def are_same_view(first: TensorBase, second: TensorBase) -> bool:
    """Whether they show the same elements, and share their gradient."""
    alike = first._cell is second._cell and first._views == second._views
    return alike and (first._root is second._root or not is_tracked(second))


def wrote_on_host(kind: type[TensorBase], target: TensorBase, values: object) -> bool:
    """Try to write a number, or a tensor of the same type, without a kernel."""
    if is_tracked(target) or target._cell.device.name != "cpu" or thread.call is not None:
        return False
    if emulation.bits_of(target):  # The values may have to wrap around.
        return False
    if isinstance(values, TensorBase):
        cell = values._cell
        at_hand = cell.tape is None and cell.device is target._cell.device
        if not at_hand or values._type is not target._type or is_tracked(values):
            return False
    elif not isinstance(values, int | float):
        return False
    with lock:
        tape = thread.tape(target._cell.device)
        if tape.unchecked or (part := in_place(target)) is None:  # A failed check stops writes.
            return False
        if target._is_data:
            note_overwrite(target._cell)
        is_tensor = isinstance(values, TensorBase)
        part[...] = on_host(kind, values) if is_tensor else _element(values, target._type.dtype)  # type: ignore[arg-type]
    return True
