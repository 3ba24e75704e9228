"""A tape as a program, and the cache that finds it again by the tape's structure."""

import array
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilegrad._backends.interface import Allocation, Device, OutOfMemory, Place
from tilegrad._compiler.frozen import FrozenGraph, Write, freeze
from tilegrad._compiler.passes.low_precision_weights import with_low_precision_weights
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, Shape, cast, constant, detach, reshape
from tilegrad._runtime import effects
from tilegrad._runtime.buckets import families
from tilegrad._runtime.buckets.padding import Grown
from tilegrad._runtime.calls import Options
from tilegrad._runtime.context import Context, Scratch
from tilegrad._runtime.entries import Entry, evaluate
from tilegrad._runtime.executable import compute, shared_executable
from tilegrad._runtime.operations import NumberType
from tilegrad._runtime.storage import Layout, Storage, counter, layout_of, leaf

MOST_PROGRAMS = 512
MOST_REVISIONS = 3
"""After so many changes in which of its numbers vary, a program takes them all as inputs."""
LARGEST_UNFROZEN = 16
"""Tiny state, such as an optimizer's settings, changes often and costs nothing to read."""
RUNS_WHILE_PADDED = 256
"""A padded program that has run so often is worth compiling at its own sizes."""


class Key(NamedTuple):
    """`outputs` are slots. `writes` are pairs of an input's slot and that of its new value."""

    device: Device
    entries: tuple[Entry, ...]
    outputs: tuple[int, ...]
    writes: tuple[tuple[int, int], ...]
    options: Options


def _bits(numbers: Sequence[float]) -> bytes:
    """Unlike the numbers themselves, these tell 0.0 from -0.0, and find NaN equal to NaN."""
    return array.array("d", numbers).tobytes()


def _conditions(device: Device) -> tuple[Any, ...]:
    """All of a device that a compiled program depends on."""
    return device.target.tuned, device.target.machine, device.capacity


class _Vector:
    """The varying numbers of one type, as an input."""

    def __init__(self, device: Device, dtype: DType, positions: list[int]) -> None:
        self.positions, self._dtype = positions, dtypes.to_numpy(dtype)
        self.storage = Storage.zeros(device, (len(positions),), dtype, (0,))
        self._held = b""

    def load(self, numbers: Sequence[float]) -> None:
        own = [numbers[position] for position in self.positions]
        if (bits := _bits(own)) != self._held:
            with np.errstate(over="ignore"):
                self.storage.upload(np.array(own, self._dtype))
            self._held = bits


class _Workspace:
    """What a program keeps for one model, and the `versions` of the weights behind it."""

    def __init__(self, scratch: Scratch, kept: list[Allocation]) -> None:
        self.scratch, self.kept, self.serial = scratch, kept, next(counter)
        self.rounded: list[Storage] = []
        self.versions: list[int] | None = None


_Workspaces = weakref.WeakKeyDictionary[Storage, _Workspace]
_shared_workspaces: weakref.WeakValueDictionary[Hashable, _Workspaces]
_shared_workspaces = weakref.WeakValueDictionary()
"""Programs that fold their weights alike, as a model's for each length do, keep one copy."""


def _folding(program: Any, watched: Sequence[int]) -> Hashable:
    """A key that is equal for programs which fold the inputs in the `watched` slots alike."""
    first_kept, ranks = program.inputs + len(program.results), {x: n for n, x in enumerate(watched)}

    def place(each: Place) -> Hashable:
        is_input = each.slot < first_kept
        return is_input, ranks[each.slot] if is_input else each.slot - first_kept, each.offset

    return tuple(program.kept), *(
        (step.source, step.kernel.groups, *(place(step.places[x]) for x in step.kernel.buffers))
        for step in program.constant_folding
    )


