"""The sparse passes on a CPU, for as many terms as pooling leaves.

For each window that is written, the kernel first lists the terms that are not zero, without a
branch. Then it holds a stretch of the window in registers while it runs down that list.
"""

import math
from collections.abc import Callable

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, power_of_two_below
from tilegrad._kernels.sparse.passes import SparsePass, SparseWeightGrad, kernel_name
from tilegrad._kernels.views import BufferView


class _Terms:
    """A list of (factor, offset of a window in `dense`), of at most `most` entries."""

    def __init__(self, most: int, dense: BufferView, rows: int, run: int, machine: Machine) -> None:
        self.most, self.dense, self.rows = most, dense, rows
        self.factors = tl.local(DType.float32, most + 1, "factors")
        self.offsets = tl.local(DType.int32, most + 1, "offsets")
        self.lanes = math.gcd(run, machine.lanes)
        self.vectors = run // self.lanes
        widths = range(1, machine.registers - 3)
        self.width = max(each for each in widths if self.vectors % each == 0)

    def collect(
        self, term: Callable[[tl.Index], tuple[tl.Value, tl.Index]], inner: int
    ) -> tl.Index:
        """List the terms that are not zero, and return how many there are."""
        count = tl.Variable(tl.ZERO.value(), "count")
        with tl.loop("outer", self.most // inner) as outer, tl.loop("inner", inner) as number:
            (factor, offset), place = term(outer * inner + number), count.get()
            tl.store(self.factors, tl.symbol(place, self.most + 1), factor)
            tl.store(self.offsets, tl.symbol(place, self.most + 1), offset.value().to(tl.Type.I32))
            count.set(place + factor.differs(0).to(tl.Type.INDEX))
        return tl.symbol(count.get(), self.most + 1)

    def add_to(self, out: BufferView, start: tl.Index, count: tl.Index) -> None:
        lanes, stretch = self.lanes, self.width * self.lanes
        steps = [tl.lane(lanes) + first for first in range(0, stretch, lanes)]
        with tl.when(count >= 1), tl.loop("row", self.rows) as row:
            with tl.loop("stretch", self.vectors // self.width) as number:
                target = start + row * out.strides[2] + number * stretch
                sums = [tl.Variable(tl.load(out.buffer, target + step), "sum") for step in steps]
                with tl.loop("term", count) as term:
                    factor = tl.load(self.factors, term)
                    offset = tl.load(self.offsets, term).to(tl.Type.INDEX)
                    source = tl.symbol(offset, self.dense.buffer.size)
                    source += row * self.dense.strides[2] + number * stretch
                    for total, step in zip(sums, steps, strict=True):
                        total.set(
                            tl.fma(factor, tl.load(self.dense.buffer, source + step), total.get())
                        )
                for total, step in zip(sums, steps, strict=True):
                    tl.store(out.buffer, target + step, total.get())


def compacted_kernel(
    node: Node, gradient: BufferView, dense: BufferView, out: BufferView, machine: Machine
) -> tl.Kernel:
    """A task owns one image of dx, or the weights of a few output channels."""
    op = node.op
    assert isinstance(op, SparsePass)
    window, (images, outputs, _, width) = op.window, node.inputs[0].shape
    pixels, run = math.prod(window.positions), window.size[1] * node.shape[1]
    of_weights = isinstance(node.op, SparseWeightGrad)
    owned = (
        math.gcd(outputs, min(16, power_of_two_below(outputs // machine.units // 2)))
        if of_weights
        else 1
    )

    def corner(view: BufferView, image: tl.Index, pixel: tl.Index) -> tl.Index:
        return op.corner(view, image, *divmod(pixel, width))

    def factor(image: tl.Index, k: tl.Index, pixel: tl.Index) -> tl.Value:
        return tl.load(gradient.buffer, gradient.locate((image, k, *divmod(pixel, width))))

    with tl.kernel(kernel_name("sparse", node), node.shape[0] // owned) as kernel:
        terms = _Terms(pixels if of_weights else outputs, dense, window.size[0], run, machine)
        first, size = tl.group_index() * owned, node.size // node.shape[0]
        lanes = math.gcd(size, machine.lanes)
        with tl.loop("vector", owned * size // lanes) as vector:
            zero = tl.literal(0, tl.Type.F32)
            tl.store(out.buffer, first * size + vector * lanes + tl.lane(lanes), zero)
        if of_weights:
            with tl.loop("image", images) as image, tl.loop("k", first + owned, start=first) as k:
                count = terms.collect(
                    lambda at: (factor(image, k, at), corner(dense, image, at)), width
                )
                terms.add_to(out, k * size, count)
        else:
            with tl.loop("pixel", pixels) as pixel:
                count = terms.collect(
                    lambda k: (factor(first, k, pixel), dense.locate((k, 0, 0, 0))), outputs
                )
                terms.add_to(out, corner(out, first, pixel), count)
    return kernel
