"""Records operations on tensors, and writes to them, on the calling thread's tape.

`kind` is always the class of the tensors to make.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Shape, cast, custom_vjp, expand
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.history import History, Tap, Transfer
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
    requiring_grad,
)
from tilegrad._runtime.storage import Storage
from tilegrad._runtime.tape import Tape, lock, needs_python, note_overwrite, thread
from tilegrad._tensor import views
from tilegrad._tensor.arguments import HashableList, not_a_tensor
from tilegrad._tensor.base import LEAF, TensorBase, ViewLink
from tilegrad._tensor.views import SliceView, ViewStep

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
    if thread.call is not None and thread.call.watched is not None:
        thread.call.watched.made.add(cell)
    return kind._over(cell)


def from_host(kind: type[T], array: Array, device: Device) -> T:
    return stored(kind, Cell.holding(Storage.of(array, device)))


def narrowed(array: Array) -> Array:
    """NumPy data that comes without a tensor of its own counts as float32, whatever its floats."""
    return array.astype(dtypes.to_numpy(dtypes.from_numpy(array.dtype)), copy=False)


# Reading


def copied_out(cell: Cell, step: ViewStep) -> Storage | None:
    """Whole rows of a stored cell, without the kernel that a slice would need."""
    view, storage = step.view, cell.storage
    if not (isinstance(view, SliceView) and view.takes_rows) or cell.tape is not None:
        return None
    if cell.exposure is not None and cell.exposure.is_mirror:
        return Storage.of(view.on_host(cell.exposure.array, step.starts), cell.device)
    if storage is None or storage.layout.is_state or not storage.is_row_major:
        return None
    return storage.part(step.starts[0] * (cell.type.nbytes // view.whole[0]), view.type.shape)


def _whole(cell: Cell, tape: Tape, shared: list[Storage]) -> int:
    """If another library can change the cell's memory, that is added to `shared`."""
    if cell.tape is tape:
        return cell.slot
    storage = cell.storage
    if storage is None or cell.tape is not None or cell.exposure is not None:
        storage = cell.current()
        if cell.exposure is not None:
            shared.append(storage)
    slot = tape.input(storage)
    if shared and shared[-1] is storage:
        tape.overwrites.copies[slot] = weakref.ref(cell), ()
    if thread.call is not None and thread.call.watched is not None:
        thread.call.watched.inputs[slot] = cell
    return slot


def _apply(tape: Tape, key: tuple[Any, ...], operands: Sequence[int]) -> int:
    return tape.add(known.get(key) or operation_for(key), operands)


def _viewed(tape: Tape, slot: int, step: ViewStep, *, tracked: bool) -> int:
    view, starts = step
    source = view.source.tracked if tracked else view.source
    key = (views.viewed, None, view, source, *[INTEGER] * len(starts))
    return _apply(tape, key, [slot, *[tape.number(start, INTEGER) for start in starts]])


def _through(tape: Tape, slot: int, steps: Sequence[ViewStep]) -> int:
    for step in steps:
        earlier = tape.shared.get(place := (slot, step))
        if earlier is None:
            earlier = tape.shared[place] = _viewed(tape, slot, step, tracked=False)
        slot = earlier
    return slot


def _value(tensor: TensorBase, tape: Tape, shared: list[Storage]) -> int:
    """The slot of the tensor's values, whatever their gradient does."""
    cell, steps, call = tensor._cell, tensor._views, thread.call
    if not steps:
        return _whole(cell, tape, shared)
    # A replay can copy out an argument's rows, but no others.
    watched = None if call is None else call.watched
    may_copy = call is None or id(steps[0]) in call.slices or (cell.exposure and not watched)
    if may_copy and (rows := copied_out(cell, steps[0])):
        slot = tape.input(rows)
        tape.overwrites.copies[slot] = weakref.ref(cell), steps[:1]
        if watched is not None:
            watched.inputs[slot] = steps[0]
        return _through(tape, slot, steps[1:])
    is_shared = cell.exposure is not None and cell.device.name == "cpu" and cell.tape is None
    if is_shared and watched is None and 4 * tensor._type.nbytes < cell.type.nbytes:
        part = host_view(cell.exposure.array, steps)  # type: ignore[union-attr]
        slot = tape.input(Storage.of(part, cell.device))  # Not all of it need be copied.
        tape.overwrites.copies[slot] = weakref.ref(cell), steps
        return slot
    return _through(tape, _whole(cell, tape, shared), steps)


def _as_source(x: Node) -> Node:
    effects.saves_nothing()
    return requiring_grad(x)


def _with_history(value: Node, history: Node) -> Node:
    effects.saves_nothing()
    return custom_vjp(value, [history], lambda g, *_: [g])


ATTACHING = _as_source, _with_history
"""The operations that only say where the gradient of their first operand goes."""


