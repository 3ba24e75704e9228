"""A compiled graph on its device. The compiler loads with the first, to keep imports quick."""

import copy
import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilegrad._backends.interface import Allocation, Device, Replay, Target, TooLarge
from tilegrad._compiler.frozen import FrozenGraph, freeze
from tilegrad._graph.node import Node
from tilegrad._runtime.storage import Layout, Storage, layout_of, undisturbed


class Executable:
    """`workspace` names the kept buffers and arenas that are bound, for whoever bound them."""

    def __init__(self, graph: FrozenGraph, device: Device) -> None:
        self.graph, self.device = graph, device
        self._compile(device.target)
        self._serials = [-1] * self.program.inputs
        self.workspace: Hashable = None

    def _compile(self, target: Target) -> None:
        from tilegrad._compiler.program_cache import program_for

        self.program = program_for(self.graph, target)

    @functools.cached_property
    def _replays(self) -> tuple[Replay, Replay]:
        """If the driver turns a kernel down, all are generated again for smaller groups."""
        from tilegrad._runtime.distributed.collectives import record

        device = self.device
        while True:
            try:
                folding = device.record(self.program.constant_folding)
                return folding, record(device, self.program.steps)
            except TooLarge as refusal:
                if refusal.threads == 1:
                    raise
                target = copy.copy(device.target)
                target.machine = replace(target.machine, threads=refusal.threads // 2)
                self._compile(target)

    @functools.cached_property
    def replay(self) -> Replay:
        return self._replays[1]

    @functools.cached_property
    def _results(self) -> list[tuple[int, Layout, int]]:
        return [
            (slot, layout_of(self.device, x.shape, x.dtype, x.order, False), x.nbytes)
            for slot, x in enumerate(self.program.results, self.program.inputs)
        ]

    def _bind(self, slot: int, allocation: Allocation) -> None:
        folding, steps = self._replays
        folding.bind(slot, allocation.memory)
        steps.bind(slot, allocation.memory)

    def bind_inputs(self, inputs: Sequence[Storage]) -> None:
        serials, undisturbed.replay = self._serials, None
        for slot, storage in enumerate(inputs):
            if serials[slot] != storage.serial:
                self._bind(slot, storage.allocation)
                serials[slot] = storage.serial

    def rebind(self, slot: int, storage: Storage) -> None:
        """Bind one input that the constant folding does not read."""
        if self._serials[slot] != storage.serial:
            self._serials[slot] = storage.serial
            self.replay.bind(slot, storage.allocation.memory)

    def bind_workspace(self, allocations: Sequence[Allocation], name: Hashable = None) -> None:
        """The kept buffers, followed by the arenas."""
        first = self.program.inputs + len(self.program.results)
        for slot, allocation in enumerate(allocations, first):
            self._bind(slot, allocation)
        self.workspace = name

    def fold_constants(self) -> None:
        if self.program.constant_folding:
            self._replays[0].run()

    def new_results(self) -> list[Storage]:
        """Bind fresh memory for the results, so that those of earlier runs survive."""
        results = []
        for slot, layout, nbytes in self._results:
            allocation = self.device.allocate(nbytes)
            self.replay.bind(slot, allocation.memory)
            results.append(Storage(layout, allocation))
        return results

    def run_once(self, inputs: Sequence[Storage]) -> list[Storage]:
        """The outputs, computed in a workspace of their own."""
        with self.device.lock:
            replay, program = self.replay, self.program
            self.bind_inputs(inputs)
            workspace = [self.device.allocate(size) for size in (*program.kept, *program.arenas)]
            self.bind_workspace(workspace)
            results = self.new_results()
            replay.run()
        return [results[number] for number in program.outputs]


@functools.lru_cache(maxsize=256)
def shared_executable(
    graph: FrozenGraph, device: Device, conditions: Hashable = None
) -> Executable:
    """Tapes that differ only in what is never used come to the same graph."""
    return Executable(graph, device)


def compute(nodes: Sequence[Node], device: Device) -> list[Storage]:
    """The values of nodes whose leaves hold storage."""
    graph, inputs = freeze(nodes, [], lambda storage: storage.order)
    return shared_executable(graph, device).run_once(inputs)
