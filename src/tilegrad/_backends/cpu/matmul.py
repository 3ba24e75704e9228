"""The CPU's main loop: register tiles over a block of C that stays in a core's L2 cache.

A task owns a block of C and walks k in chunks. For each chunk, a panel of B, one tile wide and
packed as [k][column], sits in L1 while strips of A stream past it. A is read where it lies: images
come padded, so each element is at (its row's offset) + (its column's offset), and along k the
offsets advance in evenly strided runs. Only where those strides would thrash the cache is A
copied first. When the block is complete the epilogue sweeps it.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from tilegrad import _lang as tl
from tilegrad._backends.cpu.block import Block
from tilegrad._backends.cpu.registers import Accumulators, RegisterTile, transpose
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.machine import Machine, ceil_div, round_up
from tilegrad._kernels.matmul.epilogue import Epilogue, Site, split_choices
from tilegrad._kernels.matmul.problem import Axes, Product

PANEL_BYTES = 20 << 10
"""A panel of B takes most of a 32 KiB L1 cache, and leaves the rest to A."""


@dataclass(frozen=True)
class Chunking:
    """k, cut into chunks of `runs` runs of `run` elements. The last chunk may be short."""

    run: int
    runs: int

    @property
    def size(self) -> int:
        return self.run * self.runs

    @staticmethod
    def choose(depth: Axes, most: int, lanes: int) -> "Chunking":
        total, longest = max(depth.size, 1), max(depth.shape[-1], 1)
        if len(depth.shape) == 1:
            run = math.gcd(longest, 8)
        else:
            run = max(size for size in range(1, min(longest, most) + 1) if longest % size == 0)
        unit = math.lcm(run, lanes) if math.lcm(run, lanes) <= most else run
        size = round_up(ceil_div(total, ceil_div(total, most // unit * unit)), unit)
        return Chunking(run, size // run)


def plans(product: Product, machine: Machine) -> list["CpuPlan"]:
    tile = RegisterTile.choose(product.m, product.n, machine)
    depth = _depth_of_a(product)
    chunking = Chunking.choose(depth, max(128, PANEL_BYTES // (4 * tile.columns)), tile.lanes)
    candidates = itertools.product(
        _block_sizes(product.m, tile.rows),
        _block_sizes(product.n, tile.columns),
        split_choices(product, chunking.size, 8 * machine.units),
        (False, True),
    )
    return [CpuPlan(product, machine, tile, chunking, *candidate) for candidate in candidates]


def _depth_of_a(product: Product) -> Axes:
    return (product.a.rows if product.transposed else product.a.columns).merged()


def _block_sizes(extent: int, unit: int) -> list[int]:
    """Multiples of `unit` that cut `extent` into nearly equal blocks."""
    units = ceil_div(extent, unit)
    counts = {ceil_div(units, most) for most in (1, 2, 4, 8, 16, 24, 32, 48, 64, 128)}
    counts |= {count for count in (2, 4, 8) if units <= 128 * count}
    return sorted({ceil_div(units, count) * unit for count in counts})


@dataclass(frozen=True)
class CpuPlan:
    """With `packs_first`, a launch of its own packs all of B; else each task packs what it needs."""

    product: Product
    machine: Machine
    tile: RegisterTile
    chunking: Chunking
    rows: int
    columns: int
    splits: int
    packs_first: bool

    @property
    def label(self) -> str:
        return f"{self.rows}x{self.columns} in {self.splits}" + ", packed first" * self.packs_first

    @property
    def slots(self) -> int:
        return ceil_div(self.product.m, self.rows)

    @property
    def fuses(self) -> bool:
        return self.splits == 1

    @cached_property
    def grid(self) -> tuple[int, ...]:
        return self.splits, self.product.groups, self.slots, ceil_div(self.product.n, self.columns)

    @property
    def chunks(self) -> int:
        return ceil_div(self.product.k, self.chunking.size)

    @cached_property
    def copies_a(self) -> bool:
        """Lines of A that lie a multiple of 1 KiB apart fight over a few sets of the cache."""
        a, lanes = self.product.a, self.tile.lanes
        pitch, run = a.rows.merged().strides[-1], a.columns.merged()
        whole_vectors = run.strides[-1] == 1 and run.shape[-1] % lanes == 0
        if self.product.transposed:
            return whole_vectors and pitch % 128 == 0
        return whole_vectors and pitch % 1024 == 0 and self.chunking.size % lanes == 0

    def cycles(self) -> float:
        """Two multiply-adds a cycle, plus the traffic from beyond L2, on the busiest core."""
        product, machine, lanes = self.product, self.machine, self.tile.lanes
        depth = ceil_div(self.chunks, self.splits) * self.chunking.size
        block, chunk = self.rows * self.columns, self.chunking.size
        packing = (6 if product.b_along_k else 4) / lanes
        task = block * depth / (2 * lanes) + block / 2 + 300
        task += self.rows * depth / (4 * max(product.a.window.taps, 1))
        task += self.columns * depth * (0.2 if self.packs_first else packing)
        task += self.copies_a * self.rows * depth * 3 / lanes
        if 4 * (block + chunk * (self.rows + self.columns)) > 0.7 * machine.local_bytes:
            task *= 1.3
        cycles = task * (ceil_div(math.prod(self.grid), machine.units) + 0.2)
        whole_b = product.groups * product.n * product.k
        packs_each_time = self.packs_first and not product.b_is_steady
        others = packs_each_time * (whole_b * (packing + 0.5 * (whole_b > 4 << 20)) + 4000)
        others += (self.splits > 1) * product.groups * product.m * product.n * self.splits
        return cycles + others / machine.units

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        if not self.packs_first or not self.product.k:
            return [self._multiply(epilogue, None)]
        product, size = self.product, self.chunking.size
        grid = product.groups, self.chunks, self.grid[3]
        packed = tl.Buffer(DType.float32, math.prod(grid) * size * self.columns, "packed")
        with tl.kernel(f"pack_{product.name}", math.prod(grid)) as packer:
            group, chunk, block = tl.unravel(tl.group_index(), grid)
            start = tl.group_index() * (size * self.columns)
            self._pack(packed, start, group, chunk * size, block * self.columns)
        return [packer, self._multiply(epilogue, packed)]

    def _pack(
        self, panels: tl.Buffer, start: tl.Index, group: tl.Index, k: tl.Index, left: tl.Index
    ) -> None:
        """Copy a chunk of a block of B to `panels`, as [panel][k][column]."""
        product, size = self.product, self.chunking.size
        lanes, width = self.tile.lanes, self.tile.columns

        def read(column: tl.Index, depth: tl.Index) -> tl.Value:
            return tl.load(product.b.buffer, *product.locate_b(group, left + column, k + depth))

        def write(vector: tl.Index, depth: tl.Index, value: tl.Value) -> None:
            panel, column = divmod(vector * lanes, width)
            tl.store(
                panels, start + (panel * size + depth) * width + column + tl.lane(lanes), value
            )

        if (
            product.b_along_k
            and size % lanes == 0
            and product.b.rows.merged().shape[-1] % lanes == 0
        ):
            with tl.loop("vector", self.columns // lanes) as vector:
                with tl.loop("square", size // lanes) as square:
                    depths = square * lanes + tl.lane(lanes)
                    turned = transpose([read(vector * lanes + n, depths) for n in range(lanes)])
                    for row, value in enumerate(turned):
                        write(vector, square * lanes + row, value)
            return
        with tl.loop("depth", size) as depth, tl.loop("panel", self.columns // width) as panel:
            for own in range(self.tile.vectors):
                vector = panel * self.tile.vectors + own
                write(vector, depth, read(vector * lanes + tl.lane(lanes), depth))

    def _multiply(self, epilogue: Epilogue, packed: tl.Buffer | None) -> tl.Kernel:
        product, tile, size = self.product, self.tile, self.chunking.size
        with tl.kernel(product.name, math.prod(self.grid)) as kernel:
            split, group, slot, block_column = tl.unravel(tl.group_index(), self.grid)
            corner = Site(split, group, slot * self.rows, block_column * self.columns)
            block = Block(epilogue, corner, self.rows, self.columns)
            panels = packed or tl.local(DType.float32, size * self.columns, "panels")
            a = (_Copied if self.copies_a else _InPlace)(self, corner)

            share = max(1, ceil_div(self.chunks, self.splits))
            turns = tl.least(max(1, self.chunks) - split * share, share)
            with tl.loop("chunk", turns) as turn:
                chunk, first_panel = split * share + turn, tl.ZERO
                if packed:
                    first_panel = (group * self.chunks + chunk) * self.grid[3] + block_column
                    first_panel *= size * self.columns
                elif product.k:
                    self._pack(panels, tl.ZERO, group, chunk * size, corner.column)
                a.prepare(chunk)
                with tl.loop("panel", (block.width + (tile.columns - 1)) // tile.columns) as panel:
                    with tl.loop("strip", (block.height + (tile.rows - 1)) // tile.rows) as strip:
                        with tl.when(turn >= turns - 1):
                            block.prefetch(tile, strip, panel)
                        sums = block.tile(tile, strip, panel, resume=turn >= 1)
                        if product.k:
                            start = first_panel + panel * (size * tile.columns)
                            self._walk_chunk(sums, chunk, a, a.rows(strip), (panels, start))
                        sums.store()
            block.finish(slot, self.machine)
        kernel.operations = product.operations
        return kernel

    def _walk_chunk(
        self,
        sums: Accumulators,
        chunk: tl.Index,
        a: "_InPlace | _Copied",
        rows: list[tl.Index],
        panel: tuple[tl.Buffer, tl.Index],
    ) -> None:
        run, runs = self.chunking.run, self.chunking.runs
        unroll = run if run <= 8 else next(each for each in (4, 3, 5, 7, 2, 1) if run % each == 0)
        with tl.loop("run", tl.least(self.product.k // run - chunk * runs, runs)) as number:
            run_start = a.run_start(chunk, number)
            with tl.loop("step", run // unroll) as step:
                for k in (step * unroll + each for each in range(unroll)):
                    a_at = [row + run_start + k * a.stride for row in rows]
                    sums.step(
                        a.buffer, a_at, panel[0], panel[1] + (number * run + k) * self.tile.columns
                    )


class _InPlace:
    """A task's rows of A where they lie, through a table of their offsets."""

    def __init__(self, plan: CpuPlan, corner: Site) -> None:
        product, self.plan = plan.product, plan
        self.buffer, self.depth = product.a.buffer, _depth_of_a(product)
        self.stride = self.depth.strides[-1]
        self.starts = tl.local(DType.int32, plan.rows, "starts")
        rows = product.a.columns if product.transposed else product.a.rows
        with tl.loop("row", plan.rows) as row:
            start = rows.locate(tl.least(corner.row + row, product.m - 1))
            start += product.a.groups.locate(corner.group) + product.a.corner
            tl.store(self.starts, row, start.value().to(tl.Type.I32))

    def prepare(self, chunk: tl.Index) -> None:
        pass

    def rows(self, strip: tl.Index) -> list[tl.Index]:
        count = self.plan.tile.rows
        offsets = (tl.load(self.starts, strip * count + row) for row in range(count))
        return [tl.symbol(each.to(tl.Type.INDEX), self.buffer.size + 1) for each in offsets]

    def run_start(self, chunk: tl.Index, number: tl.Index) -> tl.Index:
        chunking = self.plan.chunking
        return self.depth.locate((chunk * chunking.runs + number) * chunking.run)


