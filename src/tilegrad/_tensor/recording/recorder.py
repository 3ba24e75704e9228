"""Records an operation on tensors, and moves its operands and results to and from the host."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Shape, cast, expand
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.history import History, Transfer
from tilegrad._runtime.operations import (
    DOUBLE,
    FLOAT,
    FLOAT_BESIDE_NARROW,
    INTEGER,
    Literal,
    Number,
    Operation,
    TensorType,
    known,
    literal,
    operation_for,
)
from tilegrad._runtime.storage import Storage
from tilegrad._runtime.tape import Tape, lock, needs_python, thread
from tilegrad._tensor import emulation
from tilegrad._tensor.arguments import HashableList, not_a_tensor
from tilegrad._tensor.axis_orders import like_input, ordered
from tilegrad._tensor.base import LEAF, TensorBase
from tilegrad._tensor.recording.slots import (
    copied_out,
    host_view,
    tape_for,
    tracked_slot,
    value_slot,
)

T = TypeVar("T", bound=TensorBase)
SMALL_BYTES = 1 << 16
"""Up to this size, it is cheaper to copy a whole cell than to run a kernel for a part of it."""


def number(value: float, beside: DType) -> Number | Literal:
    """A Python number as the operand of an elementwise operation on tensors of that type."""
    if type(value) is not bool:
        if beside is DType.float32:
            return Number(float(value), FLOAT)
        if beside is DType.float64:
            return Number(float(value), DOUBLE)
        if beside.is_floating_point:
            return Number(float(value), FLOAT_BESIDE_NARROW)
        if isinstance(value, float):
            return Number(value, FLOAT)
        if beside in (DType.int32, DType.int64) and -(2**31) <= value < 2**31:
            return Number(value, INTEGER)
    return literal(value)


def stored(kind: type[T], cell: Cell) -> T:
    """The tensor for a cell that was just filled from the host."""
    if (watched := thread.watched) is not None:
        watched.made.add(cell)
    return kind._over(cell)


def from_host(kind: type[T], array: Array, device: Device) -> T:
    return stored(kind, Cell.holding(Storage.of(array, device)))


def narrowed(array: Array) -> Array:
    """NumPy data that is used in place of a tensor, with floats of any width made float32."""
    return array.astype(dtypes.to_numpy(dtypes.from_numpy(array.dtype)), copy=False)


def record(kind: type[TensorBase], function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, a pure function that takes and returns nodes in place of tensors.

    A Number reaches it as a Python number or as a scalar node. All other arguments are settings.
    """
    device = None
    for each in arguments:
        if isinstance(each, TensorBase):
            if device is None:
                device = each._cell.device
            elif each._cell.device is not device:
                return _record_across_devices(kind, function, arguments)
    if device is None:
        raise not_a_tensor(next((x for x in arguments if not callable(x)), None))
    return record_on(kind, device, function, arguments)


