"""Traces a function as tg.compile does, and leaves its operations on a tape.

This file and `_capture` are all that the export knows of recording.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tilegrad._backends import registry
from tilegrad._backends.interface import Device
from tilegrad._errors import InputError
from tilegrad._runtime.calls import Call, GradientUse, Observations, Options
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.history import History
from tilegrad._runtime.tape import Tape, thread
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.guards import Guards
from tilegrad._trace.watching import Watcher
from tilegrad.native._signature import FunctionSpec

Undo = list[Callable[[], None]]
"""Steps that bring back the gradients and the optimizers' state, if run from last to first."""

_FIRST_STEP = "an optimizer's first step is unlike its others, so take that one in Python"


@dataclass(frozen=True)
class Trace:
    """One traced call. `reached` are the objects that it can get at, and `cells` their memory."""

    tape: Tape
    inputs: dict[str, Tensor]
    result: Any
    observed: Observations
    options: Options
    reached: list[object]
    cells: set[Cell]
    gradients: list[GradientUse]
    start: str


class _WrongDevice(Exception):
    """The function's tensors turned out to be on `device`."""

    def __init__(self, device: Device) -> None:
        self.device = device


def export_error(name: str, obstacle: str | None) -> InputError:
    return InputError(
        f"{obstacle}, so {name!r} cannot run without Python. Move that out of the function or, if "
        "only its first call does that, call it once before exporting"
    )


@contextlib.contextmanager
def traced(example: FunctionSpec, undo: Undo) -> Iterator[Trace]:
    """Trace a call without running it, and empty the tape afterwards. The caller holds the lock."""
    try:
        try:
            trace = _trace_on(example, undo, registry.device("cpu"))
        except _WrongDevice as found:
            _discard()
            trace = _trace_on(example, undo, found.device)
        yield trace
    finally:
        thread.call = None
        _discard()


def _discard() -> None:
    for tape in thread.tapes.values():
        tape.discard()


def _restore_modes(guards: Guards) -> None:
    """Undo the function's calls of `train()` or `eval()`, which hold for it alone."""
    for namespace, name, held in guards._entries:
        if name == "training" and "_modules" in namespace:
            namespace[name] = held


def _trace_on(example: FunctionSpec, undo: Undo, device: Device) -> Trace:
    name, function = example.name, example.function
    arguments, inputs = example.blank_arguments(device)
    observed, tape, own_undo = Observations(), thread.tape(device), len(undo)
    call = thread.call = Call(device=device, watched=observed, undo=undo)
    watcher, flushes = Watcher(call, function), tape.flushes
    guards, start = watcher.guards, watcher.guards.line
    for each in arguments:
        guards.reach(each, "an argument")
    modes = thread.grad_enabled, thread.precision
    try:
        with watcher.watching():
            result = function(*arguments)
        if modes != (thread.grad_enabled, thread.precision):
            call.needs_python("it changes the gradient mode or the precision", start)
    finally:
        _restore_modes(guards)
        thread.grad_enabled, thread.precision = modes

    places = (tensor._cell.device for tensor in guards.tensors.values())
    if device.name == "cpu" and (other := next((x for x in places if x is not device), None)):
        while len(undo) > own_undo:
            undo.pop()()
        raise _WrongDevice(other)

    watcher.refuse_changes()
    for reason, holds in observed.conditions:
        if not holds():
            call.needs_python(reason, start)
    if tape.flushes != flushes or any(x.entries for x in thread.tapes.values() if x is not tape):
        call.needs_python("its work does not fit in one program on one device", start)
    if any(isinstance(each, History) for each in tape.sources.values()):
        call.needs_python("it uses a tensor whose gradient flows to an earlier call", start)
    for each in observed.used:
        guards.reach(each, "an optimizer's state")
    if call.watched is None:
        raise export_error(name, call.obstacle)
    if not all(holds() for holds in observed.hooks.values()):
        raise InputError(f"{start}: {_FIRST_STEP} before exporting {name!r}")
    return Trace(
        tape,
        inputs,
        result,
        observed,
        call.options,
        list(guards._reached.values()),
        {tensor._cell for tensor in guards.tensors.values()},
        [use for key, use in observed.gradients.items() if key in guards.tensors],
        start,
    )
