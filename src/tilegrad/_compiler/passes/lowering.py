"""Gives each stored value a buffer, and turns each fusion group into kernels."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tilegrad import _lang as tl
from tilegrad._backends.interface import Target
from tilegrad._compiler.frozen import Write, check_size
from tilegrad._compiler.layouts import Layouts
from tilegrad._compiler.passes.fusion import FusionGroup
from tilegrad._compiler.passes.materialize import operand_bases
from tilegrad._compiler.passes.reuse import KernelReuse
from tilegrad._compiler.passes.row_fusion import Role, RowPlan, heirs
from tilegrad._compiler.rules.kernels import KernelSpec, sweep
from tilegrad._compiler.table import rule_for
from tilegrad._graph import ops
from tilegrad._graph.node import Node, toposort
from tilegrad._graph.ops import Shape, squeezed
from tilegrad._kernels.fused import Destination, Fused
from tilegrad._kernels.matmul.problem import Product, products
from tilegrad._kernels.rows import RowPass, RowWork
from tilegrad._kernels.views import BufferView
from tilegrad._kernels.winograd import is_streamed

_NAMED = (ops.Patches, ops.Fold, ops.Take, ops.Random, ops.Pad, ops.Concat)


class Lowering:
    def __init__(
        self,
        groups: Sequence[FusionGroup],
        row_plans: Mapping[FusionGroup, RowPlan],
        outputs: Sequence[Node],
        layouts: Layouts,
        target: Target,
    ) -> None:
        self.layouts, self.target, self.machine = layouts, target, target.machine
        self.row_plans = row_plans
        self.views: dict[Node, BufferView] = {}
        read = {x for group in groups for x in group.reads}
        writes = [(group, write) for group in groups for write in group.writes]
        unread = {w.target for _, w in writes if w.target not in read and w.value not in read}
        for node in read | {write.target for _, write in writes}:
            if isinstance(node.op, ops.Input):
                streamed = node in unread and node.nbytes >= self.machine.local_bytes // 4
                self.views[node] = self._new_view(node, "input", streamed=streamed)
        self.views |= {node: self._new_view(node, "output") for node in outputs}
        # A new value of state is read from the state itself, unless another layout was counted on.
        operands = operand_bases(group.head for group in groups if group.head)
        for group, write in writes:
            lies_alike = layouts.is_packed(write.target, layouts.order(write.value))
            if write.value in group.members and (lies_alike or write.value not in operands):
                self.views.setdefault(write.value, self.views[write.target])
        for node in read - self.views.keys():
            streamed = is_streamed(node, self.machine)
            self.views[node] = self._new_view(node, "value", streamed=streamed)
        self.overwritten = list(self._work_in_place(groups))
        self.all_reduced: list[tl.Buffer] = []
        for head in (group.head for group in groups):
            if head and isinstance(head.op, ops.AllReduce):
                self.views[head] = self.views[head.inputs[0]]
                if isinstance(head.op, ops.AllReduceStart):
                    self.all_reduced.append(self.views[head].buffer)

    def _work_in_place(self, groups: Sequence[FusionGroup]) -> Iterator[tl.Buffer]:
        """A row kernel writes over the last product, if it alone reads that, as a loss does."""
        readers = Counter(x for group in groups for x in group.reads)

        def is_temporary(x: Node) -> bool:
            return x in self.views and self.views[x].buffer.name == "value"

        products: Sequence[Node] = ()
        for group in groups:
            products = group.body if group.has_epilogue else products
            if plan := self.row_plans.get(group):
                for x in (x for x in products if x in group.reads and readers[x] == 1):
                    heir = next(filter(is_temporary, heirs(group, plan, x, self.layouts)), None)
                    if heir and is_temporary(x):
                        self.views[heir] = replace(self.views[heir], buffer=self.views[x].buffer)
                        yield self.views[x].buffer
                        break

    def _new_view(self, node: Node, name: str, *, streamed: bool = False) -> BufferView:
        check_size(node.shape, node.size)
        buffer = tl.Buffer(node.dtype, node.size, name, streamed=streamed)
        return BufferView(buffer, self.layouts.dense(node).strides)

    def kernels(
        self,
        group: FusionGroup,
        frozen: Collection[tl.Buffer] = (),
        reuse: KernelReuse | None = None,
    ) -> list[tl.Kernel]:
        """`frozen` buffers hold the same at every call."""
        check_size(group.shape, math.prod(group.shape))
        reuse = reuse or KernelReuse()
        if group in self.row_plans:
            work = self._row_work(group, self.row_plans[group])
            return reuse.kernels(work.parts, lambda: work.kernels(self.machine))
        fused, head = self._fused(group), group.head
        if head is None:
            return reuse.kernels([fused], lambda: sweep(fused, self.machine))
        rule = rule_for(head)
        operands = [self._operand(head.inputs[n]) for n in rule.operands]
        own = frozenset(each.buffer for each in operands if each.buffer in frozen)
        spec = KernelSpec(head, fused, operands, self._results(group, head), own, self.target)
        build = rule.kernels
        assert build is not None
        return reuse.kernels([fused], lambda: build(spec), spec)

    def _results(self, group: FusionGroup, head: Node) -> list[BufferView]:
        """Where each of the head's outputs belongs. One that nothing reads gets scratch."""
        nodes = [head]
        if isinstance(head.op, ops.MultiOutput):
            own = {x.op: x for x in group.body}
            nodes = [own.get(x.op, x) for x in ops.outputs_of(head)]
            for node in nodes:
                self.layouts.add(node)
        if group.has_epilogue:  # Its epilogue does the storing, and only the layout counts.
            return [self._new_view(head, "value")]
        return [self.views.get(x) or self._new_view(x, "unread") for x in nodes]

    def _order(self, node: Node, domain: Shape) -> Shape:
        """The axes of `domain`, in the order that `node` has them in memory."""
        if squeezed(node.shape) != domain:
            return tuple(range(len(domain)))
        order = self.layouts.order(node)
        return tuple(len(squeezed(node.shape[:axis])) for axis in order if node.shape[axis] != 1)

    def _outputs(self, group: FusionGroup, stage: str) -> list[Destination]:
        writes = [w for w in group.writes if group.stage_of(w.value) == stage]
        return self._stores([x for x in group.members if group.stage_of(x) == stage], writes)

    def _stores(self, members: Sequence[Node], writes: Sequence[Write] = ()) -> list[Destination]:
        outputs = [Destination(w.value, self.views[w.target], w.error_flag) for w in writes]
        in_state = {output.view for output in outputs}
        stored = (x for x in members if x in self.views)
        return [
            Destination(x, self.views[x]) for x in stored if self.views[x] not in in_state
        ] + outputs

    def _fused(self, group: FusionGroup) -> Fused:
        sources, outputs = self._sources(group), self._outputs(group, "body")
        if group.reductions:
            leader = group.reductions[0].inputs[0]
        else:
            leader = group.head or (group.writes[0].target if group.writes else outputs[0].node)
        order = self._order(leader, group.shape)
        body = Fused(_name(group, group.shape), group.shape, order, sources, outputs)
        if not group.reductions:
            return body
        kept = [axis for axis in range(len(group.shape)) if axis not in group.reduced]
        tail_order = tuple(kept.index(axis) for axis in order if axis in kept)
        tail = Fused(body.name, group.tail_shape, tail_order, sources, self._outputs(group, "tail"))
        return replace(body, reductions=group.reductions, reduced=group.reduced, tail=tail)

    def _row_work(self, group: FusionGroup, plan: RowPlan) -> RowWork:
        name, sources = f"rows_{_name(group, (plan.rows, plan.length))}", self._sources(group)

        def work(
            outputs: list[Destination], sums: list[Node], axis: int, tail: list[Destination]
        ) -> Fused:
            shape = plan.rows, plan.length
            after = Fused(name, (shape[1 - axis],), (0,), sources, tail)
            return Fused(name, shape, (0, 1), sources, outputs, sums, (axis,), after)

        sweeps = []
        for level in range(plan.sweeps):
            reductions = plan.having(Role.REDUCTION, level + 1)
            scalars = plan.having(Role.SCALAR, level + 1)
            scalars = scalars if level else plan.having(Role.SCALAR, 0) + scalars
            elements = self._stores(plan.having(Role.ELEMENTS, level))
            tail = self._stores(reductions + scalars)
            sweeps.append(RowPass(work(elements, reductions, 1, tail), scalars))
        sums = plan.having(Role.COLUMN_SUM)
        return RowWork(sweeps, work([], sums, 0, self._stores(sums + plan.tail, group.writes)))

    def _sources(self, group: FusionGroup) -> dict[Node, BufferView]:
        return {x: self.views[x] for x in group.reads}

    def _operand(self, node: Node) -> BufferView:
        strided = self.layouts.strided(node)
        assert strided is not None
        return BufferView(self.views[strided.base].buffer, strided.strides, strided.offset)

    def products(self, group: FusionGroup) -> list[Product]:
        """There are none unless the group's head is a contraction."""
        if group.head is None or not group.has_epilogue:
            return []
        return products(group.head, *map(self._operand, group.head.inputs))

    def stored(self, node: Node) -> BufferView:
        """Where `node` lies. Kernels made from now on store it, even if nothing reads it."""
        return self.views.setdefault(node, self._new_view(node, "value"))


def _name(group: FusionGroup, domain: Shape) -> str:
    """What the kernel does that is more than arithmetic, and the shape that it covers."""
    nodes = toposort(group.members, lambda x: () if x in group.reads else x.inputs)
    inside = [node.op for node in nodes if node not in group.reads]
    words = [type(op).__name__.lower() for op in inside if isinstance(op, _NAMED)]
    words += [op.kind for op in inside if isinstance(op, ops.Reduce | ops.SegmentReduce)]
    words += ["update"] if group.writes else []
    shape = "x".join(map(str, domain)) or "1"
    return "_".join([*dict.fromkeys(words or ["map"]), shape])
