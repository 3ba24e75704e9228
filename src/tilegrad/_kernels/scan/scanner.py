"""What all kernels of a recurrence share: its problem, its sequences, and its cell."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.node import Node, reshape
from tilegrad._graph.precision import Precision
from tilegrad._kernels.fused import Element, Store
from tilegrad._kernels.pointwise import Evaluator, Prefetcher
from tilegrad._kernels.views import BufferView


@dataclass(frozen=True, kw_only=True)
class ScanProblem:
    """`count` sequences, which have a `length` unless they are ragged.

    The first `multiplied` fields of a row give the sums of `gates` gates.
    """

    count: int
    hidden: int
    multiplied: int
    gates: int
    length: int | None
    precision: Precision


class ScanPlan(Protocol):
    """A target's choice of kernels. They take the columns in blocks of `width`."""

    @property
    def problem(self) -> ScanProblem: ...
    @property
    def width(self) -> int: ...

    def arranged(self, weights: Node) -> Node:
        """From [fields, hidden, gates, columns], a copy of the weights in their order of use."""

    def kernels(self, scanner: "Scanner") -> list[tl.Kernel]: ...


@dataclass(frozen=True)
class TiledScan(ops.Op):
    """A scan whose weights lie as its plan has arranged them.

    One more input lists the segments, longest first, so that those of a tile end at about one time.
    Rows are a whole number of blocks wide.
    """

    scan: ops.Scan
    plan: ScanPlan


class _Sequence:
    """One of a tile's. Once it has ended, it computes on its initial row and stores nothing."""

    def __init__(self, node: Node, inputs: Evaluator, slot: tl.Index) -> None:
        *_, given, _, starts, lengths, order = node.inputs
        self.rows, self.count = given.shape[0], order.size
        self.exists = slot < self.count
        self.number = tl.symbol(inputs.at(order, (tl.minimum(slot, self.count - 1),)), self.count)
        self.start = inputs.at(starts, (self.number,))
        self.length = tl.where(self.exists, inputs.at(lengths, (self.number,)), 0)

    def rows_at(self, step: tl.Index, *, reverse: bool) -> tuple[tl.Value, tl.Index, tl.Index]:
        """(whether it has this step, the step's row, the row before)"""
        t = step.value().to(tl.Type.I32)
        running = t < self.length
        row = self.start + (self.length - 1 - t if reverse else t)
        initial = (self.number + self.rows).value().to(tl.Type.I32)
        before = tl.where(running & (t > 0), row + (1 if reverse else -1), initial)
        own = tl.symbol(tl.where(running, row, 0), self.rows)
        return running, own, tl.symbol(before, self.rows + self.count)


class Scanner:
    """What any kernel of a scan reads, computes and stores for one row and some columns."""

    def __init__(self, node: Node, inputs: Evaluator, weights: BufferView, out: BufferView) -> None:
        assert isinstance(node.op, TiledScan)
        self.node, self.inputs, self.out, self.scan = node, inputs, out, node.op.scan
        self.weights, self.bias, self.given, self.initial, *_ = node.inputs
        self.rows, (self.count, self.fields, _) = self.given.shape[0], self.initial.shape
        self.weights_view, problem = weights, node.op.plan.problem
        multiplied, hidden, gates = problem.multiplied, problem.hidden, problem.gates
        self.name = f"scan_{self.count}_sequences_{multiplied * hidden}_to_{gates * hidden}"
        self.operations = 2 * self.rows * multiplied * gates * hidden**2

    def sequence(self, slot: tl.Index) -> _Sequence:
        return _Sequence(self.node, self.inputs, slot)

    def initial_row(self, number: tl.Index, column: tl.Index) -> list[tl.Value]:
        places = ((number, tl.Index(field), column) for field in range(self.fields))
        return [self.inputs.at(self.initial, each) for each in places]

    def given_row(self, row: tl.Index, column: tl.Index) -> list[tl.Value]:
        places = ((row, tl.Index(field), column) for field in range(self.given.shape[1]))
        return [self.inputs.at(self.given, each) for each in places]

    def prefetch_row(self, row: tl.Index, column: tl.Index) -> None:
        """Ask for the lines that the cell will load its given row from, and store its own to."""
        prefetcher = Prefetcher(self.inputs.sources, {})
        for field in range(self.given.shape[1]):
            prefetcher.at(self.given, (row, tl.Index(field), column))
        for field in range(self.fields):
            tl.prefetch(self.out.buffer, self.out.locate((row, field, column)))

    def biases(self, column: tl.Index) -> list[tl.Value]:
        places = ((tl.Index(gate), column) for gate in range(self.bias.shape[0]))
        return [self.inputs.at(self.bias, each) for each in places]

    def load(self, *at: tl.Integer) -> tl.Value:
        return tl.load(self.out.buffer, self.out.locate(at))

    def row_stores(
        self, row: tl.Index, column: tl.Index, values: Sequence[tl.Value]
    ) -> list[Store]:
        out, fields = self.out, enumerate(values)
        return [(out.buffer, out.locate((row, n, column)), value, True) for n, value in fields]

    def store_row(self, row: tl.Index, column: tl.Index, values: Sequence[tl.Value]) -> None:
        Element(self.row_stores(row, column, values)).store()

    def advance(
        self, sums: Sequence[tl.Value], row: tl.Index, before: tl.Index, column: tl.Index
    ) -> list[tl.Value]:
        """A row's fields, from the gates' sums and from the row `before` as it is stored."""
        earlier = [self.load(before, field, column) for field in range(self.fields)]
        return self.apply_cell(sums, earlier, self.given_row(row, column))

    def apply_cell(self, *parts: Sequence[tl.Value]) -> list[tl.Value]:
        """From the gates' sums, the row before and the given row, to the next row.

        The step is a graph: it is built on stand-ins, whose values are in registers.
        """
        stand_ins = [
            {Node(ops.Input(), (), (), self.node.dtype): x for x in each} for each in parts
        ]
        evaluator = Evaluator({}, stand_ins[0] | stand_ins[1] | stand_ins[2])
        return [evaluator.at(x, ()) for x in self.scan.step(*map(list, stand_ins))]


def in_blocks(weights: Node, width: int, order: Iterable[int] = range(5)) -> Node:
    """As [blocks, fields, hidden, gates, width], with those axes in `order` in memory."""
    blocked = reshape(weights, (*weights.shape[:3], weights.shape[3] // width, width))
    blocked = ops.permute(blocked, (3, 0, 1, 2, 4))
    return blocked.over([blocked], ops.Relayout(tuple(order)))
