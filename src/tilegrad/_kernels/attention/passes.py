"""Attention that never stores its scores (Dao et al., 2022), as three kernels over `Tiles`.

    forward     holds q, streams k and v        out = softmax(q k') v, by the online softmax
    queries     holds q and g, streams k and v  dq = slopes k
    keys        holds k and v, streams q and g  dv = weights' g and dk = slopes' q

The backward kernels each form the weights again, and slopes = weights * (g v' - delta). That makes
seven products where five would do, but no two groups add into one place, so the bits never vary.
A CPU's core may instead take a whole head, and then the keys' kernel keeps dq's sums as well.
Blocks that a causal mask hides are skipped, and only those on its edge are masked.

Exponentials are powers of two. Without a bias, the scale and log2(e) fold into one multiply-add.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.node import Node, is_constant
from tilegrad._kernels.attention.tiles import (
    BlockStream,
    Corner,
    Fragment,
    Heads,
    ScorePlace,
    StreamedSums,
    TilePlan,
    TileProblem,
    Tiles,
    WholeHeadPlan,
)
from tilegrad._kernels.machine import ceil_div
from tilegrad._kernels.pointwise import Evaluator
from tilegrad._kernels.views import BufferView
from tilegrad._lang import maths

LOG2_E = math.log2(math.e)
SECTION_BYTES = 16 << 20
"""Heads are taken in sections whose streamed matrices fit in a GPU's L2 cache together."""


def has_plain_scores(op: ops.AttentionPass, bias: Node) -> bool:
    """Whether the products alone say which score is the largest."""
    return is_constant(bias, 0) and op.scale > 0


def jobs(op: ops.AttentionPass, q: ops.Shape, v: ops.Shape, most_sums: int) -> list[TileProblem]:
    """The forward kernel's, the queries' kernel's, and then those of the keys.

    If dk and dv have more than `most_sums` columns together, they get a kernel each.
    """

    def job(rows: int, columns: int, held: int, *sums: int) -> TileProblem:
        return TileProblem(
            rows=rows,
            columns=columns,
            sizes=(q[3], v[3]),
            held=held,
            sums=sums,
            precision=op.precision,
            causal=op.causal,
        )

    of_queries = [job(q[2], v[2], 1, 1), job(q[2], v[2], 2, 0)]
    if q[3] + v[3] <= most_sums:
        return [*of_queries, job(v[2], q[2], 2, 0, 1)]
    return [*of_queries, job(v[2], q[2], 2, 0), job(v[2], q[2], 1, 1)]


