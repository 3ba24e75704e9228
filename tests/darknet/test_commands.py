"""Training, exporting and detecting with Darknet's files, and exchanging them with Darknet."""

import io
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tilegrad as tg
from tests.cli.test_commands import FORMAT_1, contents, tilegrad  # noqa: F401
from tests.darknet.files import (
    CLASSIFIER,
    DETECTOR,
    infer,
    material,
    random_values,
    weights_bytes,
    write_cfg,
)
from tests.data.made_up import colour_images, write_idx, write_listing
from tilegrad._backends import registry, tunings
from tilegrad._training.config import configure

LABELS = ["red", "blue", "green"]
TRAIN = "train", "net.cfg", "--data", "set.data", "--device", "cpu"
DOG = {
    "dog": (0.608, [261, 349, 291, 318]),
    "bicycle": (0.596, [414, 311, 355, 253]),
    "car": (0.542, [562, 118, 187, 90]),
}


@pytest.fixture
def command(tilegrad):  # noqa: F811
    write_listing(Path("data"), LABELS)
    write_cfg(".", CLASSIFIER)
    write_cfg(".", DETECTOR, "yolo.cfg")
    Path("yolo.weights").write_bytes(weights_bytes([0, 0, 0, 0, 9, -9, 9, *[0] * 21]))
    return tilegrad


def probabilities(weights, paths):
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])
    return infer(tg.darknet.load("net.cfg", weights), pixels.transpose(0, 3, 1, 2) / 255).numpy()


@pytest.mark.exhaustive_on("opencl")
def test_train_predict_and_export(command, device):
    common = "--device", device, "--precision", "float32", "--json"
    trained = command(*TRAIN[:4], *common, "--keep-last")
    assert trained.json["accuracy"] == 1
    assert "40 batches of 8 in 2 passes" in trained.err
    Path("net.cfg").rename("moved.cfg")
    [predicted] = command("predict", "runs/1", "data/blue/0.png", *common).json
    assert command("export", "runs/1", "out.weights", "--json").json["classes"] == LABELS
    Path("moved.cfg").rename("net.cfg")
    assert Path("out.weights").read_bytes()[12:20] == (40 * 8).to_bytes(8, "little")
    [row] = probabilities("out.weights", ["data/blue/0.png"])
    assert (predicted["label"], predicted["probability"]) == ("blue", pytest.approx(row[1], 1e-4))


def test_a_cfg_trains_on_grey_images_of_another_size(command):
    labels = np.arange(30) % 3
    write_idx(Path("idx"), "train", np.full((30, 9, 9), 100) * labels[:, None, None], labels)
    trained = command("train", "net.cfg", "--data", "idx", "--device", "cpu", "--epochs", 12)
    assert "27 images of 3x6x6" in trained.err and "48 batches of 8" in trained.err
    assert (
        command("eval", "runs/1", "--data", "idx", "--device", "cpu", "--json").json["accuracy"]
        == 1
    )


def test_a_backbone_is_reported_and_stopbackward_keeps_it(command):
    write_cfg(".", CLASSIFIER.replace("stride=2", "stride=2\nstopbackward=1"))
    Path("backbone").write_bytes(weights_bytes(values := random_values("net.cfg")[:124]))
    assert command(*TRAIN, "--weights", "backbone").refuses("layer 2", "--partial-weights")
    assert "start untrained: 2" in command(*TRAIN, "--weights", "backbone", "--partial-weights").err
    kernel = tg.load("runs/1/model.safetensors")["layers.0.weight"].numpy()
    np.testing.assert_array_equal(kernel.ravel(), values[16:])


@pytest.mark.parametrize(
    ("key", "given", "flips"),
    [
        ("hue=.1", {}, False),
        ("flip=1", {}, True),
        ("flip=1", {"flip": False}, False),
        ("flip=1", {"augment": False}, False),
        ("flip=0", {"flip": True}, True),
    ],
)
def test_a_cfg_flips_only_if_it_or_the_user_says_so(tmp_path, key, given, flips):
    model = tg.darknet.load(write_cfg(tmp_path, CLASSIFIER.replace("[net]", f"[net]\n{key}")))
    assert configure(model, colour_images(5), colour_images(5), **given).flip == flips


