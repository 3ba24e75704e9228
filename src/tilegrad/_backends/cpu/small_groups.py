"""Depthwise convolution, and groups of a few channels, on a CPU: all three passes, any window.

A group's matrix would fill only a few lanes, so a vector holds several groups side by side. For one
row of the window, a strip of pixels shares nearly all its inputs, which are loaded once. A shuffle
hands each lane an input channel of its own group:

    forward, input gradient    sums[pixel] += inputs[pixel * stride + tap] * weights[tap]
    weight gradient            sums[tap]   += inputs[pixel * stride + tap] * gradient[pixel]

A task has some strips and a band of vectors, and takes each strip across the band, as memory runs.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.accumulators import Partials, Running
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_below
from tilegrad._kernels.matmul.epilogue import Epilogue, Site
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.matmul.small_groups import MOST_WIDTH
from tilegrad._kernels.vectors import Vectors

MOST_STRIPS = 128
"""A task adds up no more, so that few roundings follow each other."""
STRIP, BAND = 8, 16


def plans(product: Product, machine: Machine) -> list["SmallGroupsPlan"]:
    depth, width = product.a.shape[1], product.a.window.positions[1]
    widest, most_lanes = max(product.n, depth), max(8, machine.lanes)
    row = depth * product.a.window.size[1]  # The terms that become straight code.
    suits = widest <= most_lanes and row <= MOST_WIDTH
    if product.groups == 1 or product.batch or not suits:
        return []
    together = min(product.groups, power_of_two_below(most_lanes // widest))
    registers = ceil_div(together * product.n, machine.lanes)
    most = min(STRIP, machine.registers // (2 * registers))
    return [SmallGroupsPlan(product, together, ceil_div(width, ceil_div(width, most)), machine)]


@dataclass(frozen=True)
class SmallGroupsPlan:
    """A vector holds up to so many groups `together`, and a strip has `strip` pixels."""

    product: Product
    together: int
    strip: int
    machine: Machine

    @property
    def label(self) -> str:
        return f"SmallGroupsPlan {self.strip}x{self.lanes}"

    @property
    def lanes(self) -> int:
        return self.together * self.product.n

    @cached_property
    def vectors(self) -> Vectors:
        """Their channels count through all groups, as the columns of a site in the first group."""
        return Vectors(self.product.groups * self.product.n, self.lanes)

    @property
    def band(self) -> int:
        return ceil_div(self.vectors.count, ceil_div(self.vectors.count, BAND))

    @property
    def strips(self) -> tuple[int, int, int]:
        """(images, rows, strips to a row)"""
        height, width = self.product.a.window.positions
        return self.product.a.shape[0], height, ceil_div(width, self.strip)

    @property
    def share(self) -> int:
        """The strips of a task."""
        wanted = ceil_div(4 * self.machine.units, ceil_div(self.vectors.count, self.band))
        return min(MOST_STRIPS, max(4, ceil_div(math.prod(self.strips), wanted)))

    @cached_property
    def grid(self) -> tuple[int, int]:
        return ceil_div(math.prod(self.strips), self.share), ceil_div(self.vectors.count, self.band)

    @property
    def splits(self) -> int:
        return self.grid[0] if self.product.transposed else 1

    @property
    def slots(self) -> int:
        return 1 if self.product.transposed else self.grid[0]

    @property
    def fuses(self) -> bool:
        return not self.product.transposed

    def cycles(self) -> float:
        """With its loads and shuffles, a vector's multiply-add takes about a cycle."""
        registers = self.vectors.count * ceil_div(self.lanes, self.machine.lanes)
        return self.product.m * self.product.k * registers / self.machine.units

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        build = _weight_gradient if self.product.transposed else _convolution
        kernels = build(self, epilogue)
        kernels[-1].operations = self.product.operations
        return kernels

    def locate(self, number: tl.Integer, channels: tl.Index) -> tl.Index:
        """Where a vector of `channels` lies in a list of whole vectors."""
        return tl.lane(channels.lanes) + number * self.lanes


