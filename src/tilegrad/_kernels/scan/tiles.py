"""A recurrence along segments of rows, in one launch however long they are.

    row[t] = step(row[t - 1] @ weights + bias, row[t - 1], given[t])

Sequences do not depend on each other, so a group takes a tile of them from start to end and never
waits for another group. At each step it sweeps the columns in blocks. A block's sums, for all gates
and all of the tile's sequences, stay in registers, and the cell is applied to them there. The row
before is read back from the output, where this group has just put it.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above, power_of_two_below
from tilegrad._kernels.scan.scanner import Scanner, ScanProblem, in_blocks
from tilegrad._lang import maths

AHEAD = 2048
"""How many weights ahead of their use they are prefetched."""


@dataclass(frozen=True)
class ScanTile:
    """So many sequences, by so many vectors of each gate for each thread.

    A GPU has few threads here to hide its loads behind, so each asks for `depth` rows at once.
    If they are `fenced`, a barrier keeps the compiler from moving each load down to its use.
    A CPU with few registers sums `by_gate`, one at a time. If a core's few tiles are equally long,
    they are `parts` of one task, so that a block's weights serve them all while in the cache.
    """

    problem: ScanProblem
    sequences: int
    vectors: int
    lanes: int
    threads: int
    depth: int = 1
    fenced: bool = False
    by_gate: bool = False
    parts: int = 1

    @staticmethod
    def choose(problem: ScanProblem, machine: Machine) -> "ScanTile":
        """A GPU waits for the tile with the longest sequence, so ragged ones go fewer to a tile."""
        each, gates, hidden = ceil_div(problem.count, machine.units), problem.gates, problem.hidden
        if machine.gpu:
            threads = min(machine.threads, power_of_two_above(hidden))
            if machine.emulated:
                return ScanTile(problem, 1, 1, 1, threads, depth=2)
            sequences = min(each, 2 if problem.length is None else 4)
            depth = power_of_two_below(machine.registers * 3 // 4 // (gates + sequences))
            fenced = machine.saves_registers
            return ScanTile(problem, sequences, 1, 1, threads, depth, fenced=fenced)
        lanes = min(machine.lanes, power_of_two_above(hidden))
        by_gate = machine.registers < 32
        vectors = 2 if (by_gate or gates <= 2) and hidden % (2 * lanes) == 0 else 1
        most = min(8, (machine.registers - 1) // (vectors * (1 if by_gate else gates)) - 1)
        tiles = ceil_div(each, most)
        parts = tiles if tiles <= 4 and problem.length is not None else 1
        sequences = ceil_div(each, tiles)
        return ScanTile(problem, sequences, vectors, lanes, 1, by_gate=by_gate, parts=parts)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes * self.threads

    def arranged(self, weights: Node) -> Node:
        return in_blocks(weights, self.width, (0, 3, 1, 2, 4) if self.by_gate else range(5))

    def kernels(self, scanner: Scanner) -> list[tl.Kernel]:
        return [_TileKernel(self, scanner).kernel()]


class _TileKernel:
    def __init__(self, tile: ScanTile, scanner: Scanner) -> None:
        self.tile, self.scanner = tile, scanner
        self.blocks, self.multiplied, self.hidden, self.gates, _ = scanner.weights.shape

    def kernel(self) -> tl.Kernel:
        tile, scanner = self.tile, self.scanner
        share = tile.sequences * tile.parts
        groups = ceil_div(scanner.count, share)
        with tl.kernel(scanner.name, groups, tile.threads, residents=1) as kernel:
            first = tl.group_index() * share
            end = tl.minimum(first + share, scanner.count)
            with tl.loop("slot", end, start=first) as slot:
                self._copy_initial_row(scanner.sequence(slot).number)
            own = [scanner.sequence(first + n) for n in range(share)]
            longest = functools.reduce(maths.maximum, [each.length for each in own])
            with tl.loop("step", tl.symbol(longest, scanner.rows + 1)) as step:
                tl.barrier()
                with tl.loop("block", self.blocks) as block, tl.loop("part", tile.parts) as part:
                    self._advance(step, block, first + part * tile.sequences)
        kernel.operations = scanner.operations
        return kernel

    def _advance(self, step: tl.Index, block: tl.Index, first: tl.Index) -> None:
        """One step of a block of columns, for the tile's sequences from number `first` on."""
        tile, scanner, left = self.tile, self.scanner, block * self.tile.width

        def rows_of(number: tl.Integer) -> tuple[tl.Value, tl.Index, tl.Index]:
            return scanner.sequence(first + number).rows_at(step, reverse=scanner.scan.reverse)

        if tile.lanes > 1:  # A CPU's rows arrive while it multiplies.
            with tl.loop("slot", tile.sequences) as number:
                scanner.prefetch_row(rows_of(number)[1], left)
        places = [rows_of(number) for number in range(tile.sequences)]
        sums = self._multiply(block, [before for _, _, before in places])
        for (running, row, before), totals in zip(places, sums, strict=True):
            with tl.when(running):
                for column, gates in zip(self._columns(), totals, strict=True):
                    at = left + column
                    scanner.store_row(row, at, scanner.advance(gates, row, before, at))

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
        columns, gates = self._columns(), range(self.gates)
        if not self.tile.by_gate:
            sums = self._pass(block, rows, [(x, tl.Index(gate)) for x in columns for gate in gates])
            starts = range(0, len(sums[0]), self.gates)
            return [[each[n : n + self.gates] for n in starts] for each in sums]
        table = tl.local(DType.float32, len(rows) * self.gates * self.tile.width, "sums")

        def place(row: int, gate: tl.Integer, column: tl.Index) -> tl.Index:
            return column + (row * self.gates + gate) * self.tile.width

        with tl.loop("gate", self.gates) as gate:
            for row, totals in enumerate(self._pass(block, rows, [(x, gate) for x in columns])):
                for column, total in zip(columns, totals, strict=True):
                    tl.store(table, place(row, gate, column), total)
        return [
            [[tl.load(table, place(row, gate, column)) for gate in gates] for column in columns]
            for row in range(len(rows))
        ]

    def _pass(
        self, block: tl.Index, rows: Sequence[tl.Index], places: Sequence[tuple[tl.Index, tl.Index]]
    ) -> list[list[tl.Value]]:
        """For each row, the sums of some (columns, gate)."""
        tile, read = self.tile, self.scanner.inputs.at
        biases = [read(self.scanner.bias, (gate, block * tile.width + at)) for at, gate in places]
        sums = [[tl.Variable(bias.spread(tile.lanes), "sum") for bias in biases] for _ in rows]

        def advance(field: tl.Index, first: tl.Index, count: int) -> None:
            weights = [
                [
                    read(self.scanner.weights, (block, field, first + k, gate, at))
                    for at, gate in places
                ]
                for k in range(count)
            ]
            if tile.by_gate:  # With all gates at once, prefetches cost more than they gain.
                view, (_, gate) = self.scanner.weights_view, places[0]
                tl.prefetch(view.buffer, view.locate((block, field, first, gate, 0)) + AHEAD)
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
