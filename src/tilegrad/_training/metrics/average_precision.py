"""A detector's average precision (AP), by the rule of `darknet detector map` and by COCO's.

Both rank a class's detections by score, match them to true boxes, and measure the area under the
curve of precision over recall. They differ in the matching, and in where they read the curve.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad.darknet._detection import Detections
from tilegrad.data._boxes import geometry
from tilegrad.data._boxes.annotations import Annotations, Truth

LEAST_SCORE = 0.005
"""Darknet scores the detections above this."""
CONFIDENT = 0.25
"""The score above which detections count for `recall` and `precision`."""

_COCO_IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_COCO_MOST_DETECTIONS = 100
_FALSE, _TRUE, _IGNORED = 0, 1, 2


@dataclass(frozen=True)
class ClassPrecision:
    """`ap50` is by Darknet's rule. `coco_ap50`, and `ap` for IoU 0.5 to 0.95, are by COCO's.

    A figure is None where there is nothing to count.
    """

    label: str
    boxes: int
    ap50: float | None
    coco_ap50: float | None
    ap: float | None
    recall: float | None
    precision: float | None


@dataclass(frozen=True)
class DetectionScore:
    """Each class's figures, and in `curves` its best precision at or beyond each of `RECALLS`.

    In the means, a class without boxes is 0 for Darknet, and COCO leaves it out.
    """

    classes: Sequence[ClassPrecision]
    curves: Array

    @property
    def map50(self) -> float:
        return fmean(each.ap50 or 0 for each in self.classes)

    @property
    def coco_map50(self) -> float:
        return fmean(each.coco_ap50 for each in self.classes if each.coco_ap50 is not None)

    @property
    def map(self) -> float:
        return fmean(each.ap for each in self.classes if each.ap is not None)

    @property
    def figures(self) -> dict[str, Any]:
        means = {"map50": self.map50, "coco_map50": self.coco_map50, "map": self.map}
        return {**means, "classes": [asdict(each) for each in self.classes]}

    def table(self) -> Array:
        """A row for each class: its figures, with NaN for None, and then its curve."""
        figures = np.array([astuple(each)[1:] for each in self.classes], np.float64)
        return np.concatenate([figures, self.curves], 1)

    @staticmethod
    def from_table(labels: Sequence[str], table: Array) -> "DetectionScore":
        figures, curves = np.split(table, [-len(RECALLS)], 1)
        classes = [
            ClassPrecision(label, int(boxes), *(None if math.isnan(x) else x for x in rest))
            for label, (boxes, *rest) in zip(labels, figures.tolist(), strict=True)
        ]
        return DetectionScore(classes, curves)


class _Matches(NamedTuple):
    """The `outcomes` of detections with these `scores`, as [detections, IoU thresholds]."""

    scores: Array
    outcomes: Array


def _match_as_darknet(ious: Array, truth: Truth) -> Array:
    """Each detection's outcome. It claims the box it overlaps most, and the first claim wins."""
    outcomes = np.full((len(ious), 1), _FALSE, np.int8)
    outcomes[(ious[:, truth.ignored] > 0.5).any(1)] = _IGNORED
    ious = ious[:, ~truth.ignored]
    if (naming := np.flatnonzero((ious > 0.5).any(1))).size:
        _, firsts = np.unique(ious[naming].argmax(1), return_index=True)
        outcomes[naming] = _FALSE
        outcomes[naming[firsts]] = _TRUE
    return outcomes


