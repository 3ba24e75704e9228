"""The detection layers' deltas, against Darknet's own and against its rules applied in order."""

import numpy as np
import pytest

import tilegrad as tg
from tests.darknet import deltas_in_order
from tests.darknet.files import layers_cfg, material
from tilegrad.darknet import _losses
from tilegrad.darknet._files import describe

ANCHORS = np.array([[0.4, 0.4], [0.9, 0.8], [1.5, 1.8], [3, 2.5]])
ROWS, COLUMNS, CLASSES = 3, 4, 3
SLOW = pytest.mark.slow


def deltas(cfg, raw, truths, device, is_early=False):
    [head] = describe(cfg).heads
    loss = _losses.loss_of(head)
    step = tg.compile(lambda x, y, early: _losses.deltas(head, loss, x, y, raw.shape[2:], early))
    return step(*(tg.tensor(x, device=device) for x in (raw, truths, is_early))).numpy()


def case(folder, kind, keys, anchors, count):
    """A cfg, its input, and lists of no truth, of five, and of `count` that crowd two cells."""
    random = np.random.default_rng(len(str(keys)))
    written = {"anchors": ANCHORS.ravel(), "num": len(ANCHORS), "classes": CLASSES, **keys}
    lines = [f"{key}={','.join(map(str, np.ravel(x)))}" for key, x in written.items()]
    shape = anchors * (5 + CLASSES), ROWS, COLUMNS
    raw = random.normal(size=(3, *shape)).astype(np.float32)
    truths = random.uniform((0, 0, 0.1, 0.1, 0), (1, 1, 0.7, 0.7, CLASSES), (3, count, 5))
    truths[2, :, :2] = random.uniform((0.3, 0.4), (0.7, 0.6), (count, 2))
    truths[..., 4] //= 1
    truths[0] = truths[1, 5:] = 0
    raw = deltas_in_order.sigmoid(raw) if "new_coords" in keys else raw
    return layers_cfg(folder, " ".join([kind, *lines]), shape), raw, truths.astype(np.float32)


def assert_follows(found, raw, truths, rules):
    for own, image, rows in zip(found, raw, truths, strict=True):
        slots = image.reshape(-1, 5 + CLASSES, ROWS, COLUMNS)
        expected = rules(slots, rows[rows[:, 2] > 0].astype(float))
        np.testing.assert_allclose(own.reshape(slots.shape), expected, rtol=2e-4, atol=2e-5)


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("name", ["mse", "giou", "ciou", "new_coords", "several_anchors"])
def test_a_yolo_layer_gives_darknets_deltas(name, device):
    given = np.load(material(f"deltas/{name}.npz"))
    found = deltas(material(f"deltas/{name}.cfg"), given["input"], given["boxes"], device)
    np.testing.assert_allclose(found, given["delta"], rtol=1e-4, atol=2e-6)


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"iou_loss": "ciou", "iou_thresh": 0.2, "scale_x_y": 1.1, "ignore_thresh": 0.3}, 9),
        *(
            pytest.param(keys, count, marks=pytest.mark.exhaustive if count < 40 else SLOW)
            for keys, count in [
                ({"truth_thresh": 0.4, "counters_per_class": (9, 3, 1), "cls_normalizer": 0.7}, 40),
                ({"iou_loss": "iou", "focal_loss": 1, "delta_normalizer": 2}, 9),
                ({"iou_loss": "diou", "label_smooth_eps": 0.2, "obj_normalizer": 0.4}, 9),
                ({"iou_loss": "giou", "iou_thresh": 0.3, "iou_thresh_kind": "giou"}, 9),
                (
                    {"new_coords": 1, "scale_x_y": 2, "iou_thresh": 0.3, "iou_thresh_kind": "ciou"},
                    9,
                ),
                (
                    {"objectness_smooth": 1, "truth_thresh": 0.4, "ignore_thresh": 0.2}
                    | {"iou_loss": "ciou", "max_delta": 2, "counters_per_class": (1, 9, 6)},
                    9,
                ),
            ]
        ),
    ],
    ids=str,
)
def test_yolo(keys, count, device, tmp_path):
    cfg, raw, truths = case(tmp_path, "[yolo] mask=1,2", keys, 2, count)
    shares = ANCHORS / (COLUMNS, ROWS)
    found = deltas(cfg, raw, truths, device)
    assert_follows(found, raw, truths, lambda *x: deltas_in_order.yolo(*x, shares, (1, 2), keys))


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize(
    ("keys", "is_early"),
    [
        pytest.param(
            {"softmax": 1, "bias_match": 1, "rescore": 1, "object_scale": 5, "thresh": 0.3},
            True,
            marks=SLOW,
        ),
        *(
            pytest.param(keys, False, marks=pytest.mark.exhaustive)
            for keys in [
                {"coord_scale": 2, "class_scale": 3, "noobject_scale": 0.5, "classfix": -1},
                {"softmax": 1, "classfix": 2, "focal_loss": 1, "thresh": 0.3},
            ]
        ),
    ],
    ids=str,
)
def test_region(keys, is_early, device, tmp_path):
    cfg, raw, truths = case(tmp_path, "[region]", keys, len(ANCHORS), 9)
    shares = ANCHORS / (COLUMNS, ROWS)
    found = deltas(cfg, raw, truths, device, is_early)
    assert_follows(
        found, raw, truths, lambda *x: deltas_in_order.region(*x, shares, is_early, keys)
    )


@pytest.mark.parametrize(("kind", "channels"), [("mse", 16), ("ciou", 8)])
def test_the_reported_loss_leaves_out_an_iou_losses_boxes(kind, channels, tmp_path):
    cfg, raw, _ = case(tmp_path, "[yolo] mask=1,2", {"iou_loss": kind}, 2, 9)
    [head] = describe(cfg).heads
    found = _losses.reported(head, _losses.loss_of(head), tg.full(raw.shape, 2.0))
    assert found.item() == 4 * 3 * channels * ROWS * COLUMNS


@SLOW
def test_a_box_that_has_run_away_gets_a_bounded_delta(tmp_path):
    cfg, raw, truths = case(tmp_path, "[yolo] mask=1,2", {"iou_loss": "ciou"}, 2, 9)
    raw[1, 2::8], raw[2, 2::8], raw[:, 3::8] = 12, 1000, 10
    found = np.abs(deltas(cfg, raw, truths, "cpu"))
    assert 0.75 * 100 <= found.max() <= 0.75 * 100 * truths.shape[1]
