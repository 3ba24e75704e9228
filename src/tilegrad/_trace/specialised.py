"""One trace of a function, compiled: for one set of shapes, in one state of its surroundings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilegrad._backends.interface import OutOfMemory
from tilegrad._compiler.frozen import Write, freeze
from tilegrad._compiler.passes.low_precision_weights import with_low_precision_weights
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, cast
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell, Changes
from tilegrad._runtime.context import Context
from tilegrad._runtime.executable import Executable
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._runtime.trace import Argument, Trace
from tilegrad._trace.surroundings import Surroundings


class Specialised:
    def __init__(
        self,
        trace: Trace,
        arguments: Sequence[Argument],
        outputs: Sequence[Node],
        surroundings: Surroundings,
        rebuild: Callable[[list[Storage]], Any],
    ) -> None:
        self.device, self.rebuild = trace.device, rebuild
        self.context = Context.of(self.device)
        self.guards = [*trace.guards.values(), *surroundings.tracked]
        self.hooks = [*surroundings.polled, *trace.hooks.values()]
        self.presence, self.cleared, self.checks = trace.presence, trace.cleared, bool(trace.checks)

        writes = self._writes(trace)
        request, inputs = freeze(outputs, writes, lambda data: data.order)
        inputs = [self.context.random if x is trace.random.data else x for x in inputs]
        self.written = {x for x in inputs if any(w.target.data is x for w in writes)}
        self.written |= {self.context.random} if trace.draws else set()
        self.cells = {slot: x for slot, x in enumerate(inputs) if isinstance(x, Cell)}
        self.constants = {n: self._here(x) for n, x in enumerate(inputs) if isinstance(x, Storage)}
        self.arguments = [(n, inputs.index(x)) for n, x in enumerate(arguments) if x in inputs]
        # Tiny cells, such as an optimizer's settings, change often and cost nothing to read.
        steady = {n for n, x in self.cells.items() if x not in self.written and leaf(x).size > 16}
        request = request._replace(winograd=trace.winograd, frozen_weights=frozenset(steady))
        request, originals = with_low_precision_weights(request)
        self.shadows = {self.cells[slot]: n for n, slot in enumerate(originals, len(inputs))}
        for cell in *self.shadows, *(self.cells[slot] for slot in steady):
            cell.has_dependants = True
        self.derived_at = -1
        self._rounded: list[Storage] = []
        trace.limit_memory(self.device.capacity)
        self.executable = Executable(request._replace(memory_limit=trace.memory_limit), self.device)
        self._check_memory(trace.memory_limit, arguments)
        self.scratch = self.context.scratch()
        self.bound_at = -1

    def _check_memory(self, limit: int | None, arguments: Sequence[Argument]) -> None:
        least = self.executable.program.peak_bytes
        if limit is None or least <= limit:
            return
        state = sum(leaf(cell).nbytes for cell in self.cells.values())
        batch = next((each.shape[0] for each in arguments if each.shape), 0)
        fitting = int(0.9 * batch * (limit - state) / (least - state)) if least > state else 0
        advice = f"a batch of about {fitting}" if fitting > 0 else "a smaller model"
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

    def _writes(self, trace: Trace) -> list[Write]:
        flag = veto = leaf(self.context.flag)
        for code in trace.checks:
            veto = apply("maximum", veto, code)
        writes = [Write(trace.leaves[cell], value, veto) for cell, value in trace.values.items()]
        if trace.checks:
            writes.append(Write(flag, veto, None))
        if trace.draws:
            writes.append(Write(trace.random, effects.advanced(trace.random, trace.draws), None))
        return writes

    def _here(self, value: Storage | Array) -> Storage:
        """Host data and CPU tensors go to the program's device."""
        if isinstance(value, np.ndarray):
            return Storage.of(value, self.device)
        if value.device is self.device:
            return value
        return Storage.of(value.download(), self.device, value.order)

    def is_current(self) -> bool:
        if self.bound_at != Changes.count and not all(guard() for guard in self.guards):
            return False
        return all(hook() for hook in self.hooks)

    def run(self, values: Sequence[Storage | Array]) -> Any:
        with self.device.lock:
            replay = self.executable.replay
            stale = self.bound_at != Changes.count
            if stale:
                for cell in self.cleared:
                    cell.clear()
                self._bind_state(lambda cell: cell.writable())
                self.bound_at = Changes.count
            if stale or self.derived_at != self.context.updates:
                self._derive()
            self.context.updates += bool(self.written)
            self.derived_at = self.context.updates
            held = self._bind_arguments(values)
            outputs = self.executable.new_outputs()
            replay.run()
            del held
            self.context.unchecked |= self.checks
            if stale:
                for cell, present in self.presence.items():
                    cell.set_present(present)
        return self.rebuild(outputs)

    def profile(self, values: Sequence[Storage | Array], repeats: int) -> list[float]:
        """Each launch's median seconds. It runs on copies, so that no state changes."""
        with self.device.lock:
            copies = {cell: cell.storage.copy() for cell in self.written}
            self._bind_state(copies.__getitem__)
            self._derive()
            self.bound_at = -1
            held = self._bind_arguments(values), self.executable.new_outputs()
            runs = [self.executable.replay.profile() for _ in range(repeats + 1)]
            del held
        return [float(each) for each in np.median(runs[1:], axis=0)]

    def _bind_state(self, writable: Callable[[Cell], Storage]) -> None:
        executable = self.executable
        for slot, cell in self.cells.items():
            storage = writable(cell) if cell in self.written else cell.storage
            executable.bind(slot, storage.allocation)
        for slot, storage in self.constants.items():
            executable.bind(slot, storage.allocation)
        executable.bind_arenas(self.scratch.fit(executable.program.arenas))

    def _derive(self) -> None:
        """Make afresh what is kept between calls, since the weights behind it may have changed."""
        self._rounded = []
        rounded = [cast(leaf(cell.storage), DType.bfloat16) for cell in self.shadows]
        effects.compute(rounded, self.device)
        for slot, node in zip(self.shadows.values(), rounded, strict=True):
            self._rounded.append(node.data)
            self.executable.bind(slot, node.data.allocation)
        self.executable.prepare()

    def _bind_arguments(self, values: Sequence[Storage | Array]) -> list[Storage]:
        held = []
        for number, slot in self.arguments:
            held.append(storage := self._here(values[number]))
            self.executable.replay.bind(slot, storage.allocation.memory)
        return held


def _size(nbytes: int) -> str:
    return f"{nbytes:,} bytes" if nbytes < 2**20 else f"{nbytes / 2**20:,.1f} MiB"