def _match_as_coco(ious: Array, truth: Truth) -> Array:
    """Each detection takes the free box that it overlaps most, and an ignored one only if need be.

    Of equal overlaps the last wins, and a crowd stays free.
    """
    outcomes = np.full((len(ious), len(_COCO_IOUS)), _FALSE, np.int8)
    free = np.ones((len(_COCO_IOUS), len(truth.boxes)), bool)
    for row in np.flatnonzero((ious >= _COCO_IOUS[0]).any(1)):
        eligible = free & (ious[row] >= _COCO_IOUS[:, None])
        merit = np.where(eligible, np.where(truth.ignored, ious[row] - 1, ious[row]), -np.inf)
        levels = np.flatnonzero(eligible.any(1))
        taken = len(truth.boxes) - 1 - merit[levels, ::-1].argmax(1)
        outcomes[row, levels] = np.where(truth.ignored[taken], _IGNORED, _TRUE)
        free[levels, taken] = truth.crowd[taken]
    return outcomes


def _ranked(matches: Sequence[_Matches], thresholds: int) -> _Matches:
    if not matches:
        return _Matches(np.zeros(0), np.zeros((0, thresholds), np.int8))
    scores, outcomes = (np.concatenate(parts) for parts in zip(*matches, strict=True))
    order = np.argsort(-scores, kind="stable")
    return _Matches(scores[order], outcomes[order])


def _curve(outcomes: Array, boxes: int) -> tuple[Array, Array]:
    """After each ranked detection, the recall and the best precision at that recall or beyond."""
    found = np.cumsum(outcomes[outcomes != _IGNORED] == _TRUE)
    precision = found / np.arange(1, len(found) + 1)
    return found / boxes, np.maximum.accumulate(precision[::-1])[::-1]


def _at_recalls(outcomes: Array, boxes: int) -> Array:
    recall, precision = _curve(outcomes, boxes)
    return np.asarray(np.append(precision, 0)[np.searchsorted(recall, RECALLS)])


def _class_precision(label: str, boxes: int, darknet: _Matches, coco: _Matches) -> ClassPrecision:
    confident = darknet.outcomes[darknet.scores > CONFIDENT]
    right, said = int((confident == _TRUE).sum()), int((confident != _IGNORED).sum())
    share_right = right / said if said else None
    if not boxes:
        return ClassPrecision(label, 0, None, None, None, None, share_right)
    recall, precision = _curve(darknet.outcomes[:, 0], boxes)
    ap50 = float((np.diff(recall, prepend=0) * precision).sum())
    aps = [float(_at_recalls(outcomes, boxes).mean()) for outcomes in coco.outcomes.T]
    return ClassPrecision(label, boxes, ap50, aps[0], fmean(aps), right / boxes, share_right)


def score(data: Annotations, detections: Iterable[Detections]) -> DetectionScore:
    """The average precisions of `detections`, which has an entry for each of the pictures."""
    darknet: dict[int, list[_Matches]] = defaultdict(list)
    coco: dict[int, list[_Matches]] = defaultdict(list)
    for everything, found in zip(data.truths, detections, strict=True):
        for label in np.unique(found.labels).tolist():
            truth = Truth(*(field[everything.labels == label] for field in everything))
            boxes, scores = found.boxes[found.labels == label], found.scores[found.labels == label]
            ious = geometry.iou(boxes[:, None], truth.boxes)
            ious[:, truth.crowd] = geometry.share_inside(boxes[:, None], truth.boxes[truth.crowd])
            darknet[label].append(_Matches(scores, _match_as_darknet(ious, truth)))
            best = slice(_COCO_MOST_DETECTIONS)
            coco[label].append(_Matches(scores[best], _match_as_coco(ious[best], truth)))
    labels = np.concatenate([truth.labels[~truth.ignored] for truth in data.truths])
    counts = np.bincount(labels, minlength=len(data.classes)).tolist()
    classes, curves = [], []
    for number, (name, count) in enumerate(zip(data.classes, counts, strict=True)):
        ranked = _ranked(darknet[number], 1)
        classes.append(
            _class_precision(name, count, ranked, _ranked(coco[number], len(_COCO_IOUS)))
        )
        curves.append(_at_recalls(ranked.outcomes[:, 0], max(count, 1)))
    return DetectionScore(classes, np.array(curves))
