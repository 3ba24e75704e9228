"""The sparse passes on a GPU, for rare terms.

A team of threads owns one contiguous row of the result: a pixel of dx, or one output channel's
weights. Many elements of the gradient are candidates for that row, and nearly all are zero. So the
team works in rounds of two phases:

    search    each member looks at its share of the candidates, and posts the span in which it met
              terms, which is nearly always empty or one long
    add       the members go through all the spans together, each adding to its part of the row

Terms are added in a fixed order, and no two teams write one place.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._kernels.pointwise import Cover
from tilegrad._kernels.sparse.passes import SparsePass, SparseWeightGrad, kernel_name
from tilegrad._kernels.views import BufferView

TEAM, MOST_TURNS, MOST_VECTORS = 32, 32, 8


def pieces_for(pixels: int) -> int:
    """Into how many to cut a weight gradient's sum: one for each round, within reason."""
    return min(16, ceil_div(pixels, TEAM * MOST_TURNS))


@dataclass(frozen=True)
class _Rows:
    """`candidate(row, number)` gives (where its factor is, whether it exists, where its window is).

    A window is in runs of `run` elements. If `rows_adjoin`, neighbouring rows have neighbouring
    factors, and else neighbouring candidates do.
    """

    length: int
    run: int
    candidates: int
    rows_adjoin: bool
    candidate: Callable[[tl.Index, tl.Index], tuple[tl.Index, tl.Condition, tl.Index]]


def _weight_rows(node: Node, op: SparsePass, gradient: BufferView, images: BufferView) -> _Rows:
    count, outputs, *positions = node.inputs[0].shape
    each = ceil_div(count * math.prod(positions), node.shape[0] // outputs)

    def candidate(row: tl.Index, number: tl.Index) -> tuple[tl.Index, tl.Condition, tl.Index]:
        piece, k = divmod(row, outputs)
        n, p, q = tl.unravel(piece * each + number, (count, *positions))
        return gradient.locate((n, k, p, q)), n < count, op.corner(images, n, p, q)

    run = op.window.size[1] * node.shape[1]
    return _Rows(op.window.size[0] * run, run, each, True, candidate)


def _pixel_rows(node: Node, op: SparsePass, gradient: BufferView, weights: BufferView) -> _Rows:
    images, channels, *sides = node.shape
    turns = *(Cover(op.window, axis, tl.ZERO).count for axis in range(2)), node.inputs[0].shape[1]

    def candidate(row: tl.Index, number: tl.Index) -> tuple[tl.Index, tl.Condition, tl.Index]:
        (n, h, w), (down, across, k) = tl.unravel(row, (images, *sides)), tl.unravel(number, turns)
        p, r, row_hit = Cover(op.window, 0, h).candidate(down)
        q, s, column_hit = Cover(op.window, 1, w).candidate(across)
        exists = tl.all_of(row_hit, column_hit)
        return gradient.locate((n, k, p, q)), exists, weights.locate((k, 0, r, s))

    return _Rows(channels, channels, math.prod(turns), False, candidate)


def team_kernel(
    node: Node, gradient: BufferView, dense: BufferView, out: BufferView, machine: Machine
) -> tl.Kernel:
    """A row too long for one team's registers is cut into stretches, each with its own team."""
    assert isinstance(node.op, SparsePass)
    describe = _weight_rows if isinstance(node.op, SparseWeightGrad) else _pixel_rows
    rows = describe(node, node.op, gradient, dense)
    count, size = node.size // rows.length, min(TEAM, machine.threads)
    teams, lanes = machine.threads // size, math.gcd(node.shape[1], 4)
    stretches = ceil_div(rows.length, size * lanes * MOST_VECTORS)
    vectors = ceil_div(rows.length, size * lanes * stretches)
    rounds = ceil_div(rows.candidates, size * MOST_TURNS)
    turns = ceil_div(rows.candidates, size * rounds)

    def term(team: tl.Index, member: tl.Index, turn: tl.Index) -> tuple[tl.Value, tl.Index]:
        own = member * turns + turn if rows.rows_adjoin else turn * size + member
        row, number = block * teams + team, round_ * (size * turns) + own
        place, exists, window = rows.candidate(row, number)
        exists = tl.all_of(exists, row < count, number < rows.candidates)
        return tl.load(gradient.buffer, place, exists), window

    groups = ceil_div(count, teams) * stretches
    with tl.kernel(kernel_name("rare", node), groups, machine.threads) as kernel:
        block, stretch = divmod(tl.group_index(), stretches)
        team, member = divmod(tl.thread_index(), size)
        searcher = divmod(tl.thread_index(), teams)[::-1] if rows.rows_adjoin else (team, member)
        spans = tl.local(DType.int32, 2 * machine.threads, "spans")
        firsts = [((stretch * vectors + each) * size + member) * lanes for each in range(vectors)]
        sums = [tl.zeros(lanes, "sum") for _ in firsts]

        with tl.loop("round", rounds) as round_:
            tl.comment("Search")
            start = stop = tl.literal(0, tl.Type.I32)
            for turn, factor in enumerate([term(*searcher, tl.Index(x))[0] for x in range(turns)]):
                start = tl.where(stop.equals(0), tl.literal(turn, tl.Type.I32), start)
                stop = tl.where(factor.differs(0), tl.literal(turn + 1, tl.Type.I32), stop)
            post = (searcher[0] * size + searcher[1]) * 2 + tl.lane(2)
            tl.store(spans, post, tl.pack([start, stop]))
            tl.barrier()

            tl.comment("Add")
            with tl.loop("member", size) as other:
                span = tl.load(spans, (team * size + other) * 2 + tl.lane(2))
                begin, end = tl.symbol(span[0], turns), tl.symbol(span[1], turns + 1)
                with tl.loop("turn", end, start=begin) as found:
                    factor, window = term(team, other, found)
                    for total, first in zip(sums, firsts, strict=True):
                        line, within = divmod(first, rows.run)
                        at = window + line * dense.strides[2] + within + tl.lane(lanes)
                        wanted = tl.all_of(factor.differs(0), first < rows.length)
                        total.set(tl.fma(factor, tl.load(dense.buffer, at, wanted), total.get()))
            if rounds > 1:
                tl.barrier()

        row = block * teams + team
        for total, first in zip(sums, firsts, strict=True):
            inside = tl.all_of(row < count, first < rows.length)
            tl.store(out.buffer, row * rows.length + first + tl.lane(lanes), total.get(), inside)
    return kernel
