"""Sequences of different lengths, as runs of rows in one tensor.

The number of rows is fixed when a program is compiled, and the lengths are known only when it
runs. Rows outside every run are filler: they hold ordinary numbers that mean nothing, and their
gradient is zero. So whatever treats each row alike needs no change to work on runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilegrad._graph import ops, shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Node,
    apply,
    cast,
    constant,
    detach,
    reshape,
    where,
    with_derivative,
)

_BLOCK = 64


@dataclass(frozen=True)
class Runs:
    """`starts` and `lengths` are int32 vectors. Runs stand in order, and do not overlap.

    `steps` bounds the sum of the lengths, with an empty run counted as one.
    """

    starts: Node
    lengths: Node
    steps: int

    @staticmethod
    def equal(count: int, length: int) -> "Runs":
        starts = shapes.iota((count,), 0) * length
        return Runs(starts, constant(length, (count,), DType.int32), count * length)

    @property
    def count(self) -> int:
        return self.starts.size

    @property
    def are_equal(self) -> bool:
        """Whether they come from a padded tensor, and so leave no filler."""
        return isinstance(self.lengths.op, ops.Constant)

    def locate(self, rows: int) -> tuple[Node, Node, Node]:
        """For each row: the last run to start by then, the step in it, and whether it has one."""
        row, run = shapes.iota((rows,), 0), constant(0, (rows,), DType.int32)
        for bit in reversed(range((self.count - 1).bit_length())):
            later = apply("minimum", run + (1 << bit), self.count - 1)
            run = where(shapes.take(self.starts, later) <= row, later, run)
        step = row - shapes.take(self.starts, run)
        return run, step, (step >= 0) & (step < shapes.take(self.lengths, run))


def by_row(vector: Node, rank: int) -> Node:
    """A vector, shaped to broadcast along axis 0."""
    return reshape(vector, (vector.size,) + (1,) * (rank - 1))


def _sums_before(x: Node) -> Node:
    """For each element of an int32 vector, the sum of all earlier ones."""
    blocks, width = -(-x.size // _BLOCK), min(x.size, _BLOCK)
    table = reshape(shapes.pad(x, (0,), (blocks * width,)), (blocks, 1, width))
    earlier = shapes.iota((1, width, width), 2) < shapes.iota((1, width, width), 1)
    sums = cast(shapes.reduce("sum", where(earlier, table, 0), [2]), DType.int32)
    if blocks > 1:
        totals = cast(reshape(shapes.reduce("sum", table, [2]), (blocks,)), DType.int32)
        sums += by_row(_sums_before(totals), 3)
    return shapes.narrow(reshape(sums, (blocks * width,)), 0, 0, x.size)


def moved(values: Node, old: Runs, new: Runs, rows: int) -> Node:
    """The same sequences at other places, with zeros between. The gradient moves back."""

    def gathered(x: Node, source: Runs, target: Runs, rows: int) -> Node:
        run, step, inside = target.locate(rows)
        taken = shapes.take(x, where(inside, shapes.take(source.starts, run) + step, -1))
        return where(by_row(inside, x.rank), taken, 0)

    return with_derivative(
        gathered(detach(values), old, new, rows),
        [values],
        lambda g: [gathered(g, new, old, values.shape[0])],
    )


def spaced(
    values: Node, runs: Runs, reach: int, stride: int, margins: Sequence[int]
) -> tuple[Node, Runs]:
    """One long sequence for a window to slide over, and the runs of its positions that count.

    Each sequence gets its padding, and room for at least one window, which spans `reach` rows.
    Where windows may be computed in tiles it gets whole tiles, since a tile's results share their
    rounding errors and NaNs.
    """
    padding = sum(margins)
    beyond = apply("maximum", runs.lengths + (padding - reach), 0)
    positions = _quotient(beyond, stride) + 1
    most = (runs.steps - runs.count + runs.count * max(padding + 1 - reach, 0)) // stride
    if stride == 1 and reach in ops.TILED_TAPS:
        room = (_quotient(beyond, ops.TILE) + 2) * ops.TILE
        rows = most + runs.count * 2 * ops.TILE
    else:
        room = _quotient(beyond + (reach + stride - 1), stride)
        rows = runs.steps + runs.count * (max(padding, reach - 1) + stride - 1)
    firsts = _sums_before(room)
    gapped = moved(values, runs, replace(runs, starts=firsts * stride + margins[0]), rows)
    return gapped, Runs(firsts, positions, most + runs.count)


def _quotient(x: Node, divisor: int) -> Node:
    return x if divisor == 1 else apply("floordiv", x, divisor)


def _reduce(kind: str, values: Node, runs: Runs, dtype: DType) -> Node:
    inputs = detach(values), runs.starts, runs.lengths
    return Node(ops.ReduceRuns(kind), inputs, (runs.count, values.shape[1]), dtype)


def total(values: Node, runs: Runs) -> Node:
    """[rows, width] to the float32 sum of each run."""

    def gradient(g: Node) -> list[Node]:
        run, _, inside = runs.locate(values.shape[0])
        return [where(by_row(inside, 2), shapes.take(g, run), 0)]

    return with_derivative(_reduce("sum", values, runs, DType.float32), [values], gradient)


def largest(values: Node, runs: Runs) -> Node:
    """NaN always wins, the first of equals takes the gradient, and an empty run gives zero."""
    if values.op == ops.Elementwise("relu") and values.data is None:
        return apply("relu", largest(values.inputs[0], runs))  # The same, on fewer elements.
    winners = _reduce("argmax", values, runs, DType.int32)

    def gradient(g: Node) -> list[Node]:
        run, _, _ = runs.locate(values.shape[0])
        chosen = apply("eq", shapes.iota(values.shape, 0), shapes.take(winners, run))
        return [where(chosen, shapes.take(g, run), 0)]

    return with_derivative(_reduce("max", values, runs, values.dtype), [values], gradient)
