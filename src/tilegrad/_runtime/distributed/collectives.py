"""A replay cut into parts, between which the host starts and finishes sums over ranks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from tilegrad._backends.interface import Device, Replay, Step
from tilegrad._compiler.schedule.all_reduce import AllReduceLaunch
from tilegrad._graph.dtypes import Array
from tilegrad._runtime.distributed.ranks import world


def record(device: Device, steps: Sequence[Step]) -> Replay:
    if any(isinstance(step.kernel, AllReduceLaunch) for step in steps):
        return _ReplayWithSums(device, steps)
    return device.record(steps)


class _ReplayWithSums(Replay):
    """Every message has a slot to itself. From a GPU it goes by way of the host's memory."""

    def __init__(self, device: Device, steps: Sequence[Step]) -> None:
        self.device = device
        self.parts: list[Replay | Step] = []
        first = 0
        for exchanges, run in groupby(steps, lambda step: isinstance(step.kernel, AllReduceLaunch)):
            own = [replace(x, after=tuple(n - first for n in x.after if n >= first)) for x in run]
            self.parts += own if exchanges else [device.record(own)]
            first += len(own)
        self.memory: dict[int, Any] = {}

    def bind(self, slot: int, memory: Any) -> None:
        self.memory[slot] = memory
        for part in self.parts:
            if isinstance(part, Replay):
                part.bind(slot, memory)

    def run(self) -> None:
        ranks, device = world(), self.device
        assert ranks is not None
        under_way: dict[int, tuple[int, Array]] = {}
        for part in self.parts:
            if isinstance(part, Replay):
                part.run()
                continue
            assert isinstance(part.kernel, AllReduceLaunch)
            ((buffer, place),) = part.places.items()
            memory = self.memory[place.slot]
            direct = device.host_bytes(memory)
            if part.kernel.starts:
                data = np.empty(buffer.nbytes, np.uint8) if direct is None else direct
                if direct is None:
                    device.download(memory, data)
                values = data[: buffer.nbytes].view(np.float32)
                under_way[place.slot] = ranks.start_sum(values), data
            else:
                number, data = under_way.pop(place.slot)
                ranks.finish(number)
                if direct is None:
                    device.upload(memory, data)

    def profile(self) -> list[float]:
        """Nothing is exchanged, so one rank can do this alone."""
        times = (part.profile() if isinstance(part, Replay) else [0.0] for part in self.parts)
        return [seconds for each in times for seconds in each]
