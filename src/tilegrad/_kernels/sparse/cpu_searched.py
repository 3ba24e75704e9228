"""The sparse passes on a CPU, for rare terms.

Listing the terms would cost more than adding them, so the kernel looks at a whole vector of the
gradient at once, and adds each window that it finds straight to memory.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tilegrad import _lang as tl
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_below
from tilegrad._kernels.sparse.passes import SparsePass, SparseWeightGrad, kernel_name
from tilegrad._kernels.views import BufferView


def _vectors(run: int, lanes: int) -> Iterator[tl.Index]:
    """Loop over vectors that cover `run` elements: wide ones, then what is left."""
    if run >= lanes:
        with tl.loop("vector", run // lanes, unroll=4) as vector:
            yield vector * lanes + tl.lane(lanes)
    done = run - run % lanes
    while done < run:
        width = power_of_two_below(run - done)
        yield done + tl.lane(width)
        done += width


def _any(truths: tl.Value) -> tl.Value:
    while (lanes := truths.lanes) > 1:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        truths = tl.shuffle([truths], halves[0]) | tl.shuffle([truths], halves[1])
    return truths


@contextmanager
def _each_term(
    gradient: BufferView, at: tl.Index, lanes: int
) -> Iterator[tuple[tl.Index, tl.Value]]:
    """Run the block for (lane, factor), if that of the `lanes` channels from `at` is not zero."""
    step = gradient.strides[1]
    with tl.when(_any(tl.load(gradient.buffer, at + tl.lane(lanes) * step).differs(0))):
        with tl.loop("k", lanes) as k:
            factor = tl.load(gradient.buffer, at + k * step)
            with tl.when(factor.differs(0)):
                yield k, factor


def searched_kernel(
    node: Node, gradient: BufferView, dense: BufferView, out: BufferView, machine: Machine
) -> tl.Kernel:
    """A task owns a band of one image of dx, or the weights of a few output channels."""
    assert isinstance(node.op, SparsePass)
    window, (images, outputs, height, width) = node.op.window, node.inputs[0].shape
    of_weights = isinstance(node.op, SparseWeightGrad)
    run, line = window.size[1] * node.shape[1], node.shape[3] * node.shape[1]
    lanes, corner = math.gcd(outputs, machine.lanes), node.op.corner

    def add(target: tl.Index, source: tl.Index, factor: tl.Value) -> None:
        for at in _vectors(run, machine.lanes):
            term, before = tl.load(dense.buffer, source + at), tl.load(out.buffer, target + at)
            tl.store(out.buffer, target + at, tl.fma(factor, term, before))

    def clear(start: tl.Index, lines: tl.Integer) -> None:
        with tl.loop("line", lines) as number:
            for at in _vectors(line, machine.lanes):
                tl.store(out.buffer, start + number * line + at, tl.literal(0, tl.Type.F32))

    name = kernel_name("rare", node)
    if of_weights:
        with tl.kernel(name, outputs // lanes) as kernel:
            first = tl.group_index() * lanes
            clear(first * out.strides[0], lanes * window.size[0])
            with tl.loop("image", images) as n, tl.loop("p", height) as p, tl.loop("q", width) as q:
                with _each_term(gradient, gradient.locate((n, first, p, q)), lanes) as (k, factor):
                    with tl.loop("row", window.size[0]) as row:
                        source = corner(dense, n, p, q) + row * dense.strides[2]
                        add(out.locate((first + k, 0, row, 0)), source, factor)
        return kernel

    band = ceil_div(node.shape[2], ceil_div(4 * machine.units, images))
    bands, reach = ceil_div(node.shape[2], band), window.size[0]
    with tl.kernel(name, images * bands) as kernel:
        n, number = divmod(tl.group_index(), bands)
        top = number * band
        clear(out.locate((n, 0, top, 0)), tl.minimum(node.shape[2] - top, band))
        with tl.loop("turn", ceil_div(band + reach, window.stride[0]) + 1) as turn:
            p = (top - reach) // window.stride[0] + turn
            with tl.when(p.within(height)), tl.loop("q", width) as q:
                with tl.loop("channels", outputs, step=lanes) as first:
                    at = gradient.locate((n, first, p, q))
                    with _each_term(gradient, at, lanes) as (k, factor), tl.loop("r", reach) as row:
                        with tl.when((p * window.stride[0] + row - top).within(band)):
                            target = corner(out, n, p, q) + row * out.strides[2]
                            add(target, dense.locate((first + k, 0, row, 0)), factor)
    return kernel
