"""Uploads from pinned memory, and cards that are newer than the compiler."""

import ctypes
from unittest import mock

import numpy as np
import pytest

import tilegrad as tg
from tests.backends.test_cuda_compiles import INSTRUCTIONS
from tests.engine import harness
from tests.engine.table import CASES
from tilegrad._backends import registry
from tilegrad._backends.cuda import device as backend
from tilegrad._backends.cuda import driver, target
from tilegrad._backends.cuda.driver import SUCCESS, checked, cu
from tilegrad._backends.interface import DeviceError


@pytest.fixture
def cuda():
    try:
        return registry.device("cuda")
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("pinned", [True, False])
def test_an_upload_waits_only_if_the_memory_is_pinned(pinned, monkeypatch):
    calls = mock.Mock()
    calls.cuPointerGetAttributes.return_value = SUCCESS, [int(pinned)]
    calls.cuMemcpyHtoDAsync.return_value = (SUCCESS,)
    monkeypatch.setattr(backend, "cu", calls)
    monkeypatch.setattr(driver, "cu", calls)
    backend.CudaDevice.upload(device := mock.Mock(), 256, np.zeros(8, np.uint8))
    assert device.synchronize.called == pinned


@pytest.mark.gpu
@pytest.mark.parametrize("size", [16, 1 << 20])
def test_a_pinned_batch_can_be_overwritten_once_it_is_uploaded(size, cuda):
    cuda.enter()
    address = int(checked(cu.cuMemHostAlloc(4 * size, 0)))
    batch = np.ctypeslib.as_array((ctypes.c_float * size).from_address(address))
    assert driver.is_pinned(address + 4) and not driver.is_pinned(batch.copy().ctypes.data)
    square, keep_busy = tg.ones(4096, 4096, device="cuda"), tg.compile(lambda x: x @ x)
    memories = [cuda.allocate(4 * size) for _ in range(8)]
    for number, allocation in enumerate(memories):
        batch[:] = number
        keep_busy(square)
        cuda.upload(allocation.memory, batch.view(np.uint8))
        batch[:] = -1
    for number, allocation in enumerate(memories):
        cuda.download(allocation.memory, batch.view(np.uint8))
        assert (batch == number).all()
    checked(cu.cuMemFreeHost(address))


@pytest.mark.parametrize(("precision", "loop"), [("float32", "simt"), ("bfloat16", "mma")])
def test_a_card_newer_than_nvrtc_gets_ptx(precision, loop, monkeypatch):
    future, newest = target.CudaTarget(990, 132, 101376), max(target.nvrtc_capabilities())
    monkeypatch.setattr(registry.device("cpu"), "target", future)
    square = np.zeros((64, 64), np.float32)
    plan = tg.compile(tg.matmul, precision=precision).plan(square, square)
    (source,) = (each.source for each in plan.launches if each.operations)
    ptx = future.binary(source).decode()
    assert f".target sm_{newest}\n" in ptx and ".entry run" in ptx and INSTRUCTIONS[loop] in ptx
    assert ptx.endswith("\0")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["matmul_odd", "block", "block_64_bfloat16"])
def test_kernels_that_the_driver_finishes_from_ptx_match_the_reference(name, cuda, monkeypatch):
    capability = backend._capability(backend._handles()[0])
    older = [each for each in target.nvrtc_capabilities() if each < capability]
    if not older:
        pytest.skip("NVRTC knows no older card")
    monkeypatch.setattr(target, "nvrtc_capabilities", lambda: older)
    device = backend.open_device(0)
    assert device.target.emits_ptx
    harness.check(CASES[name].graph(), device)
