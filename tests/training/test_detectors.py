"""Training detectors with the `tilegrad` command."""

import csv
import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tilegrad as tg
from tests.cli.test_commands import tilegrad  # noqa: F401
from tests.darknet import deltas_in_order
from tests.darknet.files import CLASSIFIER, DETECTOR, write_cfg
from tests.data import made_up_boxes
from tests.data.made_up import colour_images, write_listing
from tests.data.made_up_boxes import painted, write
from tests.training.test_checkpoints import before_step, outcome, sending  # noqa: F401
from tilegrad._training.jobs.setup import Job, prepare
from tilegrad._training.loop import detector_trainer, trainer
from tilegrad._training.loop.darknet_sgd import DarknetSGD
from tilegrad._training.placement import Placement
from tilegrad._training.storage.checkpointer import Checkpointer
from tilegrad.darknet import _recipe
from tilegrad.darknet._augmentation import InputSizes
from tilegrad.data._boxes.recognition import holds_boxes

BLOCK = "[convolutional] batch_normalize=1 filters=16 size=3 stride={} pad=1 activation=leaky "
BODY = (
    "[net] batch=8 width=32 height=32 channels=3 learning_rate=0.01 burn_in=20 max_batches=1800 "
    f"policy=sgdr exposure=1.2 {BLOCK.format(2) * 3}{BLOCK.format(1)}"
    "[convolutional] filters=14 activation=linear "
)
YOLO = BODY + "[yolo] anchors=9,9,14,14 num=2 classes=2 jitter=0.1"
REGION = BODY + "[region] anchors=1,1,2,2 num=2 classes=2 jitter=0.1 softmax=1 object_scale=5"
TRAIN = "train", "net.cfg", "--data", "shots", "--device", "cpu"


def cfg(text):
    return write_cfg(".", "\n".join(text.split()))


@pytest.fixture
def command(tilegrad):  # noqa: F811
    painted("shots", 160)
    cfg(YOLO)
    return tilegrad


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
def test_train_then_eval_then_detect_then_export(command, device):
    common = "--device", device, "--json"
    done = command(*TRAIN[:4], *common)
    trained = done.json
    assert trained["map50"] > 0.9 and [x["label"] for x in trained["classes"]] == ["red", "green"]
    assert "288 boxes in 144 pictures" in done.err and "32 boxes in 16 pictures" in done.err
    scored = command("eval", "runs/1", "--data", "shots", *common).json
    assert (scored["samples"], scored["classes"]) == (16, trained["classes"])
    assert command("eval", "runs/1", "--data", "shots", "--all", *common).json["samples"] == 160

    rows = list(csv.DictReader(Path("runs/1/metrics.csv").read_text().splitlines()))
    assert [int(row["epoch"]) for row in rows if row["valid_map50"]] == [*range(6, 100, 6), 100]
    for name in "curves.png", "precision-recall.png", "batch.jpg":
        assert np.asarray(Image.open(f"runs/1/{name}")).std() > 10

    found = command("detect", "runs/1", "shots/0.png", *common).json
    truths = {int(row[0]): row[1:] * 32 for row in np.loadtxt("shots/0.txt")}
    assert sorted(x["label"] for x in found) == ["green", "red"]
    for each in found:
        assert deltas_in_order.iou(each["box"], truths[int(each["label"] == "green")]) > 0.5
    for name in "out.cfg", "out.weights":
        assert command("export", "runs/1", name).status == 0
    again = command("detect", "out.cfg", "out.weights", "shots/0.png", *common).json
    assert [x["box"] for x in again] == [x["box"] for x in found]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("text", "options"),
    [
        (REGION, []),
        (
            YOLO.replace("batch=8", "batch=8 subdivisions=2 letter_box=1"),
            ["--memory-limit", "4MiB"],
        ),
        (YOLO.replace("channels=3", "channels=1"), []),
        pytest.param(
            f"{YOLO} iou_loss=ciou iou_normalizer=0.2",
            ["--precision", "bfloat16"],
            marks=pytest.mark.filterwarnings("ignore:.*no bfloat16"),
        ),
    ],
    ids=["region", "letterboxed in passes", "grey", "ciou in bfloat16"],
)
def test_other_detectors_learn(command, text, options, without_plots):
    cfg(text)
    assert command(*TRAIN, *options, "--json").json["map50"] > 0.8


