"""The `tilegrad` command, as a user meets it."""

import errno
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import tilegrad as tg
from tests.data.made_up import COLOURS, write_classes
from tilegrad._backends import registry
from tilegrad._backends.interface import DeviceError
from tilegrad._cli import main, output
from tilegrad._training.storage import saved_run
from tilegrad.data._images.formats import fashion

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "run-format-1"
QUICK = "lenet", "--data", "data", "--device", "cpu", "--epochs", "3"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refuses(self, *words):
        assert (self.status, self.out) == (2, ""), self.err
        assert self.err.count("Error:") == 1
        return all(word in self.err for word in words)


@pytest.fixture
def tilegrad(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder whose `data` holds three classes."""
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "data", 12)

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(each) for each in arguments])
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.exhaustive_on("opencl")
def test_train_then_eval_then_predict(tilegrad, device):
    write_classes(Path("new"), 2, size=(11, 20))
    common = "--device", device, "--json"
    trained = tilegrad("train", "lenet", "--data", "data", "--valid", "new", *common).json
    assert (trained["accuracy"], trained["device"], trained["run"]) == (1, device, "runs/1")
    assert trained["samples_per_second"] > 0
    scored = tilegrad("eval", "runs/1", "--data", "new", *common).json
    assert (scored["accuracy"], scored["loss"]) == (1, pytest.approx(trained["loss"]))
    predicted = tilegrad("predict", "runs/1", "new/red/1.png", "new/blue", *common).json
    assert [(each["input"], each["label"]) for each in predicted] == [
        ("new/red/1.png", "red"),
        ("new/blue/0.png", "blue"),
        ("new/blue/1.png", "blue"),
    ]


def test_runs_are_numbered_and_never_overwritten_unasked(tilegrad):
    first = tilegrad("train", *QUICK)
    assert "runs/1" in first.out
    assert "10% of each class, held out" in first.err
    assert tilegrad("train", *QUICK, "--json").json["run"] == "runs/2"
    one, two = (tg.load(f"runs/{number}/model.safetensors") for number in (1, 2))
    assert all(tg.equal(one[key], two[key]) for key in one)

    Path("runs/1/notes.txt").write_text("mine")
    before = contents("runs/1")
    again = "train", *QUICK, "--out", "runs/1", "--seed", "5"
    assert tilegrad(*again).refuses("already holds a run", "--overwrite")
    assert tilegrad(*again, "--overwrite", "--lr", "1e30").refuses("diverged")
    assert contents("runs/1") == before
    assert tilegrad(*again, "--overwrite").status == 0
    changed = [name for name, content in contents("runs/1").items() if content != before[name]]
    assert sorted(changed) == [
        "checkpoint.safetensors",
        "curves.png",
        "metrics.csv",
        "model.safetensors",
        "run.json",
    ]


def test_a_run_replaces_no_file_of_the_users(tilegrad):
    Path("metrics.csv").write_text("mine")
    assert tilegrad("train", *QUICK, "--out", ".").refuses("'metrics.csv'", "--overwrite")
    assert tilegrad("train", *QUICK, "--out", ".", "--resume").refuses("'metrics.csv'")
    assert Path("metrics.csv").read_text() == "mine"


def test_a_full_disk_keeps_the_old_run(tilegrad, monkeypatch):
    def fill_the_disk(state, path):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copytree(FORMAT_1, "old")
    monkeypatch.setattr("tilegrad._tensor.files.save", fill_the_disk)
    assert tilegrad("train", *QUICK, "--out", "old", "--overwrite").refuses("No space")
    assert contents("old") == contents(FORMAT_1)


def test_a_run_that_appears_during_training_is_kept(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "out")
    saved = saved_run.save(saved_run.load(FORMAT_1), tmp_path / "out", {}, overwrite=False)
    assert saved == tmp_path / "1"
    assert contents(tmp_path / "out") == contents(FORMAT_1)
    assert saved_run.load(saved).classes == tuple(COLOURS)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "lenett"], ["'lenett'", "mlp, lenet"]),
        (["train", "data"], ["data is not a model", "--data"]),
        (["train", "--weights", FORMAT_1.with_name("more-runs-format-1") / "cfg"], ["net.cfg"]),
        (["train", "--data", "[red]nowhere"], ["[red]nowhere does not exist"]),
        (["train", "--device", "gpu"], ["'gpu'", "auto, cpu"]),
        (["train", "--epochs", "0"], ["--epochs"]),
        (["train", *QUICK, "--lr", "-1"], ["learning rate"]),
        (["train", *QUICK, "--out", "data/red/0.png"], ["cannot write", "--out"]),
        (["train", "resnet9", "--data", "data"], ["at least 8 pixels"]),
        (["eval", "data", "--data", "data"], ["not a run", "run.json"]),
        (["eval", FORMAT_1, "--data", fashion.SAMPLE], ["out of range"]),
        (["predict", FORMAT_1, "missing.png"], ["missing.png does not exist"]),
        (["predict", FORMAT_1, FORMAT_1 / "run.json"], ["cannot read", "run.json"]),
        (["predict", FORMAT_1, FORMAT_1], ["holds no pictures"]),
        (["summary", "resnet9", "--batch-size", "100000"], ["smaller batch"]),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(tilegrad, arguments, words):
    assert tilegrad(*arguments).refuses(*words)
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("run.json", lambda x: x[:40], ["run.json"]),
        ("run.json", lambda x: b"[]", ["run.json"]),
        ("run.json", lambda x: x.replace(b"lenet", b"other"), ["run.json", "'other'"]),
        ("run.json", lambda x: x.replace(b'"format": 1', b'"format": 2'), ["format 2", "upgrade"]),
        ("run.json", lambda x: x.replace(b'"std"', b'"other"'), ["has no 'std'"]),
        ("run.json", lambda x: x.replace(b'"blue",', b""), ["model.safetensors", "9.weight"]),
        ("model.safetensors", lambda x: x[:-9], ["model.safetensors"]),
    ],
)
def test_a_damaged_run_is_named(tilegrad, name, damage, words):
    path = Path(shutil.copytree(FORMAT_1, "run"), name)
    path.write_bytes(damage(path.read_bytes()))
    assert tilegrad("predict", "run", "data").refuses(*words)


def test_names_stay_text(tilegrad):
    Path("data/red").rename("data/[bold]:smile:\x1b")
    assert tilegrad("train", *QUICK, "--out", "[/]").out.endswith("[/]\n")
    table = tilegrad("predict", "[/]", "data/[bold]:smile:\x1b/0.png", "--device", "cpu").out
    assert table.splitlines()[1].split()[:2] == [
        r"data/[bold]:smile:\x1b/0.png",
        r"[bold]:smile:\x1b",
    ]


def test_output_is_aligned_and_readable(capsys):
    output.say_table(["Input"], ["Value"], [("猫\n", output.rounded(1234567.8, 6))])
    output.say_json({"loss": float("inf")})
    assert capsys.readouterr().out == 'Input    Value\n猫\\n   1234570\n{"loss": null}\n'


def test_the_version(tilegrad, monkeypatch):
    monkeypatch.setitem(vars(tg), "__version__", "1.2")
    assert tilegrad("--version") == Outcome(0, "tilegrad 1.2\n", "")


def test_devices_says_why_a_kind_is_missing(tilegrad, monkeypatch):
    def describe(kind, real=registry.describe):
        if kind == "opencl":
            raise DeviceError("no driver; install [one]")
        return real(kind)

    registry.device("auto")
    monkeypatch.setattr(registry, "describe", describe)
    assert "no driver; install [one]" in tilegrad("devices").out
    found = {each["name"]: each for each in tilegrad("devices", "--json").json}
    assert (found["cpu"]["available"], found["opencl"]["available"]) == (True, False)


def test_summary(tilegrad):
    summary = tilegrad("summary", "lenet", "--device", "cpu", "--json").json
    assert summary["parameters"] == sum(x["parameters"] for x in summary["layers"]) == 857_738
    assert summary["peak_bytes"] > 3 * 4 * 857_738
    first = {"name": "0", "type": "Conv2d", "output_shape": [32, 28, 28], "parameters": 832}
    assert summary["layers"][0] == first
    assert "3x6x6 in 3 classes" in tilegrad("summary", "mlp", "--data", "data").out


def test_a_tiny_step_s_memory_is_not_rounded_to_nothing(tilegrad):
    Path("tiny.cfg").write_text(
        "[net]\nwidth=4\nheight=4\nchannels=1\nbatch=1\n[connected]\noutput=2\n[softmax]\n"
    )
    said = tilegrad("summary", "tiny.cfg", "--device", "cpu").out
    assert re.search(r"needs [1-9][\d,]* bytes on cpu", said)


def in_a_process(*arguments):
    command = [sys.executable, "-m", "tilegrad", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.slow
def test_with_no_arguments_it_learns_the_sample(tmp_path):
    assert in_a_process("train", "--out", tmp_path)["accuracy"] >= 0.85


@pytest.mark.exhaustive
def test_lenet_learns_fashion_mnist(tmp_path):
    if not fashion.INSTALLED.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    arguments = "lenet", "--data", "fashion-mnist", "--epochs", "3", "--out", tmp_path
    assert in_a_process("train", *arguments)["accuracy"] >= 0.91


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["resnet9", "resnet18"])
def test_the_resnets_learn(tilegrad, model):
    write_classes(Path("large"), 36, size=(12, 12))
    assert tilegrad("train", model, "--data", "large", "--json").json["accuracy"] == 1
