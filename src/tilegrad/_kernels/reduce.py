"""Reductions of a [kept, length] table along its length.

Lanes and neighbouring threads run along whichever side is contiguous in memory. A long reduction
is split: each piece writes its state to a table of partials, which a second reduction merges.
Pieces depend only on the problem and the machine, so the order of the additions never varies.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._kernels.accumulators import Partials, Running, State, Totals
from tilegrad._kernels.fused import Fused
from tilegrad._kernels.machine import (
    Machine,
    ceil_div,
    lanes_for,
    power_of_two_above,
    power_of_two_below,
)
from tilegrad._kernels.vectors import Run, Vectors

STRETCH = 32
"""A CPU adds up so many terms on their own, before they join the rest."""

Absorb = Callable[[Running], None]
Finish = Callable[[tl.Index, State], None]


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """`read(kept, position, guard)` loads a term, and returns what adds it to a running state.

    The contiguous side consists of rows of `vectors`. A GPU's have no remainder.
    """

    name: str
    kept: int
    length: int
    along_kept: bool
    vectors: Vectors
    totals: Totals
    read: Callable[[tl.Index, tl.Index, tl.Condition], Absorb]
    finish: Finish

    @property
    def lanes(self) -> int:
        return self.vectors.lanes


@dataclass(frozen=True)
class Team:
    """Threads that can wait for each other."""

    member: tl.Index
    size: int
    wait: Callable[[], None] = tl.barrier


def fused_reduction(fused: Fused, machine: Machine) -> list[tl.Kernel]:
    others = [axis for axis in fused.order if axis not in fused.reduced]
    length = math.prod(fused.shape[axis] for axis in fused.reduced)
    kept, along_kept = fused.size // length, fused.order[-1] in others
    if machine.gpu:
        side = kept if along_kept else length
        vectors = Vectors(side, lanes_for(fused.inner, side, fused.most_lanes(machine)))
    else:
        registers = 4 if 8 * len(fused.totals.fields) <= machine.registers else 2
        vectors = fused.vectors(
            registers * machine.lanes, others if along_kept else fused.reduced, machine
        )

    def read(column: tl.Index, position: tl.Index, guard: tl.Condition) -> Absorb:
        at = fused.coordinates((column, others), (position, fused.reduced))
        element = fused.evaluate(at, guard)

        def absorb(running: Running) -> None:
            element.store()
            running.add(element.terms, position)

        return absorb

    reduction = Reduction(
        name=fused.name,
        kept=kept,
        length=length,
        along_kept=along_kept,
        vectors=vectors,
        totals=fused.totals,
        read=read,
        finish=finish_with_tail(fused),
    )
    return reduction_kernels(reduction, machine)


def finish_with_tail(fused: Fused) -> Finish:
    def finish(column: tl.Index, state: State) -> None:
        assert fused.tail is not None
        fused.tail.evaluate_flat(column, given=fused.totals.results(state)).store()

    return finish


def merge_kernels(
    name: str, partials: Partials, totals: Totals, finish: Finish, machine: Machine
) -> list[tl.Kernel]:
    """Merge each column of `partials`, and finish it."""

    def read(column: tl.Index, part: tl.Index, guard: tl.Condition) -> Absorb:
        state = partials.load(part, column, guard)
        return lambda running: running.merge(state)

    lanes = machine.lanes
    if machine.gpu:
        lanes = math.gcd(partials.columns, lanes if partials.columns >= 32 * machine.units else 1)
    reduction = Reduction(
        name=f"finish_{name}",
        kept=partials.columns,
        length=partials.parts,
        along_kept=True,
        vectors=Vectors(partials.columns, lanes),
        totals=totals,
        read=read,
        finish=finish,
    )
    return reduction_kernels(reduction, machine)


def reduction_kernels(reduction: Reduction, machine: Machine) -> list[tl.Kernel]:
    skeleton = _GpuSkeleton(reduction, machine) if machine.gpu else _CpuSkeleton(reduction)
    if skeleton.pieces == 1:
        return [skeleton.kernel(lambda _, column, state: reduction.finish(column, state))]
    partials = Partials(reduction.totals, skeleton.pieces, reduction.kept)
    merges = merge_kernels(reduction.name, partials, reduction.totals, reduction.finish, machine)
    return [skeleton.kernel(partials.store), *merges]


def merge_across(table: Partials, totals: Totals, team: Team, finish: Finish) -> None:
    """Merge the columns of a local table that the team has just filled, and finish each."""
    parts, columns = table.parts, table.columns
    while True:
        team.wait()
        most = 1 if parts <= 8 else power_of_two_below(min(team.size // columns, parts // 4))
        survivors = math.gcd(parts, most)
        jobs = survivors * columns
        with tl.loop("round", ceil_div(jobs, team.size)) as round_:
            job = round_ * team.size + team.member
            with tl.when(job < jobs):
                part, column = divmod(job, columns) if survivors > 1 else (tl.ZERO, job)
                state = _merge_parts(table, totals, part, column, survivors, parts // survivors)
                if survivors == 1:
                    finish(column, state)
                else:
                    table.store(part, column, state)
        if survivors == 1:
            return
        parts = survivors


def _merge_parts(
    table: Partials, totals: Totals, first: tl.Index, column: tl.Index, step: int, count: int
) -> State:
    return tl.fold(
        count,
        lambda: table.load(first, column),
        lambda state, turn: totals.merge(state, table.load(first + turn * step, column)),
        lanes=1,
        unrolled=8,
    )


Deliver = Callable[[tl.Index, tl.Index, State], None]


class _CpuSkeleton:
    """A task takes some columns of one piece, small enough to stay in the cache meanwhile."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction = r = reduction
        self.rows = (r.kept if r.along_kept else r.length) // r.vectors.length
        vectors = self.rows * r.vectors.count
        self.columns, steps = (vectors, r.length) if r.along_kept else (r.kept, vectors)
        longest = max(256, min(32768 // r.kept, 2048)) if r.along_kept else 1024
        self.pieces = ceil_div(steps, longest)
        elements = ceil_div(steps, self.pieces) * r.vectors.length // r.vectors.count
        self.task_columns = min(self.columns, ceil_div(32768, elements))

    def kernel(self, deliver: Deliver) -> tl.Kernel:
        r, blocks = self.reduction, ceil_div(self.columns, self.task_columns)
        with tl.kernel(r.name, self.pieces * blocks) as kernel:
            piece, block = divmod(tl.group_index(), blocks)
            first = block * self.task_columns
            last = tl.minimum(first + self.task_columns, self.columns)
            with tl.loop("column", last, start=first) as number:
                if r.along_kept:
                    row, vector = divmod(number, r.vectors.count)
                    for at in r.vectors.numbered(vector):
                        column = row * r.vectors.length + at
                        deliver(piece, column, self._down(piece, column))
                else:
                    states = [self._along(piece, number, run) for run in r.vectors.runs]
                    deliver(piece, number, functools.reduce(r.totals.merge, states))
        return kernel

    def _down(self, piece: tl.Index, columns: tl.Index) -> State:
        r = self.reduction
        return self._piece(piece, r.length, columns.lanes, lambda at: r.read(columns, at, True))

    def _along(self, piece: tl.Index, column: tl.Index, run: Run) -> State:
        r = self.reduction

        def read(step: tl.Index) -> Absorb:
            row, number = divmod(step, run.count)
            return r.read(column, row * r.vectors.length + run.vector(number), True)

        return r.totals.merge_lanes(self._piece(piece, self.rows * run.count, run.lanes, read))

    def _piece(
        self, piece: tl.Index, steps: int, lanes: int, read: Callable[[tl.Index], Absorb]
    ) -> State:
        """A long piece is summed in stretches, so that few roundings follow each other."""
        totals, share = self.reduction.totals, ceil_div(steps, self.pieces)
        start, stop = piece * share, tl.minimum((piece + 1) * share, steps)

        def sweep(start: tl.Index, stop: tl.Index) -> State:
            running = Running(totals, lanes)
            with tl.loop("step", stop, start=start) as step:
                read(step)(running)
            return running.get()

        if share <= 2 * STRETCH:
            return sweep(start, stop)
        whole = Running(totals, lanes)
        with tl.loop("stretch", stop, start=start, step=STRETCH) as first:
            whole.merge(sweep(first, first + tl.minimum(stop - first, STRETCH)))
        return whole.get()


class _GpuSkeleton:
    """A group is a grid of threads, `across` the columns by `down` the length."""

    def __init__(self, reduction: Reduction, machine: Machine) -> None:
        self.threads = threads = machine.threads
        state_bytes = sum(dtype.itemsize for dtype, _ in reduction.totals.fields)
        if reduction.along_kept:
            fitting = power_of_two_below(machine.local_bytes // 2 // (state_bytes * threads))
            vectors = replace(reduction.vectors, lanes=min(reduction.lanes, fitting))
            reduction = replace(reduction, vectors=vectors)
        self.reduction = r = reduction
        self.column_lanes, self.position_lanes = (r.lanes, 1) if r.along_kept else (1, r.lanes)
        self.columns, self.steps = r.kept // self.column_lanes, r.length // self.position_lanes
        self.down = min(threads, power_of_two_above(self.steps))
        if r.along_kept:
            # Read whole cache lines if there is work for every unit, and else at least sectors.
            busy = self.columns * self.steps >= 32 * machine.units * threads
            across = min(32 if busy else max(2, 8 // r.lanes), power_of_two_above(self.columns))
            self.down = min(max(1, threads // across), power_of_two_above(ceil_div(self.steps, 2)))
        self.across = threads // self.down
        self.blocks = ceil_div(self.columns, self.across)
        turns = ceil_div(self.steps, self.down)
        pieces = min(ceil_div(4 * machine.units, self.blocks), turns // 3) if turns > 24 else 1
        if not r.along_kept:  # On a device with few units too, few roundings follow each other.
            pieces = max(pieces, ceil_div(turns, 64))
        self.unroll = min(4 if r.lanes < 8 else 2, power_of_two_above(turns))
        self.turns = ceil_div(turns, pieces * self.unroll)
        self.pieces = ceil_div(turns, self.turns * self.unroll)

    def kernel(self, deliver: Deliver) -> tl.Kernel:
        r, lanes = self.reduction, self.column_lanes
        with tl.kernel(r.name, self.pieces * self.blocks, self.threads) as kernel:
            piece, block = divmod(tl.group_index(), self.blocks)
            if r.along_kept:
                row, place = divmod(tl.thread_index(), self.across)
            else:
                place, row = divmod(tl.thread_index(), self.down)
            vector = block * self.across + place
            running = Running(r.totals, r.lanes)
            with tl.loop("turn", self.turns) as turn:
                pending = []
                for repeat in range(self.unroll):
                    step = ((piece * self.turns + turn) * self.unroll + repeat) * self.down + row
                    inside = tl.all_of(vector < self.columns, step < self.steps)
                    position = step * self.position_lanes + tl.lane(self.position_lanes)
                    pending.append(
                        (inside, r.read(vector * lanes + tl.lane(lanes), position, inside))
                    )
                for inside, absorb in pending:
                    with tl.when(inside):
                        absorb(running)
            state = running.get() if r.along_kept else r.totals.merge_lanes(running.get())

            def finish(own: tl.Index, state: State) -> None:
                column = block * (self.across * lanes) + own
                with tl.when(column < r.kept):
                    deliver(piece, column, state)

            if self.down == 1:
                finish(place * lanes + tl.lane(lanes), state)
            else:
                table = Partials(r.totals, self.down, self.across * lanes, local=True)
                table.store(row, place * lanes + tl.lane(lanes), state)
                merge_across(table, r.totals, Team(tl.thread_index(), self.threads), finish)
        return kernel
