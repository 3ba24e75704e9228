"""Merges fusion groups that work along the same rows into one row kernel.

It starts from a group that reduces the innermost axes of [rows, length]. A later group joins if it
reads the kernel's values only within the row in hand. So it takes in a softmax, a norm or a loss,
whether a whole operation was decomposed into it or the user wrote it out.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum

from tilegrad._compiler.layouts import Layouts
from tilegrad._compiler.passes.fusion import FusionGroup, in_order
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._kernels.accumulators import Totals
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.matmul.epilogue import MOST_FIELDS
from tilegrad._kernels.rows import suits, takes_columns

MOST_SWEEPS, MOST_BUFFERS = 6, 48


class Role(Enum):
    """What a node is to a row kernel: it has a value for each element, or for each row."""

    ELEMENTS = "elements"
    SCALAR = "scalar"
    REDUCTION = "reduction"
    COLUMN_SUM = "column sum"


@dataclass
class RowPlan:
    """`levels` says how many sweeps must be over before a member can be computed.

    A reduction's level is that of its result. The `tail` follows the column sums.
    """

    rows: int
    length: int
    roles: dict[Node, Role] = field(default_factory=dict)
    levels: dict[Node, int] = field(default_factory=dict)
    tail: list[Node] = field(default_factory=list)

    def having(self, role: Role, level: int | None = None) -> list[Node]:
        found = (node for node, own in self.roles.items() if own is role)
        return [node for node in found if level in (None, self.levels[node])]

    @property
    def sweeps(self) -> int:
        in_a_sweep = Role.ELEMENTS, Role.COLUMN_SUM
        return max(n + 1 if self.roles[x] in in_a_sweep else n for x, n in self.levels.items())


def fuse_rows(
    groups: Sequence[FusionGroup], layouts: Layouts, machine: Machine
) -> tuple[list[FusionGroup], dict[FusionGroup, RowPlan]]:
    """The groups that are left, in order, and the plans of those that have become row kernels."""
    plans: dict[FusionGroup, RowPlan] = {}
    merged: dict[FusionGroup, RowPlan] = {}

    def joins(group: FusionGroup, leaders: Iterable[FusionGroup]) -> bool:
        for leader in sorted(leaders, key=lambda each: -each.number):
            if plan := _can_merge(leader, group) and _with_group(plans[leader], group, machine):
                plans[leader] = merged[leader] = plan
                leader.absorb(group)
                return True
        return False

    left = []
    for group in groups:
        if not joins(group, group.after & plans.keys()):
            left.append(group)
            domain = next((x for x in _row_domains(group, layouts) if suits(*x, machine)), None)
            if plan := domain and _with_group(RowPlan(*domain), group, machine):
                plans[group] = plan

    # Column sums also join a kernel that merely reads the same tensor, and does not wait for them.
    last_readers = {x: leader for leader in merged for x in leader.reads}
    for group in [each for each in left if each.reductions and each not in plans]:
        whole = (x for x in group.reads if x.size == math.prod(group.shape))
        leaders = {last_readers[x] for x in whole if x in last_readers}
        if joins(group, (x for x in leaders if not x.ancestors >> group.number & 1)):
            left.remove(group)
    return in_order(left), merged


def heirs(group: FusionGroup, plan: RowPlan, x: Node, layouts: Layouts) -> list[Node]:
    """The members that could take the place of `x`, if nothing else reads it.

    They are made in the last sweep, and `x` is only ever read at the element in hand.
    """
    stops = {*group.reads, *group.members}
    for node, role in plan.roles.items():
        reads = _reads(node, Role.SCALAR if role is Role.SCALAR else Role.ELEMENTS, stops, plan)
        if any(found is x and way is not Role.ELEMENTS for found, way in reads):
            return []
    if any(found is x for node in plan.tail for found, _ in _reads(node, None, stops, plan)):
        return []

    def is_like_rows(node: Node) -> bool:
        return layouts.is_packed(node, tuple(range(node.rank))) and node.dtype is x.dtype

    last = plan.having(Role.ELEMENTS, plan.sweeps - 1)
    return [node for node in last if node.size == x.size and is_like_rows(x) and is_like_rows(node)]


def _can_merge(leader: FusionGroup, group: FusionGroup) -> bool:
    buffers = len(leader.reads.keys() | group.reads.keys()) + len(leader.members + group.members)
    return buffers <= MOST_BUFFERS and leader.can_follow(group.after, may_wait=True)


def _trailing(x: Node, axes: Sequence[int]) -> tuple[int, int] | None:
    """(rows, length), if `axes` are the last of `x`'s that are not ones."""
    length = math.prod(x.shape[axis] for axis in axes)
    return (x.size // length, length) if math.prod(x.shape[min(axes) :]) == length else None


def _row_domains(group: FusionGroup, layouts: Layouts) -> Iterator[tuple[int, int]]:
    """Of the group's reductions, those along rows that are contiguous in memory."""
    for node in group.members:
        if isinstance(node.op, ops.Reduce):
            (x,), axes = node.inputs, node.op.axes
            innermost = [axis for axis in layouts.order(x) if x.shape[axis] > 1][-1]
            if innermost == axes[-1] and (domain := _trailing(x, axes)):
                yield domain


def _role(node: Node, plan: RowPlan) -> Role | None:
    if not isinstance(node.op, ops.Reduce):
        if node.size == plan.rows * plan.length and _ends_in(node, plan.length):
            return Role.ELEMENTS
        return Role.SCALAR if node.size == plan.rows else None
    (x,), axes = node.inputs, node.op.axes
    if _trailing(x, axes) == (plan.rows, plan.length):
        return Role.REDUCTION
    leading = math.prod(x.shape[: max(axes) + 1]) == x.size // node.size == plan.rows
    sums = isinstance(node.op, ops.Sum) and leading and node.size == plan.length
    return Role.COLUMN_SUM if sums else None


def _ends_in(node: Node, length: int) -> bool:
    return any(math.prod(node.shape[axis:]) == length for axis in range(node.rank))


def _with_group(plan: RowPlan, group: FusionGroup, machine: Machine) -> RowPlan | None:
    """The plan with the group's members in it, if they all fit."""
    if group.head or group.sends:
        return None
    plan = RowPlan(plan.rows, plan.length, dict(plan.roles), dict(plan.levels), list(plan.tail))
    has_columns = any(_role(node, plan) is Role.COLUMN_SUM for node in group.reductions)
    if not all(has_columns and group.stage_of(w.value) == "tail" for w in group.writes):
        return None
    stops = {*group.reads, *group.members}
    for node in sorted(group.members, key=lambda each: each.serial):
        if has_columns and node in group.tail:
            found = (x for x, _ in _reads(node, None, stops, plan))
            if any(plan.roles.get(x, Role.COLUMN_SUM) is not Role.COLUMN_SUM for x in found):
                return None
            plan.tail.append(node)
            continue
        role = _role(node, plan)
        if role is None or (role is Role.COLUMN_SUM and not has_columns):
            return None
        level = _level(node, role, stops, plan)
        if level is None:
            return None
        plan.roles[node], plan.levels[node] = role, level + 1 if role is Role.REDUCTION else level
    if any(w.error_flag in plan.roles for w in group.writes) or plan.sweeps > MOST_SWEEPS:
        return None
    if has_columns:
        totals = Totals(plan.having(Role.COLUMN_SUM))
        if len(totals.fields) > MOST_FIELDS:
            return None
        return plan if takes_columns(plan.length, totals, machine) else None
    return plan


def _level(node: Node, role: Role, stops: set[Node], plan: RowPlan) -> int | None:
    """The highest level among the members that `node` reads. None, if it reads another row."""
    level = 0
    for x, way in _reads(node, Role.SCALAR if role is Role.SCALAR else Role.ELEMENTS, stops, plan):
        if x in plan.tail:
            return None
        if x in plan.roles:
            if way is not (Role.SCALAR if plan.roles[x] is Role.REDUCTION else plan.roles[x]):
                return None
            level = max(level, plan.levels[x])
    return level


def _reads(
    reader: Node, way: Role | None, stops: set[Node], plan: RowPlan
) -> Iterator[tuple[Node, Role | None]]:
    """The `stops` behind `reader`, and how each is read: at the element, at the row, or neither."""
    if not isinstance(reader.op, ops.Reduce):
        way = _way_behind(reader, way, plan)
    waiting, seen = [(x, way) for x in reader.inputs], set()
    while waiting:
        node, way = visit = waiting.pop()
        if node in stops:
            yield visit
        elif visit not in seen:
            seen.add(visit)
            waiting += [(x, _way_behind(node, way, plan)) for x in node.inputs]


def _way_behind(node: Node, way: Role | None, plan: RowPlan) -> Role | None:
    if isinstance(node.op, ops.Elementwise | ops.Reshape | ops.Relayout):
        return way
    if isinstance(node.op, ops.Expand) and way is Role.ELEMENTS:
        grown = [axis for axis, size in enumerate(node.inputs[0].shape) if size != node.shape[axis]]
        return Role.SCALAR if _trailing(node, grown) == (plan.rows, plan.length) else None
    return None