class _Copied:
    """A chunk of a task's rows of A, copied to scratch the same way round."""

    def __init__(self, plan: CpuPlan, corner: Site) -> None:
        self.plan, self.corner, self.turned = plan, corner, plan.product.transposed
        self.lines, length = (plan.rows, plan.chunking.size)[:: -1 if self.turned else 1]
        self.vectors = ceil_div(length, plan.tile.lanes) + self.turned
        self.pitch = (
            ceil_div(self.vectors * plan.tile.lanes, 16) | 1
        ) * 16  # An odd number of lines.
        self.stride = self.pitch if self.turned else 1
        self.buffer = tl.local(DType.float32, self.lines * self.pitch, "rows")
        # Copies start at whole vectors, and a block of rows may not.
        self.top, self.skipped = divmod(corner.row, plan.tile.lanes if self.turned else 1)

    def prepare(self, chunk: tl.Index) -> None:
        product, lanes = self.plan.product, self.plan.tile.lanes
        with tl.loop("line", self.lines) as line, tl.loop("vector", self.vectors) as vector:
            along = vector * lanes + tl.lane(lanes)
            m, k = (self.top * lanes + along, line) if self.turned else (self.top + line, along)
            place = product.locate_a(self.corner.group, m, chunk * self.plan.chunking.size + k)
            tl.store(self.buffer, line * self.pitch + along, tl.load(product.a.buffer, *place))

    def rows(self, strip: tl.Index) -> list[tl.Index]:
        count, step = self.plan.tile.rows, 1 if self.turned else self.pitch
        return [(self.skipped + strip * count + row) * step for row in range(count)]

    def run_start(self, chunk: tl.Index, number: tl.Index) -> tl.Index:
        return number * (self.plan.chunking.run * self.stride)
