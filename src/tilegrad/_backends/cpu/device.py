"""The CPU as a target and as a device."""

import os
import time
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite.binding import llvm_version_info

from tilegrad import _lang as tl
from tilegrad._backends.cpu import jit, matmul, small_groups, tiles, winograd
from tilegrad._backends.cpu.helpers import helping_with
from tilegrad._backends.cpu.pool import Memory, Pool
from tilegrad._backends.cpu.printer import LlvmPrinter
from tilegrad._backends.host import usable_cores, usable_memory
from tilegrad._backends.interface import Device, Places, Replay, Step, Target
from tilegrad._kernels.attention.tiles import TilePlan, TileProblem
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.matmul.epilogue import MatmulPlan
from tilegrad._kernels.matmul.problem import Product


class CpuTarget(Target):
    """Work is cut up for the machine's cores, not for the threads in use, so bits never vary."""

    pads_images = True
    most_tile_sums = 1 << 20  # They lie in scratch, so there is no limit.

    def __init__(self, instructions: jit.InstructionSet, cores: int) -> None:
        machine = Machine(
            units=cores,
            local_bytes=(1024 if instructions.lanes == 16 else 512) << 10,
            balance=min(24, max(2, cores) * instructions.lanes / 4),
            pair_speedup=instructions.pair_speedup,
            lanes=instructions.lanes,
            registers=instructions.registers,
        )
        super().__init__(machine)

    def plans(self, product: Product) -> Sequence[MatmulPlan]:
        if product.winograd:
            return [winograd.plan(product, self.machine)]
        small = small_groups.plans(product, self.machine)
        if small and product.n == product.a.shape[1] == 1:
            return small  # A depthwise layer's images come unpadded, which `matmul` cannot read.
        return [*matmul.plans(product, self.machine), *small]

    def tile_plan(self, job: TileProblem) -> TilePlan:
        return tiles.tile_plan(job, self.machine)

    def source(self, kernel: tl.Kernel, places: Places) -> str:
        return LlvmPrinter(kernel).source()


class CpuReplay(Replay):
    def __init__(self, pool: Pool, steps: Sequence[Step], libraries: Sequence[Any]) -> None:
        self.pool, self.libraries = pool, libraries
        places = [step.places[buffer] for step in steps for buffer in step.kernel.buffers]
        self.addresses = np.zeros(len(places) + 1, np.int64)
        self.users: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for entry, place in enumerate(places):
            self.users[place.slot].append((entry, place.offset))
        self.bound: dict[int, int] = {}
        self.launches = np.zeros((len(steps), 3), np.int64)
        buffers = self.addresses.ctypes.data
        for launch, step, library in zip(self.launches, steps, libraries, strict=True):
            launch[:] = library["task"], buffers, step.kernel.groups
            buffers += 8 * len(step.kernel.buffers)
        self.table = self.launches.ctypes.data
        self.scratch_bytes = max((step.kernel.local_bytes for step in steps), default=0)
        self.shared = any(step.kernel.groups > 1 for step in steps)

    def bind(self, slot: int, memory: Memory) -> None:
        if self.bound.get(slot) != memory.address:
            self.bound[slot] = memory.address
            for entry, offset in self.users[slot]:
                self.addresses[entry] = memory.address + offset

    def run(self) -> None:
        if self.libraries:
            self.pool.run(self.table, len(self.libraries), self.scratch_bytes, shared=self.shared)

    def profile(self) -> list[float]:
        seconds = []
        for number in range(len(self.libraries)):
            start = time.perf_counter()
            self.pool.run(self.table + 24 * number, 1, self.scratch_bytes, shared=True)
            seconds.append(time.perf_counter() - start)
        return seconds


class CpuDevice(Device):
    ALIGNMENT = 1

    def __init__(self) -> None:
        super().__init__("cpu", CpuTarget(jit.host(), min(os.cpu_count() or 1, 64)))
        self.pool = Pool(usable_cores())
        self.capacity = usable_memory()
        self._loaded: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    @property
    def host_threads(self) -> int:
        return self.pool.threads

    @host_threads.setter
    def host_threads(self, count: int) -> None:
        self.pool.threads = count

    def driver(self) -> str:
        return f"LLVM {'.'.join(map(str, llvm_version_info))} for {jit.host().triple}"

    def reserve(self, nbytes: int) -> Memory:
        return Memory(nbytes)

    def address(self, memory: Memory) -> int:
        return memory.address

    def over(self, array: np.ndarray[Any, Any]) -> Memory:
        memory = Memory(0)
        memory.bytes, memory.address = array.reshape(-1).view(np.uint8), array.ctypes.data
        return memory

    def host_bytes(self, memory: Memory) -> np.ndarray[Any, Any]:
        return memory.bytes

    def upload(self, memory: Memory, data: np.ndarray[Any, Any]) -> None:
        memory.bytes[: data.size] = data

    def download(self, memory: Memory, data: np.ndarray[Any, Any]) -> None:
        data[:] = memory.bytes[: data.size]

    def copy(self, target: Memory, source: Memory, nbytes: int, offset: int = 0) -> None:
        target.bytes[:nbytes] = source.bytes[offset : offset + nbytes]

    def record(self, steps: Sequence[Step]) -> Replay:
        libraries = {step.source: self._loaded.get(step.source) for step in steps}
        missing = [source for source, library in libraries.items() if library is None]
        with helping_with(missing, min(self.pool.threads, usable_cores())):
            for source in missing:
                libraries[source] = self._loaded[source] = jit.Library(source, "task")
        return CpuReplay(self.pool, steps, [libraries[step.source] for step in steps])

    def synchronize(self) -> None:
        """Nothing to wait for: a run returns when it is done."""


def describe() -> list[str]:
    instructions = jit.host()
    vectors = f"{32 * instructions.lanes}-bit vectors"
    return [f"{instructions.processor}, {usable_cores()} cores, {vectors}"]


def open_device(number: int) -> Device:
    return CpuDevice()
