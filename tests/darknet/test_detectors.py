"""Decoding, suppression and captions, and the commands that take a cfg with its weights."""

import itertools
from pathlib import Path

import av
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import tilegrad as tg
from tests.cli.test_commands import FORMAT_1, tilegrad  # noqa: F401
from tests.darknet.files import DETECTOR, material, random_values, weights_bytes, write_cfg
from tests.darknet.test_commands import LABELS, command, probabilities  # noqa: F401
from tests.data import made_up_boxes
from tests.data.made_up_boxes import picture, write
from tests.training.test_average_precision import assert_matches_pycocotools
from tilegrad._training.inference.detector import Detector
from tilegrad._training.metrics.drawing import CaptionLayout
from tilegrad._training.placement import Placement
from tilegrad.darknet import _anchors
from tilegrad.darknet._detection import Frame, Suppression
from tilegrad.darknet._files import describe
from tilegrad.data._boxes.sources import locate

YOLO = "yolo.cfg", "--weights", "yolo.weights"
NET = "net.cfg", "--weights", "net.weights"
BIASES = [0, 0, 0, 0, 9, -9, 9, *[0] * 21]


@pytest.fixture
def run(command):  # noqa: F811
    """In a square picture, yolo.cfg finds class 1 in each quarter, half as high as it is wide."""
    Path("net.weights").write_bytes(weights_bytes(random_values("net.cfg") - 0.1))
    return command


@pytest.mark.parametrize(
    ("head", "cell", "box", "score"),
    [
        ("[yolo]\nscale_x_y=2", [np.log(3), 0, np.log(2), 0, 0, np.log(4), -9], [4, 1, 4, 1], 0.4),
        ("[yolo]\nnew_coords=1", [0.75, 0.5, 1, 0.5, 0.5, 0.8, 0], [3.5, 1, 8, 1], 0.4),
        ("[region]\nsoftmax=1", [0, 0, 0, 0, 0, np.log(3), 0], [3, 1, 4, 2], 0.375),
        (
            "[Gaussian_yolo]\nyolo_point=left_top",
            [np.log(3), 0, 0, 0, np.log(2), 0, 0, -99, 0, np.log(4), -9],
            [5.5, 1.5, 4, 1],
            0.4 * 5 / 8,
        ),
    ],
)
def test_decoding(head, cell, box, score, tmp_path):
    """The input is 4 wide and 6 high, so that the axes cannot be taken for each other."""
    text = DETECTOR.partition("[yolo]")[0].replace("height=4", "height=6")
    text = text.replace("filters=7", f"filters={len(cell)}") + f"{head}\nanchors=2,1\nclasses=2"
    raw = np.zeros((1, len(cell), 3, 2), np.float32)
    raw[0, :, 0, 1] = cell
    [layer] = describe(write_cfg(tmp_path, text)).heads
    found = layer.decode(tg.tensor(raw), (6, 4)).numpy()[0, 1]
    assert (*found[:4] * (4, 6, 4, 6), found[4]) == pytest.approx((*box, score), rel=1e-5)


def test_a_box_suppresses_only_those_of_its_class():
    scores = np.array([[0.7, 0.6], [0.9, 0.1]])
    found = Suppression().apply(np.full((2, 4), 0.5), scores, 0.5)
    assert (found.labels.tolist(), found.scores.tolist()) == ([0, 1], [0.9, 0.6])


@pytest.mark.parametrize(
    ("keys", "kept"),
    [("", 1), ("nms_kind=greedynms\nbeta_nms=2", 2), ("nms_kind=diounms\nbeta_nms=2", 1)],
)
def test_nms_kind(keys, kept, tmp_path):
    """IoU is 0.54, and the centres' distance is 0.033, or 0.13 to the power of 0.6."""
    boxes, scores = np.array([[0, 0, 1, 1], [0.3, 0, 1, 1]]), np.array([[0.9], [0.8]])
    suppression = Suppression.of(describe(write_cfg(tmp_path, DETECTOR + keys)))
    assert len(suppression.apply(boxes, scores, 0.5).boxes) == kept


