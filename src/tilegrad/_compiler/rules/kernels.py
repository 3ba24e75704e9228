"""The kernels of a fusion group, for each kind of operation that can head one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._backends.interface import Target
from tilegrad._compiler.frozen import check_size
from tilegrad._compiler.schedule.all_reduce import all_reduce_launch
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels import reduce
from tilegrad._kernels.accumulators import Partials, Totals
from tilegrad._kernels.fused import Fused
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.map import map_kernel
from tilegrad._kernels.matmul.epilogue import FusedEpilogue, PartialSums
from tilegrad._kernels.matmul.problem import Product, products
from tilegrad._kernels.pointwise import Evaluator, narrowed
from tilegrad._kernels.scan.scanner import Scanner, TiledScan
from tilegrad._kernels.scatter import Sort, SortByRow
from tilegrad._kernels.sparse.cpu_compacted import compacted_kernel
from tilegrad._kernels.sparse.cpu_searched import searched_kernel
from tilegrad._kernels.sparse.gpu_searched import team_kernel
from tilegrad._kernels.sparse.passes import SparsePass
from tilegrad._kernels.vectors import Vectors
from tilegrad._kernels.views import BufferView, unsqueeze
from tilegrad._kernels.winograd import transform_kernel

MANY_SPLITS = 24
"""Beyond this, the pieces of a split product are summed by several threads for each element."""


@dataclass(frozen=True)
class KernelSpec:
    """All that a headed group's kernels are made from.

    `operands` are where the inputs lie that `head` reads in place, and `results` where its outputs
    belong. Work on `frozen` buffers alone is free, since it is not repeated.
    """

    head: Node
    fused: Fused
    operands: Sequence[BufferView]
    results: Sequence[BufferView]
    frozen: frozenset[tl.Buffer]
    target: Target

    @property
    def machine(self) -> Machine:
        return self.target.machine

    @property
    def evaluator(self) -> Evaluator:
        """For the inputs that are computed where they are read."""
        return Evaluator(self.fused.sources, {})


def sweep(fused: Fused, machine: Machine) -> list[tl.Kernel]:
    """The kernels of a group with no head."""
    if fused.reductions:
        return reduce.fused_reduction(fused, machine)
    return [map_kernel(fused, machine)]


def all_reduce(spec: KernelSpec) -> list[tl.Kernel]:
    assert isinstance(spec.head.op, ops.AllReduce)
    return [all_reduce_launch(spec.head.op, spec.results[0].buffer)]


def winograd_transform(spec: KernelSpec) -> list[tl.Kernel]:
    return [transform_kernel(spec.head, spec.evaluator, spec.results[0], spec.machine)]


def scan(spec: KernelSpec) -> list[tl.Kernel]:
    assert isinstance(spec.head.op, TiledScan)
    scanner = Scanner(spec.head, spec.evaluator, spec.operands[0], spec.results[0])
    return spec.head.op.plan.kernels(scanner)


def sparse_pass(spec: KernelSpec) -> list[tl.Kernel]:
    assert isinstance(spec.head.op, SparsePass)
    on_cpu = searched_kernel if spec.head.op.rare else compacted_kernel
    build, (gradient, dense) = team_kernel if spec.machine.gpu else on_cpu, spec.operands
    return [build(spec.head, gradient, dense, spec.results[0], spec.machine)]


def sort_by_row(spec: KernelSpec) -> list[tl.Kernel]:
    assert isinstance(spec.head.op, SortByRow)
    (indices,), (out,), evaluator = spec.head.inputs, spec.results, spec.evaluator
    sort = Sort(spec.head.op.rows, lambda i, guard: evaluator.at(indices, (i,), guard), out.buffer)
    return [sort.kernel(spec.machine)]


def contraction(spec: KernelSpec) -> list[tl.Kernel]:
    """The rest of the group is the epilogue or, if the sum is split, a kernel of its own."""
    node, fused, machine = spec.head, spec.fused, spec.machine
    operands = {each.buffer for each in spec.operands}
    sources = (x for x, view in fused.sources.items() if view.buffer not in operands)
    reads = sum(x.dtype.itemsize for x in sources if x.size >= node.size)
    writes = sum(each.node.dtype.itemsize for each in fused.outputs)
    parts = [
        replace(
            x, b_is_frozen=x.b.buffer in spec.frozen, epilogue_reads=reads, epilogue_writes=writes
        )
        for x in products(node, *spec.operands)
    ]
    plans = [spec.target.plan_product(part) for part in parts]
    if all(plan.fuses for plan in plans):
        columns = parts[0].groups * parts[0].n
        partials = Partials(fused.totals, sum(plan.slots for plan in plans), columns)
        kernels, slot = [], 0
        for part, plan in zip(parts, plans, strict=True):
            kernels += plan.kernels(FusedEpilogue(part, node, fused, partials, slot))
            slot += plan.slots
        kernels = _phases_together(kernels, parts[0], machine)
        if fused.reductions:
            finish = reduce.finish_with_tail(fused)
            kernels += reduce.merge_kernels(fused.name, partials, fused.totals, finish, machine)
        return kernels

    splits = plans[0].splits
    check_size((splits, *node.shape), splits * node.size)
    buffer = tl.Buffer(parts[0].precision.accumulator, splits * node.size, "pieces")
    pieces = BufferView(buffer, spec.results[0].strides, copies=splits)
    kernels = [
        kernel
        for part, plan in zip(parts, plans, strict=True)
        for kernel in plan.kernels(PartialSums(part, pieces))
    ]
    if splits > MANY_SPLITS and machine.gpu and not fused.reductions:
        return kernels + _sum_pieces(node, pieces, fused, machine)
    return kernels + sweep(replace(fused, sources={**fused.sources, node: pieces}), machine)


def _phases_together(kernels: list[tl.Kernel], phase: Product, machine: Machine) -> list[tl.Kernel]:
    """One launch for the phases of a strided input gradient, unless a group fills its whole unit.

    They read the same rows and write neighbouring pixels, so if memory bounds them they take turns.
    Long main loops would only push each other out of the instruction cache.
    """
    shapes = {(each.threads, each.residents) for each in kernels}
    if not machine.gpu or machine.emulated or len(shapes) > 1 or not 1 < len(kernels) <= 4:
        return kernels
    if kernels[0].residents == 1:
        return kernels
    if sum(each.operations for each in kernels) < machine.balance * phase.nbytes:
        return [tl.interleave(kernels)]
    return [tl.bundle(sorted(kernels, key=lambda each: -each.operations))]


def _sum_pieces(node: Node, pieces: BufferView, fused: Fused, machine: Machine) -> list[tl.Kernel]:
    totals = Totals([Node(ops.Sum((0,)), (node,), (), DType.float32)])

    def read(position: tl.Index, piece: tl.Index, guard: tl.Condition) -> reduce.Absorb:
        at = unsqueeze(fused.coordinates((position, fused.order)), node.shape)
        term = tl.load(pieces.buffer, pieces.locate(at, piece), guard)
        return lambda running: running.add([term])

    reduction = reduce.Reduction(
        name=fused.name,
        kept=node.size,
        length=pieces.copies,
        along_kept=True,
        vectors=Vectors(node.size, math.gcd(fused.inner, 4)),
        totals=totals,
        read=read,
        finish=lambda position, state: fused.evaluate_flat(
            position, given={node: narrowed(state[0], node.dtype)}
        ).store(),
    )
    return reduce.reduction_kernels(reduction, machine)
