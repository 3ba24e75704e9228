"""A run that is stopped, killed or starved of disk goes on to the same bits."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tilegrad as tg
from tests.cli.test_commands import FORMAT_1, contents, tilegrad  # noqa: F401
from tests.darknet.files import CLASSIFIER, write_cfg
from tilegrad._backends import registry
from tilegrad._training.loop import trainer
from tilegrad._training.loop.cfg_trainer import CfgTrainer
from tilegrad._training.loop.recipe_trainer import RecipeTrainer
from tilegrad._training.storage import checkpointer, checkpoints, folders
from tilegrad.data._images import stream

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-format-1"
SMALL = "net.py:net", "--data", "data.npz", "--batch-size", "9", "--augment", "--device", "cpu"
TRAIN = "train", *SMALL, "--epochs", "3"  # Of six steps each.
RESUME = "train", "--resume", "--out", "run"
LATEST, PREVIOUS = (Path("run", name) for name in checkpoints.NAMES)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="signals and locks differ")


@pytest.fixture
def command(tilegrad, monkeypatch):  # noqa: F811
    """The loss is read after every step, and nothing is plotted."""
    for name in "net.py", "data.npz":
        shutil.copy(FIXTURE / name, name)
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_READS", 1e-9)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(registry.device("cpu").target, "tuned", {})
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield tilegrad
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def before_step(monkeypatch):
    """Actions by the number of a step. Each is given the trainer, once."""
    actions = {}
    for kind in RecipeTrainer, CfgTrainer:

        def update(self, served, real=kind._update):
            actions.pop(self.steps + 1, lambda _: None)(self)
            real(self, served)

        monkeypatch.setattr(kind, "_update", update)
    return actions


def sending(number):
    return lambda trainer: signal.raise_signal(number)


@pytest.fixture
def stopped(command, before_step):
    """`run` has stopped in its second epoch, and `whole` is the same run left alone."""
    assert command(*TRAIN, "--out", "whole").status == 0
    before_step[9] = sending(signal.SIGTERM)
    assert command(*TRAIN, "--out", "run").status == 128 + signal.SIGTERM


def outcome(folder):
    """The weights' bytes, and the metrics without their times."""
    rows = Path(folder, "metrics.csv").read_text().splitlines()
    return Path(folder, "model.safetensors").read_bytes(), [row.split(",")[:-2] for row in rows]


def lines_of_text():
    draw = random.Random(0)
    words = {"A": ["yes", "good", "a"], "B": ["no", "bad", "a"]}
    lines = [f"{x} {' '.join(draw.choices(words[x], k=6))}\n" for x in "AB" * 20]
    Path("lines.txt").write_text("".join(lines))
    return "textcnn", "--data", "lines.txt", "--batch-size", "6", "--epochs", "3"


def cfg_in_passes():
    write_cfg(".", CLASSIFIER.replace("max_batches=40", "max_batches=14"))
    return "net.cfg", "--data", "data"


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(lambda: TRAIN[1:], id="module"),
        pytest.param(cfg_in_passes, id="streamed cfg"),
        pytest.param(lines_of_text, id="text", marks=pytest.mark.slow),
    ],
)
def test_a_run_stopped_again_and_again_ends_as_if_left_alone(
    command, before_step, job, monkeypatch
):
    monkeypatch.setattr(stream, "MOST_BYTES_KEPT", 0)
    train = "train", *job(), "--device", "cpu"
    assert command(*train, "--out", "whole").status == 0
    stops = {1: signal.SIGINT, 6: signal.SIGTERM, 8: signal.SIGINT, 12: signal.SIGTERM}
    before_step.update({step: sending(number) for step, number in stops.items()})
    for step, number in stops.items():
        ended = command(*(train if step == 1 else ["train", "--resume"]))
        assert (ended.status, ended.out) == (128 + number, ""), ended.err
        assert f"step {step}. To go on: tilegrad train --resume --out runs/1" in ended.err
    assert command("predict", "runs/1", "data").refuses("--resume")
    assert command(*train, "--resume", "--json").json["run"] == "runs/1"
    assert outcome("runs/1") == outcome("whole")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("stops", [(7, 9), (18,)], ids=["soon after it", "at the end"])
