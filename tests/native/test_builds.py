"""Exported folders build with the usual tools, and the runtime stands up to failures."""

import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import tilegrad as tg
from tests.native.libraries import (
    HERE,
    STRICT,
    assert_same_bits,
    needs,
    own_sources,
    run,
    small_batch,
    small_classifier,
)
from tilegrad._backends.cpu import jit
from tilegrad._backends.opencl import target as opencl_target
from tilegrad.native import _targets

pytestmark = [pytest.mark.slow, needs("cc", "make")]
SANITIZED = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g"
on_x86 = pytest.mark.skipif(not jit.host().triple.startswith("x86"), reason="it needs x86-64")


def export(folder, **options):
    tg.native.export(folder, small_classifier().functions(*small_batch()), **options)
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return export(tmp_path_factory.mktemp("a (folder)") / "small")


@pytest.fixture(scope="module")
def sanitized(small):
    """Builds a test's C file against the runtime under AddressSanitizer."""
    flags = " ".join([STRICT, *SANITIZED])
    run("make", "BUILD=checked", f"CFLAGS={flags}", "checked/libtilegrad_small.a", cwd=small)

    def build(name, *more):
        parts = HERE / f"{name}.c", "checked/libtilegrad_small.a", "-pthread", "-lm"
        run("cc", *flags.split(), "-I.", *parts, *more, "-o", name, cwd=small)
        return small / name

    return build


def use_the_example(example, folder, *launcher):
    """Its losses for two batches, and the state that it saves."""
    for name, *parts in zip(["x", "y"], small_batch(0), small_batch(1), strict=True):
        np.concatenate(parts).tofile(folder / name)
    output = run(*launcher, example, "train", "state.safetensors", "x", "y", "new", cwd=folder)
    return np.float32(re.findall(r"^output: (\S+)$", output, re.MULTILINE)), tg.load(folder / "new")


def in_python():
    python = small_classifier()
    return np.float32([python.train(*small_batch(n)).item() for n in range(2)]), python


@needs("cmake")
def test_cmake_builds_both_libraries_and_the_example(small):
    run("cmake", "-B", "made", "-DCMAKE_BUILD_TYPE=Debug", cwd=small)
    assert "warning" not in run("cmake", "--build", "made", cwd=small)
    assert sorted(x.suffix for x in small.glob("made/libtilegrad_small.*")) == [".a", ".so"]
    (losses, state), (expected, python) = use_the_example("made/example", small), in_python()
    assert_same_bits([losses, state["model"]], [expected, python.model.state_dict()])
    assert "the model has 'train', 'predict'" in run("made/example", "a", "b", cwd=small, status=1)


def test_a_failed_allocation_changes_nothing_and_a_call_makes_none(small, sanitized):
    allocators = "malloc", "calloc", "posix_memalign", "pthread_create"
    program = sanitized("out_of_memory", *(f"-Wl,--wrap={name}" for name in allocators))
    assert run(program, cwd=small) == ""


def test_a_disk_that_fails_halfway_stops_the_session_until_a_load_succeeds(small, sanitized):
    assert run(sanitized("failing_disk", "-Wl,--wrap=pread"), cwd=small) == ""


@pytest.mark.parametrize("rounds", [5000, pytest.param(500_000, marks=pytest.mark.exhaustive)])
def test_the_reader_survives_fuzzing(rounds, small, sanitized):
    loaded = int(run(sanitized("fuzz_state"), rounds, rounds, cwd=small))
    assert 0.01 * rounds < loaded < 0.5 * rounds


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    """For any phone's GPU. It holds no machine code, so it builds here too."""
    folder = export(
        tmp_path_factory.mktemp("any") / "gpu", target="android-aarch64", device="opencl"
    )
    run("make", f"CFLAGS={STRICT}", cwd=folder)
    return folder


def link_both(gpu, cpu, kind):
    run("make", "CFLAGS=-O0", cwd=cpu)
    libraries = gpu / f"build/libtilegrad_gpu.{kind}", f"build/libtilegrad_small.{kind}"
    options = "-I.", f"-I{gpu}", "-pthread", "-o", "two_builds"
    run("cc", HERE / "two_builds.c", *options, *libraries, "-ldl", "-lm", cwd=cpu)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TILEGRAD_OPENCL_LIBRARY": "./missing.so"}, "there is no OpenCL driver (./missing.so"),
        ({"TILEGRAD_OPENCL_LIBRARY": "libm.so.6"}, "the OpenCL driver lacks clGetPlatformIDs"),
        ({"OCL_ICD_VENDORS": "runtime"}, "OpenCL driver"),
    ],
)
def test_without_a_driver_a_program_opens_its_cpu_build(environment, message, small, portable):
    for kind in "a", "so":
        link_both(portable, small, kind)
        folders = f"{portable / 'build'}:build"
        output = run("./two_builds", cwd=small, LD_LIBRARY_PATH=folders, **environment)
        if "OCL_ICD_VENDORS" in environment and not output:
            pytest.skip("this OpenCL loader finds its driver some other way")
        assert message in output
        assert "open a CPU build instead" in output


