"""The deltas of a [yolo] layer.

Every slot learns that it holds no object, unless its box overlaps a truth well enough to be
ignored. Each truth is assigned, in the cell of its centre, to the anchor that suits its size best
and to any other above `iou_thresh`. A slot above `truth_thresh` first takes its best truth.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, sum_over, where
from tilegrad._graph.ops import apply
from tilegrad._trace.purity import Immutable
from tilegrad.darknet._cfg import LARGEST
from tilegrad.darknet._layers.heads import Yolo
from tilegrad.darknet._losses import overlaps
from tilegrad.darknet._losses.slots import (
    Assignment,
    BoxCoder,
    Slots,
    Truths,
    anchor_boxes,
    arange,
    focal_weight,
    lookup,
)

STEEPEST_SIDE = 100
"""Without `max_delta`, this bounds an IoU loss's gradient for a box's width and height.

CIoU's grows with the box's area, so that one box that has become too large can wreck the weights.
"""
_SURE_OF_A_CLASS = 0.25


class _Match(NamedTuple):
    """Each slot's best IoU, that truth's class, and whether the IoU is above `truth_thresh`."""

    overlap: Node
    label: Node
    is_taken: Node


def _class_weights(head: Yolo, most: float) -> tuple[float, ...]:
    counts = head.section.numbers("counters_per_class")
    if counts and (len(counts) != head.classes or min(counts) < 0):
        problem = f"must hold a count for each of the {head.classes} classes"
        raise head.section.error(problem, "counters_per_class")
    return tuple(min(most, max(1, *counts) / max(1, count)) for count in counts)


@dataclass(frozen=True, kw_only=True)
class YoloLoss(Immutable):
    """The fields are the cfg's keys. `class_weights` follow from `counters_per_class`."""

    anchors: tuple[tuple[float, float], ...]
    mask: tuple[int, ...]
    ignore_thresh: float
    truth_thresh: float
    iou_thresh: float
    iou_thresh_kind: str
    iou_loss: str
    iou_normalizer: float
    obj_normalizer: float
    cls_normalizer: float
    delta_normalizer: float
    max_delta: float | None
    label_smooth_eps: float
    class_weights: tuple[float, ...]
    focal_loss: bool
    objectness_smooth: bool

    @staticmethod
    def of(head: Yolo) -> "YoloLoss":
        section = head.section
        max_delta = section.number("max_delta", LARGEST)
        return YoloLoss(
            anchors=head.all_anchors,
            mask=head.mask,
            ignore_thresh=section.number("ignore_thresh", 0.5),
            truth_thresh=section.number("truth_thresh", 1),
            iou_thresh=section.number("iou_thresh", 1),
            iou_thresh_kind=section.choice("iou_thresh_kind", "iou", overlaps.KINDS),
            iou_loss=section.choice("iou_loss", "mse", ("mse", *overlaps.KINDS)),
            iou_normalizer=section.number("iou_normalizer", 0.75),
            obj_normalizer=section.number("obj_normalizer", 1),
            cls_normalizer=section.number("cls_normalizer", 1),
            delta_normalizer=section.number("delta_normalizer", 1),
            max_delta=max_delta if "max_delta" in section.entries else None,
            label_smooth_eps=section.number("label_smooth_eps", 0, most=1),
            class_weights=_class_weights(head, max_delta),
            focal_loss=section.flag("focal_loss"),
            objectness_smooth=section.flag("objectness_smooth"),
        )

    def _weight(self, label: Node) -> Node:
        return lookup(self.class_weights or (1,), label)

    def _is_chosen(self, coder: BoxCoder, truths: Truths) -> Node:
        """Whether each truth is assigned to each of the head's anchors."""
        across, down = coder.unit
        every = anchor_boxes([(width * across, height * down) for width, height in self.anchors])
        best = ops.reduce("argmax", overlaps.size_iou(every, truths.boxes), [2])
        is_chosen = apply("eq", best, lookup(self.mask, arange(len(self.mask), 2)))
        if self.iou_thresh < 1:
            own = anchor_boxes(coder.anchors)
            is_chosen |= (
                overlaps.size_iou(own, truths.boxes, self.iou_thresh_kind) > self.iou_thresh
            )
        return is_chosen & truths.is_present

    def _box_deltas(self, slots: Slots, truths: Truths) -> list[Node]:
        weight = self._weight(truths.label) * self.iou_normalizer
        if self.iou_loss == "mse":
            return [x * (2 - truths.boxes.area) * weight for x in slots.code_errors(truths.boxes)]
        slopes = overlaps.iou_gradient(slots.boxes, truths.boxes, self.iou_loss)
        if not slots.coder.is_activated:
            slopes[2:] = (x * growth for x, growth in zip(slopes[2:], slots.growths, strict=True))
        slopes = [where(apply("abs", x) < math.inf, x, 0) for x in slopes]
        if self.max_delta is not None:
            return [ops.clamped(x * weight, -self.max_delta, self.max_delta) for x in slopes]
        slopes[2:] = (ops.clamped(x, -STEEPEST_SIDE, STEEPEST_SIDE) for x in slopes[2:])
        return [x * weight for x in slopes]

    def _first_class_deltas(self, scores: Node, label: Node) -> Node:
        is_true = apply("eq", arange(scores.shape[3], 3, DType.float32), label)
        if self.focal_loss:
            true_score = sum_over(where(is_true, scores, 0), [3])
            return (cast(is_true, DType.float32) - scores) * focal_weight(true_score)
        weight = self._weight(label) * (self.cls_normalizer if self.class_weights else 1)
        floor = self.label_smooth_eps / 2
        return where(is_true, (1 - floor - scores) * weight, floor - scores)

    def _class_deltas(
        self, scores: Node, truths: Truths, assignment: Assignment, match: _Match
    ) -> Node:
        """A slot's first truth sets all classes, and each later one rewrites only its own."""
        classes = arange(scores.shape[3], 3, DType.float32)
        first, is_assigned = assignment.first(truths.label), assignment.is_assigned
        counts = assignment.class_counts(truths.label, scores.shape[3])
        later = counts - cast(apply("eq", classes, first), DType.float32)
        if self.truth_thresh < 1:
            first = where(match.is_taken, match.label, first)
            later = where(match.is_taken, counts, later)
            is_assigned |= match.is_taken
        deltas = self._first_class_deltas(scores, first)
        if self.truth_thresh < 1 and self.objectness_smooth:
            smooth = (match.overlap * match.overlap - scores) * self._weight(classes)
            deltas = where(match.is_taken & apply("eq", classes, first), smooth, deltas)
        rewritten = (1 - self.label_smooth_eps / 2 - scores) * self._weight(classes)
        return where(is_assigned, where(later > 0, rewritten, deltas), 0)

    def _objectness_deltas(
        self, slots: Slots, scores: Node, truths: Truths, assignment: Assignment, match: _Match
    ) -> Node:
        found, overlap, is_smooth = slots.objectness, match.overlap, self.objectness_smooth
        has_class = ops.reduce("max", scores, [3]) > _SURE_OF_A_CLASS
        is_ignored = has_class & (overlap > self.ignore_thresh)
        deltas = where(is_ignored, overlap - found if is_smooth else 0, -found)
        if self.truth_thresh < 1:
            deltas = where(match.is_taken, (overlap * overlap if is_smooth else 1) - found, deltas)
        if is_smooth:
            is_written = assignment.is_assigned & apply("eq", deltas, 0)
            label = assignment.first(truths.label)
        else:
            is_written, label = assignment.is_assigned, assignment.last(truths.label)
        return where(is_written, (1 - found) * self._weight(label), deltas) * self.obj_normalizer

    def deltas(self, coder: BoxCoder, raw: Node, table: Node) -> Node:
        slots, truths = coder.slots(raw), Truths.of(table)
        at_truths, scores = slots.at(truths), coder.activated(slots.class_values)
        assignment = Assignment(slots, at_truths, self._is_chosen(coder, truths))
        overlap, best = truths.best_for(slots.boxes)
        match = _Match(overlap, best.label, overlap > self.truth_thresh)

        classes = self._class_deltas(scores, truths, assignment, match)
        objectness = self._objectness_deltas(slots, scores, truths, assignment, match)
        sums = map(assignment.total, self._box_deltas(at_truths, truths))
        box = [where(assignment.is_assigned, each, 0) for each in sums]
        if self.truth_thresh < 1:
            taken = self._box_deltas(slots, best)
            box = [a + where(match.is_taken, b, 0) for a, b in zip(box, taken, strict=True)]
        if self.iou_thresh < 1:
            positive = sum_over(cast(classes > 0, DType.float32), [3])
            divisor = where(apply("ne", objectness, 0) & (positive > 0), positive, 1)
            box = [each / divisor for each in box]
        return coder.as_raw([*box, objectness, classes]) * self.delta_normalizer
