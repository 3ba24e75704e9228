"""Tile products on Hopper. Each warpgroup has 64 rows, and the copy engine streams the blocks.

The warpgroups of a multiprocessor drift apart, so one's softmax runs beside another's products.
There is no producer warp, whose registers are better spent on one more resident group: one thread
refills a stage of the ring when all warps have let go of it.

Matrices lie in shared memory as boxes, 64 columns wide, with the 128-byte swizzle. The held ones
stay there: ptxas 13.0 overwrites a left operand that is kept in registers around the loop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.tensor_maps import TiledMap
from tilegrad._backends.cuda.tiles.fragments import Piece, Pieces, WarpTiles
from tilegrad._kernels.attention.tiles import BlockStream, Corner, Heads, TileProblem, Tiles
from tilegrad._kernels.machine import Machine, ceil_div, round_up
from tilegrad._kernels.matmul.problem import Axes

WARPGROUP, BOX = 128, 64


@dataclass(frozen=True)
class WgmmaTilePlan:
    """A warpgroup that `drains` waits for a step's last products before it starts the next step's
    first. It then needs no registers for both at once.
    """

    job: TileProblem
    warpgroups: int
    block: int
    stages: int
    residents: int
    drains: bool = True

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def threads(self) -> int:
        return WARPGROUP * self.warpgroups

    @property
    def local_bytes(self) -> int:
        widths = [round_up(size, BOX) for size in self.job.sizes]
        held = self.rows * sum(widths[: self.job.held])
        tables = 48 * round_up(self.block, 32) * self.warpgroups if self.job.held == 2 else 0
        return 2 * (held + self.stages * self.block * sum(widths)) + tables + 1024

    def begin(self, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]) -> Tiles:
        return _WarpgroupTiles(self, held, at, streamed)


def tile_plan(job: TileProblem, machine: Machine) -> WgmmaTilePlan:
    """Many warpgroups matter most, and then long blocks. Of the plans that fit, the first is taken.

    Each is (warpgroups, block, residents), and was the fastest on an H200 for its job.
    """
    size, sums = max(job.sizes), sum(job.sizes[n] for n in job.sums)
    if job.held == 1 and job.is_heavy:
        best = (2, 64, 2) if size <= 64 else (2, 64, 1)
    elif job.held == 1:
        best = (2, 128, 2) if size <= 64 else (3, 128, 1) if size <= 128 else (2, 64, 1)
    elif size <= 64:
        best = (2, 64, 2) if len(job.sums) == 1 else (1, 64, 3)
    else:
        best = (2, 128, 1) if sums <= 128 and len(job.sums) == 1 else (2, 64, 1)
    drains = len(job.sums) == 1 or size <= 64
    plans = (
        WgmmaTilePlan(
            job, min(warpgroups, ceil_div(job.rows, 64)), _even(block, job), n, residents, drains
        )
        for warpgroups, block, residents in (best, (2, 64, 1), (1, 64, 1), (1, 32, 1))
        for n in (3, 2)
    )
    return next(x for x in plans if x.local_bytes * x.residents <= machine.local_bytes)


def _even(block: int, job: TileProblem) -> int:
    """The shortest block that covers the columns in as few steps."""
    return round_up(ceil_div(job.columns, ceil_div(job.columns, block)), 16)


class _Boxes:
    """Room for `copies` times `rows` rows of a matrix, and the copy engine's way to fill one."""

    def __init__(self, source: Heads, rows: int, copies: int, name: str) -> None:
        view = source.view
        batch, length = Axes(source.shape[:2], view.strides[:2]), source.shape[2]
        pitch = view.strides[2] if length > 1 else BOX
        self.map = TiledMap(view.buffer, view.offset, source.size, length, pitch, rows, batch)
        self.size, self.count, self.box_size = source.size, ceil_div(source.size, BOX), rows * BOX
        size = copies * self.count * self.box_size
        self.buffer = tl.local(view.buffer.dtype, size, name, align=1024)
        self.nbytes = 2 * self.count * self.box_size
        self._descriptors = {
            each: ptx.matrix_descriptor((self.buffer, 0), along_k=each, box_size=self.box_size)
            for each in (True, False)
        }

    def fetch(self, copy: tl.Integer, at: Corner, done: ptx.Address) -> None:
        for box in range(self.count):
            target = self.buffer, (copy * self.count + box) * self.box_size
            ptx.copy_tile(target, self.map, at[:2], at.row, tl.Index(box * BOX), done)

    def descriptor(self, copy: tl.Integer, row: tl.Integer, *, along_k: bool) -> tl.Value:
        start = tl.ZERO + copy * self.count * self.box_size + row * BOX
        return ptx.moved(self._descriptors[along_k], start // 8)

    def skip(self, rows: int, columns: int) -> int:
        """What moves a descriptor on by so many."""
        return (columns // BOX * self.box_size + rows * BOX + columns % BOX) // 8


class _WarpgroupTiles(WarpTiles):
    team_rows = 64

    def __init__(
        self, plan: WgmmaTilePlan, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]
    ) -> None:
        super().__init__(plan.job.precision.operands, 1, plan.block, 4 * plan.warpgroups)
        self.plan, self.at = plan, at
        self.team_top = (
            ptx.uniform(tl.thread_index() // WARPGROUP) * 64 if plan.warpgroups > 1 else tl.ZERO
        )
        self.held = [_Boxes(each, plan.rows, 1, "held") for each in held]
        self.ring = [_Boxes(each, plan.block, plan.stages, "ring") for each in streamed]
        self.full = ptx.Barriers(plan.stages + 1, 1, "full")  # The last is for the held tiles.
        self.empty = ptx.Barriers(plan.stages, self.warps, "empty")
        self.under_way: list[tl.Variable] = []
        ptx.publish_barriers()

    def steps(self, stream: BlockStream) -> Iterator[Corner]:
        plan, stages = self.plan, self.plan.stages
        count = stream.count(self.at.row, plan.rows)
        # A warpgroup may leave out only steps whose stages need no refill.
        spared = (count - stream.count(self.at.row + self.team_top, 64)).value()
        own = count - tl.minimum(tl.symbol(spared, count.high + 1), stages - 1)
        busiest = plan.warpgroups - 1 if stream.rises else 0
        is_producer = ptx.uniform(tl.thread_index() // 32).equals(4 * busiest)

        def fetch(step: tl.Index, stage: tl.Index) -> None:
            self.full.arrive_expecting(stage, sum(each.nbytes for each in self.ring))
            for each in self.ring:
                each.fetch(stage, stream.block(step), (self.full.buffer, stage))

        with tl.when(is_producer), tl.when(ptx.elected()):
            self.full.arrive_expecting(stages, sum(each.nbytes for each in self.held))
            for each in self.held:
                each.fetch(0, self.at, (self.full.buffer, stages))
            with tl.loop("first", tl.minimum(count, stages)) as first:
                fetch(first, first)
        self.full.wait(stages, tl.ZERO)

        def refill(step: tl.Index) -> None:
            """Let go of the step before's stage, and have it filled again."""
            parity, stage = divmod(before.take(), stages)
            with tl.when(tl.all_of(step >= 1, ptx.elected())):
                self.empty.arrive(stage)
            is_due = tl.all_of(is_producer, step >= 1, step + stages - 1 < count)
            with tl.when(is_due), tl.when(ptx.elected()):
                self.empty.wait(stage, parity)
                fetch(step + stages - 1, stage)

        cursor, before = (tl.Counter([2, stages], start) for start in (0, 2 * stages - 1))
        with tl.loop("step", own) as step:
            parity, self.stage = divmod(cursor.take(), stages)
            self.step, self.refill = step, refill
            self.full.wait(self.stage, parity)
            yield stream.block(step)
        ptx.wait_for_products(0, self.under_way)
        with tl.when(own < 1):
            for sums in self.under_way:
                sums.set(tl.literal(0, tl.Type.F32))

    def scores(self) -> list[Pieces]:
        """Waiting for these also ends the last step's products, which frees its stage."""
        plan = self.plan
        results = [ptx.unset_sums(plan.block // 2) for _ in self.held]
        held = [each.descriptor(0, self.team_top, along_k=True) for each in self.held]
        blocks = [each.descriptor(self.stage, 0, along_k=True) for each in self.ring]
        ptx.begin_products()
        for n, (sums, ring, block) in enumerate(zip(results, self.ring, blocks, strict=False)):
            for k in range(0, ring.size, 16):
                left, right = held[n] + self.held[n].skip(0, k), block + ring.skip(0, k)
                ptx.wgmma(self.dtype, sums, left, right, add=k > 0, along_k=(True, True))
        ptx.commit_products()
        ptx.wait_for_products(0, [*results, *self.under_way])
        self.refill(self.step)
        return [[Piece(0, 0, sums)] for sums in results]

    def zeros(self, size: int) -> Pieces:
        """The first step overwrites them, and `steps` clears them if there is none."""
        lefts = range(0, size, 2 * BOX)
        pieces = [Piece(0, x, ptx.unset_sums(min(2 * BOX, size - x) // 2)) for x in lefts]
        self.under_way += [each.sums for each in pieces]
        return pieces

    def accumulate(self, terms: Sequence[tuple[Pieces, Pieces, int]]) -> None:
        operands = [self.as_operands(scores) for _, scores, _ in terms]
        blocks = [self.ring[n].descriptor(self.stage, 0, along_k=False) for _, _, n in terms]
        ptx.begin_products(self.under_way)
        for (sums, _, n), lefts, block in zip(terms, operands, blocks, strict=True):
            for (_, k), left in lefts.items():
                for piece in sums:
                    right = block + self.ring[n].skip(k, piece.left)
                    add = True if k else self.step >= 1
                    ptx.wgmma(self.dtype, piece.sums, left, right, add=add, along_k=(True, False))
        ptx.commit_products()
        if self.plan.drains:
            ptx.wait_for_products(0, self.under_way)
