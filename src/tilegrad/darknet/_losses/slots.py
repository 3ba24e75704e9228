"""A head's slots, one for each cell and anchor, and the truths that are assigned to them.

Values for every slot are [batch, cells, anchors, channels]. Values for the slots in each truth's
cell are [batch, truths, anchors, channels]. An axis that a value does not vary along has size 1.

Darknet assigns one truth after another. Here the few truths that share a slot are first combined
with each other, and then each slot gathers its result. So nothing is scattered, and nothing
has the size of slots times truths times classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, reshape, sum_over, where
from tilegrad._graph.ops import apply
from tilegrad.darknet._layers.heads import LARGEST_EXPONENT, Head
from tilegrad.darknet._losses.overlaps import Boxes, Span, iou


def channel(values: Node, number: int) -> Node:
    return ops.narrow(values, 3, number, 1)


def arange(count: int, axis: int, dtype: DType = DType.int32) -> Node:
    """0, 1, 2 and so on, along one of the four axes."""
    return ops.iota([count if each == axis else 1 for each in range(4)], axis, dtype)


def lookup(table: Sequence[float], index: Node) -> Node:
    found = constant(table[0], index.shape)
    for number, value in enumerate(table[1:], 1):
        found = where(index >= number, value, found)
    return found


def gather(values: Node, places: Node) -> Node:
    """`values[b, places[b, n, a], a]`, where either may lack the axis of anchors."""
    batch, count, anchors, channels = values.shape
    rows = (arange(batch, 0) * count + places) * anchors + arange(anchors, 2)
    return ops.take(
        reshape(values, (batch * count * anchors, channels)), reshape(rows, rows.shape[:3])
    )


def anchor_boxes(sizes: Sequence[tuple[float, float]]) -> Boxes:
    number = arange(len(sizes), 2)
    return Boxes(*(Span(constant(0), lookup(x, number)) for x in zip(*sizes, strict=True)))


def focal_weight(true_score: Node) -> Node:
    """The factor that `focal_loss` puts on all of a slot's class deltas."""
    logarithm = apply("log", apply("maximum", true_score, 1e-15))
    return (1 - true_score) * (1 - true_score - 2 * true_score * logarithm) * 0.5


class Truths(NamedTuple):
    """`values` has the channels centre x, centre y, width, height and class."""

    values: Node

    @staticmethod
    def of(table: Node) -> "Truths":
        return Truths(reshape(cast(table, DType.float32), (*table.shape[:2], 1, 5)))

    @property
    def boxes(self) -> Boxes:
        return Boxes(*(Span(channel(self.values, n), channel(self.values, n + 2)) for n in (0, 1)))

    @property
    def label(self) -> Node:
        return channel(self.values, 4)

    @property
    def is_present(self) -> Node:
        return channel(self.values, 2) > 0

    def best_for(self, found: Boxes) -> tuple[Node, "Truths"]:
        """For each slot's box, its best IoU with any truth, and that truth."""
        batch, count, _, _ = self.values.shape
        columns = (reshape(channel(self.values, n), (batch, 1, 1, count)) for n in range(4))
        x, y, width, height = columns
        ious = iou(found, Boxes(Span(x, width), Span(y, height)))
        best = gather(self.values, ops.reduce("argmax", ious, [3]))
        return ops.reduce("max", ious, [3]), Truths(best)


@dataclass(frozen=True)
class BoxCoder:
    """Decodes a head's channels as boxes. Pairs are width first, and anchors are shares."""

    grid: tuple[int, int]
    unit: tuple[float, float]
    anchors: tuple[tuple[float, float], ...]
    stretch: float
    is_activated: bool

    @staticmethod
    def of(head: Head, grid: Sequence[int], image: Sequence[int]) -> "BoxCoder":
        """`grid` and `image` are height first."""
        across, down = head.anchor_unit(grid, image)
        unit = across / image[1], down / image[0]
        anchors = tuple((width * unit[0], height * unit[1]) for width, height in head.anchors)
        return BoxCoder((grid[1], grid[0]), unit, anchors, head.stretch, head.is_activated)

    def activated(self, x: Node) -> Node:
        return x if self.is_activated else apply("sigmoid", x)

    def slots(self, raw: Node) -> "Slots":
        """All slots of `raw`, which is [batch, channels, rows, columns]."""
        (columns, rows), anchors = self.grid, len(self.anchors)
        shape = raw.shape[0], rows * columns, anchors, raw.shape[1] // anchors
        values = reshape(ops.permute(cast(raw, DType.float32), (0, 2, 3, 1)), shape)
        places = (reshape(ops.iota((rows, columns), axis), (1, shape[1], 1, 1)) for axis in (1, 0))
        return Slots(self, values, *places)

    def as_raw(self, parts: Sequence[Node]) -> Node:
        """The inverse of `slots`, for values in parts along the channels."""
        joined, (columns, rows) = ops.concat(parts, 3), self.grid
        shape = joined.shape[0], rows, columns, joined.shape[2] * joined.shape[3]
        return ops.permute(reshape(joined, shape), (0, 3, 1, 2))


