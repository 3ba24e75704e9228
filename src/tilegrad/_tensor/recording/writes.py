"""Records writes in place. A write to a view becomes a new value of its whole cell."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilegrad._runtime.operations import (
    INTEGER,
    Number,
)
from tilegrad._runtime.storage import Storage
from tilegrad._runtime.tape import lock, needs_python, note_overwrite, thread
from tilegrad._tensor import emulation, views
from tilegrad._tensor.base import LEAF, TensorBase
from tilegrad._tensor.recording.links import keep_retaining
from tilegrad._tensor.recording.recorder import fitted, moved, record
from tilegrad._tensor.recording.slots import add_entry, cell_slot, tape_for
from tilegrad._tensor.views import ViewStep

T = TypeVar("T", bound=TensorBase)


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
    operands = [cell_slot(each._cell, tape, shared) for each in tensors]
    key = function, None, setting, *[each._type for each in tensors]
    for slot, target in enumerate(targets, add_entry(tape, key, operands)):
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
    if cell.emulated is not None and cell.emulated.bits not in (None, emulation.bits_of(source)):
        source = record(kind, emulation.wrapped, source, cell.emulated.bits)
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
    tape.write(cell, cell_slot(source._cell, tape, []))
    if history is not None:
        root._origin = history
        if root._tap is not None:
            keep_retaining(root)


def _with_part(kind: type[T], whole: TensorBase, part: TensorBase, steps: Sequence[ViewStep]) -> T:
    starts = [Number(start, INTEGER) for step in steps for start in step.starts]
    chain = tuple(step.view for step in steps)
    changed: T = record(kind, views.written, chain, whole, part, *starts)
    return changed
