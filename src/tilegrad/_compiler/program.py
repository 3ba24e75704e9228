"""The compiler's passes, in order."""

from dataclasses import dataclass

from tilegrad._backends.interface import Place, Step, Target
from tilegrad._compiler import schedule
from tilegrad._compiler.fusion import Fuser, Group
from tilegrad._compiler.lowering import Lowering
from tilegrad._compiler.memory import plan_memory
from tilegrad._compiler.request import Request
from tilegrad._compiler.rewrite import Rewriter
from tilegrad._compiler.roots import choose_roots
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, ancestry


@dataclass(frozen=True)
class Result:
    shape: ops.Shape
    dtype: DType
    order: ops.Shape
    nbytes: int


@dataclass(frozen=True)
class Program:
    """Slots are numbered through the inputs, the results and the arenas.

    The request's output i is `results[outputs[i]]`; equal outputs share a result.
    """

    steps: list[Step]
    inputs: int
    results: list[Result]
    outputs: list[int]
    arenas: list[int]


def fuse(request: Request, target: Target) -> tuple[list[Group], Lowering, list[Node]]:
    """The request's groups, what turns them into kernels, and its outputs."""
    rewriter = Rewriter(target, winograd=request.winograd)
    outputs, writes = rewriter.run(request)
    layouts, results = rewriter.layouts, list(dict.fromkeys(outputs))
    wanted = [each for each in results if each.size]
    wanted += [x for w in writes for x in (w.target, w.value, w.veto) if x is not None]
    nodes = ancestry(wanted)

    groups = Fuser(choose_roots(nodes, wanted)).run(nodes, writes)
    return groups, Lowering(groups, results, layouts, target), outputs


def compile_request(request: Request, target: Target) -> Program:
    groups, lowering, outputs = fuse(request, target)
    layouts, results = lowering.layouts, list(dict.fromkeys(outputs))
    kernels = [kernel for group in groups for kernel in lowering.kernels(group)]
    kernels = schedule.bundled(kernels, target.machine)

    inputs = sum(isinstance(entry.op, ops.Input) for entry in request.entries)
    places = {
        view.buffer: Place(node.op.slot)
        for node, view in lowering.views.items()
        if isinstance(node.op, ops.Input)
    }
    places |= {lowering.views[x].buffer: Place(inputs + n) for n, x in enumerate(results)}
    memory = plan_memory(kernels, places, target.machine)
    for buffer, block in memory.blocks.items():
        places[buffer] = Place(inputs + len(results) + block.arena, block.start)

    waits = [each | memory.waits[n] for n, each in enumerate(schedule.hazards(kernels))]
    steps = [
        Step(kernel, target.source(kernel), {each: places[each] for each in kernel.buffers}, after)
        for kernel, after in zip(kernels, schedule.direct_only(waits), strict=True)
    ]
    return Program(
        steps,
        inputs,
        [Result(x.shape, x.dtype, layouts.order(x), x.nbytes) for x in results],
        [results.index(each) for each in outputs],
        memory.arenas,
    )
