"""Groups materialized nodes into kernels.

A group makes one pass over a domain. It may begin with a contraction, whose epilogue the rest then
is, and may end in reductions over one set of axes, followed by a tail that uses their results. A
node joins a group if it reads the group's values only at the element in hand, and if nothing else
that it needs has to wait for the group.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilegrad._compiler.frozen import Write
from tilegrad._compiler.passes.access import reads_of
from tilegrad._compiler.passes.materialize import (
    has_own_kernel,
    is_along_short_rows,
    is_long_reduction,
)
from tilegrad._compiler.table import rule_for
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, toposort
from tilegrad._graph.ops import Shape, squeezed
from tilegrad._kernels.accumulators import Totals
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.matmul.epilogue import MOST_FIELDS
from tilegrad._kernels.matmul.problem import column_axis
from tilegrad._kernels.views import regrouped

MOST_BUFFERS = 24
"""Keeps a kernel's arguments, and its registers, within bounds."""

MOST_OVERLAP = 4
"""A GPU's epilogue may add up the gradients of so many windows over a pixel."""

MOST_SIBLINGS = 32
"""Of the groups that read the same tensor as a node, so many of the latest may take it in."""


@dataclass(eq=False)
class FusionGroup:
    """`reads` maps each node that the group reads to the stage that alone reads it, in hand.

    It runs `after` some groups and `before` others. `ancestors` has a bit for every group that it
    waits for, however indirectly. An `urgent` group works out the error flag.
    """

    number: int
    shape: Shape
    head: Node | None = None
    body: list[Node] = field(default_factory=list)
    reductions: list[Node] = field(default_factory=list)
    reduced: Shape = ()
    tail: list[Node] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    reads: dict[Node, str | None] = field(default_factory=dict)
    after: set["FusionGroup"] = field(default_factory=set)
    before: set["FusionGroup"] = field(default_factory=set)
    ancestors: int = 0
    urgent: bool = False

    @property
    def members(self) -> list[Node]:
        return [*self.body, *self.reductions, *self.tail]

    @property
    def has_epilogue(self) -> bool:
        return self.head is not None and isinstance(self.head.op, ops.Contraction)

    @property
    def sends(self) -> bool:
        return (
            isinstance(self.members[0].op, ops.AllReduceBuffer | ops.AllReduceStart)
            if self.members
            else False
        )

    @property
    def tail_shape(self) -> Shape:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.reduced)

    @property
    def sweeps_rows(self) -> bool:
        return self.reduced == (len(self.shape) - 1,) and not self.head

    def stage_of(self, node: Node) -> str:
        return "tail" if node in self.reductions or node in self.tail else "body"

    def can_follow(self, others: set["FusionGroup"], *, may_wait: bool) -> bool:
        """Whether it can run after `others`: at all, or without running later than it does."""
        if may_wait:
            return not any(other.ancestors >> self.number & 1 for other in others)
        return all(self.ancestors >> other.number & 1 for other in others - {self})

    def follow(self, others: set["FusionGroup"]) -> None:
        added = 0
        for other in others - {self}:
            self.after.add(other)
            other.before.add(self)
            added |= other.ancestors | 1 << other.number
        waiting = [self]
        while waiting:
            if added & ~(each := waiting.pop()).ancestors:
                each.ancestors |= added
                waiting += each.before

    def absorb(self, other: "FusionGroup") -> None:
        """Take over a later group's members and its place in the order."""
        own = set(self.members)
        self.reads |= {x: None for x in other.reads if x not in own}
        self.body += other.body
        self.reductions += other.reductions
        self.tail += other.tail
        self.writes += other.writes
        for earlier in other.after:
            earlier.before.discard(other)
        self.follow(other.after)
        for later in other.before:
            later.after.discard(other)
            later.follow({self})


def _without_units(shape: Shape, axes: Iterable[int]) -> Shape:
    return tuple(len(squeezed(shape[:axis])) for axis in axes if shape[axis] != 1)


def _is_same_domain(shape: Shape, other: Shape) -> bool:
    """Shapes that only group their outer axes differently, as [b, t, c] and [b * t, c] do."""
    return math.prod(shape) == math.prod(other) and shape[-1:] == other[-1:]


