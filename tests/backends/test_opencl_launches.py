"""What the OpenCL back end asks of a driver, and how it copes with a driver that misbehaves."""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest

import tilegrad as tg
from tests.backends.test_process import PRODUCT, run
from tests.engine import harness
from tests.engine.table import CASES
from tests.engine.test_plans import opencl  # noqa: F401
from tilegrad._backends import cache
from tilegrad._backends.interface import DeviceError
from tilegrad._backends.opencl import device as backend
from tilegrad._backends.opencl import launch, target

pytestmark = [pytest.mark.usefixtures("opencl"), pytest.mark.slow]


@pytest.fixture
def launches(monkeypatch):
    """The number of groups in each launch."""
    groups, enqueue = [], launch._enqueue

    def noting(*arguments):
        size, group = arguments[4:6]
        groups.append(size[0] // group[0])
        return enqueue(*arguments)

    monkeypatch.setattr(launch, "_enqueue", noting)
    return groups


def test_a_launch_of_too_many_groups_is_cut_up(opencl, launches):  # noqa: F811
    opencl.target.machine = replace(opencl.target.machine, threads=1)
    values = np.arange(140_001, dtype=np.float32)
    (got,) = harness.run(harness.Graph(lambda g: g.fixed(values) + 1), opencl)
    assert (got == values + 1).all()
    assert len(launches) > 1 and max(launches) < 65536


def test_a_long_product_is_cut_up_and_timed_as_one(launches, monkeypatch):
    monkeypatch.setattr(target, "MOST_OPERATIONS_PER_MULTIPLIER", 1)
    a = np.random.default_rng(0).integers(-2, 3, (300, 8)).astype(np.float32)
    product, given = tg.compile(lambda a: a @ a.T), tg.tensor(a, device="opencl")
    assert (product(given).numpy() == a @ a.T).all()
    assert len(launches) > 1
    (timed,) = product.profile(given).launches
    assert timed.seconds > 0


def test_the_host_never_runs_far_ahead(opencl, monkeypatch):  # noqa: F811
    events = [mock.Mock() for _ in range(3 * backend.MOST_QUEUED // 64)]
    for number, event in enumerate(events):
        monkeypatch.setattr(cl, "enqueue_marker", mock.Mock(return_value=event))
        opencl.make_room(64)
        done = max((n for n, each in enumerate(events) if each.wait.called), default=0)
        assert 64 * (number - done) <= backend.MOST_QUEUED + 2 * 64


def test_scratch_is_split_at_the_largest_allocation(opencl):  # noqa: F811
    graph = CASES["pooled_block"].graph()
    opencl.target.machine = replace(opencl.target.machine, largest_allocation=20_000)
    opencl._empty_pool()  # Other tests leave larger pieces there.
    with mock.patch.object(opencl, "reserve", wraps=opencl.reserve) as reserve:
        harness.check(graph, opencl)
        with pytest.raises(DeviceError, match="more than opencl can allocate at once"):
            tg.tensor(np.zeros(5001, np.float32), device="opencl")
    sizes = [call.args[0] for call in reserve.call_args_list]
    assert max(sizes) <= 20_000 < sum(sizes)


def test_nothing_of_size_zero_reaches_the_driver(launches, monkeypatch):
    monkeypatch.setattr(cl, "enqueue_copy", copy := mock.Mock(wraps=cl.enqueue_copy))
    empty = tg.nn.Parameter(tg.tensor(np.zeros((0, 3), np.float32), device="opencl"))
    held = empty.detach()
    empty.data.add_(1)
    assert (held * 2).numpy().shape == empty.numpy().shape == (0, 3)
    assert held.sum().item() == 0
    assert 0 not in launches
    for call in copy.call_args_list:
        assert call.kwargs.get("byte_count", 1) and all(x.size for x in call.args[1:])


def test_a_binary_that_the_driver_rejects_is_built_again(monkeypatch):
    monkeypatch.setattr(cache, "read", lambda *key: b"of another driver")
    monkeypatch.setattr(cache, "write", written := mock.Mock())
    assert harness.run(harness.Graph(lambda g: g.fixed([1, 2]) * 37), "opencl")[0][1] == 74
    assert written.call_count == 1


def test_a_kernel_that_does_not_build_is_a_device_error(opencl, monkeypatch):  # noqa: F811
    monkeypatch.setattr(opencl.target, "source", lambda *_: "not C")
    with pytest.raises(DeviceError, match="tilegrad check --device opencl"):
        harness.run(harness.Graph(lambda g: g.fixed([1, 2]) * 2), opencl)


@pytest.mark.parametrize("call", ["enqueue_nd_range_kernel", "enqueue_copy"])
@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [
        (cl.MemoryError, "MEM_OBJECT_ALLOCATION_FAILURE", "out of memory.*smaller batch"),
        (cl.RuntimeError, "OUT_OF_RESOURCES", "out of memory.*smaller batch"),
        (cl.LogicError, "INVALID_COMMAND_QUEUE", "INVALID_COMMAND_QUEUE.*tilegrad check"),
    ],
)
def test_a_failed_launch_or_copy_is_explained(call, kind, status, message, monkeypatch):
    error = kind(cl._cl._ErrorRecord(call, getattr(cl.status_code, status), ""))
    x = tg.tensor([1.0, 2.0], device="opencl")
    with monkeypatch.context() as failing, pytest.raises(DeviceError, match=message):
        if call == "enqueue_nd_range_kernel":
            failing.setattr(launch, "_enqueue", lambda *_: getattr(cl.status_code, status))
        failing.setattr(cl, call, mock.Mock(side_effect=error))
        (x * 2).tolist()
    assert (x * 2).tolist() == [2, 4]


def test_a_broken_driver_hides_no_other_and_none_at_all_is_explained(monkeypatch):
    def fail():
        raise cl.RuntimeError("clGetDeviceIDs")

    broken, platforms = SimpleNamespace(get_devices=fail), cl.get_platforms()
    monkeypatch.setattr(cl, "get_platforms", lambda: [broken, *platforms])
    assert backend._handles.__wrapped__() == backend._handles()
    for get_platforms in fail, lambda: [broken]:
        monkeypatch.setattr(cl, "get_platforms", get_platforms)
        with pytest.raises(DeviceError, match="RUSTICL_ENABLE"):
            backend._handles.__wrapped__()


FORKED = """
import os, signal

if not (child := os.fork()):
    signal.alarm(60)
    product(x).item()
else:
    assert os.waitpid(child, 0)[1] == 1 << 8
    assert product(x).item() == 256**3
    product(x)  # It is still running at the exit.
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_is_refused_and_its_parent_ends_cleanly():
    assert "multiprocessing's spawn method\n" in run(PRODUCT + FORKED, "opencl")


def test_a_home_folder_that_cannot_be_written_only_warns(tmp_path, monkeypatch):
    """PoCL gets a folder of its own, without which it hides its device."""
    (tmp_path / "file").touch()
    monkeypatch.delenv("TILEGRAD_CACHE")
    monkeypatch.delenv("PYOPENCL_NO_CACHE")
    folders = {"XDG_CACHE_HOME": str(tmp_path / "file"), "POCL_CACHE_DIR": str(tmp_path / "pocl")}
    assert "set TILEGRAD_CACHE" in run(PRODUCT, "opencl", **folders)
