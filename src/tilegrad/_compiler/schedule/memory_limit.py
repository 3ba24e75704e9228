"""Finds the cheapest order of launches whose temporary buffers fit in the room that is left."""

from collections.abc import Collection, Iterator, Sequence

from tilegrad import _lang as tl
from tilegrad._compiler.schedule.launches import bundled
from tilegrad._compiler.schedule.memory import MemoryPlan, lives, most_live, plan_memory
from tilegrad._compiler.schedule.rematerialization import Rematerializer
from tilegrad._kernels.machine import Machine

RUNG, PATIENCE = 0.95, 4
"""Budgets go down by RUNG until PATIENCE in a row have failed. They do not depend on the room, so
the least room that a refusal names is sure to do."""


def fitted(
    kernels: Sequence[tl.Kernel], outside: Collection[tl.Buffer], machine: Machine, room: float
) -> tuple[list[tl.Kernel], MemoryPlan]:
    """Launches that fit in `room` bytes or, if none do, those that come nearest."""
    usual = bundled(kernels, machine)
    best = usual, plan_memory(lives(usual, outside), machine, tight=False)
    if sum(best[1].arenas) <= room:
        return best
    too_large = []
    for order in _thriftier_orders(kernels, outside, machine):
        blocks = lives(order, outside)
        if (live := most_live(blocks)) <= room:
            plan = plan_memory(blocks, machine, tight=True)
            if sum(plan.arenas) <= room:
                return order, plan
        too_large.append((live, order))
    for live, order in sorted(too_large, key=lambda each: each[0]):
        if live < sum(best[1].arenas):
            plan = plan_memory(lives(order, outside), machine, tight=True)
            best = min(best, (order, plan), key=lambda each: sum(each[1].arenas))
    return best


def _thriftier_orders(
    kernels: Sequence[tl.Kernel], outside: Collection[tl.Buffer], machine: Machine
) -> Iterator[list[tl.Kernel]]:
    yield list(kernels)
    rematerializer, failures = Rematerializer(kernels, outside, machine), 0
    budget: float = most_live(lives(kernels, outside))
    while failures < PATIENCE and budget >= 1:
        budget *= RUNG
        order = rematerializer.within(budget)
        failures = 0 if order else failures + 1
        if order:
            yield order