@dataclass(frozen=True)
class _Strip:
    """`length` pixels of an image's row, from column `left` on."""

    plan: SmallGroupsPlan
    image: tl.Index
    row: tl.Index
    left: tl.Index
    length: int

    @property
    def first(self) -> tl.Index:
        """The number of its first pixel, among those of all images."""
        return tl.dot((self.image, self.row), (self.plan.strips[1], 1)) * self._width + self.left

    @property
    def _width(self) -> int:
        return self.plan.product.a.window.positions[1]

    def terms(self, channels: tl.Index) -> Iterator[tuple[tl.Index, list[tl.Value]]]:
        """Each term of a window that lies in the image's rows, and its input for each pixel."""
        a, window = self.plan.product.a, self.plan.product.a.window
        (height, width), depth, n = window.size, a.shape[1], self.plan.product.n
        first, span = channels.at_lane(0) // n * depth, channels.lanes // n * depth
        self._prefetch(first)
        with tl.loop("r", height) as r:
            h = self.row * window.stride[0] + r * window.dilation[0] - window.padding[0]
            start = tl.dot((self.image, first, h), a.strides[:3]) + a.offset

            def load(w: tl.Index) -> tl.Value:
                offset = start + w * a.strides[3] + tl.lane(span) * a.strides[1]
                return tl.memoize(
                    (self, channels, r, w), lambda: tl.load(a.buffer, offset, w.within(a.shape[3]))
                )

            with tl.when(h.within(a.shape[2])):
                for c in range(depth):
                    own = [lane // n * depth + c for lane in range(channels.lanes)]
                    for s in range(width):
                        edge = s * window.dilation[1] - window.padding[1]
                        columns = ((self.left + q) * window.stride[1] for q in range(self.length))
                        inputs = [load(w + edge) for w in columns]
                        if span > 1 and own != list(range(span)):
                            inputs = [tl.shuffle([x], own) for x in inputs]
                        yield (r * width + s) * depth + c, inputs

    def _prefetch(self, channel: tl.Index) -> None:
        """The next strip's inputs, in the rows that the strips above did not read."""
        a, window = self.plan.product.a, self.plan.product.a.window
        (down, along), reach = window.stride, (window.size[0] - 1) * window.dilation[0]
        h, w = self.row * down + reach - window.padding[0], (self.left + self.length) * along
        for up, step in itertools.product(
            range(min(down, window.size[0], 2)), range(min(along, 2))
        ):
            for q in range(self.length):
                at = self.image, channel, h - up, w + q * along + step
                tl.prefetch(a.buffer, tl.dot(at, a.strides) + a.offset)


class _Task:
    def __init__(self, plan: SmallGroupsPlan) -> None:
        self.plan = plan
        self.slot, self.band = tl.unravel(tl.group_index(), plan.grid)

    def vectors(self) -> Iterator[tuple[tl.Index, tl.Index]]:
        """Each one's place in the band, and its channels."""
        plan, first = self.plan, self.band * self.plan.band
        for at in plan.vectors.in_block(first * plan.lanes, plan.band * plan.lanes):
            yield at.at_lane(0) // plan.lanes, at + first * plan.lanes

    def strips(self) -> Iterator[_Strip]:
        """A row's last strip has code of its own if it is shorter."""
        plan, first = self.plan, self.slot * self.plan.share
        whole, rest = divmod(plan.product.a.window.positions[1], plan.strip)
        stop = tl.minimum(first + plan.share, math.prod(plan.strips))
        with tl.loop("strip", stop, start=first) as number:
            image, row, across = tl.unravel(number, plan.strips)
            with tl.when(across < whole):
                left = tl.minimum(across, whole - 1) * plan.strip
                yield _Strip(plan, image, row, left, plan.strip)
            if rest:
                with tl.otherwise():
                    yield _Strip(plan, image, row, tl.Index(whole * plan.strip), rest)


def _pack_weights(plan: SmallGroupsPlan, packed: tl.Buffer) -> tl.Kernel:
    """As [vector][term][lane]."""
    product, b = plan.product, plan.product.b
    with tl.kernel(f"pack_{product.name}", plan.vectors.count) as kernel:
        for channels in plan.vectors.numbered(tl.group_index()):
            own = divmod(channels, product.n)
            first = tl.dot(own, (b.groups.strides[0], b.columns.strides[0])) + b.offset
            with tl.loop("k", product.k) as k:
                weights = tl.load(b.buffer, first + b.rows.locate(k))
                tl.store(packed, plan.locate(tl.group_index() * product.k + k, channels), weights)
    return kernel


def _convolution(plan: SmallGroupsPlan, epilogue: Epilogue) -> list[tl.Kernel]:
    """A strip's sums pass through scratch, so that the epilogue is a loop."""
    product, lanes = plan.product, plan.lanes
    packed = tl.Buffer(DType.float32, plan.vectors.count * lanes * product.k, "packed")
    with tl.kernel(product.name, math.prod(plan.grid)) as kernel:
        task = _Task(plan)
        totals = Partials(epilogue.totals, 1, plan.band * lanes, local=True)
        scratch = tl.local(DType.float32, plan.strip * lanes, "sums")
        for place, channels in task.vectors():
            nothing = Running(epilogue.totals, channels.lanes).get()
            totals.store(0, plan.locate(place, channels), nothing)
        for strip in task.strips():
            for place, channels in task.vectors():
                sums = [tl.zeros(channels.lanes, "sum") for _ in range(strip.length)]
                first_weights = channels.at_lane(0) // lanes * product.k
                for k, inputs in strip.terms(channels) if product.k else ():
                    weights = tl.load(packed, plan.locate(first_weights + k, channels))
                    for total, x in zip(sums, inputs, strict=True):
                        total.set(tl.fma(x, weights, total.get()))
                for pixel, total in enumerate(sums):
                    tl.store(scratch, plan.locate(pixel, channels), total.get())
                running = Running(epilogue.totals, channels.lanes)
                running.set(totals.load(0, plan.locate(place, channels)))
                with tl.loop("pixel", strip.length) as q:
                    site = Site(tl.ZERO, tl.ZERO, strip.first + q, channels)
                    next_strip = replace(site, column=channels.at_lane(0)).moved(strip.length, 0)
                    epilogue.prefetch(next_strip)
                    epilogue.finish(site, tl.load(scratch, plan.locate(q, channels)), running)
                totals.store(0, plan.locate(place, channels), running.get())
        for place, channels in task.vectors() if epilogue.totals.fields else ():
            state = totals.load(0, plan.locate(place, channels))
            epilogue.save(task.slot, *divmod(channels, product.n), state)
    return [_pack_weights(plan, packed), kernel] if product.k else [kernel]


def _weight_gradient(plan: SmallGroupsPlan, epilogue: Epilogue) -> list[tl.Kernel]:
    """Each strip's sums are added to the task's own, which lie as [vector][term][lane]."""
    product, b = plan.product, plan.product.b
    with tl.kernel(product.name, math.prod(plan.grid)) as kernel:
        task = _Task(plan)
        sums = tl.local(DType.float32, plan.band * product.m * plan.lanes, "sums")
        for at in Vectors(sums.size, plan.lanes):
            tl.store(sums, at, tl.literal(0, tl.Type.F32))
        for strip in task.strips():
            for place, channels in task.vectors():
                first = channels * b.columns.strides[0] + b.offset
                pixels = ((strip.image, strip.row, strip.left + q) for q in range(strip.length))
                offsets = [first + tl.dot(at, b.rows.strides) for at in pixels]
                gradient = [tl.load(b.buffer, offset) for offset in offsets]
                for offset in offsets:
                    tl.prefetch(b.buffer, offset.at_lane(0) + strip.length * b.rows.strides[2])
                for k, inputs in strip.terms(channels):
                    total = inputs[0] * gradient[0]
                    for x, g in zip(inputs[1:], gradient[1:], strict=True):
                        total = tl.fma(x, g, total)
                    at = plan.locate(place * product.m + k, channels)
                    tl.store(sums, at, tl.load(sums, at) + total)
        for place, channels in task.vectors():
            with tl.loop("k", product.m) as k:
                total = tl.load(sums, plan.locate(place * product.m + k, channels))
                epilogue.evaluate(Site(task.slot, tl.ZERO, k, channels), total).store()
    return [kernel]