def _record_across_devices(
    kind: type[TensorBase], function: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    """Scalars on the CPU may join tensors that are elsewhere. In a compiled function, all may."""
    tensors = [each for each in arguments if isinstance(each, TensorBase)]
    device = next(each._cell.device for each in tensors if each._cell.device.name != "cpu")
    for each in tensors:
        own, may_join = each._cell.device, thread.call is not None or not each._type.shape
        if own is not device and not (own.name == "cpu" and may_join):
            raise RuntimeError(
                f"one operation uses tensors on {device.name} and on {own.name}; "
                "move them to one device with .to()"
            )
    moving = {id(x) for x in tensors if x._cell.device is not device and is_tracked(x)}
    arguments = [moved(kind, x, device) if id(x) in moving else x for x in arguments]
    return record_on(kind, device, function, arguments)


def is_tracked(tensor: TensorBase) -> bool:
    """Whether an operation on it would now be differentiated."""
    return tensor._root._origin is not None and thread.grad_enabled


def record_on(
    kind: type[TensorBase], device: Device, function: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    with lock:
        tape, call, grad_enabled = tape_for(device), thread.call, thread.grad_enabled
        if tape.differentiated and grad_enabled and call is None and _reads_a_leaf(arguments):
            tape.flush()  # The next forward pass begins.
        parts: list[Any] = [function, thread.precision.name]
        operands: list[int] = []
        shared: list[Storage] = []
        has_views = is_emulated = False
        for each in arguments:
            if isinstance(each, TensorBase):
                base, cell = each._base, each._cell
                if cell.emulated is not None:
                    is_emulated = True
                elif each._views:
                    has_views = True
                if grad_enabled and (each if base is None else base[0])._origin is not None:
                    parts.append(each._type.tracked)
                    operands.append(tracked_slot(each, tape, shared))
                else:
                    parts.append(each._type)
                    is_at_hand = cell.tape is tape and not each._views
                    operands.append(cell.slot if is_at_hand else value_slot(each, tape, shared))
            elif type(each) is Number:
                parts.append(each.type)
                operands.append(tape.number(each.value, each.type))
            else:
                parts.append(each)
        key = tuple(parts)
        try:
            operation = known.get(key)
        except TypeError:
            operation = None
        if operation is None:
            if not all(map(_is_plain, parts)):
                plain = [x if isinstance(x, TensorBase) else _made_plain(x) for x in arguments]
                return record_on(kind, device, function, plain)
            operation = operation_for(key)
            operation.is_users, operation.order_rule = True, emulation.order_rule(operation)
        if operation.has_constants:
            tape.overwrites.readers[len(tape.entries)] = tuple(map(id, arguments))
        tensors = _results(kind, tape, operation, operands)
        tape.count(operation, call)
        if shared:
            _read_now(tape, shared, operation)
        if is_emulated or (has_views and operation.order_rule):
            return _emulating(kind, operation, arguments, tensors)
        return tensors


def _emulating(
    kind: type[TensorBase], operation: Operation, arguments: Sequence[Any], results: Any
) -> Any:
    """The results, with the strides and the integer width that PyTorch would give them."""
    tensors = [results] if operation.is_single else results
    for n, emulated in enumerate(emulation.of_results(operation, arguments)):
        if emulated is not None:
            if emulated.bits:
                tensors[n] = record(kind, emulation.wrapped, tensors[n], emulated.bits)
            tensors[n]._cell.emulated = emulated
    return tensors[0] if operation.is_single else tensors


def _results(
    kind: type[TensorBase], tape: Tape, operation: Operation, operands: Sequence[int]
) -> Any:
    """Add an entry, and return its tensor or the list of them."""
    slot = tape.add(operation, operands)
    if operation.is_single:
        return result(kind, tape, slot, operation.results[0], operation.flows[0])
    pairs = enumerate(zip(operation.results, operation.flows, strict=True), slot)
    return [result(kind, tape, n, type, flows) for n, (type, flows) in pairs] + operation.details


def _reads_a_leaf(arguments: Sequence[Any]) -> bool:
    return any(isinstance(x, TensorBase) and x._root._origin is LEAF for x in arguments)


def result(kind: type[T], tape: Tape, slot: int, type: TensorType, flows: object) -> T:
    cell = Cell(tape.device, type, None)
    cell.tape, cell.slot = tape, slot
    tape.cells.append(weakref.ref(cell))
    tensor = kind._over(cell)
    if flows:
        tensor._origin = history = History(tape, slot)
        tape.histories.append(weakref.ref(history))
    return tensor


def _read_now(tape: Tape, shared: Sequence[Storage], operation: Operation) -> None:
    """Copy memory that another library can change. If the result is far smaller, run now."""
    picked = sum(each.nbytes for each in operation.results)
    is_much = sum(each.nbytes for each in shared) > 4 * picked + 16 * SMALL_BYTES
    if is_much and thread.watched is None and not any(operation.flows):
        tape.flush()
    for storage in shared:
        storage.prepare_to_write()


def _is_plain(setting: object) -> bool:
    if isinstance(setting, tuple):
        return all(map(_is_plain, setting))
    return not isinstance(setting, list | np.ndarray | TensorBase)


def _made_plain(setting: Any) -> Any:
    """A setting that can be hashed, and has no tensors in it."""
    if _is_plain(setting):
        return setting
    if isinstance(setting, list | tuple):
        return (HashableList if isinstance(setting, list) else tuple)(map(_made_plain, setting))
    if isinstance(setting, np.ndarray) and (setting.ndim > 1 or setting.dtype.kind == "f"):
        raise not_a_tensor(setting)
    return _made_plain(setting.tolist())


@ordered(like_input)
def cloned(x: Node) -> Node:
    effects.saves_nothing()
    return x


def fitted(x: Node, shape: Shape, dtype: DType) -> Node:
    effects.saves_nothing()
    return expand(cast(x, dtype), shape)


def moved(kind: type[T], tensor: TensorBase, device: Device) -> T:
    """A copy on another device, through which a gradient finds its way back."""
    cell, call = tensor._cell, thread.call
    if call is not None and cell.device.name == "cpu" and not is_tracked(tensor):
        copy: T = record_on(kind, device, cloned, [tensor])  # Its program uploads it.
        return copy
    is_tracked_view = is_tracked(tensor) and tensor._base is not None
    source = record(kind, cloned, tensor) if is_tracked_view else tensor
    copy = from_host(kind, on_host(kind, source), device)
    copy._cell.emulated = emulation.of_copy(tensor)
    if is_tracked(tensor):
        origin = source if source._origin is LEAF else source._origin
        if isinstance(origin, History) and origin.tape is not None:
            origin.tape.flush()
        copy._origin = History(None, 0)
        copy._origin.subgraph = Transfer(cell.device, origin)
    return copy


def on_host(kind: type[TensorBase], tensor: TensorBase) -> Array:
    """The values, to be used at once and not changed: they may lie in the tensor's own memory."""
    needs_python("a tensor's value is read")
    cell, steps = tensor._cell, tensor._views
    with lock:
        if steps and cell.device.name != "cpu" and cell.type.nbytes > SMALL_BYTES:
            cell.current()
            if rows := copied_out(cell, steps[0]):
                cell, steps = Cell.holding(rows), steps[1:]
            else:
                cell, steps = record(kind, cloned, kind._over(cell, steps))._cell, ()
        is_mirror = cell.exposure is not None and cell.exposure.is_mirror
        storage = None if is_mirror else cell.current()
        if (tape := thread.tapes.get(cell.device)) is not None:
            tape.raise_failed_check()
    if storage is None:
        assert cell.exposure is not None
        array = cell.exposure.array
    elif (direct := storage.on_host() if steps else None) is not None:
        array = direct
    else:
        array = storage.download()
    return host_view(array, steps)
