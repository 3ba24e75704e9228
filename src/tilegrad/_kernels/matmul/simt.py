"""The portable GPU main loop: float32 products on ordinary threads, for OpenCL and CUDA.

A group computes one tile of C. It walks k in slices, which it keeps in local memory as [k][m] and
[k][n]. There are two of each: while the threads multiply one, the next is on its way from global
memory, so a step needs one barrier. A thread holds a small block of C in registers, made of
runs of four that lie half a tile apart; neighbours then read neighbouring 16 bytes.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.accumulators import Partials, Running
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._kernels.matmul.epilogue import MOST_FIELDS, Epilogue, Site, split_choices
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.reduce import Team, merge_across

RUN = 4


@dataclass(frozen=True)
class Tile:
    """A group's share of m, n and k, and a thread's share of m and n."""

    m: int
    n: int
    k: int
    thread_m: int
    thread_n: int

    @property
    def threads(self) -> int:
        return self.m * self.n // (self.thread_m * self.thread_n)

    @property
    def local_bytes(self) -> int:
        """The slices, or the table of column totals that later takes their place."""
        slices = 2 * self.k * (self.m + self.n + 2 * RUN)
        return 4 * max(slices, MOST_FIELDS * (self.m // self.thread_m * self.n + 16))

    @property
    def residents(self) -> int:
        """How many groups fit in the 65,536 registers of a typical multiprocessor."""
        return min(8, max(1, 65536 // (self.threads * (self.thread_m * self.thread_n + 64))))


TILES = (
    Tile(128, 128, 8, 8, 8),
    Tile(128, 64, 8, 8, 8),
    Tile(64, 128, 8, 8, 8),
    Tile(128, 32, 16, 8, 4),
    Tile(64, 64, 16, 8, 4),
    Tile(64, 64, 16, 4, 4),
    Tile(64, 32, 16, 4, 4),
    Tile(32, 64, 16, 4, 4),
    Tile(32, 32, 16, 4, 4),
    Tile(16, 16, 8, 4, 4),
    Tile(4, 4, 4, 4, 4),
)


def plan(product: Product, machine: Machine) -> "SimtPlan":
    plans = [
        SimtPlan(product, tile, splits, machine)
        for tile in TILES
        if tile.threads <= machine.threads and tile.local_bytes <= machine.local_bytes
        if not machine.emulated or tile.thread_m == RUN
        for splits in split_choices(product, 4 * tile.k, 4 * machine.units)
    ]
    return min(plans, key=SimtPlan.cycles)


class _Stream:
    """One operand's way from global memory, through registers, to its two local slices."""

    def __init__(
        self,
        name: str,
        tile: Tile,
        extent: int,
        along_k: bool,
        read: Callable[[tl.Index, tl.Index], tl.Value],
    ) -> None:
        self.tile, self.extent, self.along_k, self.read = tile, extent, along_k, read
        self.pitch = extent + RUN  # Staggers the rows over the banks.
        self.slices = tl.local(DType.float32, 2 * tile.k * self.pitch, name)

    def _shares(self) -> Iterator[tuple[tl.Index, tl.Index]]:
        """(position, k) within a slice of each vector that this thread carries."""
        count, threads = self.extent * self.tile.k, self.tile.threads
        lanes = min(RUN, count // threads)
        for first in range(0, count, threads * lanes):
            element = tl.thread_index() * lanes + tl.lane(lanes) + first
            if self.along_k:
                yield divmod(element, self.tile.k)
            else:
                k, position = divmod(element, self.extent)
                yield position, k

    def fetch(self, step: tl.Index) -> list[tl.Value]:
        return [self.read(position, step * self.tile.k + k) for position, k in self._shares()]

    def stash(self, half: tl.Integer, values: list[tl.Value]) -> None:
        for (position, k), value in zip(self._shares(), values, strict=True):
            tl.store(self.slices, (k + half * self.tile.k) * self.pitch + position, value)

    def run(self, half: tl.Index, k: tl.Index, start: tl.Index) -> tl.Value:
        return tl.load(self.slices, (half * self.tile.k + k) * self.pitch + start + tl.lane(RUN))


@dataclass(frozen=True)
class SimtPlan:
    product: Product
    tile: Tile
    splits: int
    machine: Machine

    @property
    def slots(self) -> int:
        return ceil_div(self.product.m, self.tile.m)

    @property
    def fuses(self) -> bool:
        return self.splits == 1

    @property
    def grid(self) -> tuple[int, ...]:
        return self.splits, self.product.groups, self.slots, ceil_div(self.product.n, self.tile.n)

    @property
    def steps(self) -> int:
        return ceil_div(self.product.k, self.tile.k * self.splits)

    def cycles(self) -> float:
        """A rough time: arithmetic and the traffic that feeds it, or else memory's latency."""
        tile, product = self.tile, self.product
        feeding = 3 * (1 / tile.thread_m + 1 / tile.thread_n) + 16 * (1 / tile.m + 1 / tile.n)
        step = tile.m * tile.n * tile.k / 128 * (0.5 + feeding) * max(1, 32 / tile.threads)
        alone = step * max(1, 128 / tile.threads) + 350
        full, rest = divmod(ceil_div(math.prod(self.grid), self.machine.units), tile.residents)
        waves = [tile.residents] * full + [rest] * (rest > 0)
        ending = 1500 + tile.m * tile.n / 4
        cycles = sum(self.steps * max(count * step, alone) + ending for count in waves)
        partials = product.groups * product.m * product.n * self.splits
        return cycles + (self.splits > 1) * (3000 + partials / self.machine.units)

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        product, tile = self.product, self.tile
        residents = min(tile.residents, 512 // tile.threads)
        with tl.kernel(
            product.name, math.prod(self.grid), tile.threads, residents=residents
        ) as kernel:
            split, group, slot, tile_column = tl.unravel(tl.group_index(), self.grid)
            top, left = slot * tile.m, tile_column * tile.n
            down, across = self._place_thread()
            row_runs = _runs(down, tile.m, tile.thread_m)
            column_runs = _runs(across, tile.n, tile.thread_n)
            sums = self._multiply(Site(split, group, top, left), row_runs, column_runs)

            tl.comment("Epilogue")
            rows = [top + run + row for run in row_runs for row in range(RUN)]
            with tl.reusing_local_memory():
                table = Partials(epilogue.totals, tile.m // tile.thread_m, tile.n, local=True)
            lanes = math.gcd(RUN, product.n)
            for (number, run), first in itertools.product(
                enumerate(column_runs), range(0, RUN, lanes)
            ):
                column, chosen = run + first + tl.lane(lanes), range(first, first + lanes)
                running = Running(epilogue.totals, lanes)
                for band in range(0, len(rows), RUN):
                    elements = [
                        (
                            Site(split, group, row, left + column),
                            tl.shuffle([own[number].get()], chosen),
                        )
                        for row, own in zip(rows[band : band + RUN], sums[band:], strict=False)
                    ]
                    epilogue.run(elements, running)
                table.store(down, column, running.get())
            if epilogue.totals.fields:
                merge_across(
                    table,
                    epilogue.totals,
                    Team(tl.thread_index(), tile.threads),
                    lambda column, state: epilogue.save(slot, group, left + column, state),
                )
        kernel.operations = product.operations
        return [kernel]

    def _place_thread(self) -> tuple[tl.Index, tl.Index]:
        """Each 32 threads form a patch of 4 by 8, which reads few distinct words."""
        across = self.tile.n // self.tile.thread_n
        if across <= 8:
            return divmod(tl.thread_index(), across)
        band, patch, row, column = tl.unravel(tl.thread_index(), (0, across // 8, 4, 8))
        return band * 4 + row, patch * 8 + column

    def _multiply(
        self, corner: Site, row_runs: list[tl.Index], column_runs: list[tl.Index]
    ) -> list[list[tl.Variable]]:
        product, tile = self.product, self.tile
        sums = [[tl.zeros(RUN, "sum") for _ in column_runs] for _ in range(tile.thread_m)]
        if not product.k:
            return sums

        def read_a(m: tl.Index, k: tl.Index) -> tl.Value:
            return tl.load(product.a.buffer, *product.locate_a(corner.group, corner.row + m, k))

        def read_b(n: tl.Index, k: tl.Index) -> tl.Value:
            return tl.load(product.b.buffer, *product.locate_b(corner.group, corner.column + n, k))

        a = _Stream("a", tile, tile.m, not product.transposed, read_a)
        b = _Stream("b", tile, tile.n, product.b_along_k, read_b)
        first = corner.split * self.steps
        a.stash(0, a.fetch(first))
        b.stash(0, b.fetch(first))
        tl.barrier()
        with tl.loop("step", self.steps) as step:
            following = first + tl.least(step + 1, self.steps - 1)
            next_a, next_b = a.fetch(following), b.fetch(following)
            with tl.loop("k", tile.k, unroll=1 if self.machine.emulated else tile.k) as k:
                rows = [a.run(step % 2, k, start) for start in row_runs]
                columns = [b.run(step % 2, k, start) for start in column_runs]
                for row, row_sums in enumerate(sums):
                    for total, column in zip(row_sums, columns, strict=True):
                        total.set(tl.fma(rows[row // RUN][row % RUN], column, total.get()))
            a.stash(1 - step % 2, next_a)
            b.stash(1 - step % 2, next_b)
            tl.barrier()
        return sums


def _runs(place: tl.Index, extent: int, share: int) -> list[tl.Index]:
    count = share // RUN
    return [place * RUN + run * (extent // count) for run in range(count)]
