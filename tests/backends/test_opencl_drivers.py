"""OpenCL devices that are not at hand: their property records, and their limits on a simulator."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tilegrad as tg
from tilegrad._backends import registry
from tilegrad._backends.opencl.hardware import machine_of
from tilegrad._backends.opencl.target import OpenClTarget
from tilegrad._compiler.program import compile_graph
from tilegrad._diagnostics import self_test
from tilegrad._diagnostics.choices import main_loop, products_of

GPU, DEDICATED, GLOBAL, FMA = 4, 1, 2, 32


def record(vendor, units, threads, local_kib, local_type=DEDICATED, allocation=1 << 30):
    return SimpleNamespace(
        type=GPU,
        extensions="",
        vendor=vendor,
        platform=SimpleNamespace(vendor=vendor),
        single_fp_config=FMA,
        max_compute_units=units,
        max_work_group_size=threads,
        max_work_item_sizes=[threads] * 3,
        local_mem_size=local_kib << 10,
        local_mem_type=local_type,
        max_mem_alloc_size=allocation,
    )


RECORDS = {
    "amd": record("Advanced Micro Devices, Inc.", 60, 256, 64, allocation=14 << 30),
    "intel": record("Intel(R) Corporation", 512, 1024, 64, allocation=4 << 30),
    "small intel": record("Intel", 12, 256, 64),
    "mali": record("ARM", 4, 384, 32, GLOBAL),
    "adreno": record("QUALCOMM", 2, 1024, 32, allocation=256 << 20),
    "unknown": record("Farm Graphics", 1, 48, 16),
}

NOT_PORTABLE = "|".join(
    [
        r"double|\bhalf\d*\b|sub_group|atom(?:ic)?_|EXTENSION|asm",
        r"\b\d+(?:\.\d*|(?=e))(?:e[-+]?\d+)?(?![\d.ef])",  # A float with no suffix.
        r"(?m:^ {3,}__local \w+ \w+\[)",  # A local array in an inner scope.
    ]
)


@pytest.mark.parametrize("name", RECORDS)
def test_kernels_keep_within_what_a_device_reports(name, monkeypatch):
    properties, device = RECORDS[name], registry.device("cpu")
    target = OpenClTarget(machine_of(properties))
    assert target.machine.units >= 1
    assert target.machine.largest_allocation <= min(properties.max_mem_alloc_size, 2**32 - 1)
    monkeypatch.setattr(device, "target", target)
    loops = set()
    for family in self_test.cases(device):
        frozen, _ = self_test.frozen_graph(
            family.build(self_test.RandomInputs(device, family.precision, 0))
        )
        loops |= {main_loop(target.plan_product(each)) for each in products_of(frozen, target)}
        for step in compile_graph(frozen, target).steps:
            assert step.kernel.threads <= (64 if name == "mali" else properties.max_work_group_size)
            assert step.kernel.local_bytes <= properties.local_mem_size
            assert 16 * len(step.kernel.buffers) <= 1024
            assert re.findall(NOT_PORTABLE, re.sub("//.*", "", step.source)) == []
            assert name != "mali" or not re.search(r"\bfma\(", step.source)
    assert loops == {"groups", "direct" if name == "mali" else "simt"}


def test_a_family_is_known_by_its_vendors_name():
    def threads(vendor):
        return machine_of(record(vendor, 4, 1024, 32)).threads

    assert [threads(each) for each in ("ARM", "Arm", "Qualcomm", "Farm")] == [64, 64, 128, 256]
    assert machine_of(RECORDS["intel"]).units == 32
    for vendor in "NVIDIA Corporation", "AMD", "Advanced Micro Devices, Inc.":
        assert machine_of(record(vendor, 4, 256, 32)).registers == 128


def test_fma_is_used_only_where_the_hardware_has_it():
    nvidia, mesa, without = (record(each, 4, 256, 32) for each in ("NVIDIA", "AMD", "Other"))
    mesa.platform.vendor, without.single_fp_config = "Mesa/X.org", 0
    found = [machine_of(each).has_fma for each in (nvidia, mesa, without, RECORDS["mali"])]
    assert found == [True, False, False, False]


def simulated(command, log, threads):
    """The command's output. Oclgrind's findings go to `log`, and not into its exit status."""
    if not shutil.which("oclgrind"):
        pytest.skip("needs oclgrind")
    limits = "--max-wgsize", str(threads), "--local-mem-size", "16384"
    done = subprocess.run(
        ["oclgrind", "--data-races", *limits, "--log", log, sys.executable, *command],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("threads", [256, 64, 1])
def test_no_family_races_or_strays_under_small_limits(threads, tmp_path):
    command = "-m", "tilegrad", "check", "--device", "opencl", "--json"
    report = json.loads(simulated(command, tmp_path / "log", threads))
    assert "Oclgrind" in report["description"]
    assert (report["machine"]["threads"], report["machine"]["local_bytes"]) == (threads, 16384)
    assert report["passed"]
    assert (tmp_path / "log").read_text()[:2000] == ""


TRAINING = """
import sys
from dataclasses import replace
import numpy as np
import tilegrad as tg
from tilegrad import nn, optim
from tilegrad._backends import registry

target = registry.device("opencl").target
target.machine = replace(target.machine, fast_local_memory=sys.argv[1] == "simt")

def train(device):
    tg.manual_seed(0)
    layers = nn.Linear(5, 9, False), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 3)
    model = nn.Sequential(*layers).to(device)
    optimizer = optim.AdamW(model.parameters(), 0.1)

    @tg.compile
    def step(inputs, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    batch = np.random.default_rng(0).standard_normal((70, 5), np.float32), np.arange(70) % 3
    return [step(*batch).item() for _ in range(3)]

np.testing.assert_allclose(train("opencl"), train("cpu"), rtol=1e-4)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "loop"), [(256, "simt"), (64, "direct"), (1, "direct")])
def test_updates_in_place_do_not_race(threads, loop, tmp_path):
    simulated(["-c", TRAINING, loop], tmp_path / "log", threads)
    assert (tmp_path / "log").read_text()[:2000] == ""


RACE = """
import pyopencl as cl
context = cl.Context(cl.get_platforms()[0].get_devices())
source = "kernel void run(global int* x) { *x = get_global_id(0); }"
queue, memory = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
cl.Program(context, source).build(cache_dir=False).run(queue, (2,), (2,), memory)
queue.finish()
"""


@pytest.mark.slow
def test_a_race_would_be_in_the_log(tmp_path):
    simulated(["-c", RACE], tmp_path / "log", 64)
    assert "data race" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    "combine", [sum, lambda parts: tg.stack(parts).sum(0)], ids=["add", "stack"]
)
def test_many_tensors_fit_within_the_room_for_arguments(combine):
    parts = [np.full(5, number, np.float32) for number in range(100)]
    combined = tg.compile(lambda parts: combine(parts))
    for launch in combined.plan(parts).launches:
        assert launch.source.count("load ptr") <= 1024 // 16
    assert combined(parts).tolist() == [4950] * 5
