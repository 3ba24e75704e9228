"""The compiler's passes, in order."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

from tilegrad import _lang as tl
from tilegrad._backends.interface import Place, Places, Step, Target
from tilegrad._compiler.frozen import FrozenGraph
from tilegrad._compiler.layouts import Layouts
from tilegrad._compiler.passes.alignment import align_products
from tilegrad._compiler.passes.fusion import Fuser, FusionGroup
from tilegrad._compiler.passes.layout import arrange_operands, layouts_of
from tilegrad._compiler.passes.lowering import Lowering
from tilegrad._compiler.passes.materialize import materialize
from tilegrad._compiler.passes.precision import round_operands
from tilegrad._compiler.passes.recompute import recompute_activations
from tilegrad._compiler.passes.reuse import KernelReuse
from tilegrad._compiler.passes.row_fusion import fuse_rows
from tilegrad._compiler.passes.selection import select_kernels
from tilegrad._compiler.passes.simplify import simplify
from tilegrad._compiler.passes.sparsity import mark_sparse_gradients
from tilegrad._compiler.rebuild import Graph
from tilegrad._compiler.rules.choices import Choices
from tilegrad._compiler.schedule import launches
from tilegrad._compiler.schedule.all_reduce import AllReduceLaunch
from tilegrad._compiler.schedule.constant_folding import ConstantFolding
from tilegrad._compiler.schedule.memory import MemoryPlan
from tilegrad._compiler.schedule.memory_limit import fitted
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, toposort


@dataclass(frozen=True)
class Result:
    shape: ops.Shape
    dtype: DType
    order: ops.Shape
    nbytes: int


@dataclass(frozen=True, kw_only=True)
class Program:
    """Slots are numbered through the inputs, the results, the `kept` buffers and the arenas.

    Kept buffers hold all-reduces, or what `constant_folding` makes of the frozen weights.
    The graph's output i is `results[outputs[i]]`; equal outputs share a result.
    `peak_bytes` fills all slots. If it is over the graph's limit, no lower limit would do.
    """

    steps: list[Step]
    constant_folding: list[Step]
    inputs: int
    results: list[Result]
    outputs: list[int]
    kept: list[int]
    arenas: list[int]
    peak_bytes: int


class Outputs(NamedTuple):
    """The graph's outputs, and for each distinct one the node that is stored in its memory."""

    nodes: Sequence[Node]
    stored: dict[Node, Node]


def _outputs(graph: Graph, layouts: Layouts) -> Outputs:
    """An output that only rearranges the whole of some other value needs no copy of its own."""
    taken, stored = set(graph.ends), {}
    for node in dict.fromkeys(graph.outputs):
        view = layouts.strided(node)
        base = view.base if view and layouts.is_packed(node, layouts.order(node)) else node
        has_own_memory = isinstance(base.op, ops.Input | ops.AllReduce | ops.AllReduceBuffer)
        stored[node] = node if base in taken or base.size != node.size or has_own_memory else base
        taken.add(stored[node])
    return Outputs(graph.outputs, stored)


def fuse(frozen: FrozenGraph, target: Target) -> tuple[list[FusionGroup], Lowering, Outputs]:
    """The graph's fusion groups, what turns them into kernels, and its outputs."""
    graph = simplify(mark_sparse_gradients(Graph.thaw(frozen)))
    graph = select_kernels(graph, Choices(target, frozen.winograd))
    graph = round_operands(graph, target)
    graph = align_products(graph, target)
    graph = arrange_operands(graph, target)
    graph = recompute_activations(graph, target.machine)
    outputs = _outputs(graph, layouts := layouts_of(graph.nodes()))
    results = list(outputs.stored.values())
    wanted = [each for each in replace(graph, outputs=results).ends if each.size]
    nodes = toposort(wanted)
    groups = Fuser(materialize(nodes, wanted), target.machine).run(nodes, graph.writes)
    groups, row_plans = fuse_rows(groups, layouts, target.machine)
    return groups, Lowering(groups, row_plans, results, layouts, target), outputs


