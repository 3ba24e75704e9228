"""The compiler's passes, in order."""

import math
from dataclasses import dataclass
from itertools import zip_longest

from tilegrad import _lang as tl
from tilegrad._backends.interface import Place, Step, Target
from tilegrad._compiler import schedule
from tilegrad._compiler.exchanges import Exchange
from tilegrad._compiler.fitting import fitted
from tilegrad._compiler.fusion import Fuser, Group
from tilegrad._compiler.lowering import Lowering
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

    Kept buffers hold messages, or what the `preparation` makes of the request's steady inputs.
    The request's output i is `results[outputs[i]]`; equal outputs share a result.
    `peak_bytes` fills all slots. If it is over the request's limit, no lower limit would do.
    """

    steps: list[Step]
    preparation: list[Step]
    inputs: int
    results: list[Result]
    outputs: list[int]
    kept: list[int]
    arenas: list[int]
    peak_bytes: int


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
    arguments = [entry for entry in request.entries if isinstance(entry.op, ops.Input)]
    inputs = len(arguments)
    places = {
        view.buffer: Place(node.op.slot)
        for node, view in lowering.views.items()
        if isinstance(node.op, ops.Input)
    }
    places |= {lowering.views[x].buffer: Place(inputs + n) for n, x in enumerate(results)}
    first_kept = inputs + len(results)
    places |= {buffer: Place(slot) for slot, buffer in enumerate(lowering.messages, first_kept)}

    preparation = Preparation((b for b in places if places[b].slot in request.steady), set(places))
    for group in groups:
        preparation.sort(lowering.kernels(group, preparation.steady))
    kept = lowering.messages + preparation.kept()
    places |= {buffer: Place(slot) for slot, buffer in enumerate(kept, first_kept)}

    first_arena = first_kept + len(kept)
    given = sum(math.prod(x.shape) * x.dtype.itemsize for x in arguments)
    fixed = given + sum(x.nbytes for x in results) + sum(buffer.nbytes for buffer in kept)
    room = math.inf if request.memory_limit is None else request.memory_limit - fixed
    once, early_arenas = _steps(preparation.once, places, first_arena, target, room)
    always, late_arenas = _steps(preparation.always, places, first_arena, target, room)
    arenas = [max(sizes) for sizes in zip_longest(early_arenas, late_arenas, fillvalue=0)]
    return Program(
        steps=always,
        preparation=once,
        inputs=inputs,
        results=[Result(x.shape, x.dtype, lowering.layouts.order(x), x.nbytes) for x in results],
        outputs=[results.index(each) for each in outputs],
        kept=[buffer.nbytes for buffer in kept],
        arenas=arenas,
        peak_bytes=fixed + sum(arenas),
    )


def _steps(
    kernels: list[tl.Kernel],
    outside: dict[tl.Buffer, Place],
    first_arena: int,
    target: Target,
    room: float,
) -> tuple[list[Step], list[int]]:
    """Launches for `kernels`, and the sizes of the arenas that hold their other buffers."""
    kernels, memory = fitted(kernels, outside, target.machine, room)
    places = [{x: outside[x] for x in kernel.buffers if x in outside} for kernel in kernels]
    for block in memory.blocks:
        for user in block.users:
            places[user][block.buffer] = Place(first_arena + block.arena, block.start)
    waits = [each | memory.waits[n] for n, each in enumerate(schedule.hazards(kernels))]
    sources = {x: "" if isinstance(x, Exchange) else target.source(x) for x in set(kernels)}
    launches = zip(kernels, places, schedule.direct_only(waits), strict=True)
    return [Step(each, sources[each], own, after) for each, own, after in launches], memory.arenas