@pytest.mark.exhaustive
def test_boxes_without_a_model_get_the_built_in_detector(command, without_plots):
    train = "train", "--data", painted("large", 40, (96, 64)), "--device", "cpu", "--json"
    assert command(*train, "--epochs", 100).json["map50"] > 0.9
    assert command(*train, "--weights", "runs/1", "--epochs", 1, "--lr", 1e-6).json["map50"] > 0.9


@pytest.mark.exhaustive
def test_a_stopped_run_with_mosaics_and_random_sizes_ends_as_if_left_alone(
    command,
    before_step,  # noqa: F811
    without_plots,
    monkeypatch,
):
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_READS", 1e-9)
    monkeypatch.setattr(detector_trainer, "LEAST_UPDATES_BETWEEN_SCORES", 30)
    cfg(YOLO.replace("max_batches=1800", "max_batches=130 mosaic=1 resize_step=16") + " random=1")
    assert command(*TRAIN, "--out", "whole").status == 0
    before_step.update({step: sending(signal.SIGTERM) for step in (23, 41)})
    assert command(*TRAIN, "--out", "run").status == 128 + signal.SIGTERM
    assert command("train", "--resume", "--out", "run").status == 128 + signal.SIGTERM
    assert command("train", "--resume", "--out", "run").status == 0
    assert outcome("run") == outcome("whole")
    write("shots/0.txt", "0 .5 .5 .2 .2\n1 .2 .2 .1 .1")
    assert command("train", "--resume", "--out", "run").refuses("data has changed")


@pytest.mark.exhaustive
def test_a_run_that_is_cut_short_on_resuming_gets_its_score(command, before_step, monkeypatch):  # noqa: F811
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_READS", 1e9)
    monkeypatch.setattr(Checkpointer, "is_due", lambda _: False)
    before_step[18] = lambda _: monkeypatch.setattr(Checkpointer, "is_due", lambda _: next(due))
    before_step[19], due = lambda _: 1 / 0, iter([False, True])
    with pytest.raises(ZeroDivisionError):
        command(*TRAIN)
    assert command("train", "--resume", "--epochs", 1, "--json").json["epoch"] == 1


@pytest.mark.exhaustive
def test_two_ranks_train_a_detector(command):
    from tests.test_distributed import succeed

    assert json.loads(succeed(2, "-m", "tilegrad", *TRAIN, "--json").stdout)["map50"] > 0.9