@pytest.mark.slow
def test_the_best_epoch_outlasts_a_stop(command, before_step, stops):
    """The held-out labels are all wrong, so every epoch makes their loss worse."""
    with np.load("data.npz") as data:
        images, labels = data.values()
    np.savez("wrong.npz", x=images, y=(labels + 1) % 3)
    train = *TRAIN, "--valid", "wrong.npz", "--batch-size", "10", "--lr", "0.03", "--json"
    assert command(*train, "--out", "whole").json["epoch"] == 1
    before_step.update({step: sending(signal.SIGTERM) for step in stops})
    for _ in stops:
        assert command(*train, "--resume", "--out", "run").status == 128 + signal.SIGTERM
    for _ in "unfinished", "finished":
        assert command(*RESUME, "--json").json["epoch"] == 1
        assert outcome("run") == outcome("whole")


def test_a_long_epoch_is_saved_by_the_clock(command, before_step, monkeypatch):
    before_step[4] = lambda _: monkeypatch.setattr(checkpointer, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    seen = []
    for step in 3, 5, 6:
        before_step[step] = lambda _: seen.append(tg.load(LATEST)["progress"])
    assert command(*TRAIN, "--out", "run").status == 0
    assert [progress and progress["steps"] for progress in seen] == [None, 4, 5]


def test_a_second_ctrl_c_does_not_wait(command, before_step):
    before_step[8] = lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)]
    assert "up to step 6" in command(*TRAIN, "--out", "run").err


def test_a_checkpoint_of_format_1_still_resumes(command):
    shutil.copytree(FIXTURE / "run", "run")
    assert command(*RESUME).refuses("net.py", "--trust-code")
    assert command(*RESUME, "--trust-code").status == 0
    ours, expected = tg.load("run/model.safetensors"), tg.load(FIXTURE / "finished.safetensors")
    assert ours.keys() == expected.keys()
    for name in ours.keys() - {"1.bias", "2.running_mean"}:  # Their gradient is rounding alone.
        np.testing.assert_allclose(ours[name].numpy(), expected[name].numpy(), atol=1e-4)


def test_a_tables_checkpoint_of_format_1_still_resumes(command):
    shutil.copytree(FIXTURE.with_name("table-checkpoint-format-1"), ".", dirs_exist_ok=True)
    assert command(*RESUME, "--trust-code").status == 0
    ours, expected = tg.load("run/model.safetensors"), tg.load("finished.safetensors")
    assert ours.keys() == expected.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name].numpy(), expected[name].numpy(), atol=1e-4)


def test_tuned_plans_travel_with_the_run(command, before_step):
    target, seen = registry.device("cpu").target, []
    target.tuned = {"a product": "its plan"}
    before_step.update({2: sending(signal.SIGTERM), 3: lambda _: seen.append(target.tuned)})
    command(*TRAIN, "--out", "run")
    target.tuned = {"a product": "a later plan"}
    assert command(*RESUME).status == 0
    assert seen == [{"a product": "its plan"}]


@pytest.mark.usefixtures("stopped")
def test_only_the_same_run_is_resumed_and_none_is_overwritten_unasked(command):
    before = contents("run")
    assert command(*TRAIN, "--out", "run").refuses("--resume", "--overwrite")
    assert command(*RESUME, "--seed", "4").refuses("--seed was 0, and is now 4")
    assert command(*RESUME, "--batch-size", "8").refuses("--batch-size was 9")
    assert command(*RESUME, "--data", "data").refuses("training data was 54 samples of 3x4x4")
    assert command(*RESUME, "--weights", "whole").refuses("--weights was left out")
    assert command(*RESUME, "--epochs", "1").refuses("--epochs 2 or more")
    with folders.reserved(Path("run"), overwrite=False, resume=True):
        assert command(*RESUME).refuses("another process")
    assert command(*RESUME, "--flip").refuses("--flip was False")
    assert contents("run") == before

    assert command("train", "--resume").refuses("runs has no checkpoint")
    assert command("train", "--resume", "--out", "typo").refuses("typo has no checkpoint")
    shutil.copytree(FORMAT_1, "old")
    assert command(*TRAIN, "--resume", "--out", "old").refuses("--weights old")
    assert not [*Path().glob("typo"), *Path().glob("runs/*")]


