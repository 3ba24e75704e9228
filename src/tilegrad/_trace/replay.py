"""Repeats a call that was watched, without running its Python.

All that the call did to tensors is one program and, for gradients, a few assignments. A replay
collects that program's cells in a list, in this order:

    fixed      those that the function reaches, such as parameters
    given      the arguments'
    found      the gradients that were there when it was called
    copied     arrays and CPU tensors among the arguments, on the function's device
    fresh      constants that it made and then changed or returned, and gradients that it took
               from their parameters
    renewed    the parameters' new gradients
    outputs
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilegrad._backends.interface import Device
from tilegrad._runtime.calls import Observations
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.history import History, Subgraph
from tilegrad._runtime.programs import Rerun, TapeProgram
from tilegrad._runtime.storage import Storage, counter, undisturbed
from tilegrad._runtime.tape import Job, Tape, note_overwrite, thread
from tilegrad._tensor import autograd
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.ragged import Ragged
from tilegrad._tensor.recording import copied_out
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace import purity
from tilegrad._trace.arguments import (
    StandIns,
    Value,
    can_copy_rows,
    is_more_than_its_items,
    items_of,
    rebuilt,
    uploaded,
)
from tilegrad._trace.guards import Guards

Cells = Sequence[Cell] | dict[int, Cell]
Maker = Callable[[Cells, Sequence[Value]], Any]
"""Makes a result again, from a replay's cells and its arguments' values."""

MISS = object()
_FREED = History(None, 0)


class Unrepeatable(Exception):
    """The call did something that a replay would not do. The message says what."""


class CallReplay:
    def __init__(
        self,
        job: Job | None,
        observed: Observations,
        guards: Guards,
        values: Sequence[Value],
        stand_ins: StandIns,
        arguments: object,
        result: Any,
    ) -> None:
        """`job` has not run yet. `arguments` are as the function got them."""
        self._checks = [guards.check(), *observed.hooks.values()]
        if job and job.program.is_padded:
            self._checks.append(job.program.suits)
        self._tensors_check, self._serial = guards.tensors_check(), next(counter)
        self._program = job and job.program
        self._numbers = job.numbers if job else []
        self._reached = {tensor._cell for tensor in guards.tensors.values()}
        written = dict(zip(job.program.written, job.written, strict=True)) if job else {}
        sources = [
            written.get(n) or observed.inputs[x] for n, x in enumerate(job.slots if job else ())
        ]
        uses = [use for key, use in observed.gradients.items() if key in guards.tensors]
        if not observed.gradients.keys().isdisjoint(map(id, values)):
            raise Unrepeatable("it uses the gradient of an argument")

        self._fixed = [x for x in dict.fromkeys(sources) if x in self._reached]
        copies = {
            n: stand_ins.copies[id(x)] for n, x in enumerate(values) if id(x) in stand_ins.copies
        }
        given = {n: x for n, x in enumerate(values) if isinstance(x, Tensor) and n not in copies}
        self._pinned = [(n, x) for n, x in given.items() if x._cell in self._reached]
        self._reached_tensors = guards.tensors
        self._given = [n for n, x in given.items() if x._cell not in self._reached]
        self._absent = [use.tensor for use in uses if use.was_read and use.found is None]
        self._found = [use.tensor for use in uses if use.found is not None]
        self._copied = [(n, x._cell.device) for n, x in copies.items()]
        cells = [*self._fixed, *(given[n]._cell for n in self._given)]
        found = [use.found for use in uses if use.found is not None]
        if not self._reached.isdisjoint(found) or len({*cells, *found}) < len({*cells}) + len(
            found
        ):
            raise Unrepeatable("a gradient that it uses is also known by another name")
        cells += found
        self._checked = len(cells)
        self._distinct = len(set(cells[len(self._fixed) :]))
        self._layouts = [cell.storage and cell.storage.layout for cell in cells]
        cells += [x._cell for x in copies.values()]

        assigned = [use.tensor for use in uses if use.was_set]
        ends = [x._cell for x in _tensors_in([result, [x._grad for x in assigned]])]
        is_kept = {*written.values(), *ends}.__contains__
        fresh = [x for x in observed.made if is_kept(x) and x not in self._reached]
        if any(cell.exposure for cell in fresh):
            raise Unrepeatable("it returns a tensor that shares an array's memory")
        self._fresh = [x.storage.copy() for x in fresh if x.storage is not None]
        cells += fresh
        homes = set(written.values()) - set(cells)
        self._renewed = [x for x in assigned if x._grad is not None and _claim(homes, x._grad)]
        taken = [x for x in homes if x in observed.blanks]
        self._fresh += [Storage(x.storage.layout) for x in taken if x.storage is not None]
        cells += taken + [x._grad._cell for x in self._renewed]

        index = {cell: n for n, cell in reversed(list(enumerate(cells)))}
        self._written = [
            index[x] for x in written.values() if index.get(x, len(cells)) < self._checked
        ]
        self._overwritten = [n for n in self._written if cells[n] in observed.overwritten]
        self._locate(job, sources, index, observed, given)
        index |= {cell: n for n, cell in enumerate(job.outputs if job else (), len(cells))}
        makers = _Makers(guards, index, given, arguments)
        self._result = makers.of(result)
        self._cleared = [x for x in assigned if x._grad is None]
        others = {id(x): x for x in assigned if x._grad is not None}
        for each in self._renewed:
            del others[id(each)]
        self._assigned = [(x, makers.of(x._grad)) for x in others.values()]

        # Whether a call leaves all as the next must find it, and shows no state to its caller.
        is_simple = not (self._found or self._fresh or self._pinned or self._rows)
        is_closed = {*map(id, self._absent)}.isdisjoint([*map(id, self._renewed), *others])
        are_new = all(n >= len(cells) for n in makers.used)
        self._repeats = is_simple and is_closed and are_new
        self._cell_count = len(cells)
        self._rerun: _Again | None = None

    def _locate(
        self,
        job: Job | None,
        sources: Sequence[Any],
        index: dict[Cell, int],
        observed: Observations,
        given: dict[int, Tensor],
    ) -> None:
        """Find each input among the cells' storages, or counting from the end, among the
        `_rows` and `_constants` that follow those.
        """
        slices = {id(x._views[0]): n for n, x in given.items() if x._views and can_copy_rows(x)}
        if any(given[n]._cell.tape is not None for n in slices.values()):
            raise Unrepeatable("it writes to a tensor that an argument is a slice of")
        self._rows = [slices[id(x)] for x in sources if not isinstance(x, Cell)]
        self._constants: list[Storage] = []
        self._inputs: list[int] = []
        rows = iter(range(len(self._rows)))
        for source, storage in zip(sources, job.inputs if job else (), strict=True):
            if not isinstance(source, Cell):
                self._inputs.append(-1 - next(rows))
            elif source in index:
                self._inputs.append(index[source])
            elif source in observed.made and job is not None:
                self._inputs.append(-1 - len(self._rows) - len(self._constants))
                self._constants.append(_on(job.program.device, storage))
            else:
                raise Unrepeatable("it uses a tensor that was not seen to come from anywhere")
        self._constants.reverse()
        self._rows.reverse()

    def run(self, values: Sequence[Any]) -> Any:
        """The function's result, or MISS if its Python has to run. The caller holds the lock."""
        for check in self._checks:
            if not check():
                return MISS
        is_undisturbed = undisturbed.replay == self._serial
        if is_undisturbed and self._rerun and (result := self._run_again(values)) is not MISS:
            return result
        undisturbed.replay = None
        if not self._tensors_check():
            return MISS
        if self._absent and any(x._grad is not None for x in self._absent):
            return MISS
        cells = [values[n]._cell for n in self._given]
        if self._found:
            if any(x._grad is None or x._grad._views for x in self._found):
                return MISS
            cells += [x._grad._cell for x in self._found]
            if len(set(cells)) != self._distinct:
                return MISS
        if not self._reached.isdisjoint(cells):
            return MISS
        if self._pinned and not all(self._stands_for(values[n], x) for n, x in self._pinned):
            return MISS
        cells = self._fixed + cells
        storages: list[Any] = [x.storage for x in cells if x.tape is None and x.exposure is None]
        if len(storages) < len(cells) or not all(storages):
            storages = [cell.current() for cell in cells]
            if any(cells[n].exposure for n in self._written):
                return MISS
        if [each.layout for each in storages] != self._layouts:
            return MISS

        for n in self._overwritten if Subgraph.alive else ():
            note_overwrite(cells[n])
        for n, device in self._copied:
            cells.append(Cell.holding(uploaded(values[n], device)))
        for storage in self._fresh:
            cells.append(Cell.holding(storage.copy()))
        cells += autograd.renewed_gradients(Tensor, self._renewed)
        for tensor, _ in self._assigned:  # The new gradient can then have the old one's memory.
            tensor._grad = None
        storages += [cell.storage for cell in cells[self._checked :]]
        if (program := self._program) is not None:
            storages += self._constants
            for n in self._rows:
                storages.append(copied_out(values[n]._cell, values[n]._views[0]))
            inputs = [storages[n] for n in self._inputs]
            tape, self._rerun = thread.tape(program.device), None
            if is_undisturbed and not any(cell.exposure for cell in self._fixed):
                self._rerun = self._again(program, tape, inputs)
            outputs = tape.run(program, inputs, self._numbers)
            cells += map(Cell.holding, outputs)
        result = self._result(cells, values)
        for tensor, make in self._assigned:
            tensor._grad = make(cells, values)
        cells.clear()  # A gradient's memory is only kept if nothing else refers to it.
        for tensor in self._cleared:
            if tensor._grad is not None:
                autograd.set_gradient(tensor, None)
        if self._repeats:
            undisturbed.replay = self._serial
        return result

    def _stands_for(self, argument: Tensor, watched: Tensor) -> bool:
        """For an argument in memory that the function also reaches, and may compare it with."""
        if id(argument) in self._reached_tensors or id(watched) in self._reached_tensors:
            return argument is watched
        return argument._cell is watched._cell

    def _again(
        self, program: TapeProgram, tape: Tape, inputs: Sequence[Storage]
    ) -> "_Again | None":
        first, places = len(self._fixed), {n: position for position, n in enumerate(self._inputs)}
        given = [(n, first + k) for k, n in enumerate(self._given) if first + k in places]
        first += len(self._given)
        copied = [(n, first + k) for k, (n, _) in enumerate(self._copied) if first + k in places]
        rerun = Rerun(program, inputs, [places[cell] for _, cell in (*given, *copied)])
        layouts = [(n, self._layouts[cell]) for n, cell in given]
        return _Again(rerun, tape, layouts, [n for n, _ in copied]) if rerun.is_possible else None

    def _run_again(self, values: Sequence[Any]) -> Any:
        """The short way, when only the arguments can have changed since the last run."""
        assert self._rerun is not None and self._program is not None
        rerun, tape, given, copied = self._rerun
        device = tape.device
        if thread.tapes.get(device) is not tape:
            return MISS
        storages = []
        for n, layout in given:
            cell = values[n]._cell
            if cell.tape is not None or cell in self._reached:
                return MISS
            storage = cell.storage if cell.exposure is None else cell.current()
            if storage is None or storage.layout is not layout:
                return MISS
            storages.append(storage if layout.device is device else storage.moved(device))
        for n in copied:
            storages.append(uploaded(values[n], device))
        for tensor, _ in self._assigned:
            tensor._grad = None
        if (outputs := rerun.run(storages)) is None:
            return MISS
        if self._program.checks:
            tape.unchecked = True
        cells = dict(enumerate(map(Cell.holding, outputs), self._cell_count))
        result = self._result(cells, values)
        for tensor, make in self._assigned:
            tensor._grad = make(cells, values)
        return result


