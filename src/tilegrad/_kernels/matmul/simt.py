"""The portable GPU main loop: float32 products on ordinary threads, for OpenCL and CUDA.

A group computes one tile of C. It walks k in slices, which it keeps in local memory as [k][m] and
[k][n]. There are two of each: while the threads multiply one, the next is on its way from global
memory, so a step needs one barrier. A thread holds a small block of C in registers, made of
runs of four that lie half a tile apart; neighbours then read neighbouring 16 bytes.

A small product has too few tiles to fill a GPU. Its groups have several layers of threads, which
each take part of every slice, and add up at the end.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.accumulators import Partials, Running
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.matmul.epilogue import MOST_FIELDS, Epilogue, Site, TiledPlan, split_choices
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.matmul.staging import ROW_PADDING, Sweep
from tilegrad._kernels.reduce import Team, merge_across

RUN = 4
Sums = list[list[tl.Variable]]
"""A thread's block of C: for each of its rows, a vector for each run of columns."""


@dataclass(frozen=True)
class SimtTile:
    """A group's share of m, n and k, and a thread's share of m and n."""

    m: int
    n: int
    k: int
    thread_m: int
    thread_n: int
    layers: int = 1

    @property
    def layer_threads(self) -> int:
        return self.m * self.n // (self.thread_m * self.thread_n)

    @property
    def threads(self) -> int:
        return self.layer_threads * self.layers

    @property
    def local_bytes(self) -> int:
        """The slices, or what later takes their place."""
        slices = 2 * self.k * (self.m + self.n + 2 * RUN)
        staged = self.layers * self.m * (self.n + ROW_PADDING) if self.layers > 1 else 0
        return 4 * max(slices, staged, MOST_FIELDS * (self.threads * self.thread_n + 16))

    @property
    def residents(self) -> int:
        """How many groups fit in the 65,536 registers of a typical multiprocessor."""
        sums = self.thread_m * self.thread_n
        registers = sums + (96 if sums * self.k > 768 and sums >= 64 else 64)
        return min(8, max(1, 65536 // (self.threads * registers)))


TILES = (
    SimtTile(128, 128, 8, 16, 8),
    SimtTile(128, 64, 16, 8, 8),
    SimtTile(128, 128, 8, 8, 8),
    SimtTile(64, 128, 16, 8, 8),
    SimtTile(128, 96, 8, 8, 12),
    SimtTile(128, 64, 16, 8, 4),
    SimtTile(128, 32, 16, 8, 4),
    SimtTile(64, 64, 16, 8, 4),
    SimtTile(64, 64, 16, 4, 4),
    SimtTile(64, 32, 16, 4, 4),
    SimtTile(32, 64, 16, 4, 4),
    SimtTile(32, 32, 16, 4, 4),
    SimtTile(64, 32, 32, 4, 4, layers=2),
    SimtTile(32, 32, 64, 4, 4, layers=4),
    SimtTile(16, 32, 64, 4, 4, layers=8),
    SimtTile(16, 16, 128, 4, 4, layers=16),
    SimtTile(16, 16, 8, 4, 4),
    SimtTile(4, 4, 4, 4, 4),
)


def plans(product: Product, machine: Machine) -> list["SimtPlan"]:
    return [
        SimtPlan(product, tile, splits, machine)
        for tile in TILES
        if tile.threads <= machine.threads and tile.local_bytes <= machine.local_bytes
        if tile.thread_m * tile.thread_n <= max(machine.registers, machine.most_registers) // 2
        for splits in split_choices(product, 4 * tile.k, 4 * machine.units)
    ]


class _Stream:
    """One operand's way from global memory, through registers, to its two local slices.

    If it is `swapped`, each two neighbours trade places there. A run and its sums both fill aligned
    registers, so a compiler that moves neither would have each term in the same bank as its sum.
    """

    def __init__(
        self,
        tile: SimtTile,
        extent: int,
        read: Callable[[tl.Index, tl.Index], tl.Value],
        *,
        along_k: bool,
        swapped: bool = False,
    ) -> None:
        self.tile, self.extent, self.along_k, self.read = tile, extent, along_k, read
        self.swapped = swapped
        self.pitch = extent + RUN  # Staggers the rows over the banks.
        self.slices = tl.local(DType.float32, 2 * tile.k * self.pitch, "slices")

    def _shares(self) -> Iterator[tuple[tl.Index, tl.Index]]:
        """(position, k) within a slice of each vector that this thread carries."""
        count, threads = self.extent * self.tile.k, self.tile.threads
        lanes, sector = math.gcd(RUN, count // threads), min(8, self.tile.k)
        for first in range(0, count, threads * lanes):
            element = tl.thread_index() * lanes + tl.lane(lanes) + first
            if self.along_k:  # Eight at a time along k: whole sectors in, and no bank conflicts.
                outer, position, inner = tl.unravel(element, (0, self.extent, sector))
                yield position, outer * sector + inner
            else:
                k, position = divmod(element, self.extent)
                yield position, k

    def fetch(self, step: tl.Index) -> list[tl.Value]:
        return [self.read(position, step * self.tile.k + k) for position, k in self._shares()]

    def stash(self, half: tl.Integer, values: list[tl.Value]) -> None:
        for (position, k), value in zip(self._shares(), values, strict=True):
            if self.swapped and position.lanes > 1:
                value = _swap_pairs(value.spread(position.lanes))
            elif self.swapped:
                position += 1 - position % 2 * 2
            tl.store(self.slices, (k + half * self.tile.k) * self.pitch + position, value)

    def run(self, half: tl.Index, k: tl.Index, start: tl.Index) -> tl.Value:
        run = tl.load(self.slices, (half * self.tile.k + k) * self.pitch + start + tl.lane(RUN))
        return _swap_pairs(run) if self.swapped else run


def _swap_pairs(vector: tl.Value) -> tl.Value:
    return tl.shuffle([vector], [lane ^ 1 for lane in range(vector.lanes)])


def add_outer_product(sums: Sums, rows: Sequence[tl.Value], columns: Sequence[tl.Value]) -> None:
    """sums[i][j] += rows[i] * columns[j], for scalar rows and vectors of columns.

    It goes along the rows to and fro. Every multiply-add then finds one factor in the operand
    cache, left there by the one before, and has only two registers to read.
    """
    for number, (row, totals) in enumerate(zip(rows, sums, strict=True)):
        way = -1 if number % 2 else 1
        for total, column in list(zip(totals, columns, strict=True))[::way]:
            before, lanes = total.get(), range(column.lanes)[::way]
            total.set(tl.pack([tl.fma(row, column[n], before[n]) for n in lanes][::way]))


def place_in_grid(thread: tl.Index, width: int) -> tuple[tl.Index, tl.Index]:
    """A thread's (row, column) in a grid whose `width` is 4 or a multiple of 8.

    Each 32 threads form a patch of 4 by 8, which reads few words. Each 4 form a square, since
    NVIDIA's local memory serves 16-byte reads twice as fast if they agree in pairs.
    """
    across = min(width, 8)
    band, patch, half, column, row = tl.unravel(thread, (0, width // across, 2, across, 2))
    return band * 4 + half * 2 + row, patch * across + column


class _Thread:
    """A thread's place in its group."""

    def __init__(self, tile: SimtTile) -> None:
        self.layer, number = divmod(tl.thread_index(), tile.layer_threads)
        self.down, across = divmod(number, tile.n // tile.thread_n)
        if tile.layer_threads >= 16:
            self.down, across = place_in_grid(number, tile.n // tile.thread_n)
        self.row_runs = self._runs(self.down, tile.m, tile.thread_m // RUN)
        self.rows = [run + row for run in self.row_runs for row in range(RUN)]
        self.column_runs = self._runs(across, tile.n, tile.thread_n // RUN)

    @staticmethod
    def _runs(place: tl.Index, extent: int, count: int) -> list[tl.Index]:
        return [place * RUN + run * (extent // count) for run in range(count)]


@dataclass(frozen=True)
class SimtPlan(TiledPlan[SimtTile]):
    def cycles(self) -> float:
        """A rough time: arithmetic and the traffic that feeds it, or else memory's latency."""
        tile, machine = self.tile, self.machine
        feeding = 3 * (1 / tile.thread_m + 1 / tile.thread_n) + 16 * (1 / tile.m + 1 / tile.n)
        step = tile.m * tile.n * tile.k / machine.multipliers * (0.4 + feeding)
        step *= max(1, 32 / tile.threads)
        alone = step * max(1, machine.multipliers / tile.threads) + 450
        if tile.m * tile.n > 8192:  # So few fit on a unit that a last wave comes in pairs too.
            step, alone = 1.2 * step, 2.4 * step
        ending = 2000 + tile.m * tile.n / 4 + 40 * tile.layers
        if machine.in_order and tile.threads == machine.threads:
            ending -= 1500  # It can share a launch.
        return self.split_cycles() + sum(
            waves * (self.steps * max(groups * step, alone) + ending)
            for waves, groups in self.waves(tile.residents)
        )

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        tile, groups = self.tile, math.prod(self.grid)
        resident_threads = 384 if epilogue.is_heavy else 512  # Each gets 168 registers, or 128.
        residents = min(tile.residents, resident_threads // tile.threads)
        with tl.kernel(self.product.name, groups, tile.threads, residents=residents) as kernel:
            (slot, corner), thread = self.place_group(), _Thread(tile)
            sums = [
                [tl.zeros(RUN, "sum") for _ in thread.column_runs] for _ in range(tile.thread_m)
            ]
            if self.product.k:
                self._multiply(sums, corner, thread)
            tl.comment("Epilogue")
            finish = self._finish_layers if tile.layers > 1 else self._finish
            finish(epilogue, sums, slot, corner, thread)
        kernel.operations = self.product.operations
        return [kernel]

    def _multiply(self, sums: Sums, corner: Site, thread: _Thread) -> None:
        product, tile, swapped = self.product, self.tile, self.machine.saves_registers

        def read_a(m: tl.Index, k: tl.Index) -> tl.Value:
            return tl.load(product.a.buffer, *product.locate_a(corner.group, corner.row + m, k))

        def read_b(n: tl.Index, k: tl.Index) -> tl.Value:
            return tl.load(product.b.buffer, *product.locate_b(corner.group, corner.column + n, k))

        a = _Stream(tile, tile.m, read_a, along_k=not product.transposed)
        b = _Stream(tile, tile.n, read_b, along_k=product.b_along_k, swapped=swapped)
        streams, first, depth = (a, b), corner.split * self.steps, tile.k // tile.layers

        def fetch(step: tl.Index) -> list[list[tl.Value]]:
            return [each.fetch(first + tl.minimum(step, self.steps - 1)) for each in streams]

        def stash(half: tl.Integer, slices: list[list[tl.Value]]) -> None:
            for stream, values in zip(streams, slices, strict=True):
                stream.stash(half, values)

        earliest = fetch(tl.ZERO)
        coming = [[tl.Variable(x, "coming") for x in each] for each in fetch(tl.Index(1))]
        stash(0, earliest)
        tl.barrier()
        with tl.loop("step", self.steps) as step:
            with tl.loop("k", depth, unroll=1 if self.machine.emulated else depth) as own:
                k = own * tile.layers + thread.layer
                rows = [a.run(step % 2, k, each) for each in thread.row_runs]
                columns = [b.run(step % 2, k, each) for each in thread.column_runs]
                add_outer_product(sums, [x[n] for x in rows for n in range(RUN)], columns)
            stash(1 - step % 2, [[x.get() for x in each] for each in coming])
            # At the top of the next step, a compiler would move these loads down to their stores.
            values = itertools.chain(*fetch(step + 2))
            for variable, value in zip(itertools.chain(*coming), values, strict=True):
                variable.set(value)
            tl.barrier()

    def _finish(
        self, epilogue: Epilogue, sums: Sums, slot: tl.Index, corner: Site, thread: _Thread
    ) -> None:
        tile = self.tile
        with tl.reusing_local_memory():
            table = Partials(epilogue.totals, tile.m // tile.thread_m, tile.n, local=True)
        for column, running in finish_block(
            epilogue, corner, thread.rows, thread.column_runs, sums
        ):
            table.store(thread.down, column, running.get())
        if epilogue.totals.fields:
            team = Team(tl.thread_index(), tile.threads)
            merge_across(table, epilogue.totals, team, epilogue.saver(slot, corner))

    def _finish_layers(
        self, epilogue: Epilogue, sums: Sums, slot: tl.Index, corner: Site, thread: _Thread
    ) -> None:
        """All the threads share out the adding up and the epilogue."""
        tile, pitch = self.tile, self.tile.n + ROW_PADDING
        with tl.reusing_local_memory():
            staged = tl.local(DType.float32, tile.layers * tile.m * pitch, "layers")
        for row, totals in zip(thread.rows, sums, strict=True):
            for run, total in zip(thread.column_runs, totals, strict=True):
                first = (thread.layer * tile.m + row) * pitch + run
                tl.store(staged, first + tl.lane(RUN), total.get())
        tl.barrier()
        sweep = Sweep(epilogue, Team(tl.thread_index(), tile.threads), tile.m, tile.n)
        sweep.run(staged, corner.moved, layers=tile.layers)
        sweep.save_totals(slot, corner)


def finish_block(
    epilogue: Epilogue, corner: Site, rows: list[tl.Index], column_runs: list[tl.Index], sums: Sums
) -> Iterator[tuple[tl.Index, Running]]:
    """Run the epilogue on a thread's block, and give the totals of each vector of its columns.

    A loop takes a run of rows at a time, and moves the others up. As straight code, a long epilogue
    would not fit in the instruction cache.
    """
    lanes = math.gcd(RUN // (1 + epilogue.is_heavy), epilogue.product.n)
    for (number, run), first in itertools.product(enumerate(column_runs), range(0, RUN, lanes)):
        column, chosen = run + first + tl.lane(lanes), range(first, first + lanes)
        running = Running(epilogue.totals, lanes)
        queue = [tl.Variable(tl.shuffle([own[number].get()], chosen), "sum") for own in sums]
        with tl.loop("run", len(rows) // RUN) as run_number:
            down = run_number * (rows[RUN % len(rows)] - rows[0]).constant
            sites = [corner.moved(row + down, column) for row in rows[:RUN]]
            epilogue.run([(x, y.get()) for x, y in zip(sites, queue, strict=False)], running)
            for place, later in zip(queue, queue[RUN:], strict=False):
                place.set(later.get())
        yield column, running
