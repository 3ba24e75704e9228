"""The tape on which a thread records operations for a device, until a value is needed."""

import os
import sys
import threading
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import DType
from tilegrad._graph.precision import FLOAT32, Precision
from tilegrad._runtime import cuts, effects, entries
from tilegrad._runtime.calls import DEFAULTS, Call, Observations, Options
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.context import Context
from tilegrad._runtime.entries import FURTHER, Entry
from tilegrad._runtime.history import History, SpeculativePass, Subgraph, Tap, structure_of
from tilegrad._runtime.operations import Number, NumberType, Operation
from tilegrad._runtime.overwrites import Overwrites, Rebinding, Uses
from tilegrad._runtime.programs import Key, TapeProgram, program_for
from tilegrad._runtime.storage import Snapshot, Storage

ONE_AT_A_TIME = os.environ.get("TILEGRAD_EAGER", "0") != "0"
"""For debugging: every operation runs by itself, and no compiled function skips its Python."""

MOST_OPERATIONS, MOST_IN_A_CALL = 2048, 32768
MOST_REPEATS, MOST_TRACKED_REPEATS = 32, 128
"""A loop is cut where one operation has come so often, so that its pieces share a program."""
MOST_MODEL_CALLS, MOST_TRACKED = 8, 512
"""Forward passes that await a backward pass are cut between models, once they exceed both."""
MOST_INPUT_BYTES = 1 << 29
"""A tape holds on to its inputs, which may be all that is left of many batches."""

lock = threading.RLock()
"""Held while anything is recorded or run, since one thread may need what another recorded."""
if sys.platform != "win32":
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


class Job(NamedTuple):
    """A program with its arguments. `slots` are those of the inputs on the tape."""

    program: TapeProgram
    inputs: list[Storage]
    slots: list[int]
    numbers: list[float]
    written: list[Cell]
    outputs: list[Cell]


