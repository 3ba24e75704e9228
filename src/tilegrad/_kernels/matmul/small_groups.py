"""Depthwise convolution, and groups of a few channels, on a GPU: all three passes, any window.

A group's matrix is too small for a tile. Instead a thread takes a vector of output channels and a
strip of pixels along a row, and neighbouring threads take neighbouring channels. For one row of the
window, the strip's pixels share nearly all their inputs, which are loaded once:

    forward, input gradient    sums[pixel] += inputs[pixel * stride + tap] * weights[tap]
    weight gradient            sums[tap]   += inputs[pixel * stride + tap] * gradient[pixel]

Other rows of the window are read again by neighbouring threads, and so come from the cache.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._kernels.accumulators import Partials, Running, State
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_below
from tilegrad._kernels.matmul.epilogue import Epilogue, Site
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.reduce import Team, merge_across

MOST_CHANNELS, MOST_WIDTH = 8, 64
LONGEST_SUM = 2048
"""A weight gradient's thread adds up at most so many terms, so that few roundings pile up."""
SHORT_WINDOW = 9
"""The taps of a window that a thread works through in straight code."""


def suits(product: Product) -> bool:
    small = max(product.n, product.a.shape[1]) <= MOST_CHANNELS
    narrow = product.a.window.size[1] <= MOST_WIDTH
    return product.groups > 1 and not product.batch and small and narrow


