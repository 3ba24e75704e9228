"""The CPU's main loop: register tiles over a block of C that stays in a core's L2 cache.

A task owns a block of C and walks k in chunks. For each chunk, a panel of B sits in L1 while
strips of A stream past it. When the block is complete the epilogue sweeps it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tilegrad import _lang as tl
from tilegrad._backends.cpu.block import Block
from tilegrad._backends.cpu.operands import Packing, RowsCopied, RowsInPlace, has_whole_vectors
from tilegrad._backends.cpu.registers import Accumulators, RegisterTile
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._kernels.matmul.epilogue import Epilogue, Site, split_choices
from tilegrad._kernels.matmul.problem import Product


def plans(product: Product, machine: Machine) -> list["CpuPlan"]:
    tile = RegisterTile.choose(product.m, product.n, machine)
    packings = [Packing(product, tile)]
    rounded = product.precision.operands is DType.bfloat16 and product.k > 1
    if machine.pair_speedup and rounded and has_whole_vectors(product, tile.lanes):
        packings.append(Packing(product, replace(tile, pairs=True)))
    return [
        CpuPlan(packing, machine, *candidate)
        for packing in packings
        for candidate in itertools.product(
            _block_sizes(product.m, tile.rows),
            _block_sizes(product.n, tile.columns),
            split_choices(product, packing.chunk * (1 + packing.tile.pairs), 8 * machine.units),
            (False, True),
        )
    ]


def _block_sizes(extent: int, unit: int) -> list[int]:
    """Multiples of `unit` that cut `extent` into nearly equal blocks."""
    units = ceil_div(extent, unit)
    counts = {ceil_div(units, most) for most in (1, 2, 4, 8, 16, 24, 32, 48, 64, 128)}
    counts |= {count for count in (2, 4, 8) if units <= 128 * count}
    return sorted({ceil_div(units, count) * unit for count in counts})


@dataclass(frozen=True)
class CpuPlan:
    """With `packs_first`, a launch of its own packs all of B; else each task packs its part."""

    packing: Packing
    machine: Machine
    rows: int
    columns: int
    splits: int
    packs_first: bool

    @property
    def label(self) -> str:
        manner = ", in pairs" * self.packing.tile.pairs + ", packed first" * self.packs_first
        return f"{self.rows}x{self.columns} in {self.splits}{manner}"

    @property
    def slots(self) -> int:
        return self.grid[2]

    @property
    def fuses(self) -> bool:
        return self.splits == 1

    @cached_property
    def grid(self) -> tuple[int, ...]:
        product = self.packing.product
        blocks = ceil_div(product.m, self.rows), ceil_div(product.n, self.columns)
        return self.splits, product.groups, *blocks

    def cycles(self) -> float:
        """Two multiply-adds a cycle, plus the traffic from beyond L2, on the busiest core."""
        packing, machine, product, tile = (
            self.packing,
            self.machine,
            self.packing.product,
            self.packing.tile,
        )
        depth = ceil_div(packing.chunks, self.splits) * packing.chunk * (1 + tile.pairs)
        block, rate = self.rows * self.columns, machine.pair_speedup if tile.pairs else 1
        copying = (6 if product.b_along_k else 4) / tile.lanes
        task = block * depth / (2 * tile.lanes * rate) + block / 2 + 300
        task += self.rows * depth / (4 * max(product.a.window.taps, 1))
        task += self.columns * depth * (0.2 if self.packs_first else copying)
        task += packing.copies_a * self.rows * depth * 3 / tile.lanes
        if 4 * (block + packing.chunk * (self.rows + self.columns)) > 0.7 * machine.local_bytes:
            task *= 1.3
        cycles = task * (ceil_div(math.prod(self.grid), machine.units) + 0.2)
        whole_b = product.groups * product.n * product.k
        packs_each_time = self.packs_first and not product.b_is_frozen
        others = packs_each_time * (whole_b * (copying + 0.5 * (whole_b > 4 << 20)) + 4000)
        others += (self.splits > 1) * product.groups * product.m * product.n * self.splits
        return cycles + others / machine.units

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        packing, product = self.packing, self.packing.product
        if not self.packs_first or not product.k:
            return [self._multiply(epilogue, None)]
        grid, size = (product.groups, packing.chunks, self.grid[3]), packing.chunk * self.columns
        packed = tl.Buffer(DType.float32, math.prod(grid) * size, "packed")
        with tl.kernel(f"pack_{product.name}", math.prod(grid)) as packer:
            group, chunk, block = tl.unravel(tl.group_index(), grid)
            corner = Site(tl.ZERO, group, tl.ZERO, block * self.columns)
            packing.pack_b((packed, tl.group_index() * size), corner, chunk, self.columns)
        return [packer, self._multiply(epilogue, packed)]

    def _multiply(self, epilogue: Epilogue, packed: tl.Buffer | None) -> tl.Kernel:
        packing, product, tile = self.packing, self.packing.product, self.packing.tile
        with tl.kernel(product.name, math.prod(self.grid)) as kernel:
            split, group, slot, block_column = tl.unravel(tl.group_index(), self.grid)
            corner = Site(split, group, slot * self.rows, block_column * self.columns)
            block = Block(epilogue, corner, self.rows, self.columns)
            panels = packed or tl.local(DType.float32, packing.chunk * self.columns, "panels")
            a = (RowsCopied if packing.copies_a else RowsInPlace)(packing, corner, self.rows)

            runs = packing.chunk // packing.run
            spreads = packing.chunks <= 4 and runs >= 8 and self.splits == 1
            strips = self.rows // tile.rows
            share = max(1, ceil_div(packing.chunks, self.splits))
            turns = tl.minimum(max(1, packing.chunks) - split * share, share)
            with tl.loop("chunk", turns) as turn:
                chunk, first_panel = split * share + turn, tl.ZERO
                if packed:
                    first_panel = (group * packing.chunks + chunk) * self.grid[3] + block_column
                    first_panel *= packing.chunk * self.columns
                elif product.k:
                    packing.pack_b((panels, tl.ZERO), corner, chunk, self.columns)
                a.prepare(chunk)
                coming = self._chunk_after(turn, share)
                with tl.loop("panel", (block.width + (tile.columns - 1)) // tile.columns) as panel:
                    with tl.loop("strip", (block.height + (tile.rows - 1)) // tile.rows) as strip:
                        with tl.when(panel.equals(0)):
                            a.prefetch(strip + 2, chunk)
                        with tl.when(not spreads and turn >= turns - 1):
                            block.prefetch(tile, strip, panel)
                        sums = block.tile(tile, strip, panel, resume=turn >= 1)
                        if product.k:
                            start = first_panel + panel * (packing.chunk * tile.columns)
                            rows = a.strip(strip)
                            for run in self._walk_chunk(sums, chunk, a, rows, (panels, start)):
                                if self._prefetches_b:
                                    part = (panel * strips + strip) * runs + run
                                    parts = self.columns // tile.columns * strips * runs
                                    packing.prefetch_b(*coming, self.columns, part, parts)
                                if spreads:
                                    part, parts = turn * runs + run, share * runs
                                    block.prefetch_part(tile, strip, panel, part, parts)
                        sums.store()
            block.finish(slot, self.machine)
        kernel.operations = product.operations
        return kernel

    @property
    def _prefetches_b(self) -> bool:
        """Beside few rows, packing B from memory would take as long as multiplying it.

        Lines that lie a large power of two apart would push each other out before they were used.
        """
        packing, b = self.packing, self.packing.product.b
        pitch = (b.columns if packing.product.b_along_k else b.rows.merged()).strides[-1]
        has_few_rows = 8 * (self.rows // packing.tile.rows) < packing.chunk
        is_large = b.buffer.nbytes > self.machine.local_bytes
        return has_few_rows and is_large and pitch % 2048 != 0 and not self.packs_first

    def _chunk_after(self, turn: tl.Index, share: int) -> tuple[Site, tl.Index]:
        """The corner and the number of the task's next chunk, or of the next task's first."""
        later, turn = divmod(turn + 1, share)
        split, group, _, column = tl.unravel(tl.group_index() + later, self.grid)
        return Site(split, group, tl.ZERO, column * self.columns), split * share + turn

    def _walk_chunk(
        self,
        sums: Accumulators,
        chunk: tl.Index,
        a: RowsInPlace | RowsCopied,
        rows: list[tl.Index],
        panel: tuple[tl.Buffer, tl.Index],
    ) -> Iterator[tl.Index]:
        """Yields inside the loop over runs, for whatever should be spread among them."""
        packing, run, runs = self.packing, self.packing.run, self.packing.chunk // self.packing.run
        # A few steps hide the loop's cost. Given eight, LLVM hoists their loads and spills them.
        unroll = next(each for each in (4, 3, 5, 7, 2, 1) if run % each == 0)
        with tl.loop("run", tl.minimum(packing.depth.size // run - chunk * runs, runs)) as number:
            yield number
            run_start = a.run_start(chunk, number)
            with tl.loop("step", run // unroll) as step:
                for word in (step * unroll + each for each in range(unroll)):
                    a_at = [row + run_start + word * a.stride for row in rows]
                    b_at = panel[1] + (number * run + word) * packing.tile.columns
                    sums.step(a.buffer, a_at, panel[0], b_at)
                    if packing.product.transposed and not packing.copies_a:
                        # Each word has a line of its own. This is its place in the next chunk.
                        tl.prefetch(a.buffer, a_at[0] + packing.chunk * a.stride)
