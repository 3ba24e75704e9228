"""The compiler's passes, in order."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from tilegrad import _lang as tl
from tilegrad._backends.interface import Place, Step, Target
from tilegrad._compiler import schedule
from tilegrad._compiler.exchanges import Exchange
from tilegrad._compiler.fitting import fitted
from tilegrad._compiler.fusion import Fuser, Group
from tilegrad._compiler.lowering import Lowering
from tilegrad._compiler.memory import MemoryPlan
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
def compile_request(request: Request, target: Target) -> Program:
    groups, lowering, outputs = fuse(request, target)
    results = list(dict.fromkeys(outputs))
    inputs = [entry for entry in request.entries if isinstance(entry.op, ops.Input)]
    first_kept = len(inputs) + len(results)
    slots = {
        view.buffer: node.op.slot
        for node, view in lowering.views.items()
        if isinstance(node.op, ops.Input)
    }
    slots |= {lowering.views[x].buffer: slot for slot, x in enumerate(results, len(inputs))}

    steady = (buffer for buffer, slot in slots.items() if slot in request.steady)
    preparation = Preparation(steady, {*slots, *lowering.messages})
    for group in groups:
        preparation.sort(lowering.kernels(group, preparation.steady))

    given = sum(math.prod(x.shape) * x.dtype.itemsize for x in inputs)
    given += sum(x.nbytes for x in results)
    limit = request.memory_limit or math.inf

    def fit(kept: list[tl.Buffer], *stages: list[tl.Kernel]) -> _Fit:
        fixed = given + sum(buffer.nbytes for buffer in kept)
        plans = [fitted(x, {*slots, *kept}, target.machine, limit - fixed) for x in stages]
        arenas = [max(x) for x in zip_longest(*(plan.arenas for _, plan in plans), fillvalue=0)]
        return _Fit(fixed + sum(arenas), kept, arenas, plans)

    best = fit(lowering.messages + preparation.kept(), preparation.once, preparation.always)
    if best.peak_bytes > limit and preparation.once:
        unprepared = fit(lowering.messages, [], preparation.kernels)
        best = min(best, unprepared, key=lambda each: each.peak_bytes)
    slots |= {buffer: slot for slot, buffer in enumerate(best.kept, first_kept)}
    once, always = (_steps(*x, slots, first_kept + len(best.kept), target) for x in best.plans)
    return Program(
        steps=always,
        preparation=once,
        inputs=len(inputs),
        results=[Result(x.shape, x.dtype, lowering.layouts.order(x), x.nbytes) for x in results],
        outputs=[results.index(each) for each in outputs],
        kept=[buffer.nbytes for buffer in best.kept],
        arenas=best.arenas,
        peak_bytes=best.peak_bytes,
    )


class _Fit(NamedTuple):
    peak_bytes: int
    kept: list[tl.Buffer]
    arenas: list[int]
    plans: list[tuple[list[tl.Kernel], MemoryPlan]]


def _steps(
    kernels: list[tl.Kernel],
    memory: MemoryPlan,
    slots: dict[tl.Buffer, int],
    first_arena: int,
    target: Target,
) -> list[Step]:
    places = [{x: Place(slots[x]) for x in kernel.buffers if x in slots} for kernel in kernels]
    for block in memory.blocks:
        for user in block.users:
            places[user][block.buffer] = Place(first_arena + block.arena, block.start)
    waits = [each | memory.waits[n] for n, each in enumerate(schedule.hazards(kernels))]
    steps = [
        Step(each, "" if isinstance(each, Exchange) else target.source(each, own), own, after)
        for each, own, after in zip(kernels, places, schedule.direct_only(waits), strict=True)
    ]
    for kernel in kernels:
        kernel.body.clear()  # The source says it all, in far less memory.
    return steps
