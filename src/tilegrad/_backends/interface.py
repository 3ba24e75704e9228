"""What the compiler and the runtime ask of a back end."""

from __future__ import annotations

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegrad._graph.precision import FLOAT32, Precision
from tilegrad._kernels.machine import Machine, round_up
from tilegrad._kernels.scan import stepwise
from tilegrad._kernels.scan.scanner import ScanPlan, ScanProblem
from tilegrad._kernels.scan.tiles import ScanTile

if TYPE_CHECKING:
    from tilegrad import _lang as tl
    from tilegrad._kernels.attention.tiles import TilePlan, TileProblem
    from tilegrad._kernels.matmul.epilogue import MatmulPlan
    from tilegrad._kernels.matmul.problem import Product


class DeviceError(RuntimeError):
    """A device is missing or cannot do what was asked. The message says what to do."""


class OutOfMemory(DeviceError, MemoryError):
    """A step's plan needs more memory than its limit, or than its device has."""

    least = 0


class TooLarge(DeviceError):
    """The driver has built a kernel that it cannot run with so many threads to a group."""

    def __init__(self, threads: int) -> None:
        super().__init__(f"the driver cannot run one of the kernels in groups of {threads} threads")
        self.threads = threads


class Target(ABC):
    """The half of a back end that generates code. It needs no hardware.

    `pads_images`: only depthwise layers test for borders, so other images come padded, as float32.
    `tensor_cores`: the precisions for which it has matrix instructions.
    `most_tile_sums`: the columns of sums for which its tile products have registers.
    """

    pads_images = False
    tensor_cores: tuple[Precision, ...] = ()
    most_tile_sums = 256

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.tuned: dict[str, str] = {}

    def reads_along_k(self, precision: Precision) -> bool:
        """Whether its fastest products in `precision` need both operands contiguous along k."""
        return False

    @abstractmethod
    def plans(self, product: Product) -> Sequence[MatmulPlan]:
        """Every way in which this target can compute `product`."""

    @abstractmethod
    def tile_plan(self, job: TileProblem) -> TilePlan | None:
        """Its tiles for a kernel such as attention's, if any fit."""

    def scan_plan(self, problem: ScanProblem) -> ScanPlan:
        """Its kernels for a recurrence."""
        if not stepwise.suits(problem, self.machine):
            return ScanTile.choose(problem, self.machine)
        precision = problem.precision if problem.precision in self.tensor_cores else FLOAT32
        return stepwise.StepwisePlan(problem, precision, self.machine, self.plans)

    def plan_product(self, product: Product) -> MatmulPlan:
        """The plan whose label `tuned` holds for the product's key, or else the likely fastest."""
        plans = self.plans(product)
        if label := self.tuned.get(product.key):
            plans = [plan for plan in plans if plan.label == label] or plans
        return min(plans, key=lambda plan: plan.cycles())

    @abstractmethod
    def source(self, kernel: tl.Kernel, places: Places) -> str:
        """It may depend on which buffers share a slot, but on nothing else of their places."""


@dataclass(frozen=True)
class Place:
    """Where a buffer lies: so many bytes into the memory that is bound to a slot."""

    slot: int
    offset: int = 0


Places = Mapping["tl.Buffer", Place]


@dataclass(frozen=True, eq=False)
class Step:
    """A launch. It may start once the earlier steps `after` are done."""

    kernel: tl.Kernel
    source: str
    places: Places
    after: tuple[int, ...]


class Replay(ABC):
    """A recorded sequence of launches, whose slots can be bound to other memory between runs."""

    @abstractmethod
    def bind(self, slot: int, memory: Any) -> None:
        """Cheap if the slot holds this memory already."""

    @abstractmethod
    def run(self) -> None: ...

    @abstractmethod
    def profile(self) -> list[float]:
        """Run once, and return each launch's seconds."""