@pytest.mark.exhaustive
def test_exports_from_different_versions_do_not_mix(small, portable, tmp_path):
    older = shutil.copytree(portable, tmp_path / "gpu")
    (older / "runtime" / "version.h").write_text("#define TG_VERSION 1\n")
    run("make", "CFLAGS=-O0", cwd=older)
    link_both(older, small, "a")
    output = run("./two_builds", cwd=small, status=1, TILEGRAD_OPENCL_LIBRARY="./missing.so")
    assert "different versions of tilegrad" in output


@needs("oclgrind")
def test_kernels_for_any_gpu_run_on_a_small_one_or_are_turned_down(portable):
    simulator = "oclgrind", "--data-races", "--local-mem-size", 16384, "--max-wgsize"
    losses, state = use_the_example("build/example", portable, *simulator, 64, "--log", "log")
    assert (portable / "log").read_text() == ""
    expected, python = in_python()
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    np.testing.assert_allclose(state["model"]["5.weight"], python.model[5].weight.data, atol=1e-5)
    command = *simulator, 16, "build/example", "predict", "state.safetensors", "x"
    assert "needs groups of 64 threads" in run(*command, cwd=portable, status=1)


@needs("oclgrind")
def test_memory_and_launches_are_cut_to_what_a_driver_takes(tmp_path, monkeypatch):
    system = _targets._SYSTEMS["linux-x86_64"]
    system = system._replace(gpu=replace(system.gpu, largest_allocation=20 << 10))
    monkeypatch.setitem(_targets._SYSTEMS, "linux-x86_64", system)
    monkeypatch.setattr(opencl_target, "MOST_GROUPS", 3)
    weights, x = tg.nn.Linear(64, 64), tg.randn(64, 64)

    def step(x):
        weights.weight.data += (x @ x).relu() @ x

    tg.native.export(tmp_path, {"step": (step, x)}, target="linux-x86_64", device="opencl")
    (source,) = (path.read_text() for path in own_sources(tmp_path))
    assert ".block_count = 1," not in source
    assert "get_global_offset" in source
    run("make", "CFLAGS=-O0", "build/example", cwd=tmp_path)
    x.numpy().tofile(tmp_path / "x")
    command = "build/example", "step", "state.safetensors", "x", "new"
    assert run("oclgrind", *command, cwd=tmp_path) == ""
    step(x)
    np.testing.assert_allclose(
        tg.load(tmp_path / "new")["model"]["weight"], weights.weight.data, atol=1e-3
    )


@pytest.mark.exhaustive
@on_x86
@needs("qemu-x86_64")
def test_an_older_processor_gets_an_error_and_no_crash(tmp_path):
    run("make", "CFLAGS=-O0", "build/example", cwd=export(tmp_path, target="linux-x86_64"))
    losses, _ = use_the_example("build/example", tmp_path, "qemu-x86_64", "-cpu", "Haswell")
    np.testing.assert_allclose(losses, in_python()[0], rtol=1e-5)
    command = "qemu-x86_64", "-cpu", "Nehalem", "build/example", "predict", "state.safetensors", "x"
    assert "this processor lacks avx" in run(*command, cwd=tmp_path, status=1)


@on_x86
@needs("aarch64-linux-gnu-gcc")
def test_android_gets_a_library_for_large_pages_that_leaves_x18_alone(tmp_path):
    export(tmp_path, target="android-aarch64")
    assert "the kernels are for aarch64" in run("make", cwd=tmp_path, status=2)
    run("make", "CC=aarch64-linux-gnu-gcc", f"CFLAGS={STRICT}", cwd=tmp_path)
    code = run("aarch64-linux-gnu-objdump", "-d", tmp_path / "kernels.o")
    assert re.search(r"\bx19\b", code)
    assert not re.search(r"\b[xw]18\b", code)
    headers = run("aarch64-linux-gnu-objdump", "-p", *tmp_path.glob("build/*.so"))
    assert set(re.findall(r"LOAD .* align (\S+)", headers)) == {"2**14"}
    assert "TEXTREL" not in headers


def test_exporting_needs_no_compiler_and_gives_the_same_files_again(small, tmp_path):
    code = "import sys, pathlib, tests.native.test_builds as t; t.export(pathlib.Path(sys.argv[1]))"
    run(sys.executable, "-c", code, tmp_path / "small", cwd=HERE.parents[1], PATH="")
    for path in (tmp_path / "small").rglob("*.*"):
        assert path.read_bytes() == (small / path.relative_to(tmp_path / "small")).read_bytes()
    assert len(own_sources(tmp_path / "small")) == 2