def _attached(tape: Tape, value: int, type: TensorType, origin: Any) -> int:
    """A slot for `value`, whose gradient goes to `origin`: a history, or a leaf."""
    is_history = origin.__class__ is History
    if is_history and origin.tape is tape:
        return _apply(tape, (_with_history, None, type, type.tracked), [value, origin.slot])
    if is_history and origin.tape is not None:
        origin.tape.flush()
    if (slot := tape.shared.get(place := (value, id(origin)))) is None:
        slot = tape.shared[place] = _apply(tape, (_as_source, None, type), [value])
    tape.sources[slot] = origin
    if is_history and origin.subgraph is None:
        tape.freed.add(slot)
    else:
        tape.tracking = True
    return slot


def link_of(view: TensorBase) -> ViewLink:
    """After a write to its base, a view starts a new history, straight from there."""
    assert view._base is not None
    link, (root, count) = view._link, view._base
    if link is None or link.origin is not root._origin:
        if root._cell is view._cell and root._views != view._views[:count]:
            raise RuntimeError("this view's base has changed shape in place; take the view again")
        steps = view._views[count:] or (views.reshaping(view._type, view._type.shape),)
        link = view._link = ViewLink(root._origin, None, steps)
        _keep_retaining(view)
    return link


def _tracked_view(tensor: TensorBase, tape: Tape, shared: list[Storage]) -> int:
    """Each view has a slot of its own, so that it has a gradient of its own."""
    root, chain, type = tensor._root, [link_of(tensor)], tensor._type
    while (parent := chain[-1].parent) is not None:
        chain.append(parent)
    slot = _tracked(root, tape, shared)
    for link in reversed(chain):
        if (place := (slot, link.tap)) not in tape.shared:
            for step in link.steps:
                slot = _viewed(tape, slot, step, tracked=True)
            if link.history is None:
                tape.taps[slot] = link.tap
            else:
                slot = _attached(tape, slot, link.steps[-1].view.type, link.history)
            tape.shared[place] = slot
        slot = tape.shared[place]
    if root._cell is tensor._cell:
        return slot
    value = _value(tensor, tape, shared)  # The base was given other data since.
    return _apply(tape, (_with_history, None, type, type.tracked), [value, slot])


def _tracked(tensor: TensorBase, tape: Tape, shared: list[Storage]) -> int:
    """The slot of the tensor's values, from which a gradient finds its way back."""
    if tensor._base is not None:
        return _tracked_view(tensor, tape, shared)
    origin, cell = tensor._origin, tensor._cell
    if tensor._views:
        value = _value(tensor, tape, shared)
    else:
        value = cell.slot if cell.tape is tape else _whole(cell, tape, shared)
    if origin is LEAF:
        return _attached(tape, value, tensor._type, tensor)
    if origin.tape is tape and origin.slot == value:
        return value
    return _attached(tape, value, tensor._type, origin)


def tap_of(tensor: TensorBase) -> Tap | None:
    """That of a tracked tensor which is no leaf, or None if its history has been freed."""
    if tensor._base is not None:
        return link_of(tensor).tap
    history = tensor._origin
    graph = history.tape or history.subgraph
    return None if graph is None else graph.taps.setdefault(history.slot, Tap())


def _keep_retaining(tensor: TensorBase) -> None:
    """A retained gradient is that of the tensor's latest values. Its hooks stay behind."""
    if (earlier := tensor._tap) is not None and earlier.retained is not None:
        tensor._tap = tap = tap_of(tensor) or Tap()
        earlier.retained, tap.retained = None, earlier.retained


def slot_of(tensor: TensorBase, tape: Tape, *, tracked: bool) -> int:
    shared: list[Storage] = []
    slot = (_tracked if tracked else _value)(tensor, tape, shared)
    for storage in shared:
        storage.prepare_to_write()
    return slot


def tape_for(device: Device) -> Tape:
    """This thread's tape, with room for another operation."""
    tape = thread.tapes.get(device) or thread.tape(device)
    if tape.due:
        tape.flush()
    return tape


# Recording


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
        for each in arguments:
            if isinstance(each, TensorBase):
                base = each._base
                if grad_enabled and (each if base is None else base[0])._origin is not None:
                    parts.append(each._type.tracked)
                    operands.append(_tracked(each, tape, shared))
                else:
                    parts.append(each._type)
                    cell = each._cell
                    is_at_hand = cell.tape is tape and not each._views
                    operands.append(cell.slot if is_at_hand else _value(each, tape, shared))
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
            operation.is_users = True
        if operation.has_constants:
            tape.overwrites.readers[len(tape.entries)] = tuple(map(id, arguments))
        tensors = _results(kind, tape, operation, operands)
        tape.count(operation, call)
        if shared:
            _read_now(tape, shared, operation)
        return tensors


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
    """Memory that another library can change is copied or, to pick a little of much, used now."""
    picked = sum(each.nbytes for each in operation.results)
    is_watched = thread.call is not None and thread.call.watched is not None
    is_much = sum(each.nbytes for each in shared) > 4 * picked + 16 * SMALL_BYTES
    if is_much and not is_watched and not any(operation.flows):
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


