"""Row kernels: several reductions along a row, and the work between and after them, in one launch.

Softmax, the norms and cross-entropy, with their gradients, all have this form over [rows, length]:

    sweep the row, reducing it  ->  work out the row's scalars  ->  sweep it again  ->  ...

On a GPU a team of threads has a row. If it is short, every sweep is straight code and the row stays
in registers. A long one is read again, from the cache. On a CPU a task takes its rows one by one.

The last sweep may also sum down the columns, for a weight's or a bias's gradient. Each group then
takes many rows and leaves partial sums, which a second kernel merges.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph.node import Node
from tilegrad._kernels.accumulators import Partials, Running, State, Totals
from tilegrad._kernels.fused import Element, Fused
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above
from tilegrad._kernels.pointwise import Evaluator
from tilegrad._kernels.reduce import Team, finish_with_tail, merge_across, merge_kernels
from tilegrad._kernels.vectors import Run, Vectors

TURNS = 4
"""A GPU's thread has so many vectors on their way at once. A row that takes no more is short."""

Known = dict[Node, tl.Value]
"""The scalars of the row in hand."""


@dataclass(frozen=True)
class RowPass:
    """`work` covers [rows, length], and its tail [rows]. Later sweeps use the `scalars`."""

    work: Fused
    scalars: Sequence[Node]

    def finish(self, row: tl.Index, inside: tl.Condition, state: State, known: Known) -> Element:
        """Add the row's scalars to `known`, and give those that are to be stored."""
        tail = self.work.tail
        assert tail is not None
        known |= self.work.totals.results(state)
        evaluator = Evaluator(tail.sources, known)
        for node in self.scalars:
            known[node] = evaluator.at(node, tail.place(node, (row,)), inside)
        return tail.evaluate((row,), inside, known)


@dataclass(frozen=True)
class RowWork:
    """`columns` has the reductions down the columns, if there are any, and their tail."""

    sweeps: Sequence[RowPass]
    columns: Fused

    @property
    def parts(self) -> list[Fused]:
        return [*(sweep.work for sweep in self.sweeps), self.columns]

    def kernels(self, machine: Machine) -> list[tl.Kernel]:
        return (_GpuRows if machine.gpu else _CpuRows)(self, machine).kernels()

    def merges(self, partials: Partials, machine: Machine) -> list[tl.Kernel]:
        columns = self.columns
        if not columns.reductions:
            return []
        finish = finish_with_tail(columns)
        return merge_kernels(columns.name, partials, columns.totals, finish, machine)


def suits(rows: int, length: int, machine: Machine) -> bool:
    """Whether whole rows keep the machine busy, and stay in its caches between sweeps."""
    enough = length <= 16384 or (length <= 1 << 17 and 2 * rows >= machine.units)
    return rows > 1 and enough


def takes_columns(length: int, totals: Totals, machine: Machine) -> bool:
    """A GPU keeps column sums in registers, so its rows must be short."""
    if not machine.gpu:
        return True
    lanes, team = _team_for(length, totals, machine)
    is_short = length <= team * lanes * TURNS and lanes <= 4
    return is_short and _table_fits(length, team, totals, machine)


