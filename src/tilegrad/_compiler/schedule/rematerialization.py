"""Trades time for memory: drops buffers that are not needed for a while, and makes them again.

This works on finished kernels, and runs the very same ones a second time, so no bit of any result
changes. The step is played through against a budget. Whenever that overflows, the buffer goes that
frees the most bytes for the longest, at the least cost of making it again.
"""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._kernels.machine import Machine

MOST_WORK = 6
"""A budget counts as too small if it would multiply the step's work by more than this."""


@dataclass(frozen=True, eq=False)
class _Job:
    """Neighbouring kernels, among which are all that write the temporary buffers it `makes`."""

    kernels: Sequence[tl.Kernel]
    needs: Sequence[tl.Buffer]
    makes: Sequence[tl.Buffer]
    cost: float


def _jobs(
    kernels: Sequence[tl.Kernel], outside: Collection[tl.Buffer], machine: Machine
) -> list[_Job]:
    last_writer = {b: n for n, each in enumerate(kernels) for b in each.written if b not in outside}
    jobs, start, end = [], 0, 0
    for number, kernel in enumerate(kernels):
        end = max([end, number, *(last_writer.get(each, 0) for each in kernel.written)])
        if number == end:
            own, start = kernels[start : end + 1], end + 1
            used = dict.fromkeys(buffer for each in own for buffer in each.buffers)
            written = {buffer for each in own for buffer in each.written}
            temporary = [buffer for buffer in used if buffer not in outside]
            cost = sum(x.operations for x in own) / machine.balance + sum(x.nbytes for x in used)
            needs = [buffer for buffer in temporary if buffer not in written]
            jobs.append(_Job(own, needs, [each for each in temporary if each in written], cost))
    return jobs


class Rematerializer:
    """Times are the numbers of jobs. A buffer can be made again until its `horizon`: that is when
    something that it comes from, such as a weight, is overwritten.

    A job that updates state cannot run twice. If what else it makes is small, as batch norm's
    statistics are, that is `pinned` in memory instead.
    """

    def __init__(
        self, kernels: Sequence[tl.Kernel], outside: Collection[tl.Buffer], machine: Machine
    ) -> None:
        self.jobs = _jobs(kernels, outside, machine)
        self.maker = {buffer: job for job in self.jobs for buffer in job.makes}
        self.uses: defaultdict[tl.Buffer, list[int]] = defaultdict(list)
        self.followers: defaultdict[tl.Buffer, list[tl.Buffer]] = defaultdict(list)
        overwrites: defaultdict[tl.Buffer, list[int]] = defaultdict(list)
        for time, job in enumerate(self.jobs):
            for buffer in job.needs:
                self.uses[buffer].append(time)
                self.followers[buffer] += job.makes
            for kernel in job.kernels:
                for buffer in kernel.written.difference(job.makes):
                    overwrites[buffer].append(time)

        small = max((buffer.nbytes for buffer in self.maker), default=0) / 256
        self.horizon: dict[tl.Buffer, float] = {}
        self.pinned: set[tl.Buffer] = set()
        for time, job in enumerate(self.jobs):
            state = (buffer for kernel in job.kernels for buffer in kernel.buffers)
            limits = [_next(overwrites[each], time) for each in state if each in outside]
            limits += [self.horizon[each] for each in job.needs if each not in self.pinned]
            self.horizon |= dict.fromkeys(job.makes, horizon := min(limits, default=math.inf))
            if horizon <= time:
                self.pinned.update(each for each in job.makes if each.nbytes <= small)

    def within(self, budget: float) -> list[tl.Kernel] | None:
        """The kernels to run so that at most `budget` bytes are live, if a way is found."""
        try:
            return _Simulation(self, budget).run()
        except _OverBudget:
            return None


def _next(times: Sequence[int], now: int) -> float:
    place = bisect.bisect_left(times, now)
    return times[place] if place < len(times) else math.inf


class _OverBudget(Exception):
    pass


