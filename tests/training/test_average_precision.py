"""Average precision, against cases worked out by hand and against pycocotools."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tilegrad._training.metrics.average_precision import score
from tilegrad.darknet._detection import Detections
from tilegrad.data._boxes.annotations import Annotations, Truth


def scored(truths, found, ignored=(), classes=("a",)):
    """One picture and one class. A box is given by its centre's x, and is 10 wide."""

    def boxes(centres):
        return np.array([[x, 0, 10, 1] for x in centres], float).reshape(-1, 4)

    marks = np.isin(truths, ignored)
    truth = Truth(boxes(truths), np.zeros(len(truths), int), marks, np.zeros(len(truths), bool))
    detections = Detections(
        boxes(found), np.zeros(len(found), int), 0.9 / (1 + np.arange(len(found)))
    )
    return score(Annotations([None], [truth], classes, ""), [detections])


def test_each_rise_in_recall_counts_with_the_best_precision_beyond_it():
    found = scored([0, 20, 40, 60], [0, 99, 99, 20, 40])
    assert found.map50 == pytest.approx((1 + 3 / 5 + 3 / 5) / 4)
    assert (found.classes[0].recall, found.classes[0].precision) == (1 / 4, 1 / 3)


def test_only_coco_gives_a_detection_a_second_choice():
    found = scored([0, 2], [0, 0.5])
    assert (found.map50, found.coco_map50) == (0.5, 1)


def test_a_detection_of_an_ignored_box_is_neither_right_nor_wrong():
    found = scored([0, 20], [20, 0], ignored=[20])
    assert (found.map50, found.map, found.classes[0].boxes) == (1, 1, 1)


def test_only_darknet_counts_a_class_without_boxes():
    found = scored([0], [0], classes=("a", "b"))
    assert (found.map50, found.map, found.classes[1].ap50) == (0.5, 1, None)


def test_no_detections_score_zero():
    found = scored([0], [])
    assert (found.map50, found.map, found.classes[0].precision) == (0, 0, None)


def by_pycocotools(data, detections):
    """Each class's AP at each IoU threshold, or -1 for a class without boxes."""

    def record(image, label, box):
        x, y, width, height = (100 * box).tolist()
        corner = {"bbox": [x - width / 2, y - height / 2, width, height], "area": width * height}
        return {"image_id": image, "category_id": int(label), **corner}

    objects = [
        record(image, label, box) | {"iscrowd": int(crowd)}
        for image, truth in enumerate(data.truths)
        for box, label, _, crowd in zip(*truth, strict=True)
    ]
    results = [
        record(image, label, box) | {"score": confidence}
        for image, found in enumerate(detections)
        for box, label, confidence in zip(*found, strict=True)
    ]
    truths = COCO()
    truths.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(len(data.truths))],
        "categories": [{"id": n} for n in range(len(data.classes))],
        "annotations": [each | {"id": n} for n, each in enumerate(objects, 1)],
    }
    truths.createIndex()
    evaluation = COCOeval(truths, truths.loadRes(results), "bbox")
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., 0, -1].mean(1).T


def assert_matches_pycocotools(data, detections):
    found, expected = score(data, detections), by_pycocotools(data, detections)
    ours = [[-1, -1] if x.ap is None else [x.coco_ap50, x.ap] for x in found.classes]
    np.testing.assert_allclose(ours, np.transpose([expected[:, 0], expected.mean(1)]), atol=1e-9)
    assert 0 < found.map == pytest.approx(expected[expected >= 0].mean())


@pytest.mark.parametrize("seed", range(3))
def test_cocos_rule_matches_pycocotools(seed):
    random, truths, detections = np.random.default_rng(seed), [], []
    for count, guesses in (9, 40), (0, 5), (3, 0), (14, 350), (6, 20):
        boxes, crowd = random.uniform(0.3, 0.6, (count + 1, 4)), random.random(count) < 0.2
        truths.append(Truth(boxes[:count], random.integers(0, 2, count), crowd, crowd))
        near = boxes[random.integers(0, count + 1, guesses)] + random.normal(0, 0.02, (guesses, 4))
        scores = np.sort(random.random(guesses).round(2))[::-1]
        detections.append(Detections(near, random.integers(0, 3, guesses), scores))
    assert_matches_pycocotools(Annotations([None] * 5, truths, ("a", "b", "c"), ""), detections)
