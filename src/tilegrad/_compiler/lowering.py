"""Gives each stored value a buffer, and turns each group into kernels."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tilegrad import _lang as tl
from tilegrad._backends.interface import Target
from tilegrad._compiler.exchanges import exchange
from tilegrad._compiler.fusion import Group
from tilegrad._compiler.layout import Layouts
from tilegrad._compiler.request import check_size
from tilegrad._compiler.roots import operand_bases
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, ancestry
from tilegrad._graph.ops import Shape
from tilegrad._graph.shapes import squeezed
from tilegrad._kernels import reduce
from tilegrad._kernels.accumulators import Partials, Totals
from tilegrad._kernels.fused import Fused, Output
from tilegrad._kernels.map import map_kernel
from tilegrad._kernels.matmul.epilogue import FusedEpilogue, PartialSums
from tilegrad._kernels.matmul.problem import Product, products
from tilegrad._kernels.pointwise import Evaluator, narrowed
from tilegrad._kernels.scan import Scanner, TiledScan
from tilegrad._kernels.scatter import Sort, SortByRow
from tilegrad._kernels.sparse.listed import listed_kernel
from tilegrad._kernels.sparse.passes import SparsePass
from tilegrad._kernels.sparse.rare import rare_kernel
from tilegrad._kernels.sparse.teams import team_kernel
from tilegrad._kernels.tiles import TileTransform, is_streamed, transform_kernel
from tilegrad._kernels.views import View, unsqueeze

MANY_SPLITS = 24
"""Beyond this, the pieces of a split product are summed by several threads for each element."""

_NAMED = (ops.Patches, ops.Fold, ops.Take, ops.Random, ops.Pad, ops.Concat)


class Lowering:
    def __init__(
        self, groups: Sequence[Group], outputs: Sequence[Node], layouts: Layouts, target: Target
    ) -> None:
        self.layouts, self.target, self.machine = layouts, target, target.machine
        self.views: dict[Node, View] = {}
        read = {x for group in groups for x in group.reads}
        writes = [(group, write) for group in groups for write in group.writes]
        unread = {w.target for _, w in writes if w.target not in read and w.value not in read}
        for node in read | {write.target for _, write in writes}:
            if isinstance(node.op, ops.Input):
                streamed = node in unread and node.nbytes >= self.machine.local_bytes // 4
                self.views[node] = self._new_view(node, "input", streamed=streamed)
        self.views |= {node: self._new_view(node, "output") for node in outputs}
        # A new value of a cell is read from the cell itself, unless its layout was counted on.
        operands = operand_bases(group.head for group in groups if group.head)
        for group, write in writes:
            if write.value in group.members and write.value not in operands:
                self.views.setdefault(write.value, self.views[write.target])
        for node in read - self.views.keys():
            streamed = is_streamed(node, self.machine)
            self.views[node] = self._new_view(node, "value", streamed=streamed)
        self.messages: list[tl.Buffer] = []
        for head in (group.head for group in groups):
            if head and isinstance(head.op, ops.Message):
                self.views[head] = self.views[head.inputs[0]]
                self.messages += [self.views[head].buffer] * isinstance(head.op, ops.Send)

    def _new_view(self, node: Node, name: str, *, streamed: bool = False) -> View:
        check_size(node.shape, node.size)
        buffer = tl.Buffer(node.dtype, node.size, name, streamed=streamed)
        return View(buffer, self.layouts.dense(node).strides)

    def kernels(self, group: Group, steady: Collection[tl.Buffer] = ()) -> list[tl.Kernel]:
        """Work on `steady` buffers alone is free, since it is not repeated."""
        check_size(group.shape, math.prod(group.shape))
        fused, head = self._fused(group), group.head
        if head is None:
            return self._sweep(fused)
        if isinstance(head.op, ops.Message):
            return [exchange(head.op, self.views[head].buffer)]
        evaluator = Evaluator(fused.sources, {})
        if isinstance(head.op, TileTransform):
            return [transform_kernel(head, evaluator, self.views[head], self.machine)]
        if isinstance(head.op, TiledScan):
            return [Scanner(head, evaluator, self.views[head]).kernel()]
        if isinstance(head.op, SparsePass):
            gradient, dense = map(self._operand, head.inputs)
            on_cpu = rare_kernel if head.op.rare else listed_kernel
            build = team_kernel if self.machine.gpu else on_cpu
            return [build(head, gradient, dense, self.views[head], self.machine)]
        if isinstance(head.op, SortByRow):
            (indices,), out = head.inputs, self.views[head].buffer
            sort = Sort(head.op.rows, lambda i, guard: evaluator.at(indices, (i,), guard), out)
            return [sort.kernel(self.machine)]
        return self._contraction(head, fused, steady)

    def _sweep(self, fused: Fused) -> list[tl.Kernel]:
        if fused.reductions:
            return reduce.fused_reduction(fused, self.machine)
        return [map_kernel(fused, self.machine)]

    def _order(self, node: Node) -> Shape:
        order = self.layouts.order(node)
        return tuple(len(squeezed(node.shape[:axis])) for axis in order if node.shape[axis] != 1)

    def _outputs(self, group: Group, stage: str) -> list[Output]:
        writes = [w for w in group.writes if group.stage_of(w.value) == stage]
        outputs = [Output(w.value, self.views[w.target], w.veto) for w in writes]
        in_cells = {output.view for output in outputs}
        stored = (x for x in group.members if group.stage_of(x) == stage and x in self.views)
        return [Output(x, self.views[x]) for x in stored if self.views[x] not in in_cells] + outputs

    def _fused(self, group: Group) -> Fused:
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

    def _operand(self, node: Node) -> View:
        strided = self.layouts.strided(node)
        assert strided is not None
        return View(self.views[strided.base].buffer, strided.strides, strided.offset)

    def products(self, group: Group) -> list[Product]:
        """There are none unless the group's head is a contraction."""
        if group.head is None or not group.has_epilogue:
            return []
        return products(group.head, *map(self._operand, group.head.inputs))

    def stored(self, node: Node) -> View:
        """Where `node` lies. Kernels made from now on store it, even if nothing reads it."""
        return self.views.setdefault(node, self._new_view(node, "value"))

    def _contraction(
        self, node: Node, fused: Fused, steady: Collection[tl.Buffer]
    ) -> list[tl.Kernel]:
        parts = products(node, *map(self._operand, node.inputs))
        parts = [replace(part, b_is_steady=part.b.buffer in steady) for part in parts]
        plans = [self.target.plan_product(part) for part in parts]
        if all(plan.fuses for plan in plans):
            columns = parts[0].groups * parts[0].n
            partials = Partials(fused.totals, sum(plan.slots for plan in plans), columns)
            kernels, slot = [], 0
            for part, plan in zip(parts, plans, strict=True):
                kernels += plan.kernels(FusedEpilogue(part, node, fused, partials, slot))
                slot += plan.slots
            if fused.reductions:
                finish = reduce.finish_with_tail(fused)
                kernels += reduce.merge_kernels(
                    fused.name, partials, fused.totals, finish, self.machine
                )
            return kernels

        splits = plans[0].splits
        check_size((splits, *node.shape), splits * node.size)
        buffer = tl.Buffer(DType.float32, splits * node.size, "pieces")
        pieces = View(buffer, self.layouts.dense(node).strides, copies=splits)
        kernels = [
            kernel
            for part, plan in zip(parts, plans, strict=True)
            for kernel in plan.kernels(PartialSums(part, pieces))
        ]
        if splits > MANY_SPLITS and self.machine.gpu and not fused.reductions:
            return kernels + self._sum_pieces(node, pieces, fused)
        return kernels + self._sweep(replace(fused, sources={**fused.sources, node: pieces}))

    def _sum_pieces(self, node: Node, pieces: View, fused: Fused) -> list[tl.Kernel]:
        totals = Totals([Node(ops.Reduce("sum", (0,)), (node,), (), DType.float32)])

        def read(position: tl.Index, piece: tl.Index, guard: tl.Condition) -> reduce.Absorb:
            at = unsqueeze(fused.coordinates((position, fused.order)), node.shape)
            term = tl.load(pieces.buffer, pieces.locate(at, piece), guard)
            return lambda running: running.add([term])

        reduction = reduce.Reduction(
            name=fused.name,
            kept=node.size,
            length=pieces.copies,
            along_kept=True,
            lanes=math.gcd(fused.inner, 4),
            totals=totals,
            read=read,
            finish=lambda position, state: fused.evaluate_flat(
                position, given={node: narrowed(state[0], node.dtype)}
            ).store(),
        )
        return reduce.reduction_kernels(reduction, self.machine)


def _name(group: Group) -> str:
    """What the kernel does that is more than arithmetic, and the shape that it covers."""
    nodes = ancestry(group.members, lambda x: () if x in group.reads else x.inputs)
    inside = [node.op for node in nodes if node not in group.reads]
    words = [type(op).__name__.lower() for op in inside if isinstance(op, _NAMED)]
    words += [op.kind for op in inside if isinstance(op, ops.Reduce | ops.ReduceRuns)]
    words += ["update"] * bool(group.writes)
    shape = "x".join(map(str, group.shape)) or "1"
    return "_".join([*dict.fromkeys(words or ["map"]), shape])