class Tape:
    """`sources` are the leaves and earlier histories that gradients flow to. They and the
    `taps` go by slot.

    It is `tracking` while there is a forward pass on it that awaits its backward pass, and
    `differentiated` once there is such a backward pass. It is `due` if enough has piled up.
    `error` is zero, or the code of a check that failed, and then stops all writes.
    """

    _all: ClassVar[weakref.WeakValueDictionary[int, "Tape"]] = weakref.WeakValueDictionary()

    def __init__(self, device: Device) -> None:
        self.device, self.context = device, Context.of(device)
        self.error, self.unchecked = Storage.zeros(device, (), DType.int32, ()), False
        self.flushes = 0
        self.clear()
        Tape._all[id(self)] = self

    def clear(self) -> None:
        self.entries: list[Entry] = []
        self.inputs: dict[Snapshot, int] = {}
        self.numbers: list[float] = []
        self.cells: list[weakref.ref[Cell]] = []
        self.histories: list[weakref.ref[History]] = []
        self.sources: dict[int, Any] = {}
        self.taps: dict[int, Tap] = {}
        self.freed: set[int] = set()
        self.overwrites = Overwrites()
        self.shared: dict[Hashable, int] = {}
        self._counts: dict[Operation, int] = {}
        self._weight = self._input_bytes = self.model_calls = 0
        self.tracking = self.differentiated = self.due = self._has_effects = False
        self.options = DEFAULTS

    def input(self, storage: Storage) -> int:
        """The slot for the storage's present values."""
        count, layout = len(self.entries), storage.layout
        slot = self.inputs.setdefault(storage.snapshot(), count)
        if slot == count:
            self.entries.append((layout,))
            if not layout.is_state:
                self._input_bytes += layout.nbytes
        return slot

    def number(self, value: float, type: NumberType) -> int:
        self.numbers.append(value)
        self.entries.append((type,))
        return len(self.entries) - 1

    def numbers_by_slot(self) -> dict[int, Number]:
        typed = ((n, x[0]) for n, x in enumerate(self.entries) if isinstance(x[0], NumberType))
        return {n: Number(x, type) for (n, type), x in zip(typed, self.numbers, strict=True)}

    def history(self, slot: int) -> History:
        history = History(self, slot)
        self.histories.append(weakref.ref(history))
        return history

    def free(self, path: Iterable[int]) -> None:
        """After a backward pass along `path`, no other may need what that has used."""
        self.freed |= entries.saving(self.entries, path)

    def add(self, operation: Operation, operands: Sequence[int]) -> int:
        """Returns the slot of the first result."""
        slot = len(self.entries)
        self.entries.append((operation, *operands))
        if not operation.is_single:
            self.entries += [(FURTHER, slot)] * (len(operation.results) - 1)
        if operation.checks or operation.draws:
            self._has_effects = True
        return slot

    def count(self, operation: Operation, call: Call | None) -> None:
        """Note one of the user's operations, and whether enough has now piled up."""
        self._weight += operation.weight
        may_cut = len(self.entries) in cuts.places and (call is None or call.may_be_cut)
        if may_cut and cuts.is_here(self.entries):
            self.due = True
        elif call is not None:
            self.due = self._weight >= MOST_IN_A_CALL or ONE_AT_A_TIME
        if self.due or call is not None:
            return
        if (churn := self._churn(thread.in_model)).singles:
            churn.singles -= 1
            self.due = True
            return
        repeats = self._counts[operation] = self._counts.get(operation, 0) + 1
        if repeats >= MOST_REPEATS and not self.differentiated:
            too_much = self._input_bytes > MOST_INPUT_BYTES
            self.due = repeats >= MOST_TRACKED_REPEATS or too_much or not self.tracking
        if self._weight >= MOST_OPERATIONS or ONE_AT_A_TIME:
            self.due = True

    def _churn(self, is_in_model: bool) -> cuts.Churn:
        if self.sources:
            return cuts.training
        return cuts.inference if is_in_model else cuts.other_work

    def write(self, cell: Cell, slot: int) -> None:
        """Make `slot` the cell's value."""
        if cell.tape is not self:
            if cell.tape is not None:
                cell.tape.flush()
            cell.tape = self
            self.cells.append(weakref.ref(cell))
        cell.slot = slot

    def uses_of(self, cell: Cell) -> Uses:
        slots = [cell.slot] if cell.tape is self else []
        if (snapshot := cell.storage and cell.storage.held_snapshot) in self.inputs:
            slots.append(self.inputs[snapshot])
        uses = self.overwrites.with_copies(cell, slots)
        if cell.tape is self:  # An operation in place saves a copy of the values that it replaces.
            return {n: x for n, x in uses.items() if n == cell.slot or n in self.overwrites.written}
        return uses

    def _differentiable(self) -> list[History]:
        """The histories that a backward pass can still start from."""
        alive = [history for each in self.histories if (history := each())]
        usable = entries.differentiable(self.entries, (x.slot for x in alive), self.freed)
        return [each for each in alive if each.slot in usable]

    def pending_cells(self) -> list[Cell]:
        """The cells that await a value from this tape, and are still referred to."""
        cells = [cell for each in self.cells if (cell := each()) and cell.tape is self]
        return list(dict.fromkeys(cells))

    def _options(self) -> Options:
        return self.options if thread.call is None else self.options & thread.call.options

    def _job(self) -> Job | None:
        """The program for what has been recorded, or None if none of that is needed any more."""
        if self.overwrites:
            ends = [history.slot for history in self._differentiable()]
            self.overwrites.keep(entries.ancestors(self.entries, ends))
        cells = self.pending_cells()
        if not (cells or self._has_effects):
            return None
        written = [cell for cell in cells if cell.storage is not None]
        outputs = [cell for cell in cells if cell.storage is None]
        writes = tuple([(self.input(x.storage), x.slot) for x in written])  # type: ignore[arg-type]
        slots = tuple([cell.slot for cell in outputs])
        key = Key(self.device, tuple(self.entries), slots, writes, self._options())
        program, is_new = program_for(key, self.numbers, may_pad=not thread.is_planning)
        if is_new:
            cuts.note_new(key.entries)
        if thread.call is None:
            self._churn(bool(self.model_calls)).note(
                key.entries, is_new=is_new and not program.is_padded
            )
        program.check_memory(thread.call.batch if thread.call else 0)
        inputs = [snapshot.storage for snapshot in self.inputs]
        return Job(program, inputs, list(self.inputs.values()), self.numbers, written, outputs)

    def flush(self) -> None:
        """Run what has been recorded."""
        with lock:
            if self.entries:
                if thread.call is not None:
                    thread.call.needs_python("a value is needed before the function returns")
                self.finish(speculating=self.tracking and not thread.is_planning)

    def checked_job(self, *, loaded: bool = False) -> Job | None:
        """The job, with its kernels `loaded` if asked. An interrupt meanwhile loses nothing.

        After an error, tensors that had a value keep it, and the others have none.
        """
        try:
            job = self._job()
            if loaded and job is not None:
                _ = job.program.executable.replay
        except Exception:
            self.discard()
            raise
        return job

    def finish(self, *, speculating: bool = False) -> None:
        """Run what has been recorded and, if `speculating`, the backward pass that is expected."""
        recorded = len(self.entries)
        speculated = self._add_expected() if speculating else None
        job = self.checked_job(loaded=True)
        if subgraph := self._keep_histories(recorded):
            subgraph.speculated = speculated
        self.discard()
        if job is not None:
            if thread.call is not None and thread.is_planning:
                self._undo_later(job, thread.call)
            results = self.run(job.program, job.inputs, job.numbers)
            for cell, storage in zip(job.outputs, results, strict=True):
                cell.storage = storage
            for cell in job.written:
                if cell.exposure is not None:
                    cell.publish()

    def run(
        self, program: TapeProgram, inputs: Sequence[Storage], numbers: Sequence[float]
    ) -> list[Storage]:
        if program.checks:
            self.unchecked = True
        return program.run(inputs, numbers, self.error)

    def discard(self) -> None:
        """Forget what has been recorded."""
        for each in self.cells:
            if (cell := each()) is not None and cell.tape is self:
                cell.tape = None
        for other in self.histories:
            if history := other():
                history.tape = None
        self.flushes += 1
        self.clear()

    def _add_expected(self) -> tuple[SpeculativePass, list[Cell]] | None:
        """Add the backward pass that followed these entries last time, if one did."""
        structure = structure_of(tuple(self.entries))
        expected, structure.expected = structure.expected, None
        if expected is None or self._options().memory_limit is not None:
            return None
        first = self.add(expected.operation, [expected.loss, *expected.sources])
        cells = [Cell(self.device, type, None) for type in expected.operation.results]
        for slot, cell in enumerate(cells, first):
            self.write(cell, slot)
        return expected, cells

    def _keep_histories(self, recorded: int) -> Subgraph | None:
        """Of the first `recorded` entries, keep what can still be differentiated."""
        if not (alive := self._differentiable()):
            return None
        given: dict[int, Snapshot | Number] = {slot: x for x, slot in self.inputs.items()}
        given |= self.numbers_by_slot()
        draws = any(isinstance(x[0], Operation) and x[0].draws for x in self.entries)
        random = self.context.random.snapshot() if draws else None
        structure = structure_of(tuple(self.entries[:recorded]))
        parts = given, self.sources, self.taps, random, alive, self.overwrites
        subgraph = Subgraph(self.device, structure, *parts, self.pending_cells())
        subgraph.options = self._options()
        for history in alive:
            history.subgraph = subgraph
        return subgraph

    def _undo_later(self, job: Job, call: Call) -> None:
        call.ran.append(job)
        for cell in job.written:
            undo_later(cell.storage, cell)
        undo_later(self.context.random)

    def raise_failed_check(self) -> None:
        if self.unchecked:
            self.unchecked = False
            if code := int(self.error.download()):
                self.error.upload(np.zeros((), np.int32))
                raise IndexError(f"{effects.MESSAGES[code]}. No state has been updated since.")


