"""Handles: the tensors that `p.data`, `p.grad` and, in a trace, `module.buffer` give.

A handle is state, and follows its cell. In PyTorch, assigning to one of those attributes puts
another tensor there and leaves the old one as it was. Here the cell must stay, since programs are
bound to it, so the old handles are cut loose from it first.
"""

import functools
import weakref
from typing import Any, Literal

from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell, Changes
from tilegrad._runtime.trace import active_trace

Attribute = Literal["data", "grad", "buffer"]
_Handles = weakref.WeakValueDictionary[tuple[Attribute, bool], Any]
"""A cell's handles, by their attribute and whether they were made in a trace."""

_lent: weakref.WeakKeyDictionary[Cell, _Handles] = weakref.WeakKeyDictionary()


def lend(kind: Any, cell: Cell, attribute: Attribute) -> Any:
    """A tensor of class `kind` that follows `cell`."""
    trace = active_trace.get()
    handles, key = _lent.setdefault(cell, _Handles()), (attribute, trace is not None)
    handle = handles.get(key)
    if handle is None or handle._trace is not trace or handle._is_variable:
        handles[key] = handle = kind._holding(cell, trace)
        if trace:
            trace.pin(cell.device)
        elif attribute == "grad":  # A replay may clear the gradient, with no Python code running.
            cell.on_clear = functools.partial(_cut_loose, handles, None)
            Changes.note()
    return handle


def recall(cell: Cell, attribute: Attribute | None = None) -> None:
    """Let the handles from one attribute, or from all, keep the cell's present value."""
    if handles := _lent.get(cell):
        _cut_loose(handles, attribute)


def _cut_loose(handles: _Handles, attribute: Attribute | None) -> None:
    for key, handle in list(handles.items()):
        if handle._trace is active_trace.get() and attribute in (None, key[0]):
            handle._value = effects.read(handle._value)
            del handles[key]
            Changes.note()
