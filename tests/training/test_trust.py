"""A run's Python code is executed only if this user trained it, or says to trust it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.test_commands import tilegrad
from tilegrad._training.storage import trust

__all__ = ["tilegrad"]
CPU = "--device", "cpu"
TRAIN = "train", "net.py:net", "--data", "data", "--epochs", "1", "--out", "run", *CPU
PREDICT = "predict", "run", "data/red/0.png", *CPU
NET = """
from tilegrad import nn

open("executed", "w").close()
net = other = nn.Sequential(nn.Flatten(), nn.Linear(108, 3))
"""


@pytest.fixture
def command(tilegrad, tmp_path, monkeypatch):
    """This user has trained `run`."""
    monkeypatch.setattr(trust, "folder", lambda: tmp_path / "state" / "trusted")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    Path("net.py").write_text(NET)
    assert tilegrad(*TRAIN).status == 0
    Path("executed").unlink()
    return tilegrad


def test_someone_elses_run_is_executed_only_with_trust_code(command):
    pytest.importorskip("onnx")
    shutil.rmtree("state")
    Path("net.py").unlink()
    for arguments in (
        PREDICT,
        ("eval", "run", "--data", "data", *CPU),
        ("export", "run", "net.onnx"),
        ("train", "--resume", "--out", "run"),
    ):
        assert command(*arguments).refuses("Python code", "--trust-code")
        assert not Path("executed").exists()
        assert command(*arguments, "--trust-code").status == 0
        Path("executed").unlink()


def test_ones_own_run_needs_no_option_wherever_it_is_moved(command):
    Path("net.py").unlink()
    Path("run").rename("moved")
    assert command("predict", "moved", "data/red/0.png", *CPU).status == 0
    assert Path("executed").exists()


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("design.py", "net =", "print()\nnet ="),
        ("run.json", "net.py:net", "net.py:other"),
        ("run.json", "net.py:net", "elsewhere/net.py:net"),
    ],
    ids=["source", "what is called", "where it imports from"],
)
@pytest.mark.slow
def test_a_run_that_was_altered_is_not_trusted(command, file, old, new):
    path = Path("run", file)
    path.write_text(path.read_text().replace(old, new))
    assert command(*PREDICT).refuses("design.py", "--trust-code")
    assert not Path("executed").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="files have no numeric owner")
@pytest.mark.slow
def test_another_users_record_does_not_count(command, monkeypatch):
    assert trust.folder().stat().st_mode & 0o077 == 0
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert command(*PREDICT).refuses("--trust-code")


@pytest.mark.slow
def test_training_goes_on_if_the_record_cannot_be_written(command):
    shutil.rmtree("state")
    Path("state").touch()
    trained = command(*TRAIN, "--overwrite")
    assert (trained.status, "will take --trust-code" in trained.err) == (0, True)


def test_tests_keep_their_record_in_a_temporary_folder(tmp_path_factory):
    assert trust.folder().is_relative_to(tmp_path_factory.getbasetemp())