class TapeProgram:
    """The numbers at the positions `varying` are inputs, and the others are constants.

    If it `may_pad` and its sizes keep changing, it `is_padded`: it shares an executable with room
    for them. Inputs are then copied into larger buffers, and outputs lie at the start of theirs.
    """

    def __init__(
        self,
        key: Key,
        numbers: Sequence[float],
        varying: frozenset[int],
        revision: int,
        *,
        may_pad: bool,
    ) -> None:
        self.device, self.context = key.device, Context.of(key.device)
        self.varying, self.revision, self._numbers = varying, revision, tuple(numbers)
        self._fixed = [n for n in range(len(numbers)) if n not in varying]
        self._fixed_bits = _bits([numbers[n] for n in self._fixed])
        self._workspaces: _Workspaces = weakref.WeakKeyDictionary()
        self._stateless: Callable[[], _Workspace | None] = lambda: None

        layouts = {n: x[0] for n, x in enumerate(key.entries) if isinstance(x[0], Layout)}
        inputs = {
            n: leaf(effects.Placeholder(x.shape, x.dtype, x.order)) for n, x in layouts.items()
        }
        flag = leaf(effects.Placeholder((), DType.int32, ()))
        with effects.collecting(effects.Effects()) as seen:
            values = evaluate(key.entries, {**inputs, **self._number_operands(key, numbers)})
        self.checks, self._draws = bool(seen.checks), seen.draws
        writes = _writes([(inputs[n], detach(values[slot])) for n, slot in key.writes], flag, seen)
        outputs = [detach(values[slot]) for slot in key.outputs]
        graph, used = freeze(outputs, writes, lambda data: data.order)
        self._grown: dict[int, Layout] = {}
        self._shapes: dict[int, Shape] = {}
        self.is_padded, self._runs = False, 0
        if may_pad and key.options.dynamic and key.options.memory_limit is None:
            exact = {inputs[n].data for n, x in layouts.items() if x.is_state}
            graph, used = self._padded(graph, used, exact | {x.target.data for x in writes})

        # An input is found by its position among the tape's inputs, the error flag and our own.
        positions = {node.data: n for n, node in enumerate([*inputs.values(), flag])}
        own = {x: self._own_storage(x) for x in used if x not in positions}
        positions |= {data: n for n, data in enumerate(own, len(positions))}
        self._own, self._positions = list(own.values()), [positions[data] for data in used]
        self.written = [positions[inputs[slot].data] for slot, _ in key.writes]
        listed = list(layouts.values())
        given = {slot: n for slot, n in enumerate(self._positions) if n < len(listed)}
        self._foreign = [slot for slot, n in given.items() if listed[n].device is not self.device]
        state = {slot: n for slot, n in given.items() if listed[n].is_state}
        written = set(self.written)
        unwritten = [slot for slot, n in state.items() if n not in written]
        frozen = {slot for slot in unwritten if leaf(used[slot]).size > LARGEST_UNFROZEN}
        graph, originals = with_low_precision_weights(
            graph._replace(winograd=key.options.winograd, frozen_weights=frozenset(frozen))
        )
        self._rounded = [(self._positions[slot], half) for slot, half in originals]
        self._anchor = next(iter(state.values()), None)
        self.state_bytes = sum(leaf(used[slot]).nbytes for slot in state)
        self.limit = (key.options & Options(memory_limit=self.device.capacity)).memory_limit
        self.conditions = tuned, *others = _conditions(self.device)
        graph = graph._replace(memory_limit=self.limit)
        self.executable = shared_executable(graph, self.device, (*tuned.items(), *others))
        folds = bool(self.executable.program.constant_folding)
        watched = sorted(frozen)
        self._watched = [n for n, _ in self._rounded] + [state[n] for n in watched if folds]
        if folds and not self._rounded:
            folding = self.device, len(frozen), _folding(self.executable.program, watched)
            self._workspaces = _shared_workspaces.setdefault(folding, self._workspaces)

    def _padded(
        self, graph: FrozenGraph, used: list[Any], exact: set[Any]
    ) -> tuple[FrozenGraph, list[Any]]:
        slots = [slot for slot, data in enumerate(used) if data in exact]
        if (padded := families.padded(graph, used, slots, self.device)) is None:
            return graph, used
        self.is_padded, self._shapes = True, padded.shapes
        graph, used = freeze(padded.outputs, padded.writes, lambda data: data.order)
        for slot, each in enumerate(used):
            if isinstance(each, Grown):
                self._grown[slot] = layout_of(self.device, each.shape, each.dtype, (0,), False)
                used[slot] = each.data
        return graph, used

    def suits(self) -> bool:
        """False once a padded program should give way to one compiled for its exact sizes."""
        if not self.is_padded:
            return True
        fits = self.limit is None or self.executable.program.peak_bytes <= self.limit
        return fits and self._runs < RUNS_WHILE_PADDED

    def _number_operands(self, key: Key, numbers: Sequence[float]) -> dict[int, Operand]:
        types = {n: x[0] for n, x in enumerate(key.entries) if isinstance(x[0], NumberType)}
        slots = list(types)
        operands: dict[int, Operand] = dict(zip(slots, numbers, strict=True))
        self._vectors = []
        for dtype in dict.fromkeys(each.dtype for each in types.values()):
            if positions := [n for n in sorted(self.varying) if types[slots[n]].dtype is dtype]:
                self._vectors.append(vector := _Vector(self.device, dtype, positions))
                node = leaf(vector.storage)
                for index, n in enumerate(positions):
                    operands[slots[n]] = reshape(ops.narrow(node, 0, index, 1), ())
        return operands

    def _own_storage(self, data: Any) -> Storage:
        if isinstance(data, Storage):
            return data
        if isinstance(data, effects.Table):
            return Storage.of(data.array, self.device)
        return self.context.random

    def takes(self, numbers: Sequence[float]) -> bool:
        fixed = [numbers[n] for n in self._fixed] if self.varying else numbers
        return _bits(fixed) == self._fixed_bits

    def changed(self, numbers: Sequence[float]) -> frozenset[int]:
        """The positions that must vary for a program to take these numbers and its own."""
        if self.revision >= MOST_REVISIONS:
            return frozenset(range(len(numbers)))
        own = self._numbers
        return self.varying | {n for n in self._fixed if _bits([numbers[n]]) != _bits([own[n]])}

    def check_memory(self, batch: int) -> None:
        """Raise if it cannot keep to its limit. `batch` is the size to give advice about, or 0."""
        least, limit, state = self.executable.program.peak_bytes, self.limit, self.state_bytes
        if limit is None or least <= limit:
            return
        fitting = int(0.9 * batch * (limit - state) / (least - state)) if least > state else 0
        advice = f"a batch of about {fitting}" if fitting > 0 else "a smaller model"
        if not batch and state < limit:
            advice = "a smaller batch"
        if limit == self.device.capacity:
            cause, advice = f"{self.device.name} has", f"use {advice}"
        else:
            cause, advice = "its memory limit is", f"raise the limit to {least}, or use {advice}"
        refusal = OutOfMemory(
            f"this step needs {_size(least)} even if it recomputes all that it can, "
            f"and {cause} {_size(limit)}; {advice}"
        )
        refusal.least = least
        raise refusal

    def _workspace(self, inputs: Sequence[Storage]) -> _Workspace:
        """The workspace for these inputs' model. It is freed with the model, not the program."""
        anchor = None if self._anchor is None else inputs[self._anchor]
        workspace = self._stateless() if anchor is None else self._workspaces.get(anchor)
        if workspace is None:
            kept = [self.device.allocate(size) for size in self.executable.program.kept]
            workspace = _Workspace(self.context.scratch(), kept)
            if anchor is None:
                self._stateless = weakref.ref(workspace)
            else:
                self._workspaces[anchor] = workspace
        return workspace

    def _bind(self, inputs: Sequence[Storage], numbers: Sequence[float], flag: Storage) -> Any:
        """Returns the workspace, and what else must be held until the launches have been made."""
        executable, workspace = self.executable, self._workspace(inputs)
        for vector in self._vectors:
            vector.load(numbers)
        available = [*inputs, flag, *self._own]
        bound = [available[position] for position in self._positions]
        for slot in self._foreign:
            if bound[slot].device is not self.device:
                bound[slot] = bound[slot].moved(self.device)
        for slot, layout in self._grown.items():
            bound[slot] = bound[slot].grown(layout)
        stale = self._watched and workspace.versions != [inputs[n].version for n in self._watched]
        if stale and self._rounded:
            workspace.rounded = []
            nodes = [cast(leaf(inputs[n]), half) for n, half in self._rounded]
            workspace.rounded = compute(nodes, self.device)
        executable.bind_inputs(bound + workspace.rounded)
        scratch = workspace.scratch
        if executable.workspace != (workspace.serial, scratch.serial):
            allocations = workspace.kept + scratch.fit(executable.program.arenas)
            executable.bind_workspace(allocations, (workspace.serial, scratch.serial))
        if stale:
            executable.fold_constants()
        return workspace, bound

    def run(
        self, inputs: Sequence[Storage], numbers: Sequence[float], flag: Storage
    ) -> list[Storage]:
        """Update the `written` inputs in place, unless `flag` is set, and return the outputs."""
        executable = self.executable
        with self.device.lock:
            replay = executable.replay
            workspace, _held = self._bind(inputs, numbers, flag)
            results = executable.new_results()
            version = next(counter)
            for position in self.written:
                storage = inputs[position]
                if storage.shared_with is not None and storage.shared_with() is not None:
                    storage.prepare_to_write()
                storage.version = version
            if self._draws:
                self.context.random.prepare_to_write()
            replay.run()
            if self._watched:
                workspace.versions = [inputs[n].version for n in self._watched]
            outputs = executable.program.outputs
            if len(outputs) != len(results):
                results = _each_its_own(results, outputs)
            if self.is_padded:
                self._runs += 1
                for number, shape in self._shapes.items():
                    results[number] = results[number].beginning(shape)
            return results

    def profile(self, inputs: Sequence[Storage], numbers: Sequence[float]) -> list[float]:
        """Each launch's median seconds. It runs on copies, so that no state changes."""
        written, random = set(self.written), self.context.random.download()
        copies = [x.copy() if n in written else x for n, x in enumerate(inputs)]
        with self.device.lock:
            replay, flag = self.executable.replay, Storage.zeros(self.device, (), DType.int32, ())
            held = self._bind(copies, numbers, flag), self.executable.new_results()
            runs = [replay.profile() for _ in range(6)]
            held[0][0].versions = None
        self.context.random.upload(random)
        return [float(each) for each in np.median(runs[1:], axis=0)]