def _reduced_axes(node: Node, domain: Shape) -> Shape | None:
    """The axes of `domain` that a reduction runs over, if it runs over whole ones."""
    assert isinstance(node.op, ops.Reduce)
    own = _without_units(node.inputs[0].shape, node.op.axes)
    found: list[int] = []
    first = start = 0
    for theirs, mine in regrouped(domain, squeezed(node.inputs[0].shape)):
        reduced = {axis in own for axis in range(start, start + len(mine))}
        if len(reduced) > 1:
            return None
        found += range(first, first + len(theirs)) if reduced.pop() else ()
        first, start = first + len(theirs), start + len(mine)
    return tuple(found)


def _follows_rows(group: FusionGroup) -> bool:
    """Whether it has an element for each row that an earlier group has reduced.

    Such scalars may yet join a row kernel, but not if they share a group with a reduction.
    """
    sweeps = (each for each in group.after if each.sweeps_rows)
    return any(_is_same_domain(each.tail_shape, group.shape) for each in sweeps)


def _takes_reduction(group: FusionGroup, node: Node) -> bool:
    reduced = _reduced_axes(node, group.shape)
    if reduced is None or (group.reductions and group.reduced != reduced):
        return False
    if any(map(is_along_short_rows, group.body)):  # The group may yet become a row kernel.
        return False
    if group.body and _follows_rows(group):
        return False
    fields = Totals([*group.reductions, node]).fields
    if len(fields) > MOST_FIELDS:
        return False
    if (head := group.head) is None:
        return True
    rows = _without_units(head.shape, (a for a in range(head.rank) if a != column_axis(head)))
    batched = isinstance(head.op, ops.MatMul) and head.rank > 2
    floats = all(dtype is DType.float32 for dtype, _ in fields)
    return reduced == rows and floats and not batched


def _is_along_rows(node: Node) -> bool:
    assert isinstance(node.op, ops.Reduce)
    return node.op.axes == (node.rank - 1,)


