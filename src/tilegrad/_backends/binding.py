"""Undoes Open MPI's default binding, which holds each rank of a small job to one core."""

import contextlib
import os
import re
import sys
from pathlib import Path

_PROCESSES, _CPUS = Path("/proc"), Path("/sys/devices/system/cpu")
_LAUNCHERS = {"mpiexec", "mpirun", "orterun", "orted", "prterun", "prte", "prted"}
_BINDING_VARIABLES = "OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"
_BINDING_OPTIONS = re.compile(rb"-bind-to|-cpu-set|-cpu-list|rankfile|binding_policy|(?i::pe\b)")


def _launcher() -> int | None:
    """The process of Open MPI's that started this one, perhaps through scripts."""
    process = os.getppid()
    while process:
        status = os.fsdecode((_PROCESSES / str(process) / "stat").read_bytes())
        name, _, rest = status.partition("(")[2].rpartition(")")
        if name.partition(".")[0] in _LAUNCHERS:  # Debian's is mpiexec.openmpi.
            return process
        process = int(rest.split()[1])
    return None


def _is_one_core(cpus: set[int]) -> bool:
    """A core may have several hardware threads, each with a CPU number."""
    files = (_CPUS / f"cpu{each}" / "topology" / "thread_siblings_list" for each in cpus)
    return len(cpus) == 1 or len({file.read_text() for file in files}) == 1


def undo_default_binding() -> None:
    """Let this thread, and those it starts, use the launcher's cores, unless the user bound it."""
    if sys.platform != "linux" or "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return
    if any(name in os.environ for name in _BINDING_VARIABLES):
        return
    with contextlib.suppress(OSError):  # In a container of its own, it cannot see the launcher.
        if not _is_one_core(os.sched_getaffinity(0)) or (launcher := _launcher()) is None:
            return
        if not _BINDING_OPTIONS.search((_PROCESSES / str(launcher) / "cmdline").read_bytes()):
            os.sched_setaffinity(0, os.sched_getaffinity(launcher))