class Rerun:
    """A program that is run again with other storage at the `changing` positions.

    It is only for use after a full run, while nothing else has read its inputs or bound its
    executable.
    """

    def __init__(
        self, program: TapeProgram, inputs: Sequence[Storage], changing: Sequence[int]
    ) -> None:
        self._executable, self._workspace = program.executable, program._workspace(inputs)
        self._written = [inputs[n] for n in program.written]
        self._watched = [inputs[n] for n in program._watched]
        slots = {position: slot for slot, position in enumerate(program._positions)}
        self._slots = [slots.get(position) for position in changing]
        others = {program._positions[slot] for slot in program._foreign} - set(changing)
        is_own = set(changing).isdisjoint([*program.written, *program._watched, program._anchor])
        self.is_possible = is_own and not (others or program.is_padded)

    def run(self, changing: Sequence[Storage]) -> list[Storage] | None:
        """The outputs, or None if weights or scratch memory have changed after all."""
        executable, workspace, watched = self._executable, self._workspace, self._watched
        if executable.workspace != (workspace.serial, workspace.scratch.serial):
            return None
        if watched and workspace.versions != [each.version for each in watched]:
            return None
        with executable.device.lock:
            for slot, storage in zip(self._slots, changing, strict=False):
                if slot is not None:
                    executable.rebind(slot, storage)
            results = executable.new_results()
            executable.replay.run()
        version = next(counter)
        for storage in self._written:
            storage.version = version
        if watched:
            workspace.versions = [each.version for each in watched]
        outputs = executable.program.outputs
        return results if len(outputs) == len(results) else _each_its_own(results, outputs)