class Slots(NamedTuple):
    """The raw `values` of some slots, and where in the grid they are."""

    coder: BoxCoder
    values: Node
    column: Node
    row: Node

    @property
    def cell(self) -> Node:
        return self.row * self.coder.grid[0] + self.column

    @property
    def objectness(self) -> Node:
        return self.coder.activated(channel(self.values, 4))

    @property
    def class_values(self) -> Node:
        return ops.narrow(self.values, 3, 5, self.values.shape[3] - 5)

    @property
    def codes(self) -> list[Node]:
        """The centre's offsets in its cell, and the two values that give the size."""
        stretch = self.coder.stretch
        x, y, width, height = (channel(self.values, number) for number in range(4))
        offsets = (self.coder.activated(each) * stretch - (stretch - 1) / 2 for each in (x, y))
        return [*offsets, width, height]

    @property
    def growths(self) -> list[Node]:
        """The width and height over the anchor's."""
        if self.coder.is_activated:
            return [4 * code * code for code in self.codes[2:]]
        return [apply("exp", apply("minimum", code, LARGEST_EXPONENT)) for code in self.codes[2:]]

    @property
    def boxes(self) -> Boxes:
        (x, y, _, _), (wider, taller) = self.codes, self.growths
        anchor, (columns, rows) = anchor_boxes(self.coder.anchors), self.coder.grid
        return Boxes(
            Span((x + self.column) / columns, wider * anchor.x.side),
            Span((y + self.row) / rows, taller * anchor.y.side),
        )

    def code_errors(self, truth: Boxes) -> list[Node]:
        """What must be added to the `codes` for them to give these boxes."""
        anchor, (columns, rows) = anchor_boxes(self.coder.anchors), self.coder.grid
        growths = truth.x.side / anchor.x.side, truth.y.side / anchor.y.side
        is_squared = self.coder.is_activated
        targets = (
            truth.x.centre * columns - self.column,
            truth.y.centre * rows - self.row,
            *(apply("sqrt", x * 0.25) if is_squared else apply("log", x) for x in growths),
        )
        return [target - code for target, code in zip(targets, self.codes, strict=True)]

    def at(self, truths: Truths) -> "Slots":
        """Of all slots, those in the cell of each truth's centre."""
        column, row = (
            apply("minimum", cast(span.centre * cells, DType.int32), cells - 1)
            for span, cells in zip(truths.boxes, self.coder.grid, strict=True)
        )
        placed = self._replace(column=column, row=row)
        return placed._replace(values=gather(self.values, placed.cell))


def _last_axis(values: Node) -> Node:
    """From one channel for each truth and anchor, to the truths as each anchor's channels."""
    return ops.permute(values, (0, 3, 2, 1))


class Assignment:
    """Takes values for each truth and anchor to the slots that the truths are assigned to.

    The results mean nothing for a slot without `is_assigned`.
    """

    def __init__(self, everywhere: Slots, at_truths: Slots, is_chosen: Node) -> None:
        cells, count = where(is_chosen, at_truths.cell, -1), is_chosen.shape[1]
        self._shares_slot = apply("eq", cells, _last_axis(cells))
        self._is_earlier = arange(count, 3) < arange(count, 1)
        hits = where(apply("eq", everywhere.cell, _last_axis(cells)), arange(count, 3), -1)
        last = ops.reduce("max", hits, [3])
        self.is_assigned, self._last = last >= 0, apply("maximum", last, 0)

    def last(self, values: Node) -> Node:
        return gather(values, self._last)

    def total(self, values: Node) -> Node:
        """The sum over a slot's truths, of one channel."""
        return self.last(sum_over(where(self._shares_slot, _last_axis(values), 0), [3]))

    def first(self, values: Node) -> Node:
        earlier = sum_over(cast(self._shares_slot & self._is_earlier, DType.float32), [3])
        return self.total(where(earlier > 0, 0, values))

    def class_counts(self, labels: Node, classes: int) -> Node:
        """For each class, how many of a slot's truths have it."""
        batch, count, anchors, _ = self._shares_slot.shape
        theirs = where(self._shares_slot, _last_axis(labels), -1)
        theirs = reshape(theirs, (batch, count, anchors, 1, count))
        has_class = apply("eq", theirs, ops.iota((classes, 1), 0, DType.float32))
        counts = sum_over(cast(has_class, DType.float32), [4])
        return where(self.is_assigned, self.last(reshape(counts, counts.shape[:4])), 0)
