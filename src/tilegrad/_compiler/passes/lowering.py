"""Gives each stored value a buffer, and turns each fusion group into kernels."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tilegrad import _lang as tl
from tilegrad._backends.interface import Target
from tilegrad._compiler.frozen import check_size
from tilegrad._compiler.layouts import Layouts
from tilegrad._compiler.passes.fusion import FusionGroup
from tilegrad._compiler.passes.materialize import operand_bases
from tilegrad._compiler.passes.reuse import KernelReuse
from tilegrad._compiler.rules.kernels import KernelSpec, sweep
from tilegrad._compiler.table import rule_for
from tilegrad._graph import ops
from tilegrad._graph.node import Node, toposort
from tilegrad._graph.ops import Shape, squeezed
from tilegrad._kernels.fused import Fused, Output
from tilegrad._kernels.matmul.problem import Product, products
from tilegrad._kernels.views import BufferView
from tilegrad._kernels.winograd import is_streamed

_NAMED = (ops.Patches, ops.Fold, ops.Take, ops.Random, ops.Pad, ops.Concat)


class Lowering:
    def __init__(
        self,
        groups: Sequence[FusionGroup],
        outputs: Sequence[Node],
        layouts: Layouts,
        target: Target,
    ) -> None:
        self.layouts, self.target, self.machine = layouts, target, target.machine
        self.views: dict[Node, BufferView] = {}
        read = {x for group in groups for x in group.reads}
        writes = [(group, write) for group in groups for write in group.writes]
        unread = {w.target for _, w in writes if w.target not in read and w.value not in read}
        for node in read | {write.target for _, write in writes}:
            if isinstance(node.op, ops.Input):
                streamed = node in unread and node.nbytes >= self.machine.local_bytes // 4
                self.views[node] = self._new_view(node, "input", streamed=streamed)
        self.views |= {node: self._new_view(node, "output") for node in outputs}
        # A new value of state is read from the state itself, unless its layout was counted on.
        operands = operand_bases(group.head for group in groups if group.head)
        for group, write in writes:
            if write.value in group.members and write.value not in operands:
                self.views.setdefault(write.value, self.views[write.target])
        for node in read - self.views.keys():
            streamed = is_streamed(node, self.machine)
            self.views[node] = self._new_view(node, "value", streamed=streamed)
        self.all_reduced: list[tl.Buffer] = []
        for head in (group.head for group in groups):
            if head and isinstance(head.op, ops.AllReduce):
                self.views[head] = self.views[head.inputs[0]]
                if isinstance(head.op, ops.AllReduceStart):
                    self.all_reduced.append(self.views[head].buffer)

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
        fused, head, reuse = self._fused(group), group.head, reuse or KernelReuse()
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

    def _order(self, node: Node) -> Shape:
        order = self.layouts.order(node)
        return tuple(len(squeezed(node.shape[:axis])) for axis in order if node.shape[axis] != 1)

    def _outputs(self, group: FusionGroup, stage: str) -> list[Output]:
        writes = [w for w in group.writes if group.stage_of(w.value) == stage]
        outputs = [Output(w.value, self.views[w.target], w.error_flag) for w in writes]
        in_state = {output.view for output in outputs}
        stored = (x for x in group.members if group.stage_of(x) == stage and x in self.views)
        return [Output(x, self.views[x]) for x in stored if self.views[x] not in in_state] + outputs

    def _fused(self, group: FusionGroup) -> Fused:
        sources = {x: self.views[x] for x in group.reads}
        outputs = self._outputs(group, "body")
        if group.reductions:
            order = self._order(group.reductions[0].inputs[0])
        else:
            order = self._order(
                group.head or (group.writes[0].target if group.writes else outputs[0].node)
            )
        body = Fused(_name(group), group.shape, order, sources, outputs)
        if not group.reductions:
            return body
        kept = [axis for axis in range(len(group.shape)) if axis not in group.reduced]
        tail_order = tuple(kept.index(axis) for axis in order if axis in kept)
        tail = Fused(body.name, group.tail_shape, tail_order, sources, self._outputs(group, "tail"))
        return replace(body, reductions=group.reductions, reduced=group.reduced, tail=tail)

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


def _name(group: FusionGroup) -> str:
    """What the kernel does that is more than arithmetic, and the shape that it covers."""
    nodes = toposort(group.members, lambda x: () if x in group.reads else x.inputs)
    inside = [node.op for node in nodes if node not in group.reads]
    words = [type(op).__name__.lower() for op in inside if isinstance(op, _NAMED)]
    words += [op.kind for op in inside if isinstance(op, ops.Reduce | ops.SegmentReduce)]
    words += ["update"] if group.writes else []
    shape = "x".join(map(str, group.shape)) or "1"
    return "_".join([*dict.fromkeys(words or ["map"]), shape])
