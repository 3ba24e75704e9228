"""Places a step's temporary buffers in arenas. Buffers that are never live together share bytes."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, count

from tilegrad import _lang as tl
from tilegrad._kernels.machine import Machine, power_of_two_above, round_up

ALIGNMENT = 256
LINGER = 8


@dataclass
class ArenaBlock:
    """A buffer's bytes, and the launches that use them."""

    buffer: tl.Buffer
    users: list[int] = field(default_factory=list)
    arena: int = 0
    start: int = 0

    @cached_property
    def nbytes(self) -> int:
        return round_up(self.buffer.nbytes, ALIGNMENT)

    @property
    def end(self) -> int:
        return self.start + self.nbytes


@dataclass
class MemoryPlan:
    """`waits[n]` are the launches whose bytes launch n takes over."""

    blocks: list[ArenaBlock] = field(default_factory=list)
    arenas: list[int] = field(default_factory=list)
    waits: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))


def lives(kernels: Sequence[tl.Kernel], outside: Collection[tl.Buffer]) -> list[ArenaBlock]:
    """A buffer begins a new life each time that the kernel which first wrote it runs again."""
    makers: dict[tl.Buffer, tl.Kernel] = {}
    current: dict[tl.Buffer, ArenaBlock] = {}
    blocks = []
    for number, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            if buffer not in outside:
                if makers.setdefault(buffer, kernel) is kernel:
                    current[buffer] = ArenaBlock(buffer)
                    blocks.append(current[buffer])
                current[buffer].users.append(number)
    return blocks


def most_live(blocks: Sequence[ArenaBlock]) -> int:
    """The bytes of the largest set of blocks that are live at once. No plan can take fewer."""
    changes = [(block.users[0], block.nbytes) for block in blocks]
    changes += [(block.users[-1] + 1, -block.nbytes) for block in blocks]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def plan_memory(blocks: Sequence[ArenaBlock], machine: Machine, *, tight: bool) -> MemoryPlan:
    """Largest first, each into the lowest gap that is free for all of its life.

    Unless memory is `tight`, a small buffer lingers: to reuse it at once would chain up a GPU's
    parallel branches.
    """
    lingering = machine.gpu and not machine.in_order and not tight
    launches = max((block.users[-1] for block in blocks), default=0) + 1 + LINGER
    plan, arenas = MemoryPlan(), list[_Occupancy]()
    for block in sorted(blocks, key=lambda each: -each.buffer.nbytes):
        slack = LINGER if lingering and block.nbytes <= 4 << 20 else 0
        life = block.users[0], block.users[-1] + slack + 1
        for arena in count():
            block.arena = arena
            if block.arena == len(arenas):
                arenas.append(_Occupancy(launches))
                plan.arenas.append(0)
            block.start = arenas[block.arena].lowest_gap(life, block.nbytes)
            if block.end <= machine.largest_allocation or not plan.arenas[block.arena]:
                break
        arenas[block.arena].occupy(life, block.start, block.end)
        plan.arenas[block.arena] = max(plan.arenas[block.arena], block.end)
        plan.blocks.append(block)
    _note_waits(plan)
    return plan


def _note_waits(plan: MemoryPlan) -> None:
    """A block waits for the last owners of its bytes, which have waited for those before."""
    edges: list[list[int]] = [[0] for _ in plan.arenas]
    owners: list[list[ArenaBlock | None]] = [[None] for _ in plan.arenas]
    for block in sorted(plan.blocks, key=lambda each: each.users[0]):
        starts, own = edges[block.arena], owners[block.arena]
        first, last = bisect_right(starts, block.start) - 1, bisect_right(starts, block.end) - 1
        for earlier in filter(None, own[first : bisect_left(starts, block.end)]):
            plan.waits[block.users[0]].update(earlier.users)
        replaced = slice(bisect_left(starts, block.start), last + 1)
        own[replaced], starts[replaced] = [block, own[last]], [block.start, block.end]


class _Occupancy:
    """The bytes of an arena that are taken at each launch, in a segment tree over the launches.

    A tree node holds the ranges taken through `all` of its launches, and those taken at `any`.
    Touching ranges are merged, so a query meets few, however many blocks are live.
    """

    def __init__(self, launches: int) -> None:
        self.leaves = power_of_two_above(launches)
        self.all: defaultdict[int, list[int]] = defaultdict(list)
        self.any: defaultdict[int, list[int]] = defaultdict(list)

    def _nodes(self, life: tuple[int, int]) -> tuple[list[int], set[int]]:
        """The fewest nodes that cover the launches in range(*life), and all above them."""
        low, high, inside = life[0] + self.leaves, life[1] + self.leaves, []
        while low < high:
            if low % 2:
                inside.append(low)
            if high % 2:
                inside.append(high - 1)
            low, high = (low + 1) // 2, high // 2
        return inside, {node >> up for node in inside for up in range(1, node.bit_length())}

    def lowest_gap(self, life: tuple[int, int], nbytes: int) -> int:
        inside, above = self._nodes(life)
        lists = [self.any[node] for node in inside] + [self.all[node] for node in above]
        start = 0
        for low, high in sorted(
            x for each in lists for x in zip(each[::2], each[1::2], strict=True)
        ):
            if start + nbytes <= low:
                break
            start = max(start, high)
        return start

    def occupy(self, life: tuple[int, int], start: int, end: int) -> None:
        inside, above = self._nodes(life)
        for edges in *(self.all[n] for n in inside), *(self.any[n] for n in (*inside, *above)):
            first, last = bisect_left(edges, start), bisect_right(edges, end)
            edges[first:last] = [x for x, at in ((start, first), (end, last)) if at % 2 == 0]