class Allocation:
    """Device memory that returns to its device's pool when the last reference goes."""

    __slots__ = ("__weakref__", "device", "memory", "nbytes")

    def __init__(self, device: Device, memory: Any, nbytes: int) -> None:
        self.device, self.memory, self.nbytes = device, memory, nbytes

    def __del__(self) -> None:
        self.device.recycle(self.memory, self.nbytes)


class Device(ABC):
    """The half of a back end that runs code. Its work happens in the order it was asked for.

    `capacity` is its memory in bytes, if that is known. Up to `pool_bytes` of freed memory are kept
    for reuse, since a GPU's driver stalls to allocate and to free.
    Threads share scratch and replays, so each holds `lock` while it binds and runs a program.
    """

    ALIGNMENT = 256
    """Kernels can read memory that starts at a multiple of so many bytes."""

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target
        self.description = ""
        self.capacity: int | None = None
        self.pool_bytes = 32 << 20
        self._pool: defaultdict[int, list[Any]] = defaultdict(list)
        self._pooled = 0
        self._new_lock()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self.lock = threading.RLock()

    def allocate(self, nbytes: int) -> Allocation:
        nbytes = round_up(max(nbytes, 1), 256)
        if spare := self._pool.get(nbytes):
            self._pooled -= nbytes
            return Allocation(self, spare.pop(), nbytes)
        if nbytes > self.target.machine.largest_allocation:
            raise DeviceError(
                f"a tensor of {nbytes:,} bytes is more than {self.name} can allocate at once "
                f"({self.target.machine.largest_allocation:,}); use a smaller batch"
            )
        if self._pooled > min(self.pool_bytes // 2, 512 << 20):
            self._empty_pool()
        return Allocation(self, self.reserve(nbytes), nbytes)

    def recycle(self, memory: Any, nbytes: int) -> None:
        if self._pooled + nbytes > self.pool_bytes:
            self.release(memory)
        else:
            self._pool[nbytes].append(memory)
            self._pooled += nbytes

    def _empty_pool(self) -> None:
        pool, self._pool, self._pooled = self._pool, defaultdict(list), 0
        for spare in pool.values():
            for memory in spare:
                self.release(memory)

    @property
    def host_threads(self) -> int:
        """How many of the host's threads run its kernels. Only the CPU's can be set."""
        return 0

    @host_threads.setter
    def host_threads(self, count: int) -> None:
        raise DeviceError(f"{self.name} does not run its kernels on this process's threads")

    @abstractmethod
    def driver(self) -> str:
        """The software that compiles and runs its kernels, with versions."""

    @abstractmethod
    def reserve(self, nbytes: int) -> Any:
        """New memory, aligned for any access."""

    def release(self, memory: Any) -> None:  # noqa: B027
        """Free memory, if dropping the last reference does not."""

    def address(self, memory: Any) -> int:
        """Where other libraries find `memory`."""
        raise BufferError(f"memory on {self.name} cannot be shared; move the tensor with .cpu()")

    def over(self, array: np.ndarray[Any, Any]) -> Any:
        """Another library's memory, at the address of a packed `array`, in the form of ours."""
        raise NotImplementedError

    def stream_handle(self) -> int | None:
        """What other libraries must make wait for their own work, if anything."""
        return None

    def host_bytes(self, memory: Any) -> np.ndarray[Any, Any] | None:
        """The memory itself, if the host can use it directly."""
        return None

    @abstractmethod
    def upload(self, memory: Any, data: np.ndarray[Any, Any]) -> None:
        """Copy bytes in. The caller may change `data` as soon as this returns."""

    @abstractmethod
    def download(self, memory: Any, data: np.ndarray[Any, Any]) -> None:
        """Wait for earlier work, and copy bytes out."""

    @abstractmethod
    def copy(self, target: Any, source: Any, nbytes: int, offset: int = 0) -> None:
        """`offset` counts bytes into `source`."""

    @abstractmethod
    def record(self, steps: Sequence[Step]) -> Replay:
        """Compile the steps' sources, or fetch them from the cache."""

    @abstractmethod
    def synchronize(self) -> None: ...
