"""The cores and memory of a container, and of a rank that Open MPI has bound."""

import os
import sys
from unittest import mock

import pytest

from tilegrad._backends import binding, host
from tilegrad._backends.cpu.device import CpuDevice

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


V1 = "4:memory:/docker/a\n3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/"
CONTAINERS = {
    "v2": ("0::/", {"cpu.max": "250000 100000", "memory.max": 1 << 28}, 3, 1 << 28),
    "v2, no limits": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
    "v2, limits further up": (
        "0::/job/step",
        {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}
        | {"job/memory.max": 1 << 27, "job/step/memory.max": 1 << 28},
        1,
        1 << 27,
    ),
    "v1, seen from inside": (
        V1,
        {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}
        | {"memory/memory.limit_in_bytes": 1 << 28},
        4,
        1 << 28,
    ),
    "v1, seen from the host": (
        V1,
        {"cpu/docker/a/cpu.cfs_quota_us": 100000, "cpu/docker/a/cpu.cfs_period_us": 50000}
        | {"memory/docker/a/memory.limit_in_bytes": 1 << 28},
        2,
        1 << 28,
    ),
    "v1, no limits": (
        V1,
        {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
        | {"memory/memory.limit_in_bytes": 9223372036854771712},
        64,
        None,
    ),
    "nothing mounted": ("0::/", {}, 64, None),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_cpu_keeps_to_its_containers_limits(name, tmp_path, monkeypatch):
    memberships, files, cores, memory = CONTAINERS[name]
    write(tmp_path, files | {"memberships": memberships})
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    device, installed = CpuDevice(), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (device.host_threads, device.capacity) == (cores, memory or installed)


OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("command", "environment", "cpus", "freed"),
    [
        ("prterun -n 2 train.sh", OPEN_MPI, {1}, True),
        ("mpiexec.openmpi -n 2 train.sh", OPEN_MPI, {1, 5}, True),
        ("prterun --bind-to core -n 2 train.sh", OPEN_MPI, {1}, False),
        ("prterun --map-by slot:PE=1 -n 2 train.sh", OPEN_MPI, {1}, False),
        ("orted", OPEN_MPI | {"OMPI_MCA_hwloc_base_binding_policy": "core"}, {1}, False),
        ("prterun -n 4 train.sh", OPEN_MPI, {0, 1}, False),
        ("slurmstepd", OPEN_MPI, {1}, False),
        ("mpiexec -n 2 train.sh", {"PMI_SIZE": "2"}, {1}, False),
    ],
)
def test_only_open_mpis_default_binding_to_one_core_is_undone(
    command, environment, cpus, freed, tmp_path, monkeypatch
):
    """Process 20 has started this one through a script. Each of four cores has two threads."""
    files = {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    files |= {"30/stat": "30 (a (script)) S 20 1", "20/cmdline": command.replace(" ", "\0")}
    write(tmp_path, files | {"20/stat": f"20 ({command.split()[0]}) S 0 1"})
    monkeypatch.setattr(binding, "_PROCESSES", tmp_path)
    monkeypatch.setattr(binding, "_CPUS", tmp_path)
    system = mock.Mock(environ=environment, getppid=lambda: 30, fsdecode=os.fsdecode)
    system.sched_getaffinity = {0: cpus, 30: cpus, 20: {0, 1, 2, 4, 5, 6}}.get
    monkeypatch.setattr(binding, "os", system)
    binding.undo_default_binding()
    expected = [mock.call(0, {0, 1, 2, 4, 5, 6})] if freed else []
    assert system.sched_setaffinity.call_args_list == expected
