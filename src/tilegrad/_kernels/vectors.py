"""How a CPU cuts a row into vectors: whole ones in a loop, and a narrower one for the remainder.

Accesses then stay contiguous and need no masks, whatever the row's length. Each part of a
concatenation is cut on its own. Its code knows its range, and so reads that part with no test.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tilegrad import _lang as tl
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._lang import ir

MOST_PARTS = 8
"""Each part has its own code, so a longer concatenation is tested for at run time."""

Visit = Callable[[tl.Index, tl.Index], object]
"""Builds the work for a row's number and a vector's positions."""


@dataclass(frozen=True)
class Run:
    """`count` vectors of `lanes`, from position `start` on."""

    start: int
    count: int
    lanes: int

    def vector(self, number: tl.Integer) -> tl.Index:
        return tl.lane(self.lanes) + number * self.lanes + self.start


@dataclass(frozen=True)
class Vectors:
    """A row of `length`, in vectors of at most `lanes` that do not span the `seams`.

    Its iterators yield a vector's positions, inside the loop or the branch for each run.
    """

    length: int
    lanes: int
    seams: Collection[int] = ()

    @cached_property
    def runs(self) -> list[Run]:
        seams = self.seams if len(self.seams) <= MOST_PARTS else ()
        runs = []
        for start, stop in itertools.pairwise(sorted({0, *seams, self.length})):
            whole, rest = divmod(stop - start, self.lanes)
            runs += [Run(start, whole, self.lanes), Run(stop - rest, 1, rest)]
        return [run for run in runs if run.count and run.lanes]

    @property
    def count(self) -> int:
        return sum(run.count for run in self.runs)

    def __iter__(self) -> Iterator[tl.Index]:
        for run in self.runs:
            with tl.loop("vector", run.count) as number:
                yield run.vector(number)

    def numbered(self, number: tl.Index) -> Iterator[tl.Index]:
        """Only one of the `count` vectors."""
        for run in self.runs:
            with tl.when(is_own := number.within(run.count)):
                yield run.vector(number if is_own is True else tl.symbol(number.value(), run.count))
            number -= run.count

    def in_block(self, first: tl.Index, size: int) -> Iterator[tl.Index]:
        """Those in a block of `size` from `first` on, with positions counted from there.

        Unless one block is the whole row, there are no seams, and blocks hold whole vectors.
        """
        if size >= self.length:
            yield from self
            return
        assert not self.seams and size % self.lanes == 0
        whole, *rest = self.runs
        start, stop = first // self.lanes, tl.minimum((first + size) // self.lanes, whole.count)
        with tl.loop("vector", stop, start=start) as number:
            yield whole.vector(number) - first
        for run in rest:
            with tl.when(first + size >= self.length):
                yield run.vector(0) - first

    def cost(self, rows: int, visit: Visit, machine: Machine) -> float:
        """Roughly the instructions for an element, counted in a trial kernel for each run."""
        total = 0
        for run in self.runs:
            with tl.kernel("trial", rows * run.count) as trial:
                row, number = divmod(tl.group_index(), run.count)
                visit(row, run.vector(number))
            results = (x.result for x in ir.walk(trial.body) if isinstance(x, ir.Compute | ir.Load))
            total += run.count * (1 + sum(ceil_div(x.lanes, machine.lanes) for x in results))
        return total / self.length

    def or_narrower(self, most: int, rows: int, visit: Visit, machine: Machine) -> "Vectors":
        """These vectors, or ones whose width divides both the row and `most` if that is as good.

        A remainder doubles the code. And where a view cuts the row into shorter ones, such as the
        channels into groups, wide vectors can lie across those and must be gathered.
        """
        narrow = replace(self, lanes=math.gcd(self.length, self.lanes, most))
        is_wide = narrow.lanes >= max(machine.lanes, self.lanes // 2)
        if (is_wide and self.length < 8 * self.lanes) or narrow.runs == self.runs:
            return narrow
        return min(narrow, self, key=lambda each: each.cost(rows, visit, machine))