def test_fit_follows_the_cfg(tmp_path):
    model = tg.darknet.load(write_cfg(tmp_path, CLASSIFIER))
    result = tg.fit(model, colour_images(5), colour_images(9), device="cpu")
    assert (result.accuracy, result.mean, result.std) == (1, (0, 0, 0), (1, 1, 1))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("output=3", "output=5", ["line 23", "set output=3"]),
        ("[softmax]", "", ["end with [softmax]"]),
        ("policy=poly", "adam=1", ["line 8: adam=1 is not supported in training"]),
        ("policy=poly", "policy=cosine", ["line 8: policy=cosine"]),
        ("policy=poly\nmax_batches=40", "", ["max_batches", "--epochs"]),
        ("batch=8", "batch=900000000", ["line 2", "out of range"]),
        ("channels=3", "channels=4", ["line 6", "not a picture"]),
        (CLASSIFIER, DETECTOR, ["no picture in", "has labels"]),
    ],
    ids=range(8),
)
def test_cfgs_that_cannot_be_trained(command, old, new, words):
    write_cfg(".", CLASSIFIER.replace(old, new))
    assert command(*TRAIN).refuses(*words)
    assert not Path("runs/1").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("detect net.cfg yolo.weights data", ["no [yolo]"]),
        ("detect yolo.cfg yolo.weights data --names labels.txt", ["3 names", "2 classes"]),
        ("detect yolo.cfg yolo.weights data --threshold 50", ["from 0 to 1"]),
        ("detect yolo.cfg gone.weights data", ["no file gone.weights"]),
        ("detect yolo.cfg yolo.weights set.data", ["as a picture"]),
        ("detect yolo.weights yolo.cfg data", ["yolo.weights"]),
        ("train lenet --weights yolo.weights", ["give its .cfg"]),
        ("export runs/1 out.bin", [".weights"]),
        (["export", FORMAT_1, "out.weights"], ["trained from a .cfg"]),
    ],
)
def test_mistakes(command, arguments, words):
    assert command(*arguments.split() if isinstance(arguments, str) else arguments).refuses(*words)


def test_tune_times_a_cfgs_products(command, monkeypatch):
    monkeypatch.setattr(tunings, "path", lambda _: Path("tunings", "cpu.json"))
    monkeypatch.setattr(registry.device("cpu").target, "tuned", {})
    found = command("tune", "net.cfg", "--device", "cpu", "--json").json
    assert (found["batch_size"], len(found["products"])) == (4, 5)


def test_summary(command):
    found = command("summary", "net.cfg", "--device", "cpu", "--json").json
    assert [x["output_shape"] for x in found["layers"]] == [[4, 6, 6], [4, 3, 3], [3], [3]]
    assert (found["parameters"], found["operations"]) == (227, 2 * (108 * 36 + 108))
    assert found["training"] and found["peak_bytes"] > 3 * 4 * 227
    assert "Inference on one image" in command("summary", "yolo.cfg", "--device", "cpu").out


def test_a_name_that_the_output_cannot_encode_is_escaped(command, monkeypatch):
    Path("names").write_bytes("cat\nchien errant à Zürich\n".encode())
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(output := io.BytesIO(), "ascii"))
    assert command("detect", "yolo.cfg", "yolo.weights", "data/red", "--names", "names").status == 0
    assert rb"chien errant \xe0 Z\xfcrich" in output.getvalue()