@pytest.mark.slow
def test_an_update_follows_the_mean_of_the_deltas(tmp_path):
    text = DETECTOR.replace("[net]", "[net]\nbatch=4\nsubdivisions=2\nlearning_rate=0.5")
    model, placement = tg.darknet.load(write_cfg(tmp_path, text)), Placement.choose("cpu", None)
    images = np.random.default_rng(0).random((4, 3, 4, 4), np.float32)
    truths = np.array([[[0.2 * n + 0.1, 0.3, 0.5, 0.3, n % 2]] for n in range(4)], np.float32)
    [raw], anchors = model(tg.tensor(images)), np.array([[9, 9], [2, 1]]) / 4
    pairs = zip(raw.detach().numpy(), truths, strict=True)
    deltas = np.array([deltas_in_order.yolo(x[None], y, anchors, [1], {}) for x, y in pairs])
    sgd = DarknetSGD(model, _recipe.recipe(model, 4, epochs=1), placement)
    learn = placement.compile(sgd.learn)
    losses = [learn(images[n : n + 2], truths[n : n + 2])[0].item() for n in (0, 2)]
    sgd.finish()
    assert np.mean(losses) == pytest.approx(np.square(deltas).sum() / 4, rel=1e-5)
    bias = model.state_dict()["layers.0.bias"].numpy()
    np.testing.assert_allclose(bias, 0.5 * deltas.sum((0, 1, 3, 4)) / 4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("passes", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_stopbackward_counts_updates(passes, tmp_path):
    text = CLASSIFIER.replace("stride=2", "stride=2\nstopbackward=3")
    model = tg.darknet.load(write_cfg(tmp_path, text.replace("sions=2", f"sions={passes}")))
    placement, kernel = Placement.choose("cpu", None), model.layers[0].weight
    sgd = DarknetSGD(model, _recipe.recipe(model, 8), placement)
    learn, first, moved = placement.compile(sgd.learn), kernel.detach().numpy().copy(), []
    for _ in range(5):
        for _ in range(passes):
            learn(np.random.default_rng(0).random((4, 3, 6, 6), np.float32), np.arange(4) % 3)
        sgd.finish()
        moved.append(bool((kernel.detach().numpy() != first).any()))
    assert moved == [False, False, False, True, True]


@pytest.mark.slow
def test_a_classifier_gets_its_cfgs_augmentation(command, without_plots):
    keys = "[net]\nmax_crop=9\nangle=7\nhue=.05\nblur=1"
    write_cfg(".", CLASSIFIER.replace("[net]", keys))
    done = command("train", "net.cfg", "--data", "data", "--device", "cpu", "--json")
    assert done.json["accuracy"] == 1
    assert "crops, rotations, colour changes" in done.err and "without blur" in done.err


def test_random_sizes_change_every_ten_updates():
    sizes = [InputSizes((416, 416), 1.4).at(update, 2000, 0)[0] for update in range(2000)]
    assert sizes == np.repeat(sizes[::10], 10).tolist()
    assert set(sizes) == set(range(320, 609, 32))
    assert {*sizes[:10], *sizes[1910:]} == {608}


@pytest.mark.parametrize("form", made_up_boxes.FORMS)
def test_boxes_in_any_form_get_a_detector_that_suits_them(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = prepare(Job(data=str(form()))).run
    assert (run.name, run.model.shape, set(run.classes)) == ("yolo", (3, 64, 64), {"dog", "cat"})
    anchors = np.array([head.anchors for head in run.model.heads])
    assert anchors.shape == (2, 3, 2) and 12 <= anchors.min() < anchors.max() <= 42


def test_other_data_is_not_taken_for_boxes(command):
    write_listing(Path("data"), ["red", "blue", "green"])
    write("data/red/0.txt", "A caption.")
    write("data/settings.yaml", "names: [a]")
    write("lines.txt", f"A {'yes ' * 100}\nB no")
    assert not any(map(holds_boxes, ["data", "set.data", "lines.txt", "gone"]))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "filters=14 activation=linear [yolo] anchors=9,9,14,14 num=2 classes=2",
            "filters=6 [yolo] anchors=9,9",
            ["set filters=25"],
        ),
        (
            "filters=14 activation=linear [yolo] anchors=9,9,14,14 num=2 classes=2",
            "filters=6 [yolo] anchors=9,9 classes=1",
            ["set classes=2", "filters=7"],
        ),
        ("14 activation=linear [yolo]", "22 [Gaussian_yolo]", ["not trained"]),
        ("jitter=0.1", "iou_loss=siou", ["iou_loss=siou", "ciou"]),
        ("jitter=0.1", "counters_per_class=1,2,3", ["each of the 2 classes"]),
        ("jitter=0.1", "jitter=30", ["jitter=30 is out of range"]),
    ],
    ids=range(6),
)
def test_cfgs_that_do_not_suit(command, old, new, words):
    cfg(YOLO.replace(old, new))
    assert command(*TRAIN).refuses(*words)
    assert not Path("runs/1").exists()


def test_more_boxes_than_max_get_a_warning_but_not_from_the_built_in_detector(command):
    write("shots/0.txt", "0 .5 .5 .1 .1\n" * 201)
    with pytest.warns(UserWarning, match=r"0\.png has 201 boxes.*set max=201"):
        prepare(Job(model="net.cfg", data="shots", valid="shots"))
    assert prepare(Job(data="shots", valid="shots")).config.recipe.jitter.most_boxes == 201


def test_mistakes(command):
    assert command("train", "net.cfg").refuses("needs boxes", "--data")
    assert command(*TRAIN, "--label", "x").refuses("--label is not for a detector")
    assert command("summary", "yolo").refuses("tilegrad train --data")
    with pytest.raises(ValueError, match="needs boxes"):
        tg.fit(tg.darknet.load("net.cfg"), colour_images(5), colour_images(5))
    Path("shots/classes.txt").unlink()
    write("shots/3.txt", "0 .5 .5 .1 .1\n7 .5 .5 .1 .1")
    assert command(*TRAIN).refuses("3.txt, line 2", "class 7 is out of range")