@pytest.mark.parametrize(
    ("key", "revision", "option", "letterboxed"),
    [
        ("", 0, [], True),
        ("", 5, [], False),
        ("letter_box=1", 5, [], True),
        ("letter_box=0", 0, [], False),
        ("letter_box=1", 0, ["--stretch"], False),
        ("", 5, ["--letterbox"], True),
    ],
)
def test_how_a_picture_is_fitted(run, key, revision, option, letterboxed):
    write_cfg(".", DETECTOR.replace("[net]", f"[net]\n{key}"), "yolo.cfg")
    Path("yolo.weights").write_bytes(weights_bytes(BIASES, (0, 2, revision)))
    picture("wide.png", (80, 40))
    first = run("detect", *YOLO, "wide.png", *option, "--json").json[0]
    assert first["box"] == ([20, 0, 40, 20] if letterboxed else [20, 10, 40, 10])


def test_detect_takes_a_list_of_pictures(run):
    found = run("detect", *YOLO, "train.list", "--json").json
    listed = [Path(x).resolve() for x in Path("train.list").read_text().split()]
    assert [Path(x["image"]).resolve() for x in found[::4]] == listed


@pytest.mark.parametrize(("rotation", "size"), [(0, (64, 32)), (90, (32, 64))])
def test_detect_takes_a_video(run, rotation, size):
    with av.open("clip.mov", "w") as container:
        stream = container.add_stream("mpeg4", 10, width=64, height=32)
        stream.set_display_rotation(rotation)
        for frame in *(av.VideoFrame.from_image(Image.new("RGB", (64, 32))) for _ in "abc"), None:
            container.mux(stream.encode(frame))
    found = run("detect", *YOLO, "clip.mov", "--stretch", "--out", "seen", "--json").json
    assert [(x["frame"], x["time"]) for x in found[::4]] == [(0, 0), (1, 0.1), (2, 0.2)]
    assert found[0]["box"][:2] == [side / 4 for side in size]
    with av.open("seen/clip.mp4") as container:
        drawn = [frame.to_image() for frame in container.decode(video=0)]
    assert [x.size for x in drawn] == [size] * 3 and np.asarray(drawn[2]).max() > 128

    Path("clip.mov").write_bytes(Path("clip.mov").read_bytes()[:100])
    assert run("detect", *YOLO, "clip.mov").refuses("cannot read clip.mov as a video")


