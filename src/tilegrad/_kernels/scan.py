"""A recurrence along segments of rows, in one launch however long they are.

    row[t] = step(row[t - 1] @ weights + bias, row[t - 1], given[t])

Sequences do not depend on each other, so a group takes a tile of them from start to end and never
waits for another group. At each step it sweeps the columns in blocks. A block's sums, for all gates
and all of the tile's sequences, stay in registers, and the cell is applied to them there. The row
before is read back from the output, where this group has just put it.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._graph.precision import Precision
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above, power_of_two_below
from tilegrad._kernels.pointwise import Evaluator
from tilegrad._kernels.views import BufferView
from tilegrad._lang import maths


@dataclass(frozen=True, kw_only=True)
class ScanProblem:
    """`count` sequences. The first `multiplied` fields of a row give the sums of `gates` gates."""

    count: int
    hidden: int
    multiplied: int
    gates: int
    ragged: bool
    precision: Precision


class ScanPlan(Protocol):
    """A target's choice of kernels. They take the columns in blocks of `width`."""

    @property
    def width(self) -> int: ...

    def kernels(self, scanner: "Scanner") -> list[tl.Kernel]: ...


@dataclass(frozen=True)
class ScanTile:
    """So many sequences, by so many vectors of each gate for each thread.

    A GPU has few threads here to hide its loads behind, so each asks for `depth` rows at once.
    If they are `fenced`, a barrier keeps the compiler from moving each load down to its use.
    A CPU with few registers sums the gates in two `passes`.
    """

    sequences: int
    vectors: int
    lanes: int
    threads: int
    depth: int = 1
    fenced: bool = False
    passes: int = 1

    @staticmethod
    def choose(problem: ScanProblem, machine: Machine) -> "ScanTile":
        """A GPU waits for the tile with the longest sequence, so ragged ones go fewer to a tile."""
        each, gates, hidden = ceil_div(problem.count, machine.units), problem.gates, problem.hidden
        if machine.gpu:
            threads = min(machine.threads, power_of_two_above(hidden))
            if machine.emulated:
                return ScanTile(1, 1, 1, threads, depth=2)
            sequences = min(each, 2 if problem.ragged else 4)
            depth = power_of_two_below(machine.registers * 3 // 4 // (gates + sequences))
            return ScanTile(sequences, 1, 1, threads, depth, fenced=machine.saves_registers)
        lanes = min(machine.lanes, power_of_two_above(hidden))
        vectors = 2 if gates <= 2 and hidden % (2 * lanes) == 0 else 1
        passes = 2 if 5 * gates * vectors >= machine.registers else 1
        most = min(8, (machine.registers - 1) // (gates * vectors // passes) - 1)
        return ScanTile(ceil_div(each, ceil_div(each, most)), vectors, lanes, 1, passes=passes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes * self.threads

    def kernels(self, scanner: "Scanner") -> list[tl.Kernel]:
        return [_TileKernel(self, scanner).kernel()]


@dataclass(frozen=True)
class TiledScan(ops.Op):
    """A scan whose weights lie as [blocks, fields, hidden, gates, width], in the order of use.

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

    def __init__(self, node: Node, inputs: Evaluator, out: BufferView) -> None:
        assert isinstance(node.op, TiledScan)
        self.node, self.inputs, self.out, self.scan = node, inputs, out, node.op.scan
        self.weights, self.bias, self.given, self.initial, *_ = node.inputs
        self.rows, (self.count, self.fields, _) = self.given.shape[0], self.initial.shape
        _, multiplied, hidden, gates, _ = self.weights.shape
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

    def load(self, *at: tl.Integer) -> tl.Value:
        return tl.load(self.out.buffer, self.out.locate(at))

    def store_row(self, row: tl.Index, column: tl.Index, values: Sequence[tl.Value]) -> None:
        for field, value in enumerate(values):
            tl.store(self.out.buffer, self.out.locate((row, field, column)), value)

    def apply_cell(self, *parts: Sequence[tl.Value]) -> list[tl.Value]:
        """From the gates' sums, the row before and the given row, to the next row.

        The step is a graph: it is built on stand-ins, whose values are in registers.
        """
        stand_ins = [
            {Node(ops.Input(), (), (), self.node.dtype): x for x in each} for each in parts
        ]
        evaluator = Evaluator({}, stand_ins[0] | stand_ins[1] | stand_ins[2])
        return [evaluator.at(x, ()) for x in self.scan.step(*map(list, stand_ins))]


class _TileKernel:
    def __init__(self, tile: ScanTile, scanner: Scanner) -> None:
        self.tile, self.scanner = tile, scanner
        self.blocks, self.multiplied, self.hidden, self.gates, _ = scanner.weights.shape

    def kernel(self) -> tl.Kernel:
        tile, scanner = self.tile, self.scanner
        groups = ceil_div(scanner.count, tile.sequences)
        with tl.kernel(scanner.name, groups, tile.threads, residents=1) as kernel:
            first = tl.group_index() * tile.sequences
            end = tl.minimum(first + tile.sequences, scanner.count)
            with tl.loop("slot", end, start=first) as slot:
                self._copy_initial_row(scanner.sequence(slot).number)
            own = [scanner.sequence(first + n) for n in range(tile.sequences)]
            longest = functools.reduce(maths.maximum, [each.length for each in own])
            with tl.loop("step", tl.symbol(longest, scanner.rows + 1)) as step:
                tl.barrier()
                places = [each.rows_at(step, reverse=scanner.scan.reverse) for each in own]
                with tl.loop("block", self.blocks) as block:
                    sums = self._multiply(block, [before for _, _, before in places])
                    for (running, row, before), totals in zip(places, sums, strict=True):
                        with tl.when(running):
                            for column, gates in zip(self._columns(), totals, strict=True):
                                self._advance(gates, row, before, block * tile.width + column)
        kernel.operations = scanner.operations
        return kernel

    def _columns(self) -> list[tl.Index]:
        """This thread's vectors within a block."""
        vectors, lanes = self.tile.vectors, self.tile.lanes
        return [(tl.thread_index() * vectors + n) * lanes + tl.lane(lanes) for n in range(vectors)]

    def _copy_initial_row(self, number: tl.Index) -> None:
        scanner = self.scanner
        with tl.loop("block", self.blocks) as block:
            for column in (block * self.tile.width + each for each in self._columns()):
                scanner.store_row(
                    number + scanner.rows, column, scanner.initial_row(number, column)
                )

    def _multiply(self, block: tl.Index, rows: Sequence[tl.Index]) -> list[list[list[tl.Value]]]:
        """A block of `rows` times the weights, plus the bias, as [row][vector][gate]."""
        parts = list(itertools.product(self._columns(), map(tl.Index, range(self.gates))))
        share, sums = ceil_div(len(parts), self.tile.passes), [list[tl.Value]() for _ in rows]
        for first in range(0, len(parts), share):
            found = self._pass(block, rows, parts[first : first + share])
            sums = [earlier + own for earlier, own in zip(sums, found, strict=True)]
        starts = range(0, len(parts), self.gates)
        return [[each[n : n + self.gates] for n in starts] for each in sums]

    def _pass(
        self, block: tl.Index, rows: Sequence[tl.Index], parts: Sequence[tuple[tl.Index, tl.Index]]
    ) -> list[list[tl.Value]]:
        """For each row, the sums of some (columns, gate)."""
        tile, read = self.tile, self.scanner.inputs.at
        biases = [read(self.scanner.bias, (gate, block * tile.width + at)) for at, gate in parts]
        sums = [[tl.Variable(bias.spread(tile.lanes), "sum") for bias in biases] for _ in rows]

        def advance(field: tl.Index, first: tl.Index, count: int) -> None:
            weights = [
                [
                    read(self.scanner.weights, (block, field, first + k, gate, at))
                    for at, gate in parts
                ]
                for k in range(count)
            ]
            if tile.fenced:
                tl.barrier()
            lanes = math.gcd(count, 4)
            for row, totals in zip(rows, sums, strict=True):
                runs = [first + k + tl.lane(lanes) for k in range(0, count, lanes)]
                states = [self.scanner.load(row, field, each) for each in runs]
                for k, own in enumerate(weights):
                    for total, weight in zip(totals, own, strict=True):
                        total.set(tl.fma(states[k // lanes][k % lanes], weight, total.get()))

        turns, rest = divmod(self.hidden, tile.depth)
        with tl.loop("field", self.multiplied) as field:
            with tl.loop("turn", turns) as turn:
                advance(field, turn * tile.depth, tile.depth)
            if rest:
                advance(field, tl.Index(turns * tile.depth), rest)
        return [[x.get() for x in each] for each in sums]

    def _advance(
        self, sums: Sequence[tl.Value], row: tl.Index, before: tl.Index, column: tl.Index
    ) -> None:
        scanner = self.scanner
        earlier = [scanner.load(before, field, column) for field in range(scanner.fields)]
        following = scanner.apply_cell(sums, earlier, scanner.given_row(row, column))
        scanner.store_row(row, column, following)
