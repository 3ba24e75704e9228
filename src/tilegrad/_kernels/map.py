"""Maps: each element of a domain is computed on its own, in the memory order of the outputs."""

import itertools
import math
import operator
from dataclasses import replace

from tilegrad import _lang as tl
from tilegrad._graph.ops import Fold, Patches, Shape
from tilegrad._kernels.fused import Fused
from tilegrad._kernels.machine import Machine, ceil_div, lanes_for

CPU_TASK_ELEMENTS = 16384
"""Enough to dwarf the cost of claiming a task, and few enough to share a small tensor out."""


def map_kernel(fused: Fused, machine: Machine) -> tl.Kernel:
    return _on_gpu(fused, machine) if machine.gpu else _on_cpu(fused, machine)


def _on_gpu(fused: Fused, machine: Machine) -> tl.Kernel:
    """A thread takes up to 16 bytes at a time. On large tensors it takes two, to overlap loads,
    unless a window's taps already give it many.

    The groups run backwards. Products run forwards, so each begins with what the other has left in
    the L2 cache.
    """
    threads = machine.threads
    lanes = lanes_for(fused.inner, fused.size, fused.most_lanes(machine))
    if (block := _block_of_pixels(fused)) and fused.inner % lanes == 0:
        return _by_blocks(fused, block, lanes, threads)
    vectors = fused.size // lanes
    has_windows = any(isinstance(x.op, Patches) for x in fused.computed)
    repeats = 2 if vectors >= 16 * machine.units * threads and not has_windows else 1
    with tl.kernel(fused.name, ceil_div(vectors, threads * repeats), threads) as kernel:
        first = (kernel.groups - 1 - tl.group_index()) * (threads * repeats) + tl.thread_index()
        if fused.size == 1:  # Its loads have no guards, and would race with an update in place.
            with tl.when(first.equals(0)):
                fused.evaluate(()).store()
            return kernel
        pending = []
        for repeat in range(repeats):
            vector = first + repeat * threads
            inside = vector < vectors
            pending.append((inside, fused.evaluate_flat(vector * lanes + tl.lane(lanes), inside)))
        for inside, element in pending:
            with tl.when(inside):
                element.store()
    return kernel


def _block_of_pixels(fused: Fused) -> Shape | None:
    """If the domain is the images of a strided fold, the pixels that lie in the same windows."""
    for node in fused.computed:
        if isinstance(node.op, Fold) and node.shape == fused.shape and fused.order[-1] == 1:
            stride = node.op.window.stride
            if 1 < math.prod(stride) <= 4:
                return 1, 1, *stride
    return None


def _by_blocks(fused: Fused, block: Shape, lanes: int, threads: int) -> tl.Kernel:
    """A thread takes a block. It then loads each window once, and knows each pixel's taps."""
    steps = [lanes if axis == fused.order[-1] else size for axis, size in enumerate(block)]
    grid = replace(fused, shape=tuple(map(ceil_div, fused.shape, steps)))
    with tl.kernel(fused.name, ceil_div(grid.size, threads), threads) as kernel:
        number = (kernel.groups - 1 - tl.group_index()) * threads + tl.thread_index()
        corner = grid.coordinates((tl.minimum(number, grid.size - 1), fused.order))
        pending = []
        for pixel in itertools.product(*map(range, block)):
            at = [x * step + y for x, step, y in zip(corner, steps, pixel, strict=True)]
            at[fused.order[-1]] += tl.lane(lanes)
            inside = tl.all_of(number < grid.size, *map(operator.lt, at, fused.shape))
            pending.append((inside, fused.evaluate(tuple(at), inside)))
        for inside, element in pending:
            with tl.when(inside):
                element.store()
    return kernel


def _on_cpu(fused: Fused, machine: Machine) -> tl.Kernel:
    """A task takes some rows, or a block of a long one.

    The other coordinates are worked out once a row or, if rows are short, once for a stack of them.
    """
    vectors = fused.vectors(machine.lanes * (4 if fused.is_costly else 1), fused.order, machine)
    row, stack = vectors.length, 1
    if row <= machine.lanes and row < fused.size:
        stack = fused.shape[fused.order[-2]]
        stack = stack if stack * row <= CPU_TASK_ELEMENTS else 1
    if row > CPU_TASK_ELEMENTS:
        vectors = replace(vectors, seams=())
    stacks, each = fused.size // (stack * row), ceil_div(CPU_TASK_ELEMENTS, stack * row)
    grid = ceil_div(stacks, each), ceil_div(row, CPU_TASK_ELEMENTS)
    with tl.kernel(fused.name, math.prod(grid)) as kernel:
        part, block = tl.unravel(tl.group_index(), grid)
        first, left = part * each, block * CPU_TASK_ELEMENTS
        with tl.loop("stack", tl.minimum(first + each, stacks), start=first) as outer:
            with tl.loop("row", stack) as inner:
                for at in vectors.in_block(left, CPU_TASK_ELEMENTS):
                    fused.evaluate_flat((outer * stack + inner) * row + left + at).store()
    return kernel
