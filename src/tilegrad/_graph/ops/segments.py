"""Ragged batches: sequences of different lengths, as segments of the rows of one tensor.

The number of rows is fixed when a program is compiled, and the lengths are known only when it
runs. Rows outside every segment are filler: they hold ordinary numbers that mean nothing, and their
gradient is zero. So whatever treats each row alike needs no change to work on segments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.composite import Composite, MaxBackward
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import (
    Constant,
    Gradients,
    Node,
    Op,
    cast,
    constant,
    reshape,
    sum_over,
    where,
)
from tilegrad._graph.ops.elementwise import RELU, apply
from tilegrad._graph.ops.gather import take
from tilegrad._graph.ops.movement import iota, narrow, pad

_BLOCK = 64


@dataclass(frozen=True)
class Segments:
    """`starts` and `lengths` are int32 vectors. Segments stand in order, and do not overlap.

    `steps` bounds the sum of the lengths, with an empty segment counted as one. Operations that
    have no use for it leave it at zero.
    """

    starts: Node
    lengths: Node
    steps: int = 0

    @staticmethod
    def equal(count: int, length: int) -> "Segments":
        starts = iota((count,), 0) * length
        return Segments(starts, constant(length, (count,), DType.int32), count * length)

    @property
    def count(self) -> int:
        return self.starts.size

    @property
    def are_equal(self) -> bool:
        """Whether they come from a padded tensor, and so leave no filler."""
        return isinstance(self.lengths.op, Constant)

    def locate(self, rows: int) -> tuple[Node, Node, Node]:
        """For each row: its segment, its position in that, and whether it lies inside it.

        A filler row belongs to the last segment that starts before it.
        """
        row, segment = iota((rows,), 0), constant(0, (rows,), DType.int32)
        for bit in reversed(range((self.count - 1).bit_length())):
            later = apply("minimum", segment + (1 << bit), self.count - 1)
            segment = where(take(self.starts, later) <= row, later, segment)
        step = row - take(self.starts, segment)
        return segment, step, (step >= 0) & (step < take(self.lengths, segment))


def by_row(vector: Node, rank: int) -> Node:
    """A vector, shaped to broadcast along axis 0."""
    return reshape(vector, (vector.size,) + (1,) * (rank - 1))


def _exclusive_cumsum(x: Node) -> Node:
    """For each element of an int32 vector, the sum of all earlier ones."""
    blocks, width = -(-x.size // _BLOCK), min(x.size, _BLOCK)
    table = reshape(pad(x, (0,), (blocks * width,)), (blocks, 1, width))
    earlier = iota((1, width, width), 2) < iota((1, width, width), 1)
    sums = cast(sum_over(where(earlier, table, 0), [2]), DType.int32)
    if blocks > 1:
        totals = cast(reshape(sum_over(table, [2]), (blocks,)), DType.int32)
        sums += by_row(_exclusive_cumsum(totals), 3)
    return narrow(reshape(sums, (blocks * width,)), 0, 0, x.size)


@dataclass(frozen=True)
class MoveSegments(Composite):
    """(values, their starts, new starts, lengths) to the same sequences there, between zeros."""

    def decompose(self, node: Node) -> Node:
        values, old, new, lengths = node.inputs
        segment, step, inside = Segments(new, lengths).locate(node.shape[0])
        taken = take(values, where(inside, take(old, segment) + step, -1))
        return where(by_row(inside, node.rank), taken, 0)

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        (values, old, new, lengths), (g,) = node.inputs, given
        assert g is not None
        return [values.over([g, new, old, lengths], self), None, None, None]


def spaced(
    values: Node, segments: Segments, reach: int, stride: int, margins: Sequence[int]
) -> tuple[Node, Segments]:
    """The sequences spaced out into one, and the segments of the window positions to keep.

    Each sequence gets its padding, and room for at least one window, which spans `reach` rows.
    """
    padding, count = sum(margins), segments.count
    beyond = apply("maximum", segments.lengths + (padding - reach), 0)
    positions = _quotient(beyond, stride) + 1
    most = (segments.steps - count + count * max(padding + 1 - reach, 0)) // stride
    rows = segments.steps + count * (max(padding, reach - 1) + stride - 1)
    firsts = _exclusive_cumsum(_quotient(beyond + (reach + stride - 1), stride))
    inputs = values, segments.starts, firsts * stride + margins[0], segments.lengths
    gapped = Node(MoveSegments(), inputs, (rows, *values.shape[1:]), values.dtype)
    return gapped, Segments(firsts, positions, most + count)


def _quotient(x: Node, divisor: int) -> Node:
    return x if divisor == 1 else apply("floordiv", x, divisor)


@dataclass(frozen=True)
class SegmentReduce(Op):
    """(values [rows, width], starts, lengths) to [segments, width].

    The sum or max of each segment, or zero if it is empty; or argmax: the first row that holds the
    max, or -1. NaN always wins, and the winner takes the whole gradient.
    """

    kind: str

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        values, starts, lengths = node.inputs
        if self.kind == "max":
            winners = Node(SegmentReduce("argmax"), node.inputs, node.shape, DType.int32)
            return values.over([g, winners, starts, lengths], SegmentMaxBackward())
        segment, _, inside = Segments(starts, lengths).locate(values.shape[0])
        return where(by_row(inside, 2), take(g, segment), 0)

    def reference(self, node: Node, *inputs: Array) -> Any:
        values, starts, lengths = inputs
        result = np.full(node.shape, -1.0 if self.kind == "argmax" else 0.0)
        for row, start, length in zip(result, starts, lengths, strict=True):
            if length:
                found = getattr(values[start : start + length], self.kind)(0)
                row[:] = found + start if self.kind == "argmax" else found
        return result


@dataclass(frozen=True)
class SegmentMaxBackward(MaxBackward):
    """(gradient, the winning rows, starts, lengths) to the gradient of the values."""

    def decompose(self, node: Node) -> Node:
        g, winners, starts, lengths = node.inputs
        segment, _, _ = Segments(starts, lengths).locate(node.shape[0])
        return where(apply("eq", iota(node.shape, 0), take(winners, segment)), take(g, segment), 0)


def _segment_reduce(kind: str, values: Node, segments: Segments, dtype: DType) -> Node:
    inputs = values, segments.starts, segments.lengths
    return Node(SegmentReduce(kind), inputs, (segments.count, values.shape[1]), dtype)


def segment_sum(values: Node, segments: Segments) -> Node:
    return _segment_reduce("sum", values, segments, dtypes.accumulator(values.dtype))


def segment_max(values: Node, segments: Segments) -> Node:
    """A ReLU of `values` is moved after the maximum, where elements are fewer."""
    if values.op == RELU and values.data is None:
        return RELU(_segment_reduce("max", values.inputs[0], segments, values.dtype))
    return _segment_reduce("max", values, segments, values.dtype)
