"""How boxes overlap, and Darknet's gradients of that.

Those differ from the papers' and from autograd's: the sides' gradients are twice the true ones, and
the terms for the centres' distance and for the aspect ratio leave out factors.
"""

import math
from typing import NamedTuple

from tilegrad._graph.node import Node, where
from tilegrad._graph.ops import apply
from tilegrad._tensor.operations.special import atan

KINDS = "iou", "giou", "diou", "ciou"


class Span(NamedTuple):
    """Boxes along one axis."""

    centre: Node
    side: Node

    @property
    def low(self) -> Node:
        return self.centre - self.side * 0.5

    @property
    def high(self) -> Node:
        return self.centre + self.side * 0.5

    def shared(self, other: "Span") -> Node:
        """The length in both. It is negative if there is a gap."""
        return apply("minimum", self.high, other.high) - apply("maximum", self.low, other.low)

    def enclosing(self, other: "Span") -> Node:
        return apply("maximum", self.high, other.high) - apply("minimum", self.low, other.low)


class Boxes(NamedTuple):
    x: Span
    y: Span

    @property
    def area(self) -> Node:
        return self.x.side * self.y.side


def iou(first: Boxes, second: Boxes) -> Node:
    width, height = first.x.shared(second.x), first.y.shared(second.y)
    shared = width * height
    return where((width > 0) & (height > 0), shared / (first.area + second.area - shared), 0)


def _aspect_terms(first: Boxes, second: Boxes, overlap: Node) -> tuple[Node, Node, Node]:
    """CIoU's angle from the first box's diagonal to the second's, its penalty, and the weight."""
    angle = atan(second.x.side / second.y.side) - atan(first.x.side / first.y.side)
    penalty = angle * angle * (4 / math.pi**2)
    return angle, penalty, penalty / (1 - overlap + penalty + 1e-6)


def size_iou(first: Boxes, second: Boxes, kind: str = "iou") -> Node:
    """The IoU of this `kind` between boxes on one centre. DIoU is then plain IoU."""
    pairs = [(a.side, b.side) for a, b in zip(first, second, strict=True)]
    shared = apply("minimum", *pairs[0]) * apply("minimum", *pairs[1])
    union = first.area + second.area - shared
    overlap = shared / union
    if kind == "giou":
        enclosing = apply("maximum", *pairs[0]) * apply("maximum", *pairs[1])
        return overlap - (enclosing - union) / enclosing
    if kind == "ciou":
        _, penalty, weight = _aspect_terms(first, second, overlap)
        return overlap - weight * penalty
    return overlap


def iou_gradient(found: Boxes, truth: Boxes, kind: str) -> list[Node]:
    """The IoU's gradients for the centre x, centre y, width and height of the boxes `found`."""
    axes = list(zip(found, truth, strict=True))
    inner, outer = [a.shared(b) for a, b in axes], [a.enclosing(b) for a, b in axes]
    shared, enclosing = inner[0] * inner[1], outer[0] * outer[1]
    union = found.area + truth.area - shared
    counts = union > 0 if kind == "iou" else (union > 0) & (inner[0] > 0) & (inner[1] > 0)
    offsets = [b.centre - a.centre for a, b in axes]
    distance = offsets[0] * offsets[0] + offsets[1] * offsets[1]
    diagonal = outer[0] * outer[0] + outer[1] * outer[1]

    def outwards(across: int, is_inside: Node, is_outside: Node) -> Node:
        """The gradient for an edge that moves away from the centre."""
        d_shared = where(is_inside, inner[across], 0)
        d_union = found[across].side - d_shared
        slope = where(counts, (union * d_shared - shared * d_union) / (union * union), 0)
        if kind != "giou":
            return slope
        d_enclosing = where(is_outside, outer[across], 0)
        return slope + (enclosing * d_union - union * d_enclosing) / (enclosing * enclosing)

    centres, sides = [], []
    for axis, (own, true) in enumerate(axes):
        juts_low, juts_high = own.low < true.low, own.high > true.high
        low = outwards(1 - axis, own.low > true.low, juts_low)
        high = outwards(1 - axis, own.high < true.high, juts_high)
        centre, side = high - low, high + low
        if kind in ("diou", "ciou"):
            pull = outer[axis] * distance / (diagonal * diagonal)
            pull_low, pull_high = where(juts_low, pull, 0), where(juts_high, pull, 0)
            centre += 2 * (offsets[axis] / diagonal - pull_high + pull_low)
            side += pull_high + pull_low
        centres.append(centre)
        sides.append(side)
    if kind == "ciou":
        angle, _, weight = _aspect_terms(found, truth, shared / union)
        turn = angle * weight * (8 / math.pi**2)
        sides = [sides[0] + turn * found.y.side, sides[1] - turn * found.x.side]
    return [*centres, *sides]
