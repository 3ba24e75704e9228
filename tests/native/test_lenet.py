"""A C program trains lenet on the Fashion-MNIST sample: here, on OpenCL, and on an emulated Arm."""

import numpy as np
import pytest

import tilegrad as tg
from tests.native.libraries import (
    HERE,
    STRICT,
    Classifier,
    assert_same_bits,
    needs,
    own_sources,
    run,
)
from tilegrad._backends.cpu import jit
from tilegrad.data._images.formats import fashion, idx

pytestmark = [pytest.mark.slow, needs("cc", "make")]
ARM_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
on_x86 = pytest.mark.skipif(not jit.host().triple.startswith("x86"), reason="it needs x86-64")


class Scaled(tg.nn.Module):
    def forward(self, pixels):
        return pixels.float() / 128 - 0.5


class Job:
    """An export with the data beside it, and the same training in Python."""

    def __init__(self, parent, batch, python_on="cpu", **options):
        self.folder, self.batch, self.data = parent / "lenet", batch, {}
        for part, prefix in ("train", "train"), ("test", "t10k"):
            images = idx.read_array(fashion.SAMPLE / f"{prefix}-images-idx3-ubyte.gz", [3])
            labels = idx.read_array(fashion.SAMPLE / f"{prefix}-labels-idx1-ubyte.gz", [1])
            self.data |= {f"{part}_images": images[:, None], f"{part}_labels": labels.astype("i8")}
        tg.manual_seed(0)
        model = tg.nn.Sequential(Scaled(), tg.models.build("lenet", (1, 28, 28), 10)).to(python_on)
        self.python = Classifier(model, tg.optim.AdamW(model.parameters()))
        functions = self.python.functions(*self.rows(0))
        functions["predict"] = self.python.predict, self.data["test_images"][:1]
        tg.native.export(self.folder, functions, **options)
        for name, array in self.data.items():
            array.tofile(self.folder / name)

    def rows(self, step):
        rows = slice(step * self.batch, (step + 1) * self.batch)
        return self.data["train_images"][rows], self.data["train_labels"][rows]

    def build(self, *flags, compiler="cc"):
        sources = (
            HERE / "train_lenet.c",
            *own_sources(self.folder),
            *self.folder.glob("runtime/*.c"),
        )
        libraries = "-pthread", "-lm", "-ldl"
        options = *STRICT.split(), "-I.", *flags
        run(compiler, *options, *sources, *libraries, "-o", "program", cwd=self.folder)

    def in_c(self, steps, tests, threads, *launcher):
        """The accuracy, the weights and the scores."""
        accuracy = run(*launcher, "./program", threads, steps, tests, cwd=self.folder)
        scores = np.fromfile(self.folder / "scores", np.float32).reshape(-1, 10)
        return float(accuracy), tg.load(self.folder / "trained.safetensors")["model"], scores

    def in_python(self, steps, tests):
        for step in range(steps):
            self.python.optimizer.param_groups[0]["lr"] = 0.003 * (steps - step) / steps
            self.python.train(*self.rows(step))
        scores = [self.python.predict(x[None]).cpu() for x in self.data["test_images"][:tests]]
        return self.python.model.state_dict(), tg.cat(scores).numpy()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("host"), batch=32)


def test_c_learns_the_same_bits_as_python(host):
    host.build()
    accuracy, *results = host.in_c(steps=60, tests=200, threads=3)
    assert_same_bits(results, host.in_python(steps=60, tests=200))
    assert accuracy > 0.65


def test_the_library_is_small_and_needs_only_the_c_library(host):
    assert "warning" not in run("make", cwd=host.folder)
    run("strip", library := host.folder / "build" / "libtilegrad_lenet.so")
    assert library.stat().st_size < 500_000
    needed = [x.split()[1] for x in run("objdump", "-p", library).splitlines() if "NEEDED" in x]
    assert {name.split(".")[0] for name in needed if "ld-" not in name} <= {
        "libc",
        "libm",
        "libpthread",
    }


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_runtime_is_clean_under_sanitizers(sanitizer, host):
    host.build(f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g")
    results = [host.in_c(steps=3, tests=20, threads=threads) for threads in (1, 5)]
    assert_same_bits(*results)


def assert_close(got, expected, job):
    """Other kernels sum in another order. Adam's first steps go by a gradient's sign alone, so
    a weight whose gradient is all but zero may differ by a step.
    """
    (_, weights, scores), (own_weights, own_scores) = got, expected
    np.testing.assert_allclose(scores, own_scores, atol=1e-3)
    before = tg.load(job.folder / "state.safetensors")["model"]
    for name, own in own_weights.items():
        error, change = ((x[name] - own).abs().mean().item() for x in (weights, before))
        assert error < change / 1000, name


@pytest.mark.parametrize("device", ["opencl"], indirect=True)
def test_opencl_learns_the_same(device, tmp_path):
    (job := Job(tmp_path, batch=4, device=device)).build()
    assert_close(job.in_c(steps=2, tests=2, threads=1), job.in_python(steps=2, tests=2), job)


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", ["opencl"], indirect=True)
def test_opencl_learns_the_same_bits_as_python_on_opencl(device, tmp_path):
    (job := Job(tmp_path, batch=4, python_on=device, device=device)).build()
    _, *results = job.in_c(steps=4, tests=4, threads=1)
    assert_same_bits(results, job.in_python(steps=4, tests=4))


@on_x86
@needs(ARM_COMPILER, EMULATOR)
@pytest.mark.parametrize(
    "target", ["linux-aarch64", pytest.param("android-aarch64", marks=pytest.mark.exhaustive)]
)
def test_arm_learns_the_same_at_any_number_of_threads(target, tmp_path):
    (job := Job(tmp_path, batch=4, target=target)).build("-static", compiler=ARM_COMPILER)
    alone, together = (job.in_c(2, 2, n, EMULATOR, "-cpu", "cortex-a53") for n in (1, 4))
    assert_same_bits(together, alone)
    assert_close(together, job.in_python(steps=2, tests=2), job)


@on_x86
@pytest.mark.exhaustive
def test_any_x86_64_learns_the_same(tmp_path):
    (job := Job(tmp_path, batch=4, target="linux-x86_64")).build()
    assert_close(job.in_c(steps=2, tests=2, threads=2), job.in_python(steps=2, tests=2), job)