def undo_later(storage: Storage | None, cell: Cell | None = None) -> None:
    """If the present call is only being planned, its end brings these values back."""
    if thread.call is not None and thread.call.undo is not None and storage is not None:
        array = storage.download()
        thread.call.undo.append(lambda: cell.load(array) if cell else storage.upload(array))


class _Thread(threading.local):
    """What each thread has to itself. It is `in_model` while a module's `forward` runs.

    It has a `loss_scale` while a function runs that was compiled for float16.
    """

    def __init__(self) -> None:
        self.grad_enabled = True
        self.precision: Precision = FLOAT32
        self.tapes: dict[Device, Tape] = {}
        self.call: Call | None = None
        self.in_model = False
        self.loss_scale: Any = None

    @property
    def watched(self) -> Observations | None:
        """Those of the compiled function that is running, if its Python may yet be skipped."""
        return None if self.call is None else self.call.watched

    @property
    def is_planning(self) -> bool:
        """Whether a compiled function is running for its `plan`, so that its writes are undone."""
        return self.call is not None and self.call.undo is not None

    def tape(self, device: Device) -> Tape:
        if device not in self.tapes:
            with lock:
                self.tapes[device] = Tape(device)
        return self.tapes[device]


thread = _Thread()


def needs_python(reason: str) -> None:
    """Tell the compiled function that is running, if any, that its Python cannot be skipped."""
    if thread.call is not None:
        thread.call.needs_python(reason)


