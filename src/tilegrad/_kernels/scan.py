"""A recurrence along runs of rows, in one launch however long they are.

    row[t] = step(row[t - 1] @ weights + bias, row[t - 1], given[t])

Sequences do not depend on each other, so a group takes a tile of them from start to end and never
waits for another group. At each step it sweeps the columns in blocks. A block's sums, for all gates
and all of the tile's sequences, stay in registers, and the cell is applied to them there. The row
before is read back from the output, where this group has just put it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above
from tilegrad._kernels.pointwise import Evaluator
from tilegrad._kernels.views import View
from tilegrad._lang import maths


@dataclass(frozen=True)
class Tile:
    """So many sequences, by so many vectors of each gate for each thread."""

    sequences: int
    vectors: int
    lanes: int
    threads: int

    @staticmethod
    def choose(count: int, gates: int, hidden: int, machine: Machine) -> "Tile":
        each = ceil_div(count, machine.units)
        if machine.gpu:
            threads = min(machine.threads, power_of_two_above(hidden))
            return Tile(min(each, 1 if machine.emulated else 4), 1, 1, threads)
        lanes = min(machine.lanes, power_of_two_above(hidden))
        vectors = 2 if gates <= 2 and hidden % (2 * lanes) == 0 else 1
        most = min(8, (machine.registers - 1) // (gates * vectors + 1))
        return Tile(ceil_div(each, ceil_div(each, most)), vectors, lanes, 1)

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
    tile: Tile


def _index(value: tl.Value, count: int) -> tl.Index:
    return tl.symbol(value.to(tl.Type.INDEX), count)


class _Sequence:
    """One of a tile's. Once it has ended, it computes on its initial row and stores nothing."""

    def __init__(self, node: Node, inputs: Evaluator, slot: tl.Index) -> None:
        *_, given, _, starts, lengths, order = node.inputs
        self.rows, self.count = given.shape[0], order.size
        self.exists = slot < self.count
        self.run = _index(inputs.at(order, (tl.least(slot, self.count - 1),)), self.count)
        self.start = inputs.at(starts, (self.run,))
        self.length = tl.where(self.exists, inputs.at(lengths, (self.run,)), 0)

    def rows_at(self, step: tl.Index, *, reverse: bool) -> tuple[tl.Value, tl.Index, tl.Index]:
        """(whether it has this step, the step's row, the row before)"""
        t = step.value().to(tl.Type.I32)
        running = t < self.length
        row = self.start + (self.length - 1 - t if reverse else t)
        initial = (self.run + self.rows).value().to(tl.Type.I32)
        before = tl.where(running & (t > 0), row + (1 if reverse else -1), initial)
        own = _index(tl.where(running, row, 0), self.rows)
        return running, own, _index(before, self.rows + self.count)


def scan_kernel(node: Node, inputs: Evaluator, out: View) -> tl.Kernel:
    assert isinstance(node.op, TiledScan)
    scan, tile, (weights, bias, given, initial, *_) = node.op.scan, node.op.tile, node.inputs
    blocks, read_fields, hidden, gates, _ = weights.shape
    count, fields, _ = initial.shape

    def load(row: tl.Index, field: tl.Integer, column: tl.Index) -> tl.Value:
        return tl.load(out.buffer, out.locate((row, field, column)))

    def cell(
        sums: Sequence[tl.Value], row: tl.Index, before: tl.Index, at: tl.Index
    ) -> list[tl.Value]:
        values = [
            sums,
            [load(before, field, at) for field in range(fields)],
            [inputs.at(given, (row, tl.Index(each), at)) for each in range(given.shape[1])],
        ]
        stand_ins = [{Node(ops.Input(), (), (), node.dtype): x for x in part} for part in values]
        evaluator = Evaluator({}, {x: value for part in stand_ins for x, value in part.items()})
        return [evaluator.at(x, ()) for x in scan.step(*map(list, stand_ins))]

    name = f"scan_{count}_runs_{read_fields * hidden}_to_{gates * hidden}"
    with tl.kernel(name, ceil_div(count, tile.sequences), tile.threads) as kernel:
        first = tl.group_index() * tile.sequences
        sequences = [_Sequence(node, inputs, first + each) for each in range(tile.sequences)]
        own = tl.thread_index() * (tile.vectors * tile.lanes) + tl.lane(tile.lanes)
        columns = [own + vector * tile.lanes for vector in range(tile.vectors)]

        tl.comment("The initial rows")
        with tl.loop("slot", tl.least(first + tile.sequences, count), start=first) as slot:
            run = _Sequence(node, inputs, slot).run
            with tl.loop("block", blocks) as block:
                for field in map(tl.Index, range(fields)):
                    for at in (block * tile.width + column for column in columns):
                        value = inputs.at(initial, (run, field, at))
                        tl.store(out.buffer, out.locate((run + given.shape[0], field, at)), value)

        longest = sequences[0].length
        for each in sequences[1:]:
            longest = maths.maximum(longest, each.length)
        with tl.loop("step", _index(longest, given.shape[0] + 1)) as step:
            tl.barrier()
            places = [each.rows_at(step, reverse=scan.reverse) for each in sequences]
            with tl.loop("block", blocks) as block:
                parts = [(column, tl.Index(gate)) for column in columns for gate in range(gates)]
                starts = [inputs.at(bias, (gate, block * tile.width + at)) for at, gate in parts]
                sums = [[tl.Variable(x.spread(tile.lanes), "sum") for x in starts] for _ in places]
                with tl.loop("field", read_fields) as field, tl.loop("k", hidden, unroll=2) as k:
                    factors = [
                        inputs.at(weights, (block, field, k, gate, at)) for at, gate in parts
                    ]
                    for (_, _, before), totals in zip(places, sums, strict=True):
                        state = load(before, field, k)
                        for total, factor in zip(totals, factors, strict=True):
                            total.set(tl.fma(state, factor, total.get()))
                for (running, row, before), totals in zip(places, sums, strict=True):
                    with tl.when(running):
                        for number, column in enumerate(columns):
                            at = block * tile.width + column
                            z = [each.get() for each in totals[number * gates :][:gates]]
                            for place, value in enumerate(cell(z, row, before, at)):
                                tl.store(out.buffer, out.locate((row, place, at)), value)
    kernel.operations = 2 * given.shape[0] * read_fields * hidden * gates * hidden
    return kernel
