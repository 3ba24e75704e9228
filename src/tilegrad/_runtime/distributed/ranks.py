"""The processes that mpiexec started, and sums over them that cannot hang when one has gone.

A rank that crashes or is killed makes mpiexec end the job. One that leaves Python, for whatever
reason, first tells the others how many collective operations it took part in. A rank that waits for
a later one then knows that it waits in vain.
"""

import atexit
import functools
import os
import sys
import time
from typing import Any

import numpy as np

from tilegrad._backends import registry
from tilegrad._backends.host import usable_cores
from tilegrad._backends.interface import DeviceError
from tilegrad._graph.dtypes import Array

_EAGER_SECONDS = 0.5
"""A rank that has waited for so long sleeps between looks."""


class World:
    """`local_rank` counts among the ranks of one machine."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._all = mpi, mpi.COMM_WORLD.Dup()
        self.rank: int = self._all.rank
        self.size: int = self._all.size
        neighbours = self._all.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = neighbours.rank
        cpu = registry.device("cpu")  # Opening it may free this rank from its one core.
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
        sharing = neighbours.allgather(cores).count(cores)
        cpu.host_threads = min(cpu.host_threads, max(1, usable_cores() // sharing))
        self._begun = 0
        self._pending: dict[int, Any] = {}
        self._gone: dict[int, int] = {}
        atexit.register(self._leave, os.getpid())

    def start_sum(self, values: Array) -> int:
        """Begin to replace `values` with their sum over all ranks. Returns what `finish` takes."""
        return self._start(self._all.Iallreduce(self._mpi.IN_PLACE, values))

    def total(self, *numbers: float) -> list[float]:
        values = np.array(numbers, np.float64)
        self.finish(self.start_sum(values))
        return [float(each) for each in values]

    def broadcast(self, values: Array) -> None:
        """Overwrite a contiguous array with rank 0's."""
        self.finish(self._start(self._all.Ibcast(values.reshape(-1).view(np.uint8))))

    def _progress(self) -> None:
        """MPI moves messages only while it is called."""
        self._pending = {n: request for n, request in self._pending.items() if not request.Test()}

    def finish(self, number: int) -> None:
        since = time.perf_counter()
        while number in self._pending:
            self._progress()
            self._listen()
            if missing := [rank for rank, begun in self._gone.items() if begun < number]:
                raise DeviceError(f"rank {missing[0]} has stopped, and rank {self.rank} needs it")
            if time.perf_counter() - since > _EAGER_SECONDS:
                time.sleep(1e-4)

    def _start(self, request: Any) -> int:
        self._begun += 1
        self._pending[self._begun] = request
        self._progress()
        return self._begun

    def _listen(self) -> None:
        if farewell := self._all.improbe():
            rank, begun = farewell.recv()
            self._gone[rank] = begun

    def _leave(self, process: int) -> None:
        if process != os.getpid() or self._mpi.Is_finalized():
            return
        if self._pending:  # MPI cannot withdraw from a collective operation.
            sys.stdout.flush()
            self._all.Abort(1)
        others = set(range(self.size)) - {self.rank}
        farewells = [self._all.isend((self.rank, self._begun), rank) for rank in others]
        while others - self._gone.keys() or not self._mpi.Request.Testall(farewells):
            self._listen()
            time.sleep(1e-3)


def _promised_size() -> str | None:
    """How many ranks the launcher says that it started. None if it does not say."""
    for name in "PMI_SIZE", "OMPI_COMM_WORLD_SIZE":
        if name in os.environ:
            return os.environ[name]
    if "PMIX_RANK" in os.environ and "PMIX_NAMESPACE" in os.environ:
        return os.environ.get("SLURM_STEP_NUM_TASKS")
    return "1"


@functools.cache
def world() -> World | None:
    """None, unless this process is one of several that were started together."""
    if (promised := _promised_size()) == "1":
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if promised is None and os.environ["PMIX_RANK"] == "0":
            return None  # If there are other ranks, their error ends the job.
        raise DeviceError(
            "training on several ranks needs mpi4py and an MPI library, such as the package "
            "mpich; run: pip install mpi4py"
        ) from error
    if MPI.COMM_WORLD.size == 1 and promised:
        raise DeviceError(
            f"mpiexec started {promised} ranks that cannot see each other; "
            f"use the mpiexec that belongs to {MPI.get_vendor()[0]}"
        )
    return World(MPI) if MPI.COMM_WORLD.size > 1 else None