@dataclass(frozen=True)
class AttentionKernels:
    """`inputs` computes elements of `bias` and `keep`. `plan_for` gives a job its tiles."""

    op: ops.AttentionPass
    q: Heads
    k: Heads
    v: Heads
    bias: Node
    keep: Node
    inputs: Evaluator
    jobs: Sequence[TileProblem]
    plan_for: Callable[[TileProblem], TilePlan]

    @property
    def is_plain(self) -> bool:
        return has_plain_scores(self.op, self.bias)

    def forward(self, out: Heads, largest: BufferView, total: BufferView) -> tl.Kernel:
        job = self.jobs[0]
        with self._kernel("forward", job, [self.q], [self.k, self.v], out) as (kernel, tile):
            tiles, softmax = tile.tiles, _OnlineSoftmax(self, tile.tiles)
            sums = tiles.zeros(self.v.size)
            for block in tiles.steps(tile.stream()):
                (scores,) = tiles.scores()
                tile.finish_scores(scores, block)
                softmax.advance(scores, sums, tile.keep_of(block))
                tiles.accumulate([(sums, scores, 1)])
            peaks, totals = softmax.results()
            tiles.store(sums, out, tile.at, [1 / each for each in totals])
            for view, values in (largest, peaks), (total, totals):
                statistic = Heads(view, (*self.q.shape[:3], 1))
                with tl.when(tiles.owns_rows()):
                    for row, value in zip(tiles.rows, values, strict=True):
                        statistic.store(tile.at, row, tl.ZERO, value)
        return kernel

    def backward(
        self, g: Heads, statistics: Sequence[Node], gradients: Sequence[Heads]
    ) -> list[tl.Kernel]:
        """weights = 2^(score * log2(e) + offset), with `statistics` (shift, offset, delta).

        Scores with a bias have their shift taken off first, since they may be huge. The keys' and
        values' gradients may have several parts to a head, each from its share of the query heads.
        """
        _, of_queries, *of_keys = self.jobs
        queries, keys = [self.q, g], [self.k, self.v]
        plan, (batch, heads, _, _) = self.plan_for(of_keys[0]), gradients[1].shape
        sharing = self.q.shape[1] // heads
        if isinstance(plan, WholeHeadPlan) and plan.suits_whole_heads(batch * heads, sharing):
            return [self._whole_heads(plan, g, statistics, gradients)]
        kernels = [self._gradients("queries", of_queries, queries, keys, statistics, gradients)]
        for job in of_keys:
            kernels.append(self._gradients("keys", job, keys, queries, statistics, gradients[1:]))
        return kernels

    def _gradients(
        self,
        name: str,
        job: TileProblem,
        held: Sequence[Heads],
        streamed: Sequence[Heads],
        statistics: Sequence[Node],
        outs: Sequence[Heads],
    ) -> tl.Kernel:
        with self._kernel(name, job, held, streamed, outs[0]) as (kernel, tile):
            self._tile_gradients(tile, job, statistics, outs)
        return kernel

    def _whole_heads(
        self, plan: WholeHeadPlan, g: Heads, statistics: Sequence[Node], outs: Sequence[Heads]
    ) -> tl.Kernel:
        job, (batch, heads, rows, _) = self.jobs[-1], outs[1].shape
        sharing, parts = self.q.shape[1] // heads, heads // self.k.shape[1]
        with tl.kernel(self._name("backward"), batch * heads) as kernel:
            number, head = divmod(tl.group_index(), heads)
            dq = plan.streamed_sums(sharing)
            with tl.loop("tile", ceil_div(rows, plan.rows)) as n:
                at = Corner(number, head, n * plan.rows)
                dq.hold(self.k, source := at._replace(head=head // parts))
                tiles = plan.begin([self.k, self.v], source, [self.q, g])
                tile = _Tile(self, plan, tiles, at, True, sharing)
                self._tile_gradients(tile, job, statistics, outs[1:], dq)
            dq.store(outs[0], Corner(number, head * sharing, tl.ZERO), self.op.scale)
        kernel.operations = self._operations(3 * self.q.size + 2 * self.v.size)
        return kernel

    def _tile_gradients(
        self,
        tile: "_Tile",
        job: TileProblem,
        statistics: Sequence[Node],
        outs: Sequence[Heads],
        of_streamed: StreamedSums | None = None,
    ) -> None:
        """Sums 0 are of the slopes, and sums 1 of the weights."""
        tiles = tile.tiles
        sums = {n: tiles.zeros(job.sizes[n]) for n in job.sums}
        by_query = tile.by_query(statistics[1:] if self.is_plain else statistics)
        for block in tiles.steps(tile.stream()):
            of_cell = by_query(block)
            fragments = tiles.scores()
            tile.finish_scores(fragments[0], block)
            self._differentiate(tiles, fragments, of_cell, tile.keep_of(block))
            tiles.accumulate([(sums[n], fragments[1 - n], n) for n in job.sums])
            if of_streamed:
                of_streamed.accumulate(block, fragments[1])
        for n, each in sums.items():
            factor = tl.literal(1 if n else self.op.scale, tl.Type.F32)
            tiles.store(each, outs[n], tile.at, [factor] * len(tiles.rows))

    def _differentiate(
        self,
        tiles: Tiles,
        fragments: Sequence[Fragment],
        statistics: Callable[[ScorePlace], Sequence[tl.Value]],
        keep: Callable[[ScorePlace, tl.Value], tl.Value],
    ) -> None:
        """Turn the scores into weights, and the products g v', if there are any, into slopes."""

        def change(cell: ScorePlace, score: tl.Value, *products: tl.Value) -> list[tl.Value]:
            *shift, offset, delta = statistics(cell)
            if shift:
                weight = maths.exp2(tl.fma(score - shift[0], LOG2_E, offset))
            else:
                weight = maths.exp2(tl.fma(score, self.op.scale * LOG2_E, offset))
            return [keep(cell, weight), *(weight * (keep(cell, x) - delta) for x in products)]

        tiles.update(fragments, change)

    @contextmanager
    def _kernel(
        self,
        name: str,
        job: TileProblem,
        held: Sequence[Heads],
        streamed: Sequence[Heads],
        out: Heads,
    ) -> Iterator[tuple[tl.Kernel, "_Tile"]]:
        """Within a section, the tiles with the most steps start first."""
        plan, (batch, heads, rows, _) = self.plan_for(job), out.shape
        count, holds_keys = ceil_div(rows, plan.rows), name == "keys"
        most = max(1, SECTION_BYTES // (2 * job.columns * sum(job.sizes))) if job.causal else 1
        section = max(n for n in range(1, min(most, batch * heads) + 1) if batch * heads % n == 0)
        groups = batch * heads * count
        with tl.kernel(self._name(name), groups, plan.threads, residents=plan.residents) as kernel:
            outer, tile, inner = tl.unravel(tl.group_index(), (0, count, section))
            tile = tile if holds_keys else count - 1 - tile
            at = Corner(*divmod(outer * section + inner, heads), tile * plan.rows)
            source = at._replace(head=at.head // (heads // held[0].shape[1]))
            tiles = plan.begin(held[: job.held], source, streamed)
            sharing = self.q.shape[1] // (heads if holds_keys else self.k.shape[1])
            yield kernel, _Tile(self, plan, tiles, at, holds_keys, sharing)
        depth = sum(job.sizes[: job.held]) + sum(job.sizes[n] for n in job.sums)
        kernel.operations = self._operations(depth)

    def _name(self, kind: str) -> str:
        return f"attention_{kind}_{'x'.join(map(str, self.q.shape))}"

    def _operations(self, depth: int) -> int:
        """Of products that have `depth` terms for each score."""
        return math.prod(self.q.shape[:3]) * self.k.shape[2] * depth * (1 if self.op.causal else 2)


@dataclass(frozen=True)
class _Tile:
    """A group's tile. Its rows are queries and its columns keys, unless it `holds_keys`.

    So many heads of queries are `sharing` its keys.
    """

    attention: AttentionKernels
    plan: TilePlan
    tiles: Tiles
    at: Corner
    holds_keys: bool
    sharing: int

    @property
    def columns(self) -> int:
        return (self.attention.q if self.holds_keys else self.attention.k).shape[2]

    def stream(self) -> BlockStream:
        """Blocks come in the order that puts the mask's edge last."""
        (batch, head, top), size, sharing = self.at, self.plan.block, self.sharing
        causal = self.attention.op.causal

        if not self.holds_keys:
            start, _ = self._blocks_seen(top, self.plan.rows)

            def of_keys(first: tl.Index, rows: int) -> tl.Index:
                _, end = self._blocks_seen(first, rows)
                end = _least(end, (first + rows + size - 1) // size) if causal else end
                return _between(start, end)

            def keys(step: tl.Index) -> Corner:
                return Corner(batch, head // sharing, (start + step) * size)

            return BlockStream(of_keys, keys, rises=True)

        _, end = self._blocks_seen(top, self.plan.rows)

        def of_queries(first: tl.Index, rows: int) -> tl.Index:
            start = first // size if causal else self._blocks_seen(first, rows)[0]
            return _between(start, end) * sharing

        def queries(step: tl.Index) -> Corner:
            turn, own = divmod(step, sharing)
            return Corner(batch, head * sharing + own, _between(turn + 1, end) * size)

        return BlockStream(of_queries, queries, rises=False)

    def _blocks_seen(self, first: tl.Index, rows: int) -> tuple[tl.Index, tl.Index]:
        """The range of blocks that the bias leaves open to some rows."""
        bias, inputs, size = self.attention.bias, self.attention.inputs, self.plan.block
        if bias.op != ops.BlockDiagonal() or bias in inputs.sources:
            return tl.ZERO, tl.Index(ceil_div(self.columns, size))
        start, end = (
            tl.symbol(inputs.at(bound, (tl.minimum(row, self.columns - 1),)), self.columns + 1)
            for bound, row in zip(bias.inputs[1:], (first, first + rows - 1), strict=True)
        )
        return start // size, (end + size - 1) // size

    def _place(self, block: Corner, cell: ScorePlace) -> tuple[tl.Index, ...]:
        """A cell's (batch, head, query, key)."""
        row, column = self.at.row + self.tiles.rows[cell.slot], block.row + cell.column
        if self.holds_keys:
            return block.batch, block.head, column, row
        return self.at.batch, self.at.head, row, column

    def _input(self, node: Node, at: Sequence[tl.Index]) -> tl.Value:
        """Beyond the node's edge, the value means nothing."""
        inside = tl.all_of(at[2] < node.shape[2], at[3] < node.shape[3])
        return self.attention.inputs.at(node, tuple(at), inside)

    def finish_scores(self, scores: Fragment, block: Corner) -> None:
        """Add the bias, if there is one, and mask what lies beyond an edge."""
        attention, tiles = self.attention, self.tiles

        def biased(cell: ScorePlace, product: tl.Value) -> list[tl.Value]:
            bias = self._input(attention.bias, self._place(block, cell))
            return [tl.fma(product, attention.op.scale, bias)]

        def masked(cell: ScorePlace, score: tl.Value) -> list[tl.Value]:
            _, _, query, key = self._place(block, cell)
            visible = query - key >= 0 if attention.op.causal else True
            inside = block.row + cell.column < self.columns
            return [tl.where(tl.all_of(inside, visible), score, -math.inf).spread(score.lanes)]

        if not attention.is_plain:
            tiles.update([scores], biased)
        top, whole = self.at.row + tiles.team_top, [block.row + self.plan.block < self.columns + 1]
        if attention.op.causal and self.holds_keys:
            whole.append(top + tiles.team_rows - 2 < block.row)
        elif attention.op.causal:
            whole.append(block.row + self.plan.block - 2 < top)
        if (is_whole := tl.all_of(*whole)) is not True:
            with tl.when(~tl.literal(is_whole, tl.Type.BOOL)):
                tiles.update([scores], masked)

    def keep_of(self, block: Corner) -> Callable[[ScorePlace, tl.Value], tl.Value]:
        """What applies dropout to a cell's value."""
        keep = self.attention.keep
        if is_constant(keep, 1):
            return lambda cell, value: value
        return lambda cell, value: value * self._input(keep, self._place(block, cell))

    def by_query(
        self, nodes: Sequence[Node]
    ) -> Callable[[Corner], Callable[[ScorePlace], Sequence[tl.Value]]]:
        """For a block, what gives a cell the values of its query, or zeros past the last query.

        A row's own are read now.
        """

        def read(at: Corner, row: tl.Index) -> list[tl.Value]:
            place = at.batch, at.head, at.row + row, tl.ZERO
            is_query = place[2] < self.attention.q.shape[2]
            return [tl.where(is_query, self._input(x, place), 0) for x in nodes]

        if self.holds_keys:
            return lambda block: self.tiles.by_column(lambda column: read(block, column))
        own = [read(self.at, row) for row in self.tiles.rows]
        return lambda block: lambda cell: own[cell.slot]


class _OnlineSoftmax:
    """Each row's largest score so far, and its sum of exponentials relative to that.

    The sums stay apart by lane and thread until the end.
    """

    def __init__(self, attention: AttentionKernels, tiles: Tiles) -> None:
        self.tiles, self.is_plain = tiles, attention.is_plain
        self.scale = attention.op.scale if self.is_plain else 1
        lowest = tl.literal(-math.inf, tl.Type.F32)
        self.peaks = [tl.Variable(lowest.spread(row.lanes), "peak") for row in tiles.rows]
        self.totals = [tl.zeros(tiles.lanes, "total") for _ in tiles.rows]

    def advance(
        self, scores: Fragment, sums: Fragment, keep: Callable[[ScorePlace, tl.Value], tl.Value]
    ) -> None:
        """Turn the scores into exponentials, and rescale the sums if a row's peak has risen."""
        tiles, rate = self.tiles, self.scale * LOG2_E
        before = [each.get() for each in self.peaks]
        rising = [tl.Variable(each.spread(tiles.lanes), "rising") for each in before]

        def rise(cell: ScorePlace, score: tl.Value) -> None:
            rising[cell.slot].set(tiles.larger(rising[cell.slot].get(), score))

        tiles.update([scores], rise)
        peaks = tiles.across_rows([each.get() for each in rising], tiles.larger)
        shifts = [_finite(each) for each in peaks]
        factors = [maths.exp2((old - new) * rate) for old, new in zip(before, shifts, strict=True)]
        offsets = [each * -rate for each in shifts]
        for slot, total in enumerate(self.totals):
            self.peaks[slot].set(peaks[slot])
            total.set(total.get() * factors[slot])

        def exponential(cell: ScorePlace, score: tl.Value) -> list[tl.Value]:
            if self.is_plain:
                power = maths.exp2(tl.fma(score, rate, offsets[cell.slot]))
            else:
                power = maths.exp2((score - shifts[cell.slot]) * rate)
            self.totals[cell.slot].set(self.totals[cell.slot].get() + power)
            return [keep(cell, power)]

        tiles.update([scores], exponential)
        tiles.update([sums], lambda cell, value: [value * factors[cell.slot]])

    def results(self) -> tuple[list[tl.Value], list[tl.Value]]:
        """Each row's largest score and its sum: 0 and 1, if it has seen no key."""
        totals = self.tiles.across_rows([each.get() for each in self.totals], operator.add)
        peaks = [_finite(each.get()) * self.scale for each in self.peaks]
        return peaks, [tl.where(each.equals(0), 1, each) for each in totals]


def _least(a: tl.Index, b: tl.Index) -> tl.Index:
    if a.low == a.high:
        return tl.minimum(b, a.high)
    return tl.symbol(tl.where(a - b < 0, a.value(), b.value()), min(a.high, b.high) + 1)


def _between(start: tl.Index, end: tl.Index) -> tl.Index:
    """The length of a range, which may be empty."""
    if (length := end - start).low >= 0:
        return length
    return tl.symbol(tl.where(length < 0, 0, length.value()), max(length.high, 0) + 1)


def _finite(peak: tl.Value) -> tl.Value:
    return tl.where(peak.equals(-math.inf), 0, peak)