class _Simulation:
    """`held` counts the jobs under way that need a buffer. `dropped` ones will be needed again."""

    def __init__(self, step: Rematerializer, budget: float) -> None:
        self.step, self.budget = step, budget
        self.allowance = MOST_WORK * sum(job.cost for job in step.jobs)
        self.resident: dict[tl.Buffer, None] = {}
        self.dropped: set[tl.Buffer] = set()
        self.held: Counter[tl.Buffer] = Counter()
        self.kernels: list[tl.Kernel] = []
        self.now = 0

    def run(self) -> list[tl.Kernel]:
        for job in self.step.jobs:
            self._run_with_sources(job)
            self.now += 1
            self._free_dead([*job.needs, *job.makes])
        return self.kernels

    def _run_with_sources(self, job: _Job) -> None:
        """Depth first. A job holds the buffers that it has while it waits for the others."""
        waiting: list[tuple[_Job, list[tl.Buffer]]] = [(job, [])]
        while waiting:
            job, ready = waiting[-1]
            missing = [each for each in job.needs if each not in ready]
            if not missing:
                self._run(job)
                self.held.subtract(waiting.pop()[1])
                self._free_dead(job.needs)
                wanted = waiting[-1][0].needs if waiting else job.makes
                self._free_dead(each for each in job.makes if each not in wanted)
                continue
            # What is furthest to fetch goes first, so that the rest need not be held meanwhile.
            buffer = max(missing, key=self._cost_to_have)
            if buffer in self.resident:
                ready += missing
                self.held.update(missing)
            else:
                waiting.append((self.step.maker[buffer], []))
                ready.append(buffer)
                self.held[buffer] += 1

    def _run(self, job: _Job) -> None:
        self.allowance -= job.cost
        self.resident |= dict.fromkeys(job.makes)
        self.dropped.difference_update(job.makes)
        while sum(buffer.nbytes for buffer in self.resident) > self.budget:
            candidates = [x for x in self.resident if x not in job.makes and self._may_drop(x)]
            if not candidates or self.allowance < 0:
                raise _OverBudget
            victim = min(candidates, key=self._price)
            del self.resident[victim]
            self.dropped.add(victim)
        self.kernels += job.kernels

    def _free_dead(self, buffers: Iterable[tl.Buffer]) -> None:
        for buffer in buffers:
            kept = self.held[buffer] or buffer in self.step.pinned
            if not kept and _next(self.step.uses[buffer], self.now) == math.inf:
                self.resident.pop(buffer, None)

    def _may_drop(self, buffer: tl.Buffer) -> bool:
        in_time = _next(self.step.uses[buffer], self.now) <= self.step.horizon[buffer]
        return in_time and not self.held[buffer] and buffer not in self.step.pinned

    def _price(self, buffer: tl.Buffer) -> float:
        """Dropped buffers that come from this one would get dearer too, so they count."""
        step = self.step

        def dropped_followers(x: tl.Buffer) -> Iterable[tl.Buffer]:
            return (each for each in step.followers[x] if each in self.dropped)

        cost = self._cost(buffer, self._absent_sources) + self._cost(buffer, dropped_followers)
        return cost / buffer.nbytes / (_next(step.uses[buffer], self.now) - self.now + 1)

    def _cost_to_have(self, buffer: tl.Buffer) -> float:
        return 0 if buffer in self.resident else self._cost(buffer, self._absent_sources)

    def _absent_sources(self, buffer: tl.Buffer) -> Iterable[tl.Buffer]:
        return (each for each in self.step.maker[buffer].needs if each not in self.resident)

    def _cost(self, first: tl.Buffer, others: Callable[[tl.Buffer], Iterable[tl.Buffer]]) -> float:
        """Of the jobs that make `first`, and all that `others` leads to from there."""
        found = [first]
        for buffer in found:
            found += [each for each in others(buffer) if each not in found]
        return sum(job.cost for job in dict.fromkeys(self.step.maker[each] for each in found))
