"""Which device `auto` chooses, when a GPU is faulty or a library is missing."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.backends.test_process import run
from tests.engine.test_plans import opencl  # noqa: F401
from tilegrad import _quick_check
from tilegrad._backends import first_use, registry
from tilegrad._backends.interface import DeviceError


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """No CUDA, and three OpenCL devices of which two are GPUs. None has been checked yet."""
    backend = SimpleNamespace(gpus=lambda: [0, 1], identity=str, describe=lambda: ["", "", ""])
    backends = {"cuda": SimpleNamespace(gpus=list), "opencl": backend}
    monkeypatch.setattr(registry, "_backend", backends.get)
    monkeypatch.setenv("TILEGRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(first_use, "passes", first_use.passes.__wrapped__)
    return backend


def test_a_pass_is_stored_until_the_driver_changes(machine, monkeypatch):
    monkeypatch.setattr(first_use, "_fault", check := mock.Mock(return_value=None))
    assert registry.alike("auto") == registry.alike("auto") == ["opencl", "opencl:1"]
    assert check.call_count == 2
    machine.identity = "{}, updated".format
    assert next(registry._automatic()) == "opencl" and check.call_count == 3


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("raise SystemExit('the loss differs')", "the loss differs"),
        ("import os; os.kill(os.getpid(), 9)", "crashed"),
        ("import time; time.sleep(600)", "did not finish"),
    ],
)
def test_a_gpu_that_miscomputes_crashes_or_hangs_is_passed_over(
    program, cause, machine, monkeypatch
):
    monkeypatch.setattr(first_use, "PROGRAM", ("-c", program))
    if "sleep" in program:
        monkeypatch.setattr(first_use, "MOST_SECONDS", 0.05)
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"{cause}.*tilegrad check --device opencl"):
            assert registry.alike("auto") == ["cpu"]


def test_the_next_gpu_is_taken_and_a_named_one_is_not_checked(machine, monkeypatch):
    monkeypatch.setattr(first_use, "_fault", {"opencl": "wrong"}.get)
    with pytest.warns(UserWarning, match="auto does not use opencl, which failed"):
        assert registry.alike("auto") == ["opencl:1"]
    assert registry.alike("opencl") == ["opencl", "opencl:1"]


@pytest.mark.slow
def test_a_sound_driver_passes_the_quick_check(opencl):  # noqa: F811
    assert first_use._fault("opencl") is None


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_the_quick_check_notices_a_wrong_gradient(factor, monkeypatch):
    right = _quick_check._results("cpu")
    wrong = right | {"the gradient of 0.weight": right["the gradient of 0.weight"] * factor}
    monkeypatch.setattr(_quick_check, "_results", {"cpu": right, "opencl": wrong}.get)
    with pytest.raises(SystemExit, match=r"the gradient of 0\.weight differs"):
        _quick_check.main("opencl")


WITHOUT_LIBRARIES = """
import sys
sys.modules["pyopencl"] = sys.modules["cuda"] = None
import tilegrad as tg
from tilegrad._cli import main

assert tg.devices() == ["cpu"] and (tg.ones(2, device="auto") * 3).tolist() == [3, 3]
sys.stdout = sys.stderr
main(["devices", "--json"])
"""


def test_without_pyopencl_and_cuda_the_cpu_works_and_the_packages_are_named():
    listing = run(WITHOUT_LIBRARIES)
    assert "pip install pyopencl" in listing and "nvidia-cuda-nvrtc" in listing


@pytest.mark.parametrize("error", ["ImportError", "OSError"])
def test_a_pyopencl_that_cannot_load_points_to_the_driver(error, tmp_path, monkeypatch):
    (tmp_path / "pyopencl.py").write_text(f"raise {error}('DLL load failed')")
    monkeypatch.syspath_prepend(tmp_path)
    for module in "pyopencl", "tilegrad._backends.opencl.device":
        monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(DeviceError, match=r"DLL load failed.*install the device's driver"):
        registry.describe("opencl")
    assert registry._gpus("opencl") == []