@pytest.mark.usefixtures("stopped")
def test_a_run_and_its_files_may_move(command, monkeypatch):
    monkeypatch.chdir("data")
    resume = "train", "--resume", "--out", Path("../run").rename("moved")
    assert command(*resume).refuses("data.npz", f"start from {Path.cwd().parent}")
    assert command(*resume, "../net.py:net", "--data", "../data.npz").status == 0
    assert outcome("moved") == outcome("../whole")


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_a_finished_run_is_not_resumed_with_other_code(command, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("share_to_drop.py").write_text("SHARE = 0.5")
    edit("net.py", "import nn", "import nn\nfrom share_to_drop import SHARE")
    edit("net.py", "Dropout()", "Dropout(SHARE)")
    assert command(*TRAIN, "--out", "run").status == 0
    before = contents("run")
    for file, old, new in ("net.py", "ReLU", "Tanh"), ("share_to_drop.py", "0.5", "0.1"):
        edit(file, old, new)
        assert command(*RESUME).refuses(file, "has changed since the run began")
        assert command(*TRAIN, "--resume", "--out", "run").refuses(file, "has changed")
        edit(file, new, old)
    assert contents("run") == before
    edit("net.py", "\nnet =", "\n# A comment changes nothing.\nnet =")
    assert command(*RESUME).status == 0
    assert command("eval", "run", "--data", "data.npz", "--device", "cpu").status == 0


@pytest.mark.slow
def test_a_cfg_is_not_resumed_with_other_layers(command):
    assert command("train", *cfg_in_passes(), "--device", "cpu", "--out", "run").status == 0
    edit("net.cfg", "max_batches=14", "max_batches=16  # Longer.")
    assert command(*RESUME).status == 0
    edit("net.cfg", "leaky", "relu")
    assert command(*RESUME).refuses("a layer of the cfg has changed")


@pytest.mark.parametrize("most_kept", [0, 1 << 20], ids=["streamed", "in memory"])
@pytest.mark.slow
def test_a_run_is_not_resumed_with_other_pixels(command, most_kept, monkeypatch):
    monkeypatch.setattr(stream, "MOST_BYTES_KEPT", most_kept)
    shutil.copytree("data", "new")
    train = "train", "mlp", "--data", "data", "--valid", "new", "--epochs", "1", "--device", "cpu"
    assert command(*train, "--out", "run").status == 0
    for folder, part in ("new", "validation"), ("data", "training"):
        shutil.copy("data/blue/0.png", f"{folder}/red/0.png")
        assert command(*RESUME).refuses(f"the {part} data has changed")


@pytest.mark.parametrize(
    "sizes", [[2, 1, *range(3, 21)], range(101, 121)], ids=["two swapped", "all shifted"]
)
@pytest.mark.slow
def test_a_run_is_not_resumed_with_other_cells(command, sizes):
    def write(sizes, end):
        rows = [f"{size}.5,{'ab'[n % 2]}" for n, size in enumerate(sizes)]
        Path("t.csv").write_text(end.join(["size,kind", *rows]), newline="")

    write(range(1, 21), "\n")
    train = "train", "--data", "t.csv", "--label", "kind", "--epochs", "1", "--device", "cpu"
    assert command(*train, "--out", "run").status == 0
    write(range(1, 21), "\r\n")
    assert command(*RESUME).status == 0
    write(sizes, "\n")
    assert command(*RESUME).refuses("the training data has changed")


def test_a_finished_run_stays_as_it_is_or_is_made_longer(command):
    first = command(*TRAIN, "--keep-last", "--out", "run", "--resume", "--json")
    assert "starting from the beginning" in first.err
    before = contents("run")
    assert command(*RESUME, "--json").json == first.json
    assert contents("run") == before
    assert "schedule for --epochs 4" in command(*RESUME, "--epochs", "4").err
    weights, rows = outcome("run")
    assert (len(rows), weights != before["model.safetensors"]) == (1 + 4, True)


@pytest.mark.usefixtures("stopped")
@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[: len(x) // 2],
        lambda x: x[:-99] + bytes([x[-99] ^ 1]) + x[-98:],
        lambda x: x.replace(b'steps\\", 9', b'steps\\", 8'),
    ],
    ids=["truncated", "one bit", "one digit"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(command, damage):
    LATEST.write_bytes(damage(LATEST.read_bytes()))
    ended = command(*RESUME)
    assert f"{LATEST} is damaged" in ended.err
    assert "after step 6" in ended.err
    assert outcome("run") == outcome("whole")
    LATEST.write_bytes(LATEST.read_bytes()[:-1])
    assert command(*RESUME).refuses("is damaged", "--overwrite")


def test_a_later_format_is_not_taken_for_damage(command):
    LATEST.parent.mkdir()
    tg.save({"format": 3}, LATEST)
    assert command(*RESUME).refuses("format 3", "upgrade")


def test_a_full_disk_keeps_the_checkpoint_and_training_goes_on(command, before_step, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert command(*TRAIN, "--out", "whole").status == 0
    with monkeypatch.context() as disk:
        before_step[8] = lambda _: disk.setattr(os, "fsync", full)
        ended = command(*TRAIN, "--out", "run")
    assert ended.refuses("cannot write a checkpoint", "No space", "up to step 6")
    assert sorted(contents("run")) == sorted(checkpoints.NAMES)
    assert command(*RESUME).status == 0
    assert outcome("run") == outcome("whole")


def spoil(trainer):
    trainer._model[1].weight.data.fill_(float("inf"))


@pytest.mark.parametrize("seconds", [1e-9, 1e9], ids=["read at once", "read later"])
def test_a_loss_that_is_not_finite_names_its_step(command, before_step, seconds, monkeypatch):
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_READS", seconds)
    before_step[9] = spoil
    assert command(*TRAIN, "--out", "run").refuses("the loss is nan at step 9", "up to step 6")
    assert "schedule for --lr 0.001" in command(*RESUME, "--lr", "1e-3").err
    assert json.loads(Path("run/run.json").read_text())["training"]["lr"] == 1e-3


def test_weights_that_are_not_finite_are_never_kept(command, before_step):
    def stop_with_an_endless_rate(trainer):
        trainer._optimizer.param_groups[0]["lr"] = float("inf")
        signal.raise_signal(signal.SIGTERM)

    before_step[9] = stop_with_an_endless_rate
    assert command(*TRAIN, "--out", "run").refuses("is not finite at step 9", "up to step 6")


@pytest.mark.slow
@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_a_run_killed_at_random_moments_ends_as_if_left_alone(command, kills):
    """Its epochs are so short that it spends most of its time writing checkpoints."""
    train, draw = ("train", *SMALL, "--epochs", str(30 * kills)), random.Random(kills)
    assert command(*train, "--out", "whole").status == 0
    again = [sys.executable, "-m", "tilegrad", *train, "--resume", "--out", "run"]
    for _ in range(kills):
        with subprocess.Popen(again, stderr=subprocess.PIPE, text=True) as child:
            for _ in range(draw.randrange(2, 30)):
                assert "damaged" not in child.stderr.readline()
            time.sleep(draw.uniform(0, 0.02))
            child.kill()
        assert child.returncode == -signal.SIGKILL
    assert command(*RESUME).status == 0
    assert outcome("run") == outcome("whole")
    assert contents("run").keys() == contents("whole").keys()


ONE_RANK_IS_STOPPED = """
import signal, sys
from tilegrad import distributed
from tilegrad._cli import main
from tilegrad._training.loop import trainer
from tilegrad._training.loop import recipe_trainer

def update(self, served, real=recipe_trainer.RecipeTrainer._update):
    if (distributed.get_rank(), self.steps) == (1, 8):
        signal.raise_signal(signal.SIGTERM)
    real(self, served)

recipe_trainer.RecipeTrainer._update, trainer.SECONDS_BETWEEN_READS = update, 1e-9
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.usefixtures("command")
@pytest.mark.exhaustive
def test_ranks_stop_and_resume_together():
    from tests.test_distributed import launch, succeed

    succeed(2, "-m", "tilegrad", *TRAIN, "--out", "whole")
    assert "up to step 9" in launch(2, "-c", ONE_RANK_IS_STOPPED, *TRAIN, "--out", "run").stderr
    succeed(2, "-m", "tilegrad", *RESUME)
    (ours, our_rows), (theirs, their_rows) = outcome("run"), outcome("whole")
    assert ours == theirs
    np.testing.assert_allclose(*(np.float64(x[1:]) for x in (our_rows, their_rows)), rtol=1e-5)
