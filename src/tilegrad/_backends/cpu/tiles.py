"""Tile products on a CPU. The held rows run along the lanes, so a row's work needs no shuffle.

Everything lies in the thread's scratch. The held matrices, the scores and the sums are transposed,
as [strip][column][row], where a strip is as many rows as a register tile has lanes. A block lies as
it came. Both products then broadcast its elements, and load whole vectors of the rest.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._backends.cpu.registers import Accumulators, RegisterTile, transpose
from tilegrad._graph.dtypes import DType
from tilegrad._graph.ops import dense_strides
from tilegrad._kernels.attention.tiles import (
    BlockStream,
    Corner,
    Heads,
    ScorePlace,
    StreamedSums,
    TileProblem,
    Tiles,
    Update,
)
from tilegrad._kernels.machine import Machine, ceil_div, round_up
from tilegrad._kernels.pointwise import narrowed
from tilegrad._kernels.vectors import Vectors

MOST_STREAMED_BYTES = 4 << 20
"""Every thread needs so much scratch to keep the sums of a whole head."""


@dataclass(frozen=True)
class CpuTilePlan:
    job: TileProblem
    tile: RegisterTile
    rows: int
    cores: int
    block = 64
    threads = 1
    residents = 0

    def begin(self, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]) -> Tiles:
        return _CpuTiles(self, held, at, streamed)

    def suits_whole_heads(self, heads: int, sharing: int) -> bool:
        """Five products instead of seven must make up for any cores that are left idle."""
        fits = 4 * sharing * self.job.columns * self.job.sizes[0] <= MOST_STREAMED_BYTES
        return fits and 5 * round_up(heads, self.cores) < 7 * heads

    def streamed_sums(self, sharing: int) -> StreamedSums:
        return _StreamedSums(self, sharing)


def tile_plan(job: TileProblem, machine: Machine) -> CpuTilePlan:
    """The widest register tile, unless a narrower one pads the rows clearly less."""
    tile = RegisterTile(6, 4 if machine.registers == 32 and job.rows > 32 else 2, machine.lanes)
    narrower = RegisterTile(8, 3, machine.lanes)
    padded, less = (round_up(job.rows, each.columns) for each in (tile, narrower))
    if tile.vectors == 4 and less < 0.95 * padded:
        return CpuTilePlan(job, narrower, min(less, 96), machine.units)
    return CpuTilePlan(job, tile, min(round_up(job.rows, tile.columns), 64), machine.units)


@dataclass(frozen=True)
class _Transposed:
    """Room for `columns` of each of the tile's rows, of which `used` matter."""

    buffer: tl.Buffer
    columns: int
    strip: int
    used: tl.Integer

    def locate(self, row: tl.Index, column: tl.Integer) -> tl.Index:
        strip, within = divmod(row, self.strip)
        return (strip * self.columns + column) * self.strip + within