def test_detect_draws_each_picture_to_its_own_file(command):
    Image.new("RGB", (200, 200)).save("0.jpg")
    before, inputs = Path("0.jpg").read_bytes(), ("0.jpg", "data/red/0.png")
    found = command("detect", "yolo.cfg", "yolo.weights", *inputs, "--out", ".", "--json").json
    assert [(x["image"], x["label"]) for x in found[3:5]] == [(name, "1") for name in inputs]
    assert [x["box"] for x in found[:4]] == [[x, y, 100, 50] for y in (50, 150) for x in (50, 150)]
    assert Path("0.jpg").read_bytes() == before
    assert [Image.open(f"0-{number}.jpg").size for number in (2, 3)] == [(200, 200), (6, 6)]
    drawn = np.asarray(Image.open("0-2.jpg"))
    assert drawn[74, 50].max() > 128 > drawn[50, 50].max()


def test_detect_replaces_no_picture_that_is_already_there(command):
    Path("album").mkdir()
    for name in "0.jpg", "0-2.jpg":
        Path("album", name).write_bytes(b"mine")
    detect = "detect", "yolo.cfg", "yolo.weights", "data/red/0.png", "--out", "album"
    assert "0-3.jpg" in command(*detect).err
    assert [name for name, x in sorted(contents("album").items()) if x != b"mine"] == ["0-3.jpg"]
    assert command(*detect, "--overwrite").status == 0
    assert Path("album/0.jpg").read_bytes() == Path("album/0-3.jpg").read_bytes()


def test_export_replaces_a_file_only_when_asked(command):
    export = "export", FORMAT_1.with_name("more-runs-format-1") / "cfg", "yolo.weights"
    before = Path("yolo.weights").read_bytes()
    assert command(*export).refuses("yolo.weights already exists", "--overwrite")
    assert Path("yolo.weights").read_bytes() == before
    assert command(*export, "--overwrite").status == 0
    assert Path("yolo.weights").read_bytes() != before


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.slow
def test_yolo_fastest_finds_the_dog_the_bicycle_and_the_car(command, device):
    files = [material(f"pretrained/yolo-fastest-1.1.{end}") for end in ("cfg", "weights")]
    options = "--names", material("pretrained/coco.names"), "--device", device, "--json"
    outcome = command("detect", *files, material("photos/dog.jpg"), "--letterbox", *options)
    assert ([each["label"] for each in outcome.json], outcome.err) == (list(DOG), "")
    for each, (score, box) in zip(outcome.json, DOG.values(), strict=True):
        assert each["score"] == pytest.approx(score, abs=0.01)
        assert each["box"] == pytest.approx(box, abs=2)

    model, expected = tg.darknet.load(*files), np.load(material("pretrained/dog.npz"))
    heads = infer(model, expected["input"], device)
    for head, name in zip(heads, ("head0", "head1"), strict=True):
        np.testing.assert_allclose(head.numpy(), expected[name], atol=2e-3)
    tg.darknet.save(model, "again.weights")
    assert Path("again.weights").read_bytes() == files[1].read_bytes()


def darknet(*arguments, typed=""):
    if not shutil.which("darknet"):
        pytest.skip("needs Debian's darknet")
    options = {"capture_output": True, "text": True, "check": True, "timeout": 120}
    return subprocess.run(["darknet", "classifier", *arguments], input=typed, **options).stdout


@pytest.mark.parametrize("trainer", ["tilegrad", "darknet"])
def test_darknet_predicts_the_same_classes(command, trainer):
    write_cfg(".", CLASSIFIER.replace("max_batches=40", "max_batches=300\nmin_crop=6\nmax_crop=6"))
    if trainer == "darknet":
        darknet("train", "set.data", "net.cfg")
    else:
        command(*TRAIN, "--no-augment")
        command("export", "runs/1", "net.weights")
    paths = Path("train.list").read_text()
    shown = darknet("predict", "set.data", "net.cfg", "net.weights", typed=paths)
    percentages, theirs = zip(*re.findall(r"([\d.]+)%: (\w+)", shown), strict=True)
    ours = probabilities("net.weights", paths.split())
    truth = [Path(path).parent.name for path in paths.split()]
    assert [LABELS[each] for each in ours.argmax(1)] == list(theirs) == truth
    np.testing.assert_allclose(ours.max(1), np.array(percentages, float) / 100, atol=2e-3)
