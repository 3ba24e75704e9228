"""The devices that tests run on, which `make` target runs each test, and when one may skip."""

import inspect
import os
from collections import Counter
from unittest import mock

import pytest

from tilegrad._backends import registry
from tilegrad._backends.interface import DeviceError
from tilegrad._compiler import program_cache
from tilegrad._runtime import cuts, executable, programs
from tilegrad._runtime.buckets import families
from tilegrad._runtime.tape import thread
from tilegrad._trace import compiled

DEVICES = os.environ.get("TILEGRAD_TEST_DEVICES", "cpu,opencl,cuda").replace(",", " ").split()
MARKERS = {
    "slow": "a long check, left to `make test-slow`",
    "slow_on(*devices)": "slow where `device` is one of these",
    "exhaustive": "repeats what others cover, and is left to `make test-all`",
    "exhaustive_on(*devices)": "exhaustive where `device` is one of these",
    "spread(step)": "of the slow cases on each device, all but one in `step` are exhaustive",
    "oclgrind": "small enough for `make test-oclgrind`, and so exhaustive on other OpenCL drivers",
    "gpu": "needs a GPU, and so may skip in CI",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # Otherwise PoCL compiles each kernel a second time, at its first launch.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    if "TILEGRAD_CACHE" not in os.environ:
        os.environ["TILEGRAD_CACHE"] = str(config.rootpath / ".pytest_cache" / "d" / "tilegrad")


def _device_kind(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return str(parameters.get("device")).partition(":")[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    turns = Counter()
    for item in items:
        kind = _device_kind(item)
        if kind == "cuda":
            item.add_marker(pytest.mark.gpu)
        for tier in "slow", "exhaustive":
            if any(kind in marker.args for marker in item.iter_markers(f"{tier}_on")):
                item.add_marker(tier)
        if kind == "opencl" and item.get_closest_marker("oclgrind"):
            item.add_marker("exhaustive")
        if item.get_closest_marker("exhaustive"):
            item.add_marker("slow")
        elif item.get_closest_marker("slow") and (spread := item.get_closest_marker("spread")):
            if turns[item.function, kind] % spread.args[0]:
                item.add_marker("exhaustive")
            turns[item.function, kind] += 1


@pytest.fixture(autouse=True, scope="session")
def _generate_every_program():
    """Tests patch the compiler, which the key of a saved program cannot see."""
    with mock.patch.object(program_cache, "cached", lambda make, *_: make()):
        yield


@pytest.fixture(autouse=True, scope="session")
def _own_state_folder(tmp_path_factory):
    """The record of trained code stays out of the user's folder, in child processes too."""
    folder = str(tmp_path_factory.mktemp("state"))
    with mock.patch.dict(os.environ, XDG_STATE_HOME=folder, WIN_PD_OVERRIDE_LOCAL_APPDATA=folder):
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    """The name of each device in turn. TILEGRAD_TEST_DEVICES=cpu,cuda chooses among them."""
    try:
        registry.device(request.param)
    except DeviceError as error:
        pytest.skip(str(error))
    return request.param


def forget_programs():
    programs._programs.clear()
    executable.shared_executable.cache_clear()


@pytest.fixture
def python_runs(monkeypatch):
    """The arguments of each call of a compiled function whose Python has run."""
    runs, run = [], compiled._Run.__init__

    def noted(self, function, args, kwargs, *, planning):
        if not planning:
            runs.append(args)
        run(self, function, args, kwargs, planning=planning)

    monkeypatch.setattr(compiled._Run, "__init__", noted)
    return runs


@pytest.fixture
def compilations(monkeypatch):
    """The programs that are compiled, starting from empty caches."""
    made, make = [], executable.Executable.__init__
    forget_programs()

    def noted(self, *args):
        make(self, *args)
        made.append(self.program)

    monkeypatch.setattr(executable.Executable, "__init__", noted)
    return made


@pytest.fixture(autouse=True)
def _keep_programs_apart(request):
    """A test that may patch the compiler shares no programs, and none leaves anything recorded."""
    patches = "monkeypatch" in inspect.signature(request.function).parameters
    if patches:
        forget_programs()
    yield
    if patches:
        forget_programs()
    cuts.forget()
    families.forget()
    for tape in thread.tapes.values():
        tape.discard()


def _fail_if_skipped_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"In CI, only tests that need a GPU may skip. {report.longrepr[-1]}"
    return report


def _heed_oclgrind(report):
    """Its findings go to standard error, and nowhere else."""
    if report.passed and "\n\tKernel: " in report.capstderr:
        report.outcome, report.longrepr = "failed", "Oclgrind found a fault in a kernel."
    elif report.failed and "Undefined external function: llvm.abs." in report.capstderr:
        report.outcome, report.wasxfail = "skipped", "Oclgrind cannot run an integer's abs"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call":
        _heed_oclgrind(report)
    return report if item.get_closest_marker("gpu") else _fail_if_skipped_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))