class _Again(NamedTuple):
    """`given` are the arguments that are inputs, with their layouts, and `copied` are uploaded."""

    rerun: Rerun
    tape: Tape
    given: list[tuple[int, Any]]
    copied: list[int]


def _on(device: Device, storage: Storage) -> Storage:
    """A copy that nothing else can write to."""
    return storage.copy() if storage.device is device else storage.moved(device)


def _claim(homes: set[Cell], gradient: TensorBase) -> bool:
    """Whether it is a parameter's new gradient, which no other parameter has claimed."""
    is_new = gradient._cell in homes and gradient._cell.is_state and not gradient._views
    homes.discard(gradient._cell)
    return is_new


def _contents(thing: Any) -> dict[int, Any]:
    """It, and all that it holds at any depth, by their ids."""
    found, waiting = {}, [thing]
    while waiting:
        if id(each := waiting.pop()) not in found:
            found[id(each)] = each
            waiting += items_of(each) or ()
    return found


def _tensors_in(thing: Any) -> list[Tensor]:
    return [each for each in _contents(thing).values() if isinstance(each, Tensor)]


def needs_gradients(result: Any) -> list[TensorBase]:
    """The tensors in a result whose gradient would flow back into the call, or through it."""
    return [x for x in _tensors_in(result) if not x.is_leaf]


