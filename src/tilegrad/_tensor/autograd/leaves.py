"""The gradients that backward passes leave in tensors."""

from collections.abc import Sequence
from sys import getrefcount
from typing import Any

from tilegrad._runtime.calls import GradientUse
from tilegrad._runtime.cell import UNSHARED, Cell
from tilegrad._runtime.history import History
from tilegrad._runtime.operations import TensorType
from tilegrad._runtime.storage import undisturbed
from tilegrad._runtime.tape import Tape, needs_python, thread
from tilegrad._tensor import emulation
from tilegrad._tensor.base import LEAF, TensorBase
from tilegrad._tensor.operations.arithmetic import binary
from tilegrad._tensor.recording import assign, record


def _note(tensor: TensorBase, *, setting: bool) -> None:
    """Tell a compiled function that is running what is done with the tensor's gradient."""
    call = thread.call
    if call is None:
        return
    found = tensor._grad
    if setting and call.undo is not None and id(tensor) not in call.restored:
        call.restored.add(id(tensor))
        call.undo.append(lambda: setattr(tensor, "_grad", found))
    if call.watched is not None and not setting and found is not None and found._views:
        call.needs_python("a gradient is a view of another tensor")
    if call.watched is not None:
        cell = None if setting or found is None else found._cell
        use = call.watched.gradients.setdefault(id(tensor), GradientUse(tensor, not setting, cell))
        use.was_set |= setting


def gradient_of(tensor: TensorBase) -> Any:
    undisturbed.replay = None
    if thread.call is not None:
        _note(tensor, setting=False)
    return tensor._grad


def _is_reusable(tensor: TensorBase) -> bool:
    """Whether its gradient is one of ours, and nothing else refers to that or to its memory."""
    if getrefcount(tensor._grad) > UNSHARED or getrefcount(tensor._grad._cell) > UNSHARED:
        return False
    gradient = tensor._grad
    cell = gradient._cell
    is_plain = gradient._type is tensor._type and not gradient._views and gradient._origin is None
    is_state = cell.storage is not None and cell.storage.layout.is_state
    return is_plain and is_state and cell.exposure is None and cell.device is tensor._cell.device


def set_gradient(tensor: TensorBase, gradient: TensorBase | None) -> None:
    undisturbed.replay = None
    if thread.call is not None:
        _note(tensor, setting=True)
    if gradient is None and tensor._grad is not None and _is_reusable(tensor):
        tensor._spare, tensor._grad._cell.tape = tensor._grad, None
    tensor._grad = gradient


def _blank_gradient(kind: type[TensorBase], tensor: TensorBase) -> Any:
    """Memory for a parameter's next gradient: that of its last, if that was let go of."""
    blank, tensor._spare = tensor._spare, None
    if blank is None:
        type = tensor._type
        blank = kind._over(Cell.of_state(tensor._cell.device, type.shape, type.dtype))
        blank._cell.emulated = emulation.of_copy(tensor)
    if (watched := thread.watched) is not None:
        watched.blanks.add(blank._cell)
    return blank


def renewed_gradients(kind: type[TensorBase], tensors: Sequence[TensorBase]) -> list[Cell]:
    """Give parameters gradients that are about to be overwritten, and return their cells."""
    cells = []
    for tensor in tensors:
        if tensor._grad is None or not _is_reusable(tensor):
            tensor._grad = _blank_gradient(kind, tensor)
        cells.append(tensor._grad._cell)
    return cells


def accumulate(kind: type[TensorBase], leaf: TensorBase, part: TensorBase) -> None:
    """Add `part`, which nothing else holds, to the tensor's `grad`."""
    total = gradient_of(leaf)
    if thread.grad_enabled:
        needs_python("it leaves a gradient that can be differentiated")
        set_gradient(leaf, part if total is None else record(kind, binary, "add", total, part))
    elif total is not None:
        assign(kind, (total, record(kind, binary, "add", total, part)))
    elif leaf._cell.is_state or part._cell.device is not leaf._cell.device:
        assign(kind, (total := _blank_gradient(kind, leaf), part))
        set_gradient(leaf, total)
    else:
        part._cell.emulated = emulation.of_copy(leaf)
        set_gradient(leaf, part)


def took_first_gradient(
    kind: type[TensorBase], leaf: Any, tape: Tape, slot: int, type: TensorType
) -> bool:
    """A short cut through `accumulate`, for a parameter that has no gradient yet."""
    if isinstance(leaf, History) or leaf._origin is not LEAF or leaf._tap is not None:
        return False
    if gradient_of(leaf) is not None:
        return False
    if leaf._type is not type or leaf._cell.device is not tape.device or not leaf._cell.is_state:
        return False
    gradient = _blank_gradient(kind, leaf)
    tape.write(gradient._cell, slot)
    set_gradient(leaf, gradient)
    return True
