"""Tile products on ordinary GPU threads, for OpenCL and for float32 on CUDA.

The held tiles and each step's blocks lie in local memory as [row][size]. The threads form a grid,
ACROSS wide, and each has a few rows: of the scores, every ACROSS'th column; of the sums, runs of
four. Scores go through local memory on their way to the second product.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.attention.tiles import (
    BlockStream,
    Corner,
    Heads,
    ScorePlace,
    TileProblem,
    Tiles,
    Update,
)
from tilegrad._kernels.machine import Machine, ceil_div, round_up
from tilegrad._kernels.matmul.simt import Sums, add_outer_product, place_in_grid
from tilegrad._kernels.pointwise import narrowed

ACROSS, RUN = 8, 4
Cells = list[tuple[ScorePlace, tl.Variable]]


@dataclass(frozen=True)
class SimtTilePlan:
    """The grid is `down` threads high, and each thread has `slots` rows."""

    job: TileProblem
    down: int
    slots: int
    block: int
    unroll: int
    residents = 0

    @property
    def rows(self) -> int:
        return self.down * self.slots

    @property
    def threads(self) -> int:
        return self.down * ACROSS

    @property
    def local_bytes(self) -> int:
        pitches = [_pitch(size) for size in self.job.sizes]
        tiles = self.rows * sum(pitches[: self.job.held]) + self.block * sum(pitches)
        return 4 * (tiles + self.rows * (self.block + ACROSS) * len(self.job.sums)) + 512

    def begin(self, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]) -> Tiles:
        return _SimtTiles(self, held, at, streamed)


def _pitch(size: int) -> int:
    """Whole runs for every thread, and one more, which staggers the rows over the banks."""
    return round_up(size, ACROSS * RUN) + RUN


def tile_plan(job: TileProblem, machine: Machine) -> SimtTilePlan | None:
    """The largest tile that fits in local memory and in the registers, if any does."""
    columns = sum(round_up(job.sizes[n], ACROSS * RUN) for n in job.sums) // ACROSS
    room = min(machine.local_bytes, 112 << 10)
    for slots, block, down in itertools.product((4, 2, 1), (32, 16, 8), (16, 8, 4)):
        plan = SimtTilePlan(job, down, slots, block, 1 if machine.emulated else 4)
        has_registers = slots == 1 or slots * columns <= machine.registers
        if has_registers and plan.threads <= machine.threads and plan.local_bytes <= room:
            return plan
    return None


class _SimtTiles(Tiles):
    lanes, team_top = 1, tl.ZERO

    def __init__(
        self, plan: SimtTilePlan, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]
    ) -> None:
        self.plan, self.at, self.streamed, self.team_rows = plan, at, streamed, plan.rows
        down, self.across = place_in_grid(tl.thread_index(), ACROSS)
        self.rows = [down + slot * plan.down for slot in range(plan.slots)]
        self.held = [self._local(plan.rows, _pitch(each.size), "held") for each in held]
        self.blocks = [self._local(plan.block, _pitch(each.size), "block") for each in streamed]
        self.pitch = plan.block + ACROSS
        self.staged = [self._local(plan.rows, self.pitch, "staged") for _ in plan.job.sums]
        for source, target in zip(held, self.held, strict=True):
            self._copy(source, at, target, plan.rows)

    @staticmethod
    def _local(rows: int, pitch: int, name: str) -> tl.Buffer:
        return tl.local(DType.float32, rows * pitch, name)

    def _copy(self, source: Heads, at: Corner, target: tl.Buffer, rows: int) -> None:
        pitch, threads = _pitch(source.size), self.plan.threads
        runs = pitch // RUN - 1
        turns = ceil_div(rows * runs, threads)
        with tl.loop("turn", turns, unroll=min(turns, 2 * self.plan.unroll)) as turn:
            row, run = divmod(turn * threads + tl.thread_index(), runs)
            column = run * RUN + tl.lane(RUN)
            with tl.when(row < rows):
                tl.store(target, row * pitch + column, source.load(at, row, column))

    def steps(self, stream: BlockStream) -> Iterator[Corner]:
        with tl.loop("step", stream.count(self.at.row, self.plan.rows)) as step:
            block = stream.block(step)
            for source, target in zip(self.streamed, self.blocks, strict=True):
                self._copy(source, block, target, self.plan.block)
            tl.barrier()
            yield block
            tl.barrier()

    def scores(self) -> list[Cells]:
        columns = [self.across + first for first in range(0, self.plan.block, ACROSS)]
        results = []
        for held, block, source in zip(self.held, self.blocks, self.streamed, strict=False):
            cells, pitch = self._cells(columns), _pitch(source.size)
            with tl.loop("run", source.size // RUN, unroll=self.plan.unroll) as run:
                along = run * RUN + tl.lane(RUN)
                left = [tl.load(held, row * pitch + along) for row in self.rows]
                right = [tl.load(block, column * pitch + along) for column in columns]
                for lane in range(RUN):
                    rows, others = ([each[lane] for each in side] for side in (left, right))
                    add_outer_product(self._by_slot(cells), rows, others)
            results.append(cells)
        return results

    def _cells(self, columns: Sequence[tl.Index]) -> Cells:
        places = itertools.product(range(self.plan.slots), columns)
        return [
            (ScorePlace(slot, column), tl.zeros(column.lanes, "sum")) for slot, column in places
        ]

    def _by_slot(self, cells: Cells) -> Sums:
        return [[x for cell, x in cells if cell.slot == slot] for slot in range(self.plan.slots)]

    def zeros(self, size: int) -> Cells:
        firsts = range(0, size, ACROSS * RUN)
        return self._cells([self.across * RUN + first + tl.lane(RUN) for first in firsts])

    def accumulate(self, terms: Sequence[tuple[Cells, Cells, int]]) -> None:
        operands = self.plan.job.precision.operands
        for staged, (_, scores, _) in zip(self.staged, terms, strict=True):
            for cell, score in scores:
                place = self.rows[cell.slot] * self.pitch + cell.column
                tl.store(staged, place, narrowed(score.get(), operands))
        tl.barrier()
        for staged, (sums, _, n) in zip(self.staged, terms, strict=True):
            pitch, columns = _pitch(self.streamed[n].size), dict.fromkeys(c.column for c, _ in sums)
            with tl.loop("run", self.plan.block // RUN, unroll=self.plan.unroll) as run:
                along = run * RUN + tl.lane(RUN)
                left = [tl.load(staged, row * self.pitch + along) for row in self.rows]
                for lane in range(RUN):
                    first = (run * RUN + lane) * pitch
                    right = [tl.load(self.blocks[n], first + x) for x in columns]
                    add_outer_product(self._by_slot(sums), [each[lane] for each in left], right)

    def update(self, fragments: Sequence[Cells], change: Update) -> None:
        for cells in zip(*fragments, strict=True):
            changed = change(cells[0][0], *(variable.get() for _, variable in cells))
            for (_, variable), value in zip(cells, changed or (), strict=False):
                variable.set(value)

    def across_rows(
        self, parts: Sequence[tl.Value], combine: Callable[[tl.Value, tl.Value], tl.Value]
    ) -> list[tl.Value]:
        """They meet in the padding of the staged scores, which nothing else touches."""
        starts = [row * self.pitch + self.plan.block for row in self.rows]
        for start, part in zip(starts, parts, strict=True):
            tl.store(self.staged[0], start + self.across, part)
        tl.barrier()
        found = (tl.load(self.staged[0], start + tl.lane(ACROSS)) for start in starts)
        return [functools.reduce(combine, (row[n] for n in range(ACROSS))) for row in found]

    def owns_rows(self) -> tl.Condition:
        return self.across.equals(0)