class Fuser:
    def __init__(self, materialized: set[Node], machine: Machine) -> None:
        self.materialized, self.machine = materialized, machine
        self.groups: list[FusionGroup] = []
        self.home: dict[Node, FusionGroup] = {}
        self.readers: defaultdict[Node, list[FusionGroup]] = defaultdict(list)
        self.read_by_rows: set[Node] = set()

    def run(self, nodes: Sequence[Node], writes: Sequence[Write]) -> list[FusionGroup]:
        """The groups, in an order in which they can run."""
        flags = toposort(write.error_flag for write in writes if write.error_flag is not None)
        urgent = set(flags)
        for node in nodes:
            if is_long_reduction(node) and _is_along_rows(node):
                self.read_by_rows.update(reads_of(node, self.materialized))
        for node in dict.fromkeys([*flags, *nodes]):
            if isinstance(node.op, ops.Output):
                self.home[node] = self.home[node.inputs[0]]
                self.home[node].body.append(node)
            elif node in self.materialized and not isinstance(node.op, ops.Input):
                self._place(node).urgent |= node in urgent
        for write in writes:
            self._place_write(write)
        return in_order(self.groups)

    def _place(self, node: Node) -> FusionGroup:
        reads = reads_of(node, self.materialized)
        long = is_long_reduction(node)
        shape = squeezed(node.inputs[0].shape if long else node.shape)
        makers = {self.home[x] for x in reads if x in self.home}
        large = [x for x in reads if 4 * x.size >= node.size]
        siblings = {g for x in large for g in self.readers[x][-MOST_SIBLINGS:]} - makers
        candidates = [] if has_own_kernel(node) else _by_age(makers)[::-1] + _by_age(siblings)
        if long and self._row_kernel_reads(node, reads):
            candidates = [group for group in candidates if not group.head]
        stage = None
        for group in candidates:
            stage = self._stage_for(group, node, shape, reads)
            patient = group in makers and not group.urgent
            if stage and group.can_follow(makers, may_wait=patient):
                break
        else:
            group, stage = self._new_group(shape), "body"
            group.head = node if has_own_kernel(node) else None
        if long:
            group.reductions.append(node)
            group.reduced = _reduced_axes(node, group.shape) or ()
        else:
            (group.tail if stage == "tail" else group.body).append(node)
        self.home[node] = group
        self._note_reads(group, reads, stage)
        group.follow(makers)
        return group

    def _row_kernel_reads(self, node: Node, reads: Iterable[Node]) -> bool:
        """Whether one will have a reduction's tensors at hand, which an epilogue would not."""
        whole = [x for x in reads if x.size == node.inputs[0].size]
        return bool(whole) and all(x in self.read_by_rows for x in whole)

    def _stage_for(
        self, group: FusionGroup, node: Node, shape: Shape, reads: dict[Node, bool]
    ) -> str | None:
        own = [x for x in reads if self.home.get(x) is group]
        stages = {group.stage_of(x) for x in own} or {"body"}
        if len(stages) > 1 or not all(reads[x] for x in own):
            return None
        if len(group.reads.keys() | reads.keys()) + len(group.members) > MOST_BUFFERS:
            return None
        if group.head and not (own and group.has_epilogue):
            return None
        if stages == {"tail"}:
            fits = _is_same_domain(shape, group.tail_shape) and not is_long_reduction(node)
            return "tail" if fits else None
        if group.head and rule_for(node).stored and not is_long_reduction(node):
            return None
        if group.head and self.machine.gpu and self._gathers_windows(node):
            return None
        if not _is_same_domain(shape, group.shape):
            return None
        if is_long_reduction(node):
            return "body" if _takes_reduction(group, node) else None
        return None if group.reductions and _follows_rows(group) else "body"

    def _gathers_windows(self, node: Node) -> bool:
        """Whether an element takes more loads than an epilogue's few threads can wait for."""
        inside = toposort([node], lambda x: x.inputs if x is node or x not in self.home else ())
        folds = (x.op for x in inside if isinstance(x.op, ops.Fold) and x not in self.home)
        return any(each.overlap > MOST_OVERLAP for each in folds)

    def _place_write(self, write: Write) -> None:
        """A write joins a group that has its value, if the old value's readers can all go first."""
        home = self.home[write.value]
        flagger = self.home.get(write.error_flag) if write.error_flag else None
        earlier = {home, *self.readers[write.target], *filter(None, [flagger])}
        holders = [g for g in self.readers[write.value] if g.reads[write.value] == "body"]
        for group in home, *holders:
            stage = group.stage_of(write.value)
            in_place = group.reads.get(write.target, stage) == stage and flagger is not group
            takes_stores = group.head is None or group.has_epilogue
            if in_place and takes_stores and group.can_follow(earlier, may_wait=True):
                break
        else:
            group, stage = self._new_group(squeezed(write.value.shape)), "body"
            self._note_reads(group, {write.value: True}, stage)
        if write.error_flag:
            self._note_reads(group, {write.error_flag: False}, stage)
        group.writes.append(write)
        group.follow(earlier)

    def _new_group(self, shape: Shape) -> FusionGroup:
        self.groups.append(FusionGroup(len(self.groups), shape))
        return self.groups[-1]

    def _note_reads(self, group: FusionGroup, reads: dict[Node, bool], stage: str | None) -> None:
        for x, in_hand in reads.items():
            if self.home.get(x) is not group:
                if x not in group.reads:
                    self.readers[x].append(group)
                alone = in_hand and group.reads.get(x, stage) == stage
                group.reads[x] = stage if alone else None


def in_order(groups: Sequence[FusionGroup]) -> list[FusionGroup]:
    """The oldest group that can run goes next, which keeps close to the program's own order.

    Messages to other ranks go before all else, so that they travel while the rest goes on.
    """
    missing = {group: len(group.after) for group in groups}
    ready = [(not group.sends, group.number, group) for group in groups if not group.after]
    heapq.heapify(ready)
    result = []
    while ready:
        result.append(group := heapq.heappop(ready)[2])
        for later in group.before:
            missing[later] -= 1
            if not missing[later]:
                heapq.heappush(ready, (not later.sends, later.number, later))
    assert len(result) == len(groups), "the groups wait for each other"
    return result


def _by_age(groups: set[FusionGroup]) -> list[FusionGroup]:
    return sorted(groups, key=lambda group: group.number)