def graphs_using(cell: Cell) -> list[tuple[Tape | Subgraph, Uses]]:
    """The forward passes that have read or computed the cell's values."""
    graphs: list[Tape | Subgraph] = list(Subgraph.using(cell)) if Subgraph.alive else []
    for each in Tape._all.valuerefs():  # This is several times as fast as iterating.
        if (tape := each()) is not None and tape.sources:
            graphs.append(tape)
    return [(graph, uses) for graph in graphs if (uses := graph.uses_of(cell))]


def note_overwrite(cell: Cell, rebinding: Rebinding | None = None) -> None:
    """Before a write through `.data`, tell the graphs that may have read the cell."""
    with lock:
        if rebinding is None and (watched := thread.watched) is not None:
            watched.overwritten.add(cell)
        for graph, uses in graphs_using(cell):
            graph.overwrites.note(cell, uses, rebinding, len(graph.entries))


def flush(*, every_thread: bool = False) -> None:
    """Run all that this thread, or any, has recorded."""
    with lock:
        for tape in list(Tape._all.values() if every_thread else thread.tapes.values()):
            tape.flush()


def flush_untracked() -> None:
    """Run what this thread has recorded, unless it awaits a backward pass."""
    for tape in list(thread.tapes.values()):
        if tape.entries and not tape.tracking:
            tape.flush()


def before_a_model() -> None:
    """Run what has piled up, unless it awaits a backward pass and is not much.

    Then a model's program is the same whatever came before, and a loop that reads no values, such
    as one that adds up a score, does not grow into one huge program.
    """
    if thread.call is None:
        for tape in list(thread.tapes.values()):
            is_much = tape.model_calls >= MOST_MODEL_CALLS and len(tape.entries) > MOST_TRACKED
            if is_much or not tape.tracking:
                tape.flush()
            tape.model_calls += 1


def raise_failed_checks() -> None:
    """Raise if an index or a label in what this thread has run was out of range."""
    for tape in list(thread.tapes.values()):
        tape.raise_failed_check()