class _Makers:
    """Builds functions that make a call's results again. Call them in the order they were built."""

    def __init__(
        self, guards: Guards, index: dict[Cell, int], given: dict[int, Tensor], arguments: object
    ) -> None:
        self._guards, self._index = guards, index
        self._containers = set(_contents(arguments))
        self._latest: dict[int, list[weakref.ref[Tensor]]] = {}
        self.used: set[int] = set()
        self._arguments = {id(x): n for n, x in given.items()}
        self._slices = {id(x._views[0]) for x in given.values() if x._views}
        self._cells = {x._cell for x in guards.tensors.values()}

    def of(self, thing: Any) -> Maker:
        if (number := self._arguments.get(id(thing))) is not None:
            return lambda _, values: values[number]
        if self._guards.has_reached(thing) or purity.is_constant(type(thing)):
            return lambda *_: thing
        if latest := self._latest.get(id(thing)):
            return lambda *_: latest[0]()
        if isinstance(thing, Tensor):
            return self._tensor(thing)
        if (items := items_of(thing)) is None:
            if purity.is_engine(type(thing).__module__):
                return lambda *_: thing
            raise Unrepeatable(f"it returns a {type(thing).__name__}, which a replay cannot make")
        if not isinstance(thing, Ragged) and is_more_than_its_items(thing):
            raise Unrepeatable(f"it returns a {type(thing).__name__} that has attributes")
        if isinstance(thing, list | dict) and id(thing) in self._containers:
            raise Unrepeatable(
                f"it returns a {type(thing).__name__} twice, or one that it was given"
            )
        self._containers.add(id(thing))
        makers = list(map(self.of, items))
        model = rebuilt(thing, [None] * len(items))
        return lambda cells, values: rebuilt(model, [make(cells, values) for make in makers])

    def _tensor(self, tensor: Tensor) -> Maker:
        cell, views, number = tensor._cell, tensor._views, self._index.get(tensor._cell)
        is_known = number is not None or cell in self._cells
        is_plain = (
            type(tensor) is Tensor
            and not vars(tensor)
            and tensor._grad is None
            and not (views and id(views[0]) in self._slices)
        )
        if not (is_known and is_plain) or (tensor.requires_grad and tensor.is_leaf):
            raise Unrepeatable("it returns a tensor that a replay cannot make")
        if number is not None:
            self.used.add(number)
        origin, fixed = _FREED if tensor.requires_grad else None, cell if number is None else None
        latest = self._latest[id(tensor)] = [weakref.ref(tensor)]
        emulated = cell.emulated

        def make(cells: Cells, _: object) -> Tensor:
            made = Tensor._over(fixed or cells[number], views)  # type: ignore[index]
            made._origin, made._cell.emulated, latest[0] = origin, emulated, weakref.ref(made)
            return made

        return make
