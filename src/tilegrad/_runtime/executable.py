"""A compiled program on its device. The compiler loads with the first, to keep imports quick."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from tilegrad._backends.interface import Allocation, Device, Replay, TooLarge
from tilegrad._compiler.frozen import FrozenGraph
from tilegrad._runtime.storage import Storage


class Executable:
    def __init__(self, request: FrozenGraph, device: Device) -> None:
        self.request, self.device = request, device
        self._compile()

    def _compile(self) -> None:
        from tilegrad._compiler.program_cache import program_for

        self.program = program_for(self.request, self.device.target)

    @functools.cached_property
    def _replays(self) -> tuple[Replay, Replay]:
        """If the driver turns a kernel down, all are generated again for smaller groups."""
        from tilegrad._runtime.segments import record

        device, target = self.device, self.device.target
        while True:
            try:
                return device.record(self.program.constant_folding), record(
                    device, self.program.steps
                )
            except TooLarge as refusal:
                if refusal.threads == 1:
                    raise
                target.machine = replace(target.machine, threads=refusal.threads // 2)
                self._compile()

    @functools.cached_property
    def replay(self) -> Replay:
        return self._replays[1]

    @functools.cached_property
    def _kept(self) -> list[Allocation]:
        return [self.device.allocate(size) for size in self.program.kept]

    def bind(self, slot: int, allocation: Allocation) -> None:
        """Bind a slot that the preparation may use too."""
        for replay in self._replays:
            replay.bind(slot, allocation.memory)

    def bind_arenas(self, arenas: Sequence[Allocation]) -> None:
        first = self.program.inputs + len(self.program.results)
        for slot, allocation in enumerate([*self._kept, *arenas], first):
            self.bind(slot, allocation)

    def prepare(self) -> None:
        if self.program.constant_folding:
            self._replays[0].run()

    def new_outputs(self) -> list[Storage]:
        """Bind fresh memory for the results, so that those of earlier runs survive."""
        program, results = self.program, []
        for slot, result in enumerate(program.results, program.inputs):
            allocation = self.device.allocate(result.nbytes)
            self.replay.bind(slot, allocation.memory)
            results.append(Storage(allocation, result.shape, result.dtype, result.order))
        return [results[number] for number in program.outputs]

    def run_once(self, inputs: Sequence[Storage]) -> list[Storage]:
        with self.device.lock:
            replay = self.replay
            for slot, storage in enumerate(inputs):
                replay.bind(slot, storage.allocation.memory)
            arenas = [self.device.allocate(size) for size in self.program.arenas]
            self.bind_arenas(arenas)
            outputs = self.new_outputs()
            replay.run()
        return outputs


@functools.lru_cache(maxsize=1024)
def shared_executable(request: FrozenGraph, device: Device) -> Executable:
    """For eager mode, whose operations come again and again."""
    return Executable(request, device)