class _CpuTiles(Tiles):
    team_top = tl.ZERO

    def __init__(
        self, plan: CpuTilePlan, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]
    ) -> None:
        self.plan, self.tile, self.at, self.streamed = plan, plan.tile, at, streamed
        self.lanes, self.team_rows, strip = plan.tile.lanes, plan.rows, plan.tile.columns
        self.rows = [tl.lane(self.lanes) + first for first in range(0, plan.rows, self.lanes)]
        self.strips = (tl.minimum(plan.job.rows - at.row, plan.rows) + strip - 1) // strip
        self.width = tl.Index(plan.block)
        columns = round_up(plan.block, self.tile.rows)
        self.blocks = [tl.local(DType.float32, columns * x.size, "block") for x in streamed]
        self.products = [self.zeros(columns) for _ in held]
        self.held = [self._scratch(each.size) for each in held]
        for source, target in zip(held, self.held, strict=True):
            for top, left in self._squares(source.size):
                along = left + tl.lane(self.lanes)
                turned = transpose([source.load(at, top + n, along) for n in range(self.lanes)])
                for n, value in enumerate(turned):
                    tl.store(
                        target.buffer, target.locate(top + tl.lane(self.lanes), left + n), value
                    )

    def _scratch(self, columns: int) -> _Transposed:
        buffer = tl.local(DType.float32, self.plan.rows * columns, "turned")
        return _Transposed(buffer, columns, self.tile.columns, columns)

    def _squares(self, size: int) -> Iterator[tuple[tl.Index, tl.Index]]:
        with tl.loop("down", self.plan.rows // self.lanes) as down:
            with tl.loop("along", size // self.lanes) as along:
                yield down * self.lanes, along * self.lanes

    def zeros(self, size: int) -> _Transposed:
        sums = self._scratch(size)
        for at in Vectors(sums.buffer.size, self.lanes):
            tl.store(sums.buffer, at, tl.literal(0, tl.Type.F32))
        return sums

    def steps(self, stream: BlockStream) -> Iterator[Corner]:
        """A block is copied, since rows that lie far apart fight over a few sets of the cache."""
        job, step_of = self.plan.job, self.tile.rows
        with tl.loop("step", stream.count(self.at.row, self.plan.rows)) as step:
            block = stream.block(step)
            self.width = tl.minimum(job.columns - block.row, self.plan.block)
            for source, target in zip(self.streamed, self.blocks, strict=True):
                with tl.loop("row", (self.width + step_of - 1) // step_of * step_of) as row:
                    for first in range(0, source.size, self.lanes):
                        column = tl.lane(self.lanes) + first
                        tl.store(
                            target, row * source.size + column, source.load(block, row, column)
                        )
            yield block

    def _multiply(
        self,
        out: _Transposed,
        first: tl.Index,
        count: int,
        left: Callable[[tl.Index, tl.Index], tl.Index],
        block: tl.Buffer,
        right: _Transposed,
        strip: tl.Index,
        *,
        resume: bool,
    ) -> None:
        """`count` columns of a strip of `out`: over the columns k of `right`, the sum of those
        times the block's element at `left(out's column, k)`.
        """
        top = strip * self.tile.columns
        tile = replace(self.tile, rows=count)
        sums = Accumulators(tile, out.buffer, lambda n: out.locate(top, first + n), resume)
        unroll = 4 if isinstance(right.used, int) and right.used % 4 == 0 else 2
        with tl.loop("k", (right.used + unroll - 1) // unroll) as turn:
            for k in (turn * unroll + each for each in range(unroll)):
                at = [left(first + n, k) for n in range(count)]
                sums.step(block, at, right.buffer, right.locate(top, k))
        sums.store()

    def scores(self) -> list[_Transposed]:
        count = self.tile.rows
        for out, held, block in zip(self.products, self.held, self.blocks, strict=False):
            place = _by_rows(held.columns)
            with tl.loop("strip", self.strips) as strip:
                with tl.loop("tile", (self.width + count - 1) // count) as n:
                    self._multiply(out, n * count, count, place, block, held, strip, resume=False)
        even = (self.width + 1) // 2 * 2
        return [replace(each, used=even) for each in self.products]

    def accumulate(self, terms: Sequence[tuple[_Transposed, _Transposed, int]]) -> None:
        count, precision = self.tile.rows, self.plan.job.precision
        for sums, scores, n in terms:
            if precision.is_mixed:
                self.update([scores], lambda _, value: [narrowed(value, precision.operands)])
            (whole, rest), place = divmod(sums.columns, count), _by_columns(sums.columns)
            with tl.loop("strip", self.strips) as strip:
                operands = place, self.blocks[n], scores, strip
                with tl.loop("tile", whole) as number:
                    self._multiply(sums, number * count, count, *operands, resume=True)
                if rest:
                    self._multiply(sums, tl.Index(whole * count), rest, *operands, resume=True)

    def update(self, fragments: Sequence[_Transposed], change: Update) -> None:
        with tl.loop("column", fragments[0].used) as column:
            for slot, row in enumerate(self.rows):
                places = [(each.buffer, each.locate(row, column)) for each in fragments]
                changed = change(ScorePlace(slot, column), *(tl.load(*place) for place in places))
                for place, value in zip(places, changed or (), strict=False):
                    tl.store(*place, value)

    def across_rows(self, parts: Sequence[tl.Value], combine: object) -> Sequence[tl.Value]:
        return parts

    def owns_rows(self) -> tl.Condition:
        return True

    def store(self, sums: _Transposed, out: Heads, at: Corner, factors: Sequence[tl.Value]) -> None:
        self.update([sums], lambda cell, value: [value * factors[cell.slot]])
        for top, left in self._squares(out.size):
            places = (sums.locate(top + tl.lane(self.lanes), left + n) for n in range(self.lanes))
            for n, value in enumerate(transpose([tl.load(sums.buffer, each) for each in places])):
                out.store(at, top + n, left + tl.lane(self.lanes), value)


class _StreamedSums:
    """Here the lanes run along a row: nothing is transposed, and the scores are broadcast.

    Each block's sums have room for whole register tiles, as [head][block][row][column].
    """

    def __init__(self, plan: CpuTilePlan, sharing: int) -> None:
        self.plan, self.sharing, self.size = plan, sharing, plan.job.sizes[0]
        blocks = ceil_div(plan.job.columns, plan.block)
        self.shape = sharing, blocks, round_up(plan.block, plan.tile.rows), self.size
        self.sums = tl.local(DType.float32, math.prod(self.shape), "streamed_sums")
        self.held = tl.local(DType.float32, plan.rows * self.size, "held")
        self.height = tl.Index(plan.rows)
        for at in Vectors(self.sums.size, plan.tile.lanes):
            tl.store(self.sums, at, tl.literal(0, tl.Type.F32))

    def _locate(self, *at: tl.Integer) -> tl.Index:
        return tl.dot(at, dense_strides(self.shape, range(4)))

    def hold(self, source: Heads, at: Corner) -> None:
        self.height = tl.minimum(self.plan.job.rows - at.row, self.plan.rows)
        with tl.loop("row", self.height) as row:
            for column in Vectors(self.size, self.plan.tile.lanes):
                tl.store(self.held, row * self.size + column, source.load(at, row, column))

    def accumulate(self, block: Corner, scores: _Transposed) -> None:
        """The sum stops at the last held row, since the scores past it may be infinite."""
        plan, count, unroll = self.plan, self.plan.tile.rows, math.gcd(self.plan.job.rows, 4)
        width = tl.minimum(plan.job.columns - block.row, plan.block)
        own = block.head % self.sharing, block.row // plan.block
        for columns in Vectors(self.size, plan.tile.columns):
            tile = replace(plan.tile, vectors=columns.lanes // plan.tile.lanes)
            left = columns.at_lane(0)
            with tl.loop("strip", (width + count - 1) // count) as strip:
                places = [self._locate(*own, strip * count + n, left) for n in range(count)]
                sums = Accumulators(tile, self.sums, places.__getitem__, resume=True)
                with tl.loop("k", self.height // unroll) as turn:
                    for k in (turn * unroll + each for each in range(unroll)):
                        at = [scores.locate(k, strip * count + n) for n in range(count)]
                        sums.step(scores.buffer, at, self.held, k * self.size + left)
                sums.store()

    def store(self, out: Heads, at: Corner, factor: float) -> None:
        with tl.loop("head", self.sharing) as head, tl.loop("row", self.plan.job.columns) as row:
            for column in Vectors(self.size, self.plan.tile.lanes):
                offset = self._locate(head, *divmod(row, self.plan.block), column)
                total = tl.load(self.sums, offset)
                out.store(at._replace(head=at.head + head), row, column, total * factor)


def _by_rows(size: int) -> Callable[[tl.Index, tl.Index], tl.Index]:
    return lambda row, k: row * size + k


def _by_columns(size: int) -> Callable[[tl.Index, tl.Index], tl.Index]:
    return lambda column, k: k * size + column
