"""A recurrence along runs of rows, in one launch however long they are.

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

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above, power_of_two_below
from tilegrad._kernels.pointwise import Evaluator
from tilegrad._kernels.views import BufferView
from tilegrad._lang import maths


@dataclass(frozen=True)
class ScanTile:
    """So many sequences, by so many vectors of each gate for each thread.

    A GPU has few threads here to hide its loads behind, so each asks for `depth` rows at once.
    If they are `fenced`, a barrier keeps the compiler from moving each load down to its use.
    """

    sequences: int
    vectors: int
    lanes: int
    threads: int
    depth: int = 1
    fenced: bool = False

    @staticmethod
    def choose(
        count: int, gates: int, hidden: int, machine: Machine, *, ragged: bool
    ) -> "ScanTile":
        """A GPU waits for the tile with the longest sequence, so ragged ones go fewer to a tile."""
        each = ceil_div(count, machine.units)
        if machine.gpu:
            threads = min(machine.threads, power_of_two_above(hidden))
            if machine.emulated:
                return ScanTile(1, 1, 1, threads, depth=2)
            sequences = min(each, 2 if ragged else 4)
            depth = power_of_two_below(machine.registers * 3 // 4 // (gates + sequences))
            return ScanTile(sequences, 1, 1, threads, depth, fenced=machine.saves_registers)
        lanes = min(machine.lanes, power_of_two_above(hidden))
        vectors = 2 if gates <= 2 and hidden % (2 * lanes) == 0 else 1
        most = min(8, (machine.registers - 1) // (gates * vectors + 1))
        return ScanTile(ceil_div(each, ceil_div(each, most)), vectors, lanes, 1)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes * self.threads


@dataclass(frozen=True)
class TiledScan(ops.Op):
    """A scan whose weights lie as [blocks, fields, hidden, gates, width], in the order of use.

    One more input lists the runs, longest first, so that those of a tile end at about one time.
    Rows are a whole number of blocks wide.
    """

    scan: ops.Scan
    tile: ScanTile


class _Sequence:
    """One of a tile's. Once it has ended, it computes on its initial row and stores nothing."""

    def __init__(self, node: Node, inputs: Evaluator, slot: tl.Index) -> None:
        *_, given, _, starts, lengths, order = node.inputs
        self.rows, self.count = given.shape[0], order.size
        self.exists = slot < self.count
        self.run = tl.symbol(inputs.at(order, (tl.minimum(slot, self.count - 1),)), self.count)
        self.start = inputs.at(starts, (self.run,))
        self.length = tl.where(self.exists, inputs.at(lengths, (self.run,)), 0)

    def rows_at(self, step: tl.Index, *, reverse: bool) -> tuple[tl.Value, tl.Index, tl.Index]:
        """(whether it has this step, the step's row, the row before)"""
        t = step.value().to(tl.Type.I32)
        running = t < self.length
        row = self.start + (self.length - 1 - t if reverse else t)
        initial = (self.run + self.rows).value().to(tl.Type.I32)
        before = tl.where(running & (t > 0), row + (1 if reverse else -1), initial)
        own = tl.symbol(tl.where(running, row, 0), self.rows)
        return running, own, tl.symbol(before, self.rows + self.count)


