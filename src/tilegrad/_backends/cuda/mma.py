"""bfloat16 products on the tensor cores of sm_80 and later, by `mma.sync`.

A group computes one tile of C, and each warp a part of it. Slices of A and B travel through a ring
of stages in shared memory, by asynchronous copies that fill the padding with zeros. A slice keeps
the orientation that it has in global memory: `ldmatrix` turns it if need be. An operand whose rows
are not runs of 16 aligned bytes, such as an image with three channels, is gathered instead.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.staging import ROW_PADDING, Sweep
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.matmul.epilogue import Epilogue, Site, TiledPlan, split_choices
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.reduce import Team

Locate = Callable[[tl.Index, tl.Index], tuple[tl.Index, tl.Condition]]


@dataclass(frozen=True)
class MmaTile:
    """A group's share of m, n and k, a warp's share of m and n, and the length of the ring."""

    m: int
    n: int
    k: int
    warp_m: int
    warp_n: int
    stages: int

    @property
    def threads(self) -> int:
        return 32 * (self.m // self.warp_m) * (self.n // self.warp_n)

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.m + self.n) * (self.k + ROW_PADDING)


TILES = (
    MmaTile(256, 128, 64, 64, 64, 3),
    MmaTile(128, 128, 64, 64, 64, 3),
    MmaTile(128, 128, 32, 64, 64, 4),
    MmaTile(256, 64, 32, 64, 64, 4),
    MmaTile(256, 32, 32, 64, 32, 4),
    MmaTile(256, 16, 32, 64, 16, 4),
    MmaTile(128, 64, 64, 64, 32, 3),
    MmaTile(128, 64, 32, 64, 32, 4),
    MmaTile(128, 32, 32, 32, 32, 4),
    MmaTile(64, 64, 64, 32, 32, 4),
    MmaTile(64, 32, 64, 32, 16, 5),
    MmaTile(32, 64, 64, 16, 32, 5),
    MmaTile(32, 32, 128, 16, 16, 5),
    MmaTile(32, 32, 32, 16, 16, 4),
)


def plans(product: Product, machine: Machine) -> list["MmaPlan"]:
    return [
        MmaPlan(product, tile, splits, machine)
        for tile in TILES
        if tile.stages * tile.stage_bytes <= machine.local_bytes
        for splits in split_choices(product, 2 * tile.k, 4 * machine.units)
    ]


def _is_one_piece(offset: tl.Index, present: tl.Condition, lanes: int) -> bool:
    start = offset.run_start()
    is_whole = isinstance(present, bool) or present.lanes == 1
    return start is not None and start.alignment >= lanes and is_whole


class _Stream:
    """One operand's slices, of `extent` positions by k, on their way to the warps."""

    def __init__(
        self,
        source: tl.Buffer,
        locate: Locate,
        *,
        tile: MmaTile,
        extent: int,
        along_k: bool,
        stages: int,
    ) -> None:
        self.source, self.locate, self.tile, self.along_k = source, locate, tile, along_k
        self.lines, self.length = (extent, tile.k) if along_k else (tile.k, extent)
        self.pitch = self.length + ROW_PADDING
        self.ring = tl.local(DType.bfloat16, stages * self.lines * self.pitch, "ring")

    def _place(self, stage: tl.Integer, position: tl.Index, k: tl.Index) -> tl.Index:
        line, along = (position, k) if self.along_k else (k, position)
        return (line + stage * self.lines) * self.pitch + along

    def _shares(self, lanes: int) -> Iterator[tuple[tl.Index, tl.Index]]:
        for first in range(0, self.lines * self.length, lanes * self.tile.threads):
            line, along = divmod(tl.thread_index() * lanes + tl.lane(lanes) + first, self.length)
            yield (line, along) if self.along_k else (along, line)

    def fetch(self, stage: tl.Integer, step: tl.Index) -> list[tuple[tl.Index, tl.Value]]:
        """Start the widest copies that are aligned. What had to be gathered is returned instead."""

        def located(lanes: int) -> list[tuple[tl.Index, tl.Index, tl.Condition]]:
            return [
                (self._place(stage, position, k), *self.locate(position, step * self.tile.k + k))
                for position, k in self._shares(lanes)
            ]

        widest = min(8, self.lines * self.length // self.tile.threads)
        for lanes in (each for each in (8, 4, 2) if each <= widest):
            shares = located(lanes)
            if all(_is_one_piece(offset, present, lanes) for _, offset, present in shares):
                for target, offset, present in shares:
                    ends = (self.ring, target.at_lane(0)), (self.source, offset.at_lane(0))
                    ptx.copy_async(*ends, 2 * lanes, present)
                return []
        return [(to, tl.load(self.source, at, present)) for to, at, present in located(widest)]

    def stash(self, gathered: list[tuple[tl.Index, tl.Value]]) -> None:
        for target, value in gathered:
            tl.store(self.ring, target, value)

    def fragment(self, stage: tl.Index, position: tl.Index, k: int, *, k_first: bool) -> tl.Value:
        """A 16x16 block as four 8x8, which step first along k (for B) or the other way (for A)."""
        high, low, row = tl.unravel(tl.thread_index() % 32, (2, 2, 8))
        across, deep = (high, low) if k_first else (low, high)
        across, deep = (
            (across * 8 + row, deep * 8) if self.along_k else (across * 8, deep * 8 + row)
        )
        address = self.ring, self._place(stage, position + across, deep + k)
        return ptx.load_matrices(address, transposed=not self.along_k)


@dataclass(frozen=True)
class MmaPlan(TiledPlan[MmaTile]):
    @property
    def stages(self) -> int:
        return max(1, min(self.tile.stages, self.steps + 1 if self.steps > 1 else 1))

    @property
    def residents(self) -> int:
        registers = self.tile.threads * (self.tile.warp_m * self.tile.warp_n // 32 + 64)
        by_memory = self.machine.local_bytes // (self.stages * self.tile.stage_bytes)
        return max(1, min(65536 // registers, by_memory, 512 // self.tile.threads))

    def cycles(self) -> float:
        """A step takes as long as its products, its reads of shared memory, or its copies."""
        tile, product = self.tile, self.product
        volume = tile.m * tile.n * tile.k
        shared = volume * (1 / tile.warp_m + 1 / tile.warp_n) / 64
        pieces = 8 // math.gcd(product.a.shape[1], 8)
        gathers = pieces == 8
        copies = tile.k * (tile.m * min(pieces, 6) + tile.n) / 18
        step = max(volume / 1000, shared + copies / 3, copies) + 300 * (not product.transposed)
        alone = max(1.5 * step + 100, (900 if gathers else 700 / (tile.stages - 1)))
        ending = tile.m * tile.n / 4
        elements = product.groups * product.m * product.n / self.machine.units
        return (
            self.split_cycles()
            + elements * product.epilogue_cycles
            + sum(
                waves * (self.steps * max(groups * step, alone) + groups * ending + 2500)
                for waves, groups in self.waves(self.residents)
            )
        )

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        tile, groups = self.tile, math.prod(self.grid)
        with tl.kernel(self.product.name, groups, tile.threads, residents=self.residents) as kernel:
            slot, corner = self.place_group()
            warp, lane = divmod(tl.thread_index(), 32)
            warp_row, warp_column = divmod(warp, tile.n // tile.warp_n)
            top, left = warp_row * tile.warp_m, warp_column * tile.warp_n
            sums = self._multiply(corner, top, left)

            tl.comment("Epilogue")
            pitch = tile.n + ROW_PADDING
            with tl.reusing_local_memory():
                staged = tl.local(epilogue.dtype, tile.m * pitch, "staged")
            first = (top + lane // 4) * pitch + left + lane % 4 * 2 + tl.lane(2)
            for (row, column), total in sums.items():
                for half in range(2):
                    pair = tl.shuffle([total.get()], [2 * half, 2 * half + 1])
                    tl.store(staged, first + (row + 8 * half) * pitch + column, pair)
            tl.barrier()
            sweep = Sweep(epilogue, Team(tl.thread_index(), tile.threads), tile.m, tile.n)
            sweep.run(staged, corner)
            sweep.save_totals(slot, corner)
        kernel.operations = self.product.operations
        return [kernel]

    def _streams(self, corner: Site) -> tuple[_Stream, _Stream]:
        product, tile = self.product, self.tile
        a = _Stream(
            product.a.buffer,
            lambda m, k: product.locate_a(corner.group, corner.row + m, k),
            tile=tile,
            extent=tile.m,
            along_k=not product.transposed,
            stages=self.stages,
        )
        b = _Stream(
            product.b.buffer,
            lambda n, k: product.locate_b(corner.group, corner.column + n, k),
            tile=tile,
            extent=tile.n,
            along_k=product.b_along_k,
            stages=self.stages,
        )
        return a, b

    def _multiply(
        self, corner: Site, top: tl.Index, left: tl.Index
    ) -> dict[tuple[int, int], tl.Variable]:
        tile, stages = self.tile, self.stages
        rows, columns = range(0, tile.warp_m, 16), range(0, tile.warp_n, 8)
        sums = {(row, column): tl.zeros(4, "sum") for row in rows for column in columns}
        if not self.product.k:
            return sums
        a, b = self._streams(corner)
        first, ahead = corner.split * self.steps, max(1, stages - 1)

        tl.comment("Fill the ring")
        with tl.loop("stage", ahead, unroll=0) as stage:
            for stream, gathered in [(each, each.fetch(stage, first + stage)) for each in (a, b)]:
                stream.stash(gathered)
            ptx.commit_copies()

        with tl.loop("step", self.steps) as step:
            ptx.wait_for_copies(ahead - 1)
            tl.barrier()
            for k in range(0, tile.k, 16):
                lefts = [a.fragment(step % stages, top + row, k, k_first=False) for row in rows]
                for column in columns[::2]:
                    both = b.fragment(step % stages, left + column, k, k_first=True)
                    for half in range(2):
                        right = tl.shuffle([both], [2 * half, 2 * half + 1])
                        for row, fragment in zip(rows, lefts, strict=True):
                            ptx.multiply_16x8x16(sums[row, column + 8 * half], fragment, right)
                if k == 0:
                    tl.comment("With the tensor cores busy, refill the stage of the last step")
                    with tl.when(step + ahead < self.steps):
                        for each in a, b:
                            each.stash(each.fetch((step + ahead) % stages, first + step + ahead))
                    ptx.commit_copies()
        tl.barrier()
        return sums
