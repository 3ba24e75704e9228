"""Puts a tensor's values on a tape as an operand, and returns the slot that holds them.

Storage that another library can change is added to the list `shared`. The caller copies or uses it
before it returns to the user's code.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node, custom_vjp
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.history import History
from tilegrad._runtime.operations import (
    INTEGER,
    TensorType,
    known,
    operation_for,
    requiring_grad,
)
from tilegrad._runtime.overwrites import CellView, SharedValue
from tilegrad._runtime.storage import Storage
from tilegrad._runtime.tape import Tape, thread
from tilegrad._tensor import views
from tilegrad._tensor.base import LEAF, TensorBase
from tilegrad._tensor.recording.links import link_of
from tilegrad._tensor.views import SliceView, ViewStep


def tape_for(device: Device) -> Tape:
    """This thread's tape, with room for another operation."""
    tape = thread.tapes.get(device) or thread.tape(device)
    if tape.due:
        tape.flush()
    return tape


def add_entry(tape: Tape, key: tuple[Any, ...], operands: Sequence[int]) -> int:
    return tape.add(known.get(key) or operation_for(key), operands)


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


def host_view(array: Array, steps: Sequence[ViewStep]) -> Array:
    for view, starts in steps:
        array = view.on_host(array, starts)
    return array


def _copied_input(tape: Tape, storage: Storage, cell: Cell, steps: tuple[ViewStep, ...]) -> int:
    """The slot for a copy of what `steps` show of the cell. It notes where that came from."""
    slot = tape.input(storage)
    tape.overwrites.copies[slot] = weakref.ref(cell), steps
    is_shared = cell.exposure is not None and cell.exposure.is_held()
    if is_shared and thread.grad_enabled and cell.device.name == tape.device.name == "cpu":
        tape.overwrites.shared[slot] = SharedValue(CellView(cell, steps), storage.snapshot())
    return slot


def cell_slot(cell: Cell, tape: Tape, shared: list[Storage]) -> int:
    if cell.tape is tape:
        return cell.slot
    storage = cell.storage
    if storage is None or cell.tape is not None or cell.exposure is not None:
        storage = cell.current()
        if cell.exposure is not None:
            shared.append(storage)
    slot = tape.input(storage) if cell.exposure is None else _copied_input(tape, storage, cell, ())
    if thread.call is not None and thread.call.watched is not None:
        thread.call.watched.inputs[slot] = cell
    return slot


def _viewed(tape: Tape, slot: int, step: ViewStep, *, tracked: bool) -> int:
    view, starts = step
    source = view.source.tracked if tracked else view.source
    key = (views.viewed, None, view, source, *[INTEGER] * len(starts))
    return add_entry(tape, key, [slot, *[tape.number(start, INTEGER) for start in starts]])


def _through(tape: Tape, slot: int, steps: Sequence[ViewStep]) -> int:
    for step in steps:
        earlier = tape.shared.get(place := (slot, step))
        if earlier is None:
            earlier = tape.shared[place] = _viewed(tape, slot, step, tracked=False)
        slot = earlier
    return slot


def value_slot(tensor: TensorBase, tape: Tape, shared: list[Storage]) -> int:
    """The slot of the tensor's values, whatever their gradient does."""
    cell, steps, call = tensor._cell, tensor._views, thread.call
    if not steps:
        return cell_slot(cell, tape, shared)
    # A replay can copy out an argument's rows, but no others.
    watched = None if call is None else call.watched
    may_copy = call is None or id(steps[0]) in call.slices or (cell.exposure and not watched)
    if may_copy and (rows := copied_out(cell, steps[0])):
        slot = _copied_input(tape, rows, cell, steps[:1])
        if watched is not None:
            watched.inputs[slot] = steps[0]
        return _through(tape, slot, steps[1:])
    is_shared = cell.exposure is not None and cell.device.name == "cpu" and cell.tape is None
    if is_shared and watched is None and 4 * tensor._type.nbytes < cell.type.nbytes:
        part = host_view(cell.exposure.array, steps)  # type: ignore[union-attr]
        return _copied_input(tape, Storage.of(part, cell.device), cell, steps)
    return _through(tape, cell_slot(cell, tape, shared), steps)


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
        return add_entry(tape, (_with_history, None, type, type.tracked), [value, origin.slot])
    if is_history and origin.tape is not None:
        origin.tape.flush()
    if (slot := tape.shared.get(place := (value, id(origin)))) is None:
        slot = tape.shared[place] = add_entry(tape, (_as_source, None, type), [value])
    tape.sources[slot] = origin
    if is_history and origin.subgraph is None:
        tape.freed.add(slot)
    else:
        tape.tracking = True
    return slot


def _tracked_view_slot(tensor: TensorBase, tape: Tape, shared: list[Storage]) -> int:
    """Each view has a slot of its own, so that it has a gradient of its own."""
    root, chain, type = tensor._root, [link_of(tensor)], tensor._type
    while (parent := chain[-1].parent) is not None:
        chain.append(parent)
    slot = tracked_slot(root, tape, shared)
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
    value = value_slot(tensor, tape, shared)  # The base was given other data since.
    return add_entry(tape, (_with_history, None, type, type.tracked), [value, slot])


def tracked_slot(tensor: TensorBase, tape: Tape, shared: list[Storage]) -> int:
    """The slot of the tensor's values, from which a gradient finds its way back."""
    if tensor._base is not None:
        return _tracked_view_slot(tensor, tape, shared)
    origin, cell = tensor._origin, tensor._cell
    if tensor._views:
        value = value_slot(tensor, tape, shared)
    else:
        value = cell.slot if cell.tape is tape else cell_slot(cell, tape, shared)
    if origin is LEAF:
        return _attached(tape, value, tensor._type, tensor)
    if origin.tape is tape and origin.slot == value:
        return value
    return _attached(tape, value, tensor._type, origin)


def slot_of(tensor: TensorBase, tape: Tape, *, tracked: bool) -> int:
    shared: list[Storage] = []
    slot = (tracked_slot if tracked else value_slot)(tensor, tape, shared)
    for storage in shared:
        storage.prepare_to_write()
    return slot