def _table_fits(length: int, team: int, totals: Totals, machine: Machine) -> bool:
    """In the end, the teams' column sums meet in local memory."""
    table = sum(dtype.itemsize for dtype, _ in totals.fields) * length * (machine.threads // team)
    return table <= machine.local_bytes * 3 // 4


def _team_for(length: int, columns: Totals, machine: Machine) -> tuple[int, int]:
    """(the lanes of a vector, the threads that share a row)"""
    lanes = math.gcd(length, 4 if length <= 4 * TURNS * machine.threads else 8)
    team = min(power_of_two_above(ceil_div(length, lanes * TURNS)), machine.threads)
    while team < machine.threads and not _table_fits(length, team, columns, machine):
        team *= 2
    return lanes, team


class _GpuRows:
    """A group has several teams. With column sums, each team takes several rows in `rounds`."""

    def __init__(self, work: RowWork, machine: Machine) -> None:
        self.work, self.machine, (self.rows, self.length) = work, machine, work.columns.shape
        self.lanes, self.team = _team_for(self.length, work.columns.totals, machine)
        self.threads, self.vectors = machine.threads, self.length // self.lanes
        if self.vectors > 2 * TURNS * self.team:  # Fewer long rows are then under way at once.
            self.team = self.threads = machine.most_threads or machine.threads
        self.turns, self.teams = ceil_div(self.vectors, self.team), self.threads // self.team
        shares = ceil_div(self.rows, self.teams)
        self.rounds = ceil_div(shares, 4 * machine.units) if work.columns.reductions else 1
        if work.columns.reductions and shares <= 4:  # That spares the second kernel.
            self.rounds = shares
        self.groups = ceil_div(shares, self.rounds)

    def kernels(self) -> list[tl.Kernel]:
        columns = self.work.columns
        partials = Partials(columns.totals, self.groups, self.length)
        with tl.kernel(columns.name, self.groups, self.threads) as kernel:
            team, member = divmod(tl.thread_index(), self.team)
            turns = self.turns if columns.reductions else 0
            sums = [Running(columns.totals, self.lanes) for _ in range(turns)]
            with tl.loop("round", self.rounds) as round_:
                self._row((round_ * self.groups + tl.group_index()) * self.teams + team, sums)
                if self.rounds > 1 and kernel.has_barriers:
                    tl.barrier()
            if sums:
                self._save_columns(sums, team, member, partials)
        return [kernel] if self.groups == 1 else [kernel, *self.work.merges(partials, self.machine)]

    def _row(self, row: tl.Index, column_sums: Sequence[Running]) -> None:
        inside, member, known = row < self.rows, tl.thread_index() % self.team, Known()
        for sweep in self.work.sweeps:
            running = Running(sweep.work.totals, self.lanes)
            for places in self._batches(member, inside):
                elements = [sweep.work.evaluate((row, at), guard, known) for at, guard in places]
                if sweep is self.work.sweeps[-1]:
                    for (at, guard), sums in zip(places, column_sums, strict=False):
                        terms = self.work.columns.evaluate((row, at), guard, known).terms
                        with tl.when(guard):
                            sums.add(terms, row)
                for (at, guard), element in zip(places, elements, strict=True):
                    with tl.when(guard):
                        element.store()
                        running.add(element.terms, at)
            state = self._across_team(sweep.work.totals, running.get())
            scalars = sweep.finish(row, inside, state, known)
            with tl.when(tl.all_of(inside, member.equals(0))):
                scalars.store()

    def _batches(
        self, member: tl.Index, inside: tl.Condition
    ) -> Iterator[list[tuple[tl.Index, tl.Condition]]]:
        """The columns of the vectors that a thread loads together, each with its guard."""

        def batch(first: tl.Integer, count: int) -> list[tuple[tl.Index, tl.Condition]]:
            vectors = [member + (first + turn) * self.team for turn in range(count)]
            lanes = tl.lane(self.lanes)
            return [(x * self.lanes + lanes, tl.all_of(inside, x < self.vectors)) for x in vectors]

        whole = self.vectors // (TURNS * self.team) if self.turns > TURNS else 0
        if whole:
            with tl.loop("turn", whole) as turn:
                yield batch(turn * TURNS, TURNS)
        if self.turns > whole * TURNS:
            yield batch(whole * TURNS, self.turns - whole * TURNS)

    def _across_team(self, totals: Totals, state: State) -> State:
        """Every member gets the whole row's state, with the same bits."""
        if not state:
            return state
        state, thread = totals.merge_lanes(state), tl.thread_index()
        agreed = min(self.team, self.machine.warp)
        for distance in (agreed >> step for step in range(1, agreed.bit_length())):
            state = totals.merge(state, [tl.from_lane(x, thread + distance) for x in state])
        if agreed > 1:
            state = [tl.from_lane(x, thread // agreed * agreed) for x in state]
        while agreed < self.team:
            table = Partials(totals, 1, self.threads // agreed, local=True)
            with tl.when((thread % agreed).equals(0)):
                table.store(0, thread // agreed, state)
            tl.barrier()
            count = min(8, self.team // agreed)
            first, agreed = thread // (agreed * count) * count, agreed * count
            state = table.load(0, first)
            for other in range(1, count):
                state = totals.merge(state, table.load(0, first + other))
        return state

    def _save_columns(
        self, sums: Sequence[Running], team: tl.Index, member: tl.Index, partials: Partials
    ) -> None:
        columns = self.work.columns
        table = Partials(columns.totals, self.teams, self.length, local=True)
        (places,) = self._batches(member, True)
        for (at, guard), running in zip(places, sums, strict=True):
            with tl.when(guard):
                table.store(team, at, running.get())

        def save(column: tl.Index, state: State) -> None:
            partials.store(tl.group_index(), column, state)

        finish = finish_with_tail(columns) if self.groups == 1 else save
        merge_across(table, columns.totals, Team(tl.thread_index(), self.threads), finish)


class _CpuRows:
    """A task adds its rows' terms into its own line of the partial column sums."""

    TASK_ELEMENTS, STRETCH = 16384, 64

    def __init__(self, work: RowWork, machine: Machine) -> None:
        self.work, self.machine, (self.rows, self.length) = work, machine, work.columns.shape
        is_costly = any(each.is_costly for each in work.parts)
        widest = Vectors(self.length, machine.lanes * (4 if is_costly else 2))
        self.vectors = widest.or_narrower(widest.lanes, self.rows, self._visit, machine)
        self.share = max(
            ceil_div(self.TASK_ELEMENTS, self.length), 32 if work.columns.reductions else 1
        )
        self.partials = Partials(work.columns.totals, ceil_div(self.rows, self.share), self.length)

    def kernels(self) -> list[tl.Kernel]:
        columns = self.work.columns
        with tl.kernel(columns.name, self.partials.parts) as kernel:
            if columns.reductions:
                for at in self.vectors:
                    nothing = Running(columns.totals, at.lanes).get()
                    self.partials.store(tl.group_index(), at, nothing)
            first = tl.group_index() * self.share
            with tl.loop("row", tl.minimum(first + self.share, self.rows), start=first) as row:
                known = Known()
                for sweep in self.work.sweeps:
                    states = [self._sweep(sweep, row, run, known) for run in self.vectors.runs]
                    state = functools.reduce(sweep.work.totals.merge, states)
                    sweep.finish(row, True, state, known).store()
        return [kernel, *self.work.merges(self.partials, self.machine)]

    def _visit(self, row: tl.Index, at: tl.Index) -> None:
        """All sweeps of one vector, as if it were the whole row."""
        known = Known()
        for sweep in self.work.sweeps:
            sweep.work.evaluate((row, at), True, known).store()
            sweep.finish(row, True, Running(sweep.work.totals, 1).get(), known)

    def _sweep(self, sweep: RowPass, row: tl.Index, run: Run, known: Known) -> State:
        """A long row is summed in stretches, so that few roundings follow each other."""
        totals, vectors = sweep.work.totals, run.count

        def stretch(start: tl.Integer, stop: tl.Integer) -> State:
            running = Running(totals, run.lanes)
            with tl.loop("vector", stop, start=start) as number:
                element = sweep.work.evaluate((row, at := run.vector(number)), True, known)
                if sweep is self.work.sweeps[-1]:
                    self._add_to_columns(row, at, known)
                element.store()
                running.add(element.terms, at)
            return running.get()

        if vectors <= 2 * self.STRETCH or not totals.fields:
            state = stretch(0, vectors)
        else:
            whole = Running(totals, run.lanes)
            with tl.loop("stretch", ceil_div(vectors, self.STRETCH)) as number:
                start = number * self.STRETCH
                whole.merge(stretch(start, tl.minimum(start + self.STRETCH, vectors)))
            state = whole.get()
        return totals.merge_lanes(state) if state else state

    def _add_to_columns(self, row: tl.Index, at: tl.Index, known: Known) -> None:
        columns, task = self.work.columns, tl.group_index()
        terms = columns.evaluate((row, at), True, known).terms
        self.partials.store(task, at, columns.totals.add(self.partials.load(task, at), terms, row))
