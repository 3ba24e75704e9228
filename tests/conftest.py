"""The devices that tests run on, where their kernels are cached, and when a test may skip."""

import os

import pytest

from tilegrad._backends import registry
from tilegrad._backends.interface import DeviceError

DEVICES = os.environ.get("TILEGRAD_TEST_DEVICES", "cpu,opencl,cuda").replace(",", " ").split()


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: a long check, left to `make test-slow`")
    config.addinivalue_line("markers", "gpu: needs a GPU, and so may skip in CI")
    config.addinivalue_line("markers", "slow_on(*devices): slow where `device` is one of these")
    if "TILEGRAD_CACHE" not in os.environ:
        os.environ["TILEGRAD_CACHE"] = str(config.rootpath / ".pytest_cache" / "d" / "tilegrad")


def _device_kind(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return str(parameters.get("device")).partition(":")[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        kind = _device_kind(item)
        if kind == "cuda":
            item.add_marker(pytest.mark.gpu)
        if any(kind in marker.args for marker in item.iter_markers("slow_on")):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=DEVICES)
def device(request):
    """The name of each device in turn. TILEGRAD_TEST_DEVICES=cpu,cuda chooses among them."""
    try:
        registry.device(request.param)
    except DeviceError as error:
        pytest.skip(str(error))
    return request.param


def _fail_if_skipped_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"In CI, only tests that need a GPU may skip. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))
