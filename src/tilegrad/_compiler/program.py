"""The compiler's passes, in order."""

from dataclasses import dataclass
from itertools import zip_longest

from tilegrad import _lang as tl
from tilegrad._backends.interface import Place, Step, Target
from tilegrad._compiler import schedule
from tilegrad._compiler.fusion import Fuser, Group
from tilegrad._compiler.lowering import Lowering
from tilegrad._compiler.memory import plan_memory
from tilegrad._compiler.preparation import Preparation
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


@dataclass(frozen=True, kw_only=True)
class Program:
    """Slots are numbered through the inputs, the results, the `kept` buffers and the arenas.

    The `preparation` fills the kept buffers from the request's steady inputs.
    The request's output i is `results[outputs[i]]`; equal outputs share a result.
    """

    steps: list[Step]
    preparation: list[Step]
    inputs: int
    results: list[Result]
    outputs: list[int]
    kept: list[int]
    arenas: list[int]


def fuse(request: Request, target: Target) -> tuple[list[Group], Lowering, list[Node]]:
    """The request's groups, what turns them into kernels, and its outputs."""
    rewriter = Rewriter(target, winograd=request.winograd)
    outputs, writes = rewriter.run(request)
    layouts, results = rewriter.layouts, list(dict.fromkeys(outputs))
    wanted = [each for each in results if each.size]
    wanted += [x for w in writes for x in (w.target, w.value, w.veto) if x is not None]
    nodes = ancestry(wanted)

    groups = Fuser(choose_roots(nodes, wanted, spare_threads=target.machine.in_order)).run(
        nodes, writes
    )
    return groups, Lowering(groups, results, layouts, target), outputs


def compile_request(request: Request, target: Target) -> Program:
    groups, lowering, outputs = fuse(request, target)
    results = list(dict.fromkeys(outputs))
    inputs = sum(isinstance(entry.op, ops.Input) for entry in request.entries)
    places = {
        view.buffer: Place(node.op.slot)
        for node, view in lowering.views.items()
        if isinstance(node.op, ops.Input)
    }
    places |= {lowering.views[x].buffer: Place(inputs + n) for n, x in enumerate(results)}

    preparation = Preparation((b for b in places if places[b].slot in request.steady), set(places))
    for group in groups:
        preparation.sort(lowering.kernels(group, preparation.steady))
    kept = preparation.kept()
    places |= {buffer: Place(slot) for slot, buffer in enumerate(kept, inputs + len(results))}

    first_arena = inputs + len(results) + len(kept)
    once, early_arenas = _steps(preparation.once, places, first_arena, target)
    always, arenas = _steps(preparation.always, places, first_arena, target)
    return Program(
        steps=always,
        preparation=once,
        inputs=inputs,
        results=[Result(x.shape, x.dtype, lowering.layouts.order(x), x.nbytes) for x in results],
        outputs=[results.index(each) for each in outputs],
        kept=[buffer.nbytes for buffer in kept],
        arenas=[max(sizes) for sizes in zip_longest(early_arenas, arenas, fillvalue=0)],
    )


def _steps(
    kernels: list[tl.Kernel], outside: dict[tl.Buffer, Place], first_arena: int, target: Target
) -> tuple[list[Step], list[int]]:
    """Launches for `kernels`, and the sizes of the arenas that hold their other buffers."""
    kernels = schedule.bundled(kernels, target.machine)
    memory = plan_memory(kernels, outside, target.machine)
    places = outside | {
        buffer: Place(first_arena + block.arena, block.start)
        for buffer, block in memory.blocks.items()
    }
    waits = [each | memory.waits[n] for n, each in enumerate(schedule.hazards(kernels))]
    steps = [
        Step(kernel, target.source(kernel), {each: places[each] for each in kernel.buffers}, after)
        for kernel, after in zip(kernels, schedule.direct_only(waits), strict=True)
    ]
    return steps, memory.arenas