def cloned(x: Node) -> Node:
    effects.saves_nothing()
    return x


def fitted(x: Node, shape: Shape, dtype: DType) -> Node:
    effects.saves_nothing()
    return expand(cast(x, dtype), shape)


# Views and writes


def view(kind: type[T], tensor: TensorBase, step: ViewStep) -> T:
    """Nothing is recorded until the view is used."""
    steps, base, own = tensor._views, tensor._base, step
    if base is None:
        base = tensor, len(steps)
    may_merge = len(steps) > base[1] or (steps and not thread.grad_enabled)
    if may_merge and type(last := steps[-1].view) is views.ReshapeView:
        if type(step.view) is views.ReshapeView:
            steps, step = steps[:-1], views.reshaping(last.source, step.view.type.shape)
        elif type(step.view) is SliceView and len(steps) == 1:
            steps, step = (), ViewStep(views.after_reshape(last.source, step.view), step.starts)
    changes_nothing = type(step.view) is views.ReshapeView and step.view.type is step.view.source
    seen = kind._over(tensor._cell, steps if changes_nothing else (*steps, step))
    seen._is_data = tensor._is_data
    if thread.grad_enabled:
        seen._base = base
        if (origin := base[0]._origin) is not None:
            seen._link = ViewLink(origin, tensor._base and link_of(tensor), (own,))
    return seen


def _with_part(kind: type[T], whole: TensorBase, part: TensorBase, steps: Sequence[ViewStep]) -> T:
    starts = [Number(start, INTEGER) for step in steps for start in step.starts]
    chain = tuple(step.view for step in steps)
    changed: T = record(kind, views.written, chain, whole, part, *starts)
    return changed


def check_writable(target: TensorBase) -> None:
    if thread.grad_enabled and target._root._origin is LEAF:
        raise RuntimeError("to change a tensor that requires grad in place, use tg.no_grad()")


def assign(kind: type[TensorBase], *pairs: tuple[TensorBase, TensorBase]) -> None:
    """Make each source its target's value. A source is a new result that nothing else holds."""
    with lock:
        for target, source in pairs:
            _assign(kind, target, source)
        for target, _ in pairs:
            cell = target._cell
            if cell.exposure is not None and cell.tape is not None:
                needs_python("memory that another library can see is written")
                cell.tape.flush()


def update(
    function: Callable[..., Any], setting: object, targets: Sequence[T], others: Sequence[T]
) -> bool:
    """A short cut for `assign`ing the results of `function(setting, *targets, *others)`, which have
    the targets' types, without gradients. It declines views, and memory that others can see.
    """
    tape = tape_for(targets[0]._cell.device)
    tensors = *targets, *others
    for each in tensors:
        cell = each._cell
        if each._views or cell.exposure is not None or cell.device is not tape.device:
            return False
    shared: list[Storage] = []
    operands = [_whole(each._cell, tape, shared) for each in tensors]
    key = function, None, setting, *[each._type for each in tensors]
    for slot, target in enumerate(targets, _apply(tape, key, operands)):
        tape.write(target._cell, slot)
    return True


def _assign(kind: type[TensorBase], target: TensorBase, source: TensorBase) -> None:
    check_writable(target)
    cell, steps, root, count = target._cell, target._views, target, len(target._views)
    if cell.exposure is not None:
        cell.make_writable()
    if source._cell.device is not cell.device:
        source = moved(kind, source, cell.device)
    if source._type is not target._type:
        source = record(kind, fitted, source, target._type.shape, target._type.dtype)
    base = target._base
    if base is not None and base[0]._cell is cell and base[0]._views == steps[: base[1]]:
        root, count = base
        if count < len(steps):
            source = _with_part(kind, root, source, steps[count:])
    history = source._origin
    if count:
        source = _with_part(kind, kind._over(cell), kind._over(source._cell), steps[:count])
    tape = thread.tapes.get(cell.device) or thread.tape(cell.device)
    if target._is_data:
        note_overwrite(cell)
    tape.write(cell, _whole(source._cell, tape, []))
    if history is not None:
        root._origin = history
        if root._tap is not None:
            _keep_retaining(root)


def moved(kind: type[T], tensor: TensorBase, device: Device) -> T:
    """A copy on another device, through which a gradient finds its way back."""
    cell, call = tensor._cell, thread.call
    if call is not None and cell.device.name == "cpu" and not is_tracked(tensor):
        copy: T = record_on(kind, device, cloned, [tensor])  # Its program uploads it.
        return copy
    if not is_tracked(tensor):
        return from_host(kind, on_host(kind, tensor), device)
    with lock:
        source = tensor if tensor._base is None else record(kind, cloned, tensor)
        copy = from_host(kind, on_host(kind, source), device)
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


def host_view(array: Array, steps: Sequence[ViewStep]) -> Array:
    for view, starts in steps:
        array = view.on_host(array, starts)
    return array
