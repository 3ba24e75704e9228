"""Places a step's temporary buffers in arenas. Buffers that are never live together share bytes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tilegrad import _lang as tl
from tilegrad._kernels.machine import Machine, round_up

ALIGNMENT = 256


@dataclass
class Block:
    """A buffer's bytes, and the launches between which it must keep them."""

    users: list[int]
    first: int
    last: int
    nbytes: int
    arena: int = 0
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + self.nbytes


@dataclass
class MemoryPlan:
    """`waits[n]` are the launches whose bytes launch n takes over."""

    blocks: dict[tl.Buffer, Block] = field(default_factory=dict)
    arenas: list[int] = field(default_factory=list)
    waits: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))


def plan_memory(
    kernels: Sequence[tl.Kernel], outside: Collection[tl.Buffer], machine: Machine
) -> MemoryPlan:
    """Largest first, each into the lowest gap that is free for all of its life."""
    users: defaultdict[tl.Buffer, list[int]] = defaultdict(list)
    for number, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            if buffer not in outside:
                users[buffer].append(number)
    plan = MemoryPlan()
    for buffer, numbers in sorted(users.items(), key=lambda item: -item[0].nbytes):
        # A small buffer lingers, since reusing it at once would chain up a GPU's parallel branches.
        slack = 8 * (machine.gpu and buffer.nbytes <= 4 << 20)
        block = Block(numbers, numbers[0], numbers[-1] + slack, round_up(buffer.nbytes, ALIGNMENT))
        _place(block, plan, machine.largest_allocation)
        for other in plan.blocks.values():
            if other.arena == block.arena and other.start < block.end and block.start < other.end:
                earlier, later = sorted((block, other), key=lambda each: each.first)
                plan.waits[later.first].update(earlier.users)
        plan.blocks[buffer] = block
    return plan


def _place(block: Block, plan: MemoryPlan, largest: int) -> None:
    live = [b for b in plan.blocks.values() if b.first <= block.last and block.first <= b.last]
    for arena in range(len(plan.arenas) + 1):
        block.arena, block.start = arena, 0
        for other in sorted((b for b in live if b.arena == arena), key=lambda b: b.start):
            if block.end <= other.start:
                break
            block.start = max(block.start, other.end)
        if block.end <= largest:
            break
    if block.arena == len(plan.arenas):
        plan.arenas.append(0)
    plan.arenas[block.arena] = max(plan.arenas[block.arena], block.end)
