"""Places a step's temporary buffers in arenas. Buffers that are never live together share bytes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from tilegrad import _lang as tl
from tilegrad._kernels.machine import Machine, round_up

ALIGNMENT = 256


@dataclass
class Block:
    """A buffer's bytes, and the launches that use them. It keeps them `slack` launches longer."""

    buffer: tl.Buffer
    users: list[int] = field(default_factory=list)
    slack: int = 0
    arena: int = 0
    start: int = 0

    @cached_property
    def nbytes(self) -> int:
        return round_up(self.buffer.nbytes, ALIGNMENT)

    @property
    def end(self) -> int:
        return self.start + self.nbytes

    def meets(self, other: "Block") -> bool:
        mine, theirs = self.users, other.users
        return mine[0] <= theirs[-1] + other.slack and theirs[0] <= mine[-1] + self.slack


@dataclass
class MemoryPlan:
    """`waits[n]` are the launches whose bytes launch n takes over."""

    blocks: list[Block] = field(default_factory=list)
    arenas: list[int] = field(default_factory=list)
    waits: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))


def lives(kernels: Sequence[tl.Kernel], outside: Collection[tl.Buffer]) -> list[Block]:
    """A buffer begins a new life each time that the kernel which first wrote it runs again."""
    makers: dict[tl.Buffer, tl.Kernel] = {}
    current: dict[tl.Buffer, Block] = {}
    blocks = []
    for number, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            if buffer not in outside:
                if makers.setdefault(buffer, kernel) is kernel:
                    current[buffer] = Block(buffer)
                    blocks.append(current[buffer])
                current[buffer].users.append(number)
    return blocks


def most_live(blocks: Sequence[Block]) -> int:
    """The bytes of the largest set of blocks that are live at once. No plan can take fewer."""
    changes = [(block.users[0], block.nbytes) for block in blocks]
    changes += [(block.users[-1] + 1, -block.nbytes) for block in blocks]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def plan_memory(blocks: Sequence[Block], machine: Machine, *, tight: bool) -> MemoryPlan:
    """Largest first, each into the lowest gap that is free for all of its life.

    Unless memory is `tight`, a small buffer lingers: to reuse it at once would chain up a GPU's
    parallel branches.
    """
    lingering = machine.gpu and not machine.in_order and not tight
    plan = MemoryPlan()
    for block in sorted(blocks, key=lambda each: -each.buffer.nbytes):
        block.slack = 8 * (lingering and block.nbytes <= 4 << 20)
        _place(block, plan, machine.largest_allocation)
        for other in plan.blocks:
            if other.arena == block.arena and other.start < block.end and block.start < other.end:
                earlier, later = sorted((block, other), key=lambda each: each.users[0])
                plan.waits[later.users[0]].update(earlier.users)
        plan.blocks.append(block)
    return plan


def _place(block: Block, plan: MemoryPlan, largest: int) -> None:
    live = sorted(filter(block.meets, plan.blocks), key=lambda other: other.start)
    for arena in range(len(plan.arenas) + 1):
        block.arena, block.start = arena, 0
        for other in live:
            if other.arena == arena:
                if block.end <= other.start:
                    break
                block.start = max(block.start, other.end)
        if block.end <= largest:
            break
    if block.arena == len(plan.arenas):
        plan.arenas.append(0)
    plan.arenas[block.arena] = max(plan.arenas[block.arena], block.end)
