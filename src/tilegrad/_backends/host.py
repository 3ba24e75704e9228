"""The cores and the memory that this process may use, within its container's limits."""

import contextlib
import math
import os
import sys
from pathlib import Path

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's control groups, v1 or v2, and of all the groups above them.

    A container sees its own group at the top, and so may lack the deeper folders.
    """
    try:
        lines = os.fsdecode(_MEMBERSHIPS.read_bytes()).splitlines()
    except OSError:
        return []
    folders = []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            top = _CGROUPS / controller if controllers else _CGROUPS
            group = Path(name.lstrip("/"))
            folders += [top / each for each in (group, *group.parents)]
    return folders


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist. "max" and -1 mean no limit, and give none."""
    words = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (folder / name).read_text().split()
    return [int(word) for word in words if word.isdecimal()]


def allowed_cores() -> int:
    """The cores that this process may run on, whatever its quota."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def usable_cores() -> int:
    """How many cores this process can keep busy."""
    cores = allowed_cores()
    for folder in _cgroups("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int | None:
    """In bytes, or None if that is not known."""
    if sys.platform == "win32":
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory"):
        limits += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(limits)