@contextmanager
def _no_collection() -> Iterator[None]:
    """Kernels are millions of objects without cycles. Looking for some would double the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_no_collection()
def compile_graph(graph: FrozenGraph, target: Target) -> Program:
    groups, lowering, outputs = fuse(graph, target)
    results = {node: number for number, node in enumerate(outputs.stored)}
    inputs = [entry for entry in graph.nodes if isinstance(entry.op, ops.Input)]
    first_kept = len(inputs) + len(results)
    slots = {
        view.buffer: node.op.slot
        for node, view in lowering.views.items()
        if isinstance(node.op, ops.Input)
    }
    stored = enumerate(outputs.stored.values(), len(inputs))
    slots |= {lowering.views[x].buffer: slot for slot, x in stored}

    frozen = (buffer for buffer, slot in slots.items() if slot in graph.frozen_weights)
    folding = ConstantFolding(frozen, {*slots, *lowering.all_reduced, *lowering.overwritten})
    reuse = KernelReuse()
    for group in groups:
        folding.sort(lowering.kernels(group, folding.frozen, reuse))

    given = sum(math.prod(x.shape) * x.dtype.itemsize for x in inputs)
    given += sum(x.nbytes for x in results)
    limit = graph.memory_limit or math.inf

    def fit(kept: list[tl.Buffer], *stages: list[tl.Kernel]) -> _Fit:
        fixed = given + sum(buffer.nbytes for buffer in kept)
        plans = [fitted(x, {*slots, *kept}, target.machine, limit - fixed) for x in stages]
        arenas = [max(x) for x in zip_longest(*(plan.arenas for _, plan in plans), fillvalue=0)]
        return _Fit(fixed + sum(arenas), kept, arenas, plans)

    best = fit(lowering.all_reduced + folding.kept(), folding.once, folding.always)
    if best.peak_bytes > limit and folding.once:
        unfolded = fit(lowering.all_reduced, [], folding.kernels)
        best = min(best, unfolded, key=lambda each: each.peak_bytes)
    slots |= {buffer: slot for slot, buffer in enumerate(best.kept, first_kept)}
    sources, first_arena = _Sources(target), first_kept + len(best.kept)
    once, always = (_steps(*each, slots, first_arena, sources) for each in best.plans)
    for kernel in *folding.kernels, *(step.kernel for step in (*once, *always)):
        kernel.body.clear()  # The source says it all, in far less memory.
        kernel.origin = None
    return Program(
        steps=always,
        constant_folding=once,
        inputs=len(inputs),
        results=[Result(x.shape, x.dtype, lowering.layouts.order(x), x.nbytes) for x in results],
        outputs=[results[each] for each in outputs.nodes],
        kept=[buffer.nbytes for buffer in best.kept],
        arenas=best.arenas,
        peak_bytes=best.peak_bytes,
    )


class _Fit(NamedTuple):
    peak_bytes: int
    kept: list[tl.Buffer]
    arenas: list[int]
    plans: list[tuple[list[tl.Kernel], MemoryPlan]]


class _Sources:
    """Prints each piece of code once, however many kernels run it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.printed: dict[tuple[tl.Kernel, tuple[int, ...]], str] = {}

    def of(self, kernel: tl.Kernel, places: Places) -> str:
        if isinstance(kernel, AllReduceLaunch):
            return ""
        code, own = kernel.origin or kernel, [places[each] for each in kernel.buffers]
        numbers: dict[int, int] = {}
        key = code, tuple(numbers.setdefault(place.slot, len(numbers)) for place in own)
        if key not in self.printed:
            self.printed[key] = self.target.source(code, dict(zip(code.buffers, own, strict=True)))
        return self.printed[key]


def _steps(
    kernels: list[tl.Kernel],
    memory: MemoryPlan,
    slots: dict[tl.Buffer, int],
    first_arena: int,
    sources: _Sources,
) -> list[Step]:
    places = [{x: Place(slots[x]) for x in kernel.buffers if x in slots} for kernel in kernels]
    for block in memory.blocks:
        for user in block.users:
            places[user][block.buffer] = Place(first_arena + block.arena, block.start)
    waits = [each | memory.waits[n] for n, each in enumerate(launches.hazards(kernels))]
    return [
        Step(kernel, sources.of(kernel, own), own, after)
        for kernel, own, after in zip(kernels, places, launches.direct_only(waits), strict=True)
    ]
