"""Programs as the runtime's tables of kernels, places and launches. See runtime/model.h."""

from collections.abc import Sequence
from typing import NamedTuple

import llvmlite.binding as llvm

from tilegrad._backends.cpu import jit
from tilegrad._backends.interface import Step, Target
from tilegrad._backends.opencl.printer import by_slot
from tilegrad._backends.opencl.target import OpenClTarget
from tilegrad.native._memory import Address


class LaunchRow(NamedTuple):
    name: str
    kernel: int
    places: range
    groups: range
    threads: int
    memories: int


class LaunchTable:
    """The launches of all functions. `kernels` numbers each distinct source."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.kernels: dict[str, int] = {}
        self.places: list[Address] = []
        self.launches: list[LaunchRow] = []
        self.scratch_bytes = 0

    def add(self, steps: Sequence[Step], slots: Sequence[Address]) -> range:
        """Add the steps' launches, and return their positions."""
        first = len(self.launches)
        for step in steps:
            self._add_step(step, slots)
        return range(first, len(self.launches))

    def _add_step(self, step: Step, slots: Sequence[Address]) -> None:
        kernel, first = step.kernel, len(self.places)
        if isinstance(self._target, OpenClTarget):
            self.places += [slots[slot] for slot in by_slot(kernel, step.places)]
            slices = self._target.slices(kernel)
        else:
            self.scratch_bytes = max(self.scratch_bytes, kernel.local_bytes)
            slices = [range(kernel.groups)]
        memories = len(self.places) - first
        own = (step.places[buffer] for buffer in kernel.buffers)
        self.places += [slots[place.slot].plus(place.offset) for place in own]
        number = self.kernels.setdefault(step.source, len(self.kernels))
        places = range(first, len(self.places))
        self.launches += [
            LaunchRow(kernel.name, number, places, groups, kernel.threads, memories)
            for groups in slices
        ]


def task_symbol(library: str, number: int) -> str:
    return f"{library}_task_{number}"


def object_file(library: str, sources: Sequence[str], instructions: jit.InstructionSet) -> bytes:
    """All CPU kernels in one ELF object. A shared library does not export their symbols."""
    whole = llvm.parse_assembly('source_filename = "kernels"')
    for number, source in enumerate(sources):
        entry = f"define hidden void @{task_symbol(library, number)}("
        whole.link_in(llvm.parse_assembly(source.replace("define void @task(", entry)))
    return jit.object_code(str(whole), instructions)
