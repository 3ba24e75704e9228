"""The deltas of a [region] layer.

Each truth is assigned to one slot in the cell of its centre, and the last truth on a slot wins.
Unlike those of [yolo], the deltas of the centre and of objectness go through their sigmoids' slope.
"""

from dataclasses import dataclass

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, sum_over, where
from tilegrad._graph.ops import apply
from tilegrad._trace.purity import Immutable
from tilegrad.darknet._layers.heads import Region
from tilegrad.darknet._losses.overlaps import iou, size_iou
from tilegrad.darknet._losses.slots import (
    Assignment,
    BoxCoder,
    Slots,
    Truths,
    anchor_boxes,
    arange,
    focal_weight,
)

EARLY_IMAGES = 12_800
"""Until so many have been seen, every slot's box is pulled towards its anchor."""
_EARLY_PULL, _ANCHOR_CODES = 0.01, (0.5, 0.5, 0, 0)


@dataclass(frozen=True, kw_only=True)
class RegionLoss(Immutable):
    """The fields are the cfg's keys."""

    thresh: float
    coord_scale: float
    object_scale: float
    noobject_scale: float
    class_scale: float
    classfix: int
    bias_match: bool
    rescore: bool
    softmax: bool
    focal_loss: bool

    @staticmethod
    def of(head: Region) -> "RegionLoss":
        section = head.section
        return RegionLoss(
            thresh=section.number("thresh", 0.5),
            coord_scale=section.number("coord_scale", 1),
            object_scale=section.number("object_scale", 1),
            noobject_scale=section.number("noobject_scale", 1),
            class_scale=section.number("class_scale", 1),
            classfix=section.integer("classfix", 0, -1, 2),
            bias_match=section.flag("bias_match"),
            rescore=section.flag("rescore"),
            softmax=head.has_softmax,
            focal_loss=section.flag("focal_loss"),
        )

    def _is_chosen(self, at_truths: Slots, truths: Truths) -> Node:
        anchors = at_truths.coder.anchors
        sizes = anchor_boxes(anchors) if self.bias_match else at_truths.boxes
        best = ops.reduce("argmax", size_iou(sizes, truths.boxes), [2])
        return apply("eq", best, arange(len(anchors), 2)) & truths.is_present

    def _class_deltas(self, slots: Slots, label: Node) -> Node:
        values = slots.class_values
        scores = ops.softmax(values, 3) if self.softmax else apply("sigmoid", values)
        is_true = apply("eq", arange(scores.shape[3], 3, DType.float32), label)
        deltas = (cast(is_true, DType.float32) - scores) * self.class_scale
        if self.focal_loss:
            return deltas * focal_weight(sum_over(where(is_true, scores, 0), [3]))
        return deltas

    def deltas(self, coder: BoxCoder, raw: Node, table: Node, is_early: Node) -> Node:
        slots, truths = coder.slots(raw), Truths.of(table)
        at_truths, found = slots.at(truths), slots.objectness
        assignment = Assignment(slots, at_truths, self._is_chosen(at_truths, truths))
        is_assigned, truth = assignment.is_assigned, Truths(assignment.last(truths.values))
        overlap, best = truths.best_for(slots.boxes)

        box = [
            where(
                is_assigned,
                error * self.coord_scale,
                where(is_early, (own - code) * _EARLY_PULL, 0),
            )
            for error, code, own in zip(
                slots.code_errors(truth.boxes), slots.codes, _ANCHOR_CODES, strict=True
            )
        ]
        box[:2] = (x * code * (1 - code) for x, code in zip(box[:2], slots.codes[:2], strict=True))

        is_ignored = overlap > self.thresh
        empty = overlap - found if self.classfix < 0 else where(is_ignored, 0, -found)
        taken = (iou(slots.boxes, truth.boxes) if self.rescore else 1) - found
        objectness = where(is_assigned, taken * self.object_scale, empty * self.noobject_scale)

        others: Node | float = 0
        if self.classfix > 0:
            fixed = self._class_deltas(slots, best.label) * (found if self.classfix == 2 else 1)
            others = where(is_ignored, fixed, 0)
        classes = where(is_assigned, self._class_deltas(slots, truth.label), others)
        return coder.as_raw([*box, objectness * found * (1 - found), classes])