def plans(product: Product, machine: Machine) -> list["SmallGroupsPlan"]:
    """A wide depthwise window gains more from a long strip than from a long vector."""
    taps, width = product.a.window.size[1], product.a.window.positions[1]
    lanes, longest = (2, 14) if taps > 3 and product.n == 1 else (4, 8)
    lanes = math.gcd(lanes, product.groups if product.n == 1 else product.n) if taps <= 12 else 1
    # Of the lengths that are nearly the longest, the one that overhangs the row least.
    lengths = range(min(longest, width), min(longest, width) // 2, -1)
    strip = min(lengths, key=lambda length: ceil_div(width, length) * (length + 1))
    return [SmallGroupsPlan(product, lanes, strip, machine)]


@dataclass(frozen=True)
class SmallGroupsPlan:
    product: Product
    lanes: int
    strip: int
    machine: Machine

    @property
    def label(self) -> str:
        return f"SmallGroupsPlan {self.strip}x{self.lanes}"

    @property
    def vectors(self) -> int:
        return self.product.groups * self.product.n // self.lanes

    @property
    def strips(self) -> tuple[int, int, int]:
        """(images, strips to a row, rows), so that successive strips lie below each other."""
        height, width = self.product.a.window.positions
        return self.product.a.shape[0], ceil_div(width, self.strip), height

    @property
    def across(self) -> int:
        """The vectors in a group of threads. The rest of its threads take other strips."""
        most = min(64, self.machine.threads)
        fitting = max(n for n in range(1, most + 1) if self.vectors % n == 0)
        return fitting if fitting >= min(8, self.vectors) else min(32, most)

    @property
    def down(self) -> int:
        state_bytes = 16 * self.lanes * self.across
        room = min(self.machine.threads // self.across, self.machine.local_bytes // state_bytes)
        return room if room <= 8 else power_of_two_below(room)

    @property
    def residents(self) -> int:
        """So few that the compiler has the registers to start all of a strip's loads at once."""
        return 2 if self.lanes == 4 else 3

    @property
    def slots(self) -> int:
        if self.product.transposed:
            return 1
        most = ceil_div(6 * self.machine.units, ceil_div(self.vectors, self.across))
        shares = ceil_div(math.prod(self.strips), self.down)
        return ceil_div(shares, ceil_div(shares, most))

    @property
    def window_rows(self) -> int:
        """Those that a weight gradient's thread takes: all of a small window's, or else one."""
        height, width = self.product.a.window.size
        return height if height * width <= SHORT_WINDOW and not self.machine.saves_registers else 1

    @property
    def splits(self) -> int:
        product = self.product
        if not product.transposed:
            return 1
        threads = self.vectors * product.a.window.size[0] // self.window_rows * product.a.shape[1]
        at_once = 1024 if self.machine.saves_registers else self.residents * self.machine.threads
        wanted = max(at_once * self.machine.units // threads, ceil_div(product.k, LONGEST_SUM))
        strips = math.prod(self.strips)
        return ceil_div(strips, max(4, ceil_div(strips, wanted)))

    @property
    def fuses(self) -> bool:
        return not self.product.transposed

    def cycles(self) -> float:
        return self.product.operations / self.machine.multipliers / self.machine.units

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        kernel = (_weight_gradient if self.product.transposed else _convolution)(self, epilogue)
        kernel.operations = self.product.operations
        return [kernel]

    def channels(self, vector: tl.Index) -> tuple[tl.Index, tl.Index]:
        """(group, column). The lanes run along the columns or, if there is one, the groups."""
        if self.product.n == 1:
            return vector * self.lanes + tl.lane(self.lanes), tl.ZERO
        group, part = divmod(vector, self.product.n // self.lanes)
        return group, part * self.lanes + tl.lane(self.lanes)


class _Strip:
    """Strip number `number`, for the thread's `group` of channels."""

    def __init__(self, plan: SmallGroupsPlan, number: tl.Index, group: tl.Index) -> None:
        self.a, self.group = plan.product.a, group
        number = tl.minimum(number, math.prod(plan.strips) - 1)
        self.image, across, self.row = tl.unravel(number, plan.strips)
        self.columns = [across * plan.strip + pixel for pixel in range(plan.strip)]

    def inputs(self, r: tl.Index, channels: tl.Index) -> Callable[[int, int], tl.Value]:
        """What gives the input under a pixel's tap, in row `r` of the window."""
        a, window = self.a, self.a.window
        h = self.row * window.stride[0] + r * window.dilation[0] - window.padding[0]
        first = a.offset + a.groups.locate(self.group)

        @functools.cache
        def load(w: tl.Index) -> tl.Value:
            offset = first + tl.dot((self.image, channels, h, w), a.strides)
            return tl.load(a.buffer, offset, tl.all_of(h.within(a.shape[2]), w.within(a.shape[3])))

        return lambda pixel, s: load(
            self.columns[pixel] * window.stride[1] + s * window.dilation[1] - window.padding[1]
        )


def _convolution(plan: SmallGroupsPlan, epilogue: Epilogue) -> tl.Kernel:
    """A group of threads keeps to its channels, so that their totals stay in registers."""
    across, down, count = plan.across, plan.down, math.prod(plan.strips)
    bands, turns = ceil_div(plan.vectors, across), ceil_div(count, plan.slots * down)
    with tl.kernel(
        plan.product.name, plan.slots * bands, across * down, residents=plan.residents
    ) as kernel:
        (slot, band), (row, place) = (
            divmod(tl.group_index(), bands),
            divmod(tl.thread_index(), across),
        )
        vector = band * across + place
        group, column = plan.channels(tl.minimum(vector, plan.vectors - 1))
        running = Running(epilogue.totals, plan.lanes)
        with tl.loop("turn", turns) as turn:
            number = (turn * plan.slots + slot) * down + row
            with tl.when(tl.all_of(number < count, vector < plan.vectors)):
                strip = _Strip(plan, number, group)
                _finish(plan, epilogue, strip, column, _sums(plan, strip, column), running)
        if epilogue.totals.fields:
            table = Partials(epilogue.totals, down, across * plan.lanes, local=True)
            table.store(row, place * plan.lanes + tl.lane(plan.lanes), running.get())

            def save(own: tl.Index, state: State) -> None:
                channel = band * (across * plan.lanes) + own
                with tl.when(channel < plan.vectors * plan.lanes):
                    epilogue.save(slot, *divmod(channel, plan.product.n), state)

            merge_across(table, epilogue.totals, Team(tl.thread_index(), across * down), save)
    return kernel


def _sums(plan: SmallGroupsPlan, strip: _Strip, column: tl.Index) -> list[tl.Value]:
    b, (height, width), depth = plan.product.b, strip.a.window.size, strip.a.shape[1]
    sums = [tl.zeros(plan.lanes, "sum") for _ in range(plan.strip)]
    first = b.offset + b.groups.locate(strip.group) + b.columns.locate(column)
    together = math.gcd(depth, 4) if strip.group.lanes == 1 else 1
    is_short = plan.product.k <= SHORT_WINDOW and not plan.machine.emulated
    if plan.product.k:
        with (
            tl.loop("r", height, unroll=height if is_short else 1) as r,
            tl.loop("part", depth // together, unroll=1) as part,
        ):
            inputs = strip.inputs(r, part * together + tl.lane(together))
            for s in range(width):
                for c in range(together):
                    tap = tl.dot((r, s, part * together + c), b.rows.strides)
                    weights = tl.load(b.buffer, first + tap)
                    for pixel, total in enumerate(sums):
                        x = inputs(pixel, s)
                        total.set(tl.fma(x[c] if together > 1 else x, weights, total.get()))
    return [total.get() for total in sums]


def _finish(
    plan: SmallGroupsPlan,
    epilogue: Epilogue,
    strip: _Strip,
    column: tl.Index,
    sums: list[tl.Value],
    running: Running,
) -> None:
    """A few pixels at a time, with all their loads before their stores."""
    height, width = strip.a.window.positions
    together = 2 if epilogue.is_heavy else 8
    for first in range(0, plan.strip, together):
        elements = []
        for q, total in list(zip(strip.columns, sums, strict=True))[first : first + together]:
            row = (strip.image * height + strip.row) * width + tl.minimum(q, width - 1)
            site = Site(tl.ZERO, strip.group, row, column)
            elements.append((q < width, epilogue.evaluate(site, total)))
        for inside, element in elements:
            with tl.when(inside):
                element.store()
                running.add(element.terms)


def _weight_gradient(plan: SmallGroupsPlan, epilogue: Epilogue) -> tl.Kernel:
    """A thread has some rows of the window and one input channel, over every `splits`th strip."""
    product, count, threads = plan.product, math.prod(plan.strips), plan.machine.threads
    b, (height, width), depth = product.b, product.a.window.size, product.a.shape[1]
    grid = plan.splits, height // plan.window_rows, depth, plan.vectors
    with tl.kernel(
        product.name, ceil_div(math.prod(grid), threads), threads, residents=plan.residents
    ) as kernel:
        position = tl.group_index() * threads + tl.thread_index()
        with tl.when(position < math.prod(grid)):
            split, r, c, vector = tl.unravel(tl.minimum(position, math.prod(grid) - 1), grid)
            group, column = plan.channels(vector)
            first = b.offset + b.groups.locate(group) + b.columns.locate(column)
            rows = [r + more for more in range(plan.window_rows)]
            sums = {(row, s): tl.zeros(plan.lanes, "sum") for row in rows for s in range(width)}
            with tl.loop("turn", (count + plan.splits - 1 - split) // plan.splits) as turn:
                strip = _Strip(plan, turn * plan.splits + split, group)
                inputs = {row: strip.inputs(row, c) for row in rows}
                for pixel, q in enumerate(strip.columns):
                    inside = q < product.a.window.positions[1]
                    offset = first + tl.dot((strip.image, strip.row, q), b.rows.strides)
                    gradient = tl.load(b.buffer, offset, inside)
                    for (row, s), total in sums.items():
                        # A pixel beyond the row must not turn an infinite input into NaN.
                        x = tl.where(inside, inputs[row](pixel, s), 0)
                        total.set(tl.fma(x, gradient, total.get()))
            for (row, s), total in sums.items():
                site = Site(split, group, (row * width + s) * depth + c, column)
                epilogue.evaluate(site, total.get()).store()
    return kernel
