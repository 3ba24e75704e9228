"""The CPU's main loop: register tiles over a block of C that stays in a core's L2 cache.

A task owns a block of C and walks k in chunks. For each chunk, a panel of B, one tile wide and
packed as [k][column], sits in L1 while strips of A stream past it. A is read where it lies: images
come padded, so each element is at (its row's offset) + (its column's offset), and along k the
offsets advance in evenly strided runs. When the block is complete the epilogue sweeps it.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from tilegrad import _lang as tl
from tilegrad._backends.cpu.registers import Accumulators, RegisterTile, transpose
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.accumulators import Running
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
    depth = (product.a.rows if product.transposed else product.a.columns).merged()
    chunking = Chunking.choose(depth, max(128, PANEL_BYTES // (4 * tile.columns)), tile.lanes)
    candidates = itertools.product(
        _block_sizes(product.m, tile.rows),
        _block_sizes(product.n, tile.columns),
        split_choices(product, chunking.size, 8 * machine.units),
        (False, True),
    )
    return [CpuPlan(product, machine, tile, chunking, *candidate) for candidate in candidates]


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

    def cycles(self) -> float:
        """Two multiply-adds a cycle, plus the traffic from beyond L2, on the busiest core."""
        product, machine, lanes = self.product, self.machine, self.tile.lanes
        depth = ceil_div(self.chunks, self.splits) * self.chunking.size
        block, chunk = self.rows * self.columns, self.chunking.size
        packing = (6 if product.b_along_k else 4) / lanes
        task = block * depth / (2 * lanes) + block / 2 + 300
        task += self.rows * depth / (4 * max(product.a.window.taps, 1))
        task += self.columns * depth * (0.2 if self.packs_first else packing)
        if 4 * (block + chunk * (self.rows + self.columns)) > 0.7 * machine.local_bytes:
            task *= 1.3
        cycles = task * (ceil_div(math.prod(self.grid), machine.units) + 0.2)
        whole_b = product.groups * product.n * product.k
        others = self.packs_first * (whole_b * (packing + 0.5 * (whole_b > 4 << 20)) + 4000)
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
        a_rows = product.a.columns if product.transposed else product.a.rows
        with tl.kernel(product.name, math.prod(self.grid)) as kernel:
            split, group, slot, block_column = tl.unravel(tl.group_index(), self.grid)
            top, left = slot * self.rows, block_column * self.columns
            height = tl.least(product.m - top, self.rows)
            width = tl.least(product.n - left, self.columns)
            block = Block(height, width, self.rows, self.columns)
            panels = packed or tl.local(DType.float32, size * self.columns, "panels")

            starts = tl.local(DType.int32, self.rows, "starts")
            with tl.loop("row", self.rows) as row:
                start = a_rows.locate(tl.least(top + row, product.m - 1))
                start += product.a.groups.locate(group) + product.a.corner
                tl.store(starts, row, start.value().to(tl.Type.I32))

            share = max(1, ceil_div(self.chunks, self.splits))
            with tl.loop("chunk", tl.least(max(1, self.chunks) - split * share, share)) as turn:
                chunk, first_panel = split * share + turn, tl.ZERO
                if packed:
                    first_panel = (group * self.chunks + chunk) * self.grid[3] + block_column
                    first_panel *= size * self.columns
                elif product.k:
                    self._pack(panels, tl.ZERO, group, chunk * size, left)
                with tl.loop("panel", (width + (tile.columns - 1)) // tile.columns) as panel:
                    with tl.loop("strip", (height + (tile.rows - 1)) // tile.rows) as strip:
                        sums = block.tile(tile, strip, panel, resume=turn >= 1)
                        offsets = [tl.load(starts, strip * tile.rows + n) for n in range(tile.rows)]
                        panel_start = first_panel + panel * (size * tile.columns)
                        self._walk_chunk(sums, chunk, offsets, panels, panel_start)
                        sums.store()
            block.finish(epilogue, Site(split, group, top, left), slot, self.machine)
        kernel.operations = product.operations
        return kernel

    def _walk_chunk(
        self,
        sums: Accumulators,
        chunk: tl.Index,
        offsets: list[tl.Value],
        panels: tl.Buffer,
        panel_start: tl.Index,
    ) -> None:
        product, run, runs = self.product, self.chunking.run, self.chunking.runs
        if not product.k:
            return
        depth = (product.a.rows if product.transposed else product.a.columns).merged()
        rows = [tl.symbol(each.to(tl.Type.INDEX), product.a.buffer.size + 1) for each in offsets]
        unroll = run if run <= 8 else next(each for each in (4, 3, 5, 7, 2, 1) if run % each == 0)
        with tl.loop("run", tl.least(product.k // run - chunk * runs, runs)) as number:
            run_start = depth.locate((chunk * runs + number) * run)
            with tl.loop("step", run // unroll) as step:
                for k in (step * unroll + each for each in range(unroll)):
                    a_at = [row + run_start + k * depth.strides[-1] for row in rows]
                    b_at = panel_start + (number * run + k) * self.tile.columns
                    sums.step(product.a.buffer, a_at, panels, b_at)


class Block:
    """A task's part of C, in its scratch memory. Of `rows` by `columns`, `height` by `width` exist."""

    def __init__(self, height: tl.Index, width: tl.Index, rows: int, columns: int) -> None:
        self.height, self.width, self.columns = height, width, columns
        self.pitch = columns + 16 * (columns % 128 == 0)  # Keeps rows off each other's cache sets.
        self.sums = tl.local(DType.float32, rows * self.pitch, "block")

    def tile(
        self, tile: RegisterTile, strip: tl.Index, panel: tl.Index, resume: tl.Condition
    ) -> Accumulators:
        corner = strip * (tile.rows * self.pitch) + panel * tile.columns
        return Accumulators(tile, self.sums, lambda row: corner + row * self.pitch, resume)

    def finish(self, epilogue: Epilogue, corner: Site, slot: tl.Index, machine: Machine) -> None:
        """Sweep by rows, as memory runs; or by columns, if their totals must stay in registers."""
        lanes = math.gcd(epilogue.product.n, self.columns, 2 * machine.lanes)

        def visit(row: tl.Index, vector: tl.Index, running: Running) -> None:
            column = vector * lanes + tl.lane(lanes)
            site = Site(corner.split, corner.group, corner.row + row, corner.column + column)
            element = epilogue.evaluate(site, tl.load(self.sums, row * self.pitch + column))
            element.store()
            running.add(element.terms)

        if not epilogue.totals.fields:
            with (
                tl.loop("row", self.height) as row,
                tl.loop("vector", self.width // lanes) as vector,
            ):
                visit(row, vector, Running(epilogue.totals, lanes))
            return
        with tl.loop("vector", self.width // lanes) as vector:
            running = Running(epilogue.totals, lanes)
            with tl.loop("row", self.height) as row:
                visit(row, vector, running)
            column = corner.column + vector * lanes + tl.lane(lanes)
            epilogue.save(slot, corner.group, column, running.get())
