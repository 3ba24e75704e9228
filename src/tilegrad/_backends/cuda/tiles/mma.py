"""Tile products by `mma.sync`. Each warp has 16 or 32 rows, and all share the blocks.

Blocks come by asynchronous copies into two stages, so a step needs one barrier.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.staging import ROW_PADDING
from tilegrad._backends.cuda.tiles.fragments import Piece, Pieces, WarpTiles
from tilegrad._kernels.attention.tiles import BlockStream, Corner, Heads, TileProblem, Tiles
from tilegrad._kernels.machine import Machine, ceil_div, round_up


@dataclass(frozen=True)
class MmaTilePlan:
    job: TileProblem
    mma: ptx.Mma
    warps: int
    slabs: int
    block: int
    residents: int

    @property
    def rows(self) -> int:
        return 16 * self.slabs * self.warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def local_bytes(self) -> int:
        pitches = [_pitch(size) for size in self.job.sizes]
        held = self.rows * sum(pitches[: self.job.held])
        return 2 * (held + 2 * self.block * sum(pitches)) + 12 * self.block * self.warps + 512

    def begin(self, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]) -> Tiles:
        return _MmaTiles(self, held, at, streamed)


def _pitch(size: int) -> int:
    return round_up(size, 16) + ROW_PADDING


def tile_plan(job: TileProblem, mma: ptx.Mma, machine: Machine) -> MmaTilePlan | None:
    """Two slabs halve the reads of shared memory, if there are registers for them."""
    sums = sum(job.sizes[n] for n in job.sums) // 2
    slabs = 2 if sums <= 64 else 1
    longest = 64 if job.held == 1 or sums == 128 else 32
    for block, warps in itertools.product((longest, 32, 16), (4, 2)):
        plan = MmaTilePlan(job, mma, warps, slabs, block, 3 if sums <= 32 and block <= 32 else 2)
        if plan.local_bytes <= machine.local_bytes:
            return plan
    return None


class _Rows:
    """Room for `copies` times `rows` rows of a matrix."""

    def __init__(self, source: Heads, rows: int, copies: int, plan: MmaTilePlan, name: str) -> None:
        self.source, self.rows, self.plan, self.pitch = source, rows, plan, _pitch(source.size)
        self.buffer = tl.local(plan.mma.dtype, copies * rows * self.pitch, name)

    def fetch(self, copy: tl.Integer, at: Corner) -> None:
        runs, threads = self.pitch // 8 - 1, self.plan.threads
        for turn in range(ceil_div(self.rows * runs, threads)):
            row, run = divmod(tl.thread_index() + turn * threads, runs)
            offset, present = self.source.locate(at, row, run * 8)
            with tl.when(row < self.rows):
                target = self.buffer, (copy * self.rows + row) * self.pitch + run * 8
                self.plan.mma.copy(target, (self.source.view.buffer, offset), 16, present)

    def square(
        self, copy: tl.Integer, top: tl.Integer, left: int, *, down_first: bool, transposed: bool
    ) -> tl.Value:
        """16 by 16 elements as four 8x8, which step first down the rows or along them."""
        high, low, row = tl.unravel(tl.thread_index() % 32, (2, 2, 8))
        down, along = (low, high) if down_first else (high, low)
        place = (copy * self.rows + top + down * 8 + row) * self.pitch + left + along * 8
        return ptx.load_matrices((self.buffer, place), transposed=transposed)


class _MmaTiles(WarpTiles):
    def __init__(
        self, plan: MmaTilePlan, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]
    ) -> None:
        super().__init__(plan.mma.dtype, plan.slabs, plan.block, plan.warps)
        self.plan, self.at = plan, at
        self.team_top, self.team_rows = ptx.uniform(self.warp) * (16 * plan.slabs), 16 * plan.slabs
        self.held = [_Rows(each, plan.rows, 1, plan, "held") for each in held]
        self.ring = [_Rows(each, plan.block, 2, plan, "ring") for each in streamed]

    def steps(self, stream: BlockStream) -> Iterator[Corner]:
        count = stream.count(self.at.row, self.plan.rows)
        own = stream.count(self.at.row + self.team_top, self.team_rows)

        def fetch(step: tl.Index) -> None:
            with tl.when(step < count):
                for each in self.ring:
                    each.fetch(step % 2, stream.block(step))
            self.plan.mma.commit_copies()

        for each in self.held:
            each.fetch(0, self.at)
        fetch(tl.ZERO)
        with tl.loop("step", count) as step:
            self.plan.mma.wait_for_copies(0)
            tl.barrier()
            fetch(step + 1)
            self.stage = step % 2
            with tl.when(step < own):
                yield stream.block(step)
        self.plan.mma.wait_for_copies(0)

    def zeros(self, size: int) -> Pieces:
        places = itertools.product(range(self.slabs), range(0, round_up(size, 16), 8))
        return [Piece(slab, left, tl.zeros(4, "sum")) for slab, left in places]

    def _multiply(
        self, sums: Pieces, lefts: Sequence[tl.Value], both: tl.Value, first: int
    ) -> None:
        """Add into the 16 columns from `first` on."""
        for piece in sums:
            if first <= piece.left < first + 16:
                half = (piece.left - first) // 8
                right = tl.shuffle([both], [2 * half, 2 * half + 1])
                self.plan.mma.multiply(piece.sums, lefts[piece.slab], right)

    def scores(self) -> list[Pieces]:
        results = [self.zeros(self.block) for _ in self.held]
        tops = [self.warp_top + 16 * slab for slab in range(self.slabs)]
        for sums, held, ring in zip(results, self.held, self.ring, strict=False):
            for k in range(0, ring.source.size, 16):
                lefts = [held.square(0, top, k, down_first=True, transposed=False) for top in tops]
                for first in range(0, self.block, 16):
                    both = ring.square(self.stage, first, k, down_first=False, transposed=False)
                    self._multiply(sums, lefts, both, first)
        return results

    def accumulate(self, terms: Sequence[tuple[Pieces, Pieces, int]]) -> None:
        for sums, scores, n in terms:
            operands, ring = self.as_operands(scores), self.ring[n]
            for k in range(0, self.block, 16):
                lefts = [operands[slab, k] for slab in range(self.slabs)]
                for first in range(0, ring.source.size, 16):
                    both = ring.square(self.stage, k, first, down_first=True, transposed=True)
                    self._multiply(sums, lefts, both, first)
