"""Reductions of a [kept, length] table along its length.

Lanes and neighbouring threads run along whichever side is contiguous in memory. A long reduction
is split: each piece writes its state to a table of partials, which a second reduction merges.
Pieces depend only on the problem and the machine, so the order of the additions never varies.
"""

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

Absorb = Callable[[Running], None]
Finish = Callable[[tl.Index, State], None]


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """`read(kept, position, guard)` loads a term, and returns what adds it to a running state."""

    name: str
    kept: int
    length: int
    along_kept: bool
    lanes: int
    totals: Totals
    read: Callable[[tl.Index, tl.Index, tl.Condition], Absorb]
    finish: Finish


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
    most = fused.most_lanes(machine) * (1 if machine.gpu else 2)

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
        lanes=lanes_for(fused.inner, kept if along_kept else length, most),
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

    wide = not machine.gpu or partials.columns >= 32 * machine.units
    reduction = Reduction(
        name=f"finish_{name}",
        kept=partials.columns,
        length=partials.parts,
        along_kept=True,
        lanes=math.gcd(partials.columns, machine.lanes if wide else 1),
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

    STRETCH = 32

    def __init__(self, reduction: Reduction) -> None:
        self.reduction = r = reduction
        self.column_lanes, self.position_lanes = (r.lanes, 1) if r.along_kept else (1, r.lanes)
        self.columns, self.steps = r.kept // self.column_lanes, r.length // self.position_lanes
        longest = max(256, min(32768 // r.kept, 2048)) if r.along_kept else 1024
        self.pieces = ceil_div(self.steps, longest)
        self.piece_steps = ceil_div(self.steps, self.pieces)
        self.task_columns = min(self.columns, ceil_div(32768, self.piece_steps * r.lanes))

    def kernel(self, deliver: Deliver) -> tl.Kernel:
        r, blocks = self.reduction, ceil_div(self.columns, self.task_columns)
        with tl.kernel(r.name, self.pieces * blocks) as kernel:
            piece, block = divmod(tl.group_index(), blocks)
            first, start = block * self.task_columns, piece * self.piece_steps
            stop = tl.minimum(start + self.piece_steps, self.steps)
            last = tl.minimum(first + self.task_columns, self.columns)
            with tl.loop("column", last, start=first) as vector:
                column = vector * self.column_lanes + tl.lane(self.column_lanes)
                if self.piece_steps <= 2 * self.STRETCH:
                    state = self._sweep(column, start, stop)
                else:
                    state = self._in_stretches(column, start, stop)
                deliver(piece, column, state if r.along_kept else r.totals.merge_lanes(state))
        return kernel

    def _sweep(self, column: tl.Index, start: tl.Index, stop: tl.Index) -> State:
        running = Running(self.reduction.totals, self.reduction.lanes)
        with tl.loop("step", stop, start=start) as step:
            position = step * self.position_lanes + tl.lane(self.position_lanes)
            self.reduction.read(column, position, True)(running)
        return running.get()

    def _in_stretches(self, column: tl.Index, start: tl.Index, stop: tl.Index) -> State:
        """One more level to the tree of sums, so that few roundings follow each other."""
        running = Running(self.reduction.totals, self.reduction.lanes)
        with tl.loop("stretch", stop, start=start, step=self.STRETCH) as first:
            running.merge(
                self._sweep(column, first, first + tl.minimum(stop - first, self.STRETCH))
            )
        return running.get()


class _GpuSkeleton:
    """A group is a grid of threads, `across` the columns by `down` the length."""

    def __init__(self, reduction: Reduction, machine: Machine) -> None:
        self.threads = threads = machine.threads
        state_bytes = sum(dtype.itemsize for dtype, _ in reduction.totals.fields)
        if reduction.along_kept:
            fitting = power_of_two_below(machine.local_bytes // 2 // (state_bytes * threads))
            reduction = replace(reduction, lanes=min(reduction.lanes, fitting))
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