def _writes(pairs: Sequence[tuple[Node, Node]], flag: Node, seen: effects.Effects) -> list[Write]:
    error = flag
    for code in seen.checks:
        error = ops.apply("maximum", error, code)
    writes = [Write(target, value, error) for target, value in pairs]
    if seen.checks:
        writes.append(Write(flag, error, None))
    if seen.draws:
        advance = ops.iota((2,), 0) * constant(seen.draws, (), DType.int32)
        writes.append(Write(seen.random, seen.random + advance, None))
    return writes


def _each_its_own(results: Sequence[Storage], outputs: Sequence[int]) -> list[Storage]:
    """Equal outputs share a result, but their tensors may be changed separately."""
    first = {number: position for position, number in reversed(list(enumerate(outputs)))}
    return [results[x] if first[x] == n else results[x].copy() for n, x in enumerate(outputs)]


def _size(nbytes: int) -> str:
    return f"{nbytes:,} bytes" if nbytes < 2**20 else f"{nbytes / 2**20:,.1f} MiB"


_programs: OrderedDict[Key, TapeProgram] = OrderedDict()


def program_for(key: Key, numbers: Sequence[float], *, may_pad: bool) -> tuple[TapeProgram, bool]:
    """The program, and whether its key is new.

    Numbers begin as constants. Those that are seen to change become inputs.
    """
    program = found = _programs.get(key)
    if program is None or program.conditions != _conditions(key.device):
        program = _programs[key] = TapeProgram(key, numbers, frozenset(), 0, may_pad=may_pad)
        if len(_programs) > MOST_PROGRAMS:
            _programs.popitem(last=False)
    elif numbers and not program.takes(numbers):
        varying, revision = program.changed(numbers), program.revision + 1
        program = _programs[key] = TapeProgram(key, numbers, varying, revision, may_pad=may_pad)
    if program.is_padded and not (may_pad and program.suits()):
        varying, revision = program.varying, program.revision
        program = _programs[key] = TapeProgram(key, numbers, varying, revision, may_pad=False)
    _programs.move_to_end(key)
    return program, found is None