class Scanner:
    def __init__(self, node: Node, inputs: Evaluator, out: BufferView) -> None:
        assert isinstance(node.op, TiledScan)
        self.node, self.inputs, self.out = node, inputs, out
        self.scan, self.tile = node.op.scan, node.op.tile
        self.weights, self.bias, self.given, self.initial, *_ = node.inputs
        self.blocks, self.multiplied, self.hidden, self.gates, _ = self.weights.shape
        self.rows, (self.count, self.fields, _) = self.given.shape[0], self.initial.shape

    def kernel(self) -> tl.Kernel:
        tile, depth, width = self.tile, self.multiplied * self.hidden, self.gates * self.hidden
        name = f"scan_{self.count}_runs_{depth}_to_{width}"
        groups = ceil_div(self.count, tile.sequences)
        with tl.kernel(name, groups, tile.threads, residents=1) as kernel:
            first = tl.group_index() * tile.sequences
            with tl.loop(
                "slot", tl.minimum(first + tile.sequences, self.count), start=first
            ) as slot:
                self._copy_initial_row(_Sequence(self.node, self.inputs, slot).run)
            own = [_Sequence(self.node, self.inputs, first + n) for n in range(tile.sequences)]
            longest = functools.reduce(maths.maximum, [each.length for each in own])
            with tl.loop("step", tl.symbol(longest, self.rows + 1)) as step:
                tl.barrier()
                places = [each.rows_at(step, reverse=self.scan.reverse) for each in own]
                with tl.loop("block", self.blocks) as block:
                    sums = self._multiply(block, [before for _, _, before in places])
                    for (running, row, before), totals in zip(places, sums, strict=True):
                        with tl.when(running):
                            for column, gates in zip(self._columns(), totals, strict=True):
                                self._apply_cell(gates, row, before, block * tile.width + column)
        kernel.operations = 2 * self.rows * depth * width
        return kernel

    def _columns(self) -> list[tl.Index]:
        """This thread's vectors within a block."""
        vectors, lanes = self.tile.vectors, self.tile.lanes
        return [(tl.thread_index() * vectors + n) * lanes + tl.lane(lanes) for n in range(vectors)]

    def _load(self, *at: tl.Integer) -> tl.Value:
        return tl.load(self.out.buffer, self.out.locate(at))

    def _copy_initial_row(self, run: tl.Index) -> None:
        with tl.loop("block", self.blocks) as block:
            for field, column in itertools.product(range(self.fields), self._columns()):
                at = tl.Index(field), block * self.tile.width + column
                value = self.inputs.at(self.initial, (run, *at))
                tl.store(self.out.buffer, self.out.locate((run + self.rows, *at)), value)

    def _multiply(self, block: tl.Index, rows: Sequence[tl.Index]) -> list[list[list[tl.Value]]]:
        """A block of `rows` times the weights, plus the bias, as [row][vector][gate]."""
        tile, read = self.tile, self.inputs.at
        parts = list(itertools.product(self._columns(), map(tl.Index, range(self.gates))))
        biases = [read(self.bias, (gate, block * tile.width + at)) for at, gate in parts]
        sums = [[tl.Variable(bias.spread(tile.lanes), "sum") for bias in biases] for _ in rows]

        def advance(field: tl.Index, first: tl.Index, count: int) -> None:
            weights = [
                [read(self.weights, (block, field, first + k, gate, at)) for at, gate in parts]
                for k in range(count)
            ]
            if tile.fenced:
                tl.barrier()
            lanes = math.gcd(count, 4)
            for row, totals in zip(rows, sums, strict=True):
                runs = [first + k + tl.lane(lanes) for k in range(0, count, lanes)]
                states = [self._load(row, field, each) for each in runs]
                for k, own in enumerate(weights):
                    for total, weight in zip(totals, own, strict=True):
                        total.set(tl.fma(states[k // lanes][k % lanes], weight, total.get()))

        turns, rest = divmod(self.hidden, tile.depth)
        with tl.loop("field", self.multiplied) as field:
            with tl.loop("turn", turns) as turn:
                advance(field, turn * tile.depth, tile.depth)
            if rest:
                advance(field, tl.Index(turns * tile.depth), rest)
        starts = range(0, len(parts), self.gates)
        return [[[x.get() for x in each[n : n + self.gates]] for n in starts] for each in sums]

    def _apply_cell(
        self, sums: Sequence[tl.Value], row: tl.Index, before: tl.Index, column: tl.Index
    ) -> None:
        """The step is a graph: it is built on stand-ins, whose values are in registers."""
        earlier = [self._load(before, field, column) for field in range(self.fields)]
        places = [(row, tl.Index(field), column) for field in range(self.given.shape[1])]
        given = [self.inputs.at(self.given, each) for each in places]
        stand_ins = [
            {Node(ops.Input(), (), (), self.node.dtype): value for value in part}
            for part in (sums, earlier, given)
        ]
        evaluator = Evaluator({}, stand_ins[0] | stand_ins[1] | stand_ins[2])
        for field, x in enumerate(self.scan.step(*map(list, stand_ins))):
            tl.store(self.out.buffer, self.out.locate((row, field, column)), evaluator.at(x, ()))
