"""Tile products by `mma.sync`. Each warp has 16 or 32 rows, and all share the blocks.

Blocks come by asynchronous copies into two stages, so a step needs one barrier.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.shared_tiles import SharedTile, pitch_for
from tilegrad._backends.cuda.tiles.fragments import Piece, Pieces, WarpTiles
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.attention.tiles import BlockStream, Corner, Heads, TileProblem, Tiles
from tilegrad._kernels.machine import Machine, round_up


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
        pitches = [pitch_for(round_up(size, 16), self.mma) for size in self.job.sizes]
        elements = self.rows * sum(pitches[: self.job.held]) + 2 * self.block * sum(pitches)
        return self.mma.dtype.itemsize * elements + 12 * self.block * self.warps + 512

    def begin(self, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]) -> Tiles:
        return _MmaTiles(self, held, at, streamed)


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


class _MmaTiles(WarpTiles):
    def __init__(
        self, plan: MmaTilePlan, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]
    ) -> None:
        super().__init__(plan.mma.dtype, plan.slabs, plan.block, plan.warps)
        self.plan, self.mma, self.at = plan, plan.mma, at
        self.team_top, self.team_rows = ptx.uniform(self.warp) * (16 * plan.slabs), 16 * plan.slabs
        self.held = [(each, self._shared(each, plan.rows, 1)) for each in held]
        self.rings = [(each, self._shared(each, plan.block, 2)) for each in streamed]

    def _shared(self, source: Heads, rows: int, stages: int) -> SharedTile:
        return SharedTile(
            source.view.buffer,
            (rows, round_up(source.size, 16)),
            along_k=True,
            stages=stages,
            threads=self.plan.threads,
            mma=self.mma,
        )

    def _fetch(self, tiles: list[tuple[Heads, SharedTile]], stage: tl.Index, at: Corner) -> None:
        for source, tile in tiles:
            for store in tile.fetch(stage, functools.partial(source.locate, at)):
                store()

    def steps(self, stream: BlockStream) -> Iterator[Corner]:
        count = stream.count(self.at.row, self.plan.rows)
        own = stream.count(self.at.row + self.team_top, self.team_rows)

        def fetch(step: tl.Index) -> None:
            with tl.when(step < count):
                self._fetch(self.rings, step % 2, stream.block(step))
            self.mma.commit_copies()

        self._fetch(self.held, tl.ZERO, self.at)
        fetch(tl.ZERO)
        with tl.loop("step", count) as step:
            self.mma.wait_for_copies(0)
            tl.barrier()
            fetch(step + 1)
            self.stage = step % 2
            with tl.when(step < own):
                yield stream.block(step)
        self.mma.wait_for_copies(0)

    def zeros(self, size: int) -> Pieces:
        places = itertools.product(range(self.slabs), range(0, round_up(size, 16), 8))
        return [Piece(slab, left, tl.zeros(4, "sum")) for slab, left in places]

    def _multiply(
        self, sums: Pieces, lefts: Sequence[tl.Value], right: Callable[[int], tl.Value]
    ) -> None:
        self.mma.add_product({(x.slab, x.left): x.sums for x in sums}, lefts, right)

    def scores(self) -> list[Pieces]:
        results = [self.zeros(self.block) for _ in self.held]
        tops = [self.warp_top + 16 * slab for slab in range(self.slabs)]
        for sums, (source, held), (_, ring) in zip(results, self.held, self.rings, strict=False):
            for k in range(0, source.size, self.mma.depth):
                lefts = [held.fragment(0, top, k, k_first=False) for top in tops]
                self._multiply(sums, lefts, ring.columns(self.stage, 0, k))
        return results

    def as_operands(self, scores: Pieces) -> dict[tuple[int, int], tl.Value]:
        """In tf32 a lane should have columns four apart, but has neighbours.

        The order of a sum is free, so the other operand gives it neighbours too.
        """
        if self.dtype is not DType.float32:
            return super().as_operands(scores)
        words = ((x, tl.shuffle([x.sums.get()], [0, 2, 1, 3]).bits_as(tl.Type.U32)) for x in scores)
        return {(x.slab, x.left): self.mma.to_tf32(own) for x, own in words}

    def accumulate(self, terms: Sequence[tuple[Pieces, Pieces, int]]) -> None:
        for sums, scores, n in terms:
            operands, ring = self.as_operands(scores), self.rings[n][1].transposed()
            for k in range(0, self.block, self.mma.depth):
                lefts = [operands[slab, k] for slab in range(self.slabs)]
                self._multiply(sums, lefts, ring.columns(self.stage, 0, k, paired=True))
