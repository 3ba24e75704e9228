"""A compiled program on its device."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from tilegrad._backends.interface import Allocation, Device, Replay, TooLarge
from tilegrad._compiler.program import compile_request
from tilegrad._compiler.request import Request
from tilegrad._runtime.storage import Storage


class Executable:
    def __init__(self, request: Request, device: Device) -> None:
        self.request, self.device = request, device
        self.program = compile_request(request, device.target)

    @functools.cached_property
    def replay(self) -> Replay:
        """If the driver turns a kernel down, all are generated again for smaller groups."""
        target = self.device.target
        while True:
            try:
                return self.device.record(self.program.steps)
            except TooLarge as refusal:
                if refusal.threads == 1:
                    raise
                target.machine = replace(target.machine, threads=refusal.threads // 2)
                self.program = compile_request(self.request, target)

    def bind_arenas(self, arenas: Sequence[Allocation]) -> None:
        for slot, arena in enumerate(arenas, self.program.inputs + len(self.program.results)):
            self.replay.bind(slot, arena.memory)

    def new_outputs(self) -> list[Storage]:
        """Bind fresh memory for the results, so that those of earlier runs survive."""
        program, results = self.program, []
        for slot, result in enumerate(program.results, program.inputs):
            allocation = self.device.allocate(result.nbytes)
            self.replay.bind(slot, allocation.memory)
            results.append(Storage(allocation, result.shape, result.dtype, result.order))
        return [results[number] for number in program.outputs]

    def run_once(self, inputs: Sequence[Storage]) -> list[Storage]:
        replay = self.replay
        for slot, storage in enumerate(inputs):
            replay.bind(slot, storage.allocation.memory)
        arenas = [self.device.allocate(size) for size in self.program.arenas]
        self.bind_arenas(arenas)
        outputs = self.new_outputs()
        replay.run()
        return outputs


@functools.lru_cache(maxsize=1024)
def shared_executable(request: Request, device: Device) -> Executable:
    """For eager mode, whose operations come again and again."""
    return Executable(request, device)