def test_captions_never_cover_each_other_or_leave_the_picture():
    layout = CaptionLayout((200, 100), 16)
    places = [layout.place((150, 5, 199, 40), 60) for _ in range(30)]
    placed = list(filter(None, places))
    assert placed[0] == (140, 0, 200, 16) and 12 <= len(placed) < 30
    assert all(min(x[:2]) >= 0 and x[2] <= 200 and x[3] <= 100 for x in placed)
    for a, b in itertools.combinations(placed, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_eval_scores_a_detector(run):
    for name in "abc":
        picture(f"shots/{name}.png", (8, 8))
    write("shots/a.txt", "1 .25 .25 .5 .25\n1 .75 .25 .5 .18\n0 .5 .5 .1 .1")
    found = run("eval", *YOLO, "--data", "shots", "--batch-size", 2, "--json").json
    assert (found["map50"], found["samples"], found["background"]) == (0.5, 3, 2)
    assert found["map"] == pytest.approx((5 + 5 * 51 / 101) / 10 / 2)
    assert [(x["label"], x["boxes"], x["ap50"]) for x in found["classes"]] == [
        ("0", 1, 0),
        ("1", 2, 1),
    ]
    shown = run("eval", *YOLO, "--data", "shots", "--batch-size", 2).out
    assert "mAP is 50.00%" in shown and "2 are background" in shown


def test_a_classifiers_cfg_stands_for_a_run(run):
    paths = Path("train.list").read_text().split()
    expected = probabilities("net.weights", paths)
    found = run("predict", *NET, *paths, "--names", "labels.txt", "--json").json
    assert [x["label"] for x in found] == [LABELS[x] for x in expected.argmax(1)]
    np.testing.assert_allclose([x["probability"] for x in found], expected.max(1), rtol=1e-4)
    truth = [LABELS.index(Path(x).parent.name) for x in paths]
    write("all.data", "train = train.list\nlabels = labels.txt")
    loss = run("eval", *NET, "--data", "all.data", "--json").json["loss"]
    assert loss == pytest.approx(-np.log(expected[range(len(paths)), truth]).mean(), rel=1e-3)
    assert run("export", *NET, "copy.weights").status == 0
    assert Path("copy.weights").read_bytes() == Path("net.weights").read_bytes()


def test_a_detector_is_exported_with_its_decoding(run):
    assert "candidates" in run("export", *YOLO, "yolo.onnx", "--json").json["output"]
    images = np.zeros((3, 3, 4, 4), np.float32)
    [found] = onnxruntime.InferenceSession("yolo.onnx").run(["candidates"], {"images": images})
    expected = [[x, y, 0.5, 0.25, 0, 1] for y in (0.25, 0.75) for x in (0.25, 0.75)]
    np.testing.assert_allclose(found, [expected] * 3, atol=1e-3)


def test_anchors_find_the_clusters():
    centres = np.array([[10, 20], [60, 30], [100, 200]])
    sizes = centres.repeat(50, 0) * np.random.default_rng(0).uniform(0.9, 1.1, (150, 2))
    np.testing.assert_allclose(_anchors.fit(sizes, 3), centres, rtol=0.04)


@pytest.mark.parametrize(
    ("old", "new", "anchors"),
    [
        ("", "", "20,40,  40,20,  40,40"),
        ("[net]", "[net]\nletter_box=1", "20,20,  40,10,  40,20"),
        (
            "[yolo]\nmask=1\nanchors=9,9, 2,1\nnum=2",
            "[region]\nanchors=1,1",
            "10,20,  20,10,  20,20",
        ),
    ],
)
def test_anchors_are_in_the_heads_units(run, old, new, anchors):
    write_cfg(".", DETECTOR.replace("=4", "=80").replace(old, new), "yolo.cfg")
    shown = run("anchors", "yolo.cfg", "--data", made_up_boxes.voc(), "--count", 3).out
    line, count = shown.removeprefix("anchors = ").splitlines()
    assert (sorted(line.split(",  ")), count) == (anchors.split(",  "), "num = 3")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("eval yolo.cfg --data set", ["--weights"]),
        ("eval yolo.cfg --weights yolo.weights --data data", ["no picture in data has"]),
        ("eval yolo.cfg --weights yolo.weights --data set --label x", ["not for a detector"]),
        ("eval net.cfg --weights net.weights --data data", ["--names"]),
        ("predict yolo.cfg --weights yolo.weights data", ["tilegrad detect"]),
        (["predict", FORMAT_1, "data", "--weights", "net.weights"], ["go with a .cfg"]),
        ("detect yolo.cfg yolo.weights", ["at least one picture"]),
        ("detect yolo.cfg data/red/0.png", ["--weights"]),
        ("anchors yolo.cfg --data set --count 4", ["only 3 different sizes"]),
        (["detect", FORMAT_1, "data"], ["tilegrad predict"]),
        ("detect yolo.cfg yolo.weights gone.mp4", ["gone.mp4 does not exist"]),
        ("anchors net.cfg --data set", ["no [yolo]"]),
    ],
)
def test_mistakes(run, arguments, words):
    made_up_boxes.darknet()
    assert run(*arguments.split() if isinstance(arguments, str) else arguments).refuses(*words)


def test_letterboxing_gives_darknets_input():
    expected = np.load(material("pretrained/dog.npz"))["input"][0]
    found = Frame(320, 320, True).fill(np.asarray(Image.open(material("photos/dog.jpg"))))
    assert np.abs(found - expected).mean() < 1e-3  # JPEG decoders round differently.


@pytest.mark.slow
def test_blood_cells_score_as_in_darknet_and_pycocotools(run):
    folder = material("../data/bccd")
    cfg, weights = folder / "yolo-fastest.cfg", folder / "yolo-fastest-trained.weights"
    scoring = "eval", cfg, "--weights", weights, "--device", "cpu", "--json", "--data"
    found = run(*scoring, folder / "bccd.data").json
    assert found["map50"] == pytest.approx(0.8679, abs=0.003)
    assert sum(x["boxes"] for x in found["classes"]) == 945
    from_xml = run(*scoring, folder / "Annotations").json
    assert from_xml["map50"] == pytest.approx(found["map50"], abs=1e-4)

    network, data = tg.darknet.load(cfg, weights), locate(folder / "bccd.data").held_out(3)
    detector = Detector(network, Placement.choose("cpu", "float32"), Frame.of(network))
    assert_matches_pycocotools(data, list(detector.find(data.paths, 0.005, 8)))
