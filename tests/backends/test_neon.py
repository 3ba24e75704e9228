"""The NEON kernels and the pool's leader, run under qemu-user on a host that is not Arm.

Each run is a static executable with no C library. It reads an image of all bound memory from its
standard input, calls `lead` on the table of launches, and writes the image to its standard output.
"""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.engine import harness, table
from tests.engine.table import CASES
from tests.engine.test_sparse import SPARSE
from tilegrad._backends.cpu import jit, pool
from tilegrad._backends.cpu.device import CpuDevice, CpuTarget
from tilegrad._backends.interface import Replay
from tilegrad._compiler.rules import convolution
from tilegrad._graph import reference
from tilegrad._kernels.machine import round_up

ASSEMBLER, LINKER, EMULATOR = TOOLS = "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"

pytestmark = [
    pytest.mark.skipif(
        not jit.host().triple.startswith("x86"), reason="this host runs NEON itself"
    ),
    pytest.mark.skipif(
        not all(map(shutil.which, TOOLS)), reason="install qemu-user and binutils-aarch64-linux-gnu"
    ),
]

DRIVER = r"""
.macro transfer call, descriptor  // Repeats read or write until the whole image has passed.
    ldr x1, =image
    ldr x2, ={image_bytes}
1:  mov x0, \descriptor
    mov x8, \call
    svc 0
    cmp x0, 0
    ble exit
    add x1, x1, x0
    subs x2, x2, x0
    bne 1b
.endm

.global _start
_start:
    mov x19, 1  // The exit status.
    transfer 63, 0
    ldr x0, =state
    mov x1, 3  // Ranges of tasks, all of which the leader must find.
    ldr x2, =launches
    ldr x3, ={count}
    ldr x4, =image + {scratch}
    mov x5, 0  // A leader without helpers never yields.
    bl lead
    transfer 64, 1
    mov x19, 0
exit:
    mov x0, x19
    mov x8, 93
    svc 0

.data
.balign 8
{tables}

.bss
.balign 64
state: .skip 192 + 3 * 64
image: .skip {image_bytes}
"""


def output_of(*command, folder, given=b""):
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True, timeout=300)
    assert done.returncode == 0, f"{command[0]}: {done.stderr.decode()}"
    return done.stdout


class EmulatedReplay(Replay):
    def __init__(self, steps):
        self.steps, self.bound = steps, {}

    def bind(self, slot, memory):
        self.bound[slot] = memory

    def run(self):
        starts, scratch = {}, 0
        for memory in dict.fromkeys(self.bound.values()):
            starts[memory] = scratch
            scratch += round_up(memory.bytes.size, 64)
        end = scratch + max(step.kernel.local_bytes for step in self.steps)
        image = np.full(end + harness.GUARD_BYTES, 255, np.uint8)
        for memory, start in starts.items():
            image[start : start + memory.bytes.size] = memory.bytes

        tables, count = self._tables(starts), len(self.steps)
        driver = DRIVER.format(tables=tables, count=count, scratch=scratch, image_bytes=image.size)
        image = np.frombuffer(self._emulate(driver, image.tobytes()), np.uint8)

        assert (image[end:] == 255).all(), "a kernel wrote past its scratch"
        for memory, start in starts.items():
            memory.bytes[:] = image[start : start + memory.bytes.size]

    def _tables(self, starts):
        launches, buffers = ["launches:"], []
        for number, step in enumerate(self.steps):
            launches.append(f".quad task{number}, buffers{number}, {step.kernel.groups}")
            buffers.append(f"buffers{number}:")
            for place in (step.places[each] for each in step.kernel.buffers):
                buffers.append(f".quad image + {starts[self.bound[place.slot]] + place.offset}")
        return "\n".join(launches + buffers)

    def _emulate(self, driver, image):
        sources = {
            f"task{number}.o": step.source.replace("@task(", f"@task{number}(")
            for number, step in enumerate(self.steps)
        }
        sources["pool.o"] = pool.runtime_source(jit.NEON)
        with tempfile.TemporaryDirectory() as folder:
            for name, source in sources.items():
                Path(folder, name).write_bytes(jit.object_code(source, jit.NEON))
            output_of(ASSEMBLER, "-o", "driver.o", folder=folder, given=driver.encode())
            output_of(LINKER, "-o", "program", "driver.o", *sources, folder=folder)
            return output_of(EMULATOR, "-cpu", "cortex-a53", "program", folder=folder, given=image)

    def profile(self):
        raise NotImplementedError("an emulator's times mean nothing")


class EmulatedDevice(CpuDevice):
    """A six-core Armv8.0 processor. `launched` names the kernels that it has been given."""

    def __init__(self):
        super().__init__()
        self.target, self.launched = CpuTarget(jit.NEON, cores=6), []

    def record(self, steps):
        self.launched += [step.kernel.name for step in steps]
        return EmulatedReplay(steps)


@pytest.fixture
def neon():
    return EmulatedDevice()


QUICK = {"unary_of_special_values", "take", "matmul_odd", "conv_stride_float32", "block"}
# The other large cases would take the emulator minutes.
LARGE = {"conv_stem_float32", "conv_72_groups_float32", "conv_256_pointwise_float32"}
NAMES = [name for name, case in CASES.items() if name in LARGE or not case.large]


@pytest.mark.spread(3)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in NAMES],
)
def test_values_and_gradients_match_the_reference(name, neon):
    harness.check(CASES[name].graph(), neon)
    assert neon.launched


@pytest.mark.spread(3)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "relu_pool")) for name in SPARSE],
)
def test_backward_passes_that_skip_zeros_match_the_reference(name, neon):
    harness.check(SPARSE[name].graph(), neon)
    assert sum(each.startswith(("sparse_", "rare_")) for each in neon.launched) == 2


@pytest.mark.parametrize(
    ("taps", "side"),
    [(3, 4), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(3, 2), (5, 2), (5, 4)])],
)
@pytest.mark.parametrize("fused", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_winograd_is_good_to_five_digits(taps, side, fused, neon, monkeypatch):
    monkeypatch.setattr(
        convolution, "choose_tile", lambda _, op, __: side * (op.groups == 1) or None
    )
    monkeypatch.setattr(convolution, "is_better_fused", asked := mock.Mock(return_value=fused))
    sizes = (3, 16, 11, 14), (12, 16, taps, taps)
    graph = harness.Graph(functools.partial(table.conv, *sizes, {"padding": 1}, table.F32))
    expected = reference.evaluate(graph.outputs, graph.given)
    for got, value in zip(harness.run(graph, neon, winograd=True), expected, strict=True):
        np.testing.assert_allclose(got, value, rtol=0, atol=2e-5 * np.abs(value).max())
    assert asked.call_count == 3


def test_denormal_numbers_are_flushed_to_zero(neon):
    graph = harness.Graph(lambda g: g.fixed([2.0**-100] * 2) * g.fixed([2.0**-26, 2.0**-27]))
    assert harness.run(graph, neon)[0].tolist() == [2.0**-126, 0]
