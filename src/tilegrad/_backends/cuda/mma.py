"""Products on any card's tensor cores, by `mma.sync`.

A group computes one tile of C, and each warp a part of it. Slices of A and B travel through a ring
of stages in shared memory, by asynchronous copies that fill the padding with zeros. A slice keeps
the orientation that it has in global memory, and is turned on its way to the registers.

An operand whose rows are not runs of 4 aligned bytes cannot be copied that way, and on sm_75 none
can. Those wait in registers while a step multiplies, and are stored after it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.staging import ROW_PADDING, Sweep
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.matmul.epilogue import Epilogue, Site, TiledPlan, split_choices
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.reduce import Team

Locate = Callable[[tl.Index, tl.Index], tuple[tl.Index, tl.Condition]]
Share = tuple[tl.Index, tl.Index, tl.Condition]
"""A thread's piece of a slice: its place in the ring, its offset, and whether it is present."""
Store = Callable[[], None]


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

    def local_bytes(self, mma: ptx.Mma, stages: int) -> int:
        """Of the ring or, if that is more, of the finished tile."""
        size = mma.dtype.itemsize
        ring = stages * (self.m + self.n) * (size * self.k + 16)
        return max(ring, size * self.m * (self.n + ROW_PADDING))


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
"""For 16-bit floats, and asynchronous copies."""


def tiles(mma: ptx.Mma, machine: Machine) -> list[MmaTile]:
    """tf32 takes as many bytes of k. Turing has two stages, and 32 registers for the next one."""
    own = [replace(tile, k=tile.k * mma.depth // 16) for tile in TILES]
    if mma.turing:
        own = [replace(x, stages=2) for x in own if (x.m + x.n) * x.k <= 80 * x.threads]
    return [tile for tile in own if tile.local_bytes(mma, tile.stages) <= machine.local_bytes]


def plans(product: Product, mma: ptx.Mma, machine: Machine) -> list["MmaPlan"]:
    return [
        MmaPlan(product, tile, splits, machine, mma)
        for tile in tiles(mma, machine)
        if product.dtype.itemsize * tile.m * (tile.n + ROW_PADDING) <= machine.local_bytes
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
        plan: "MmaPlan",
        *,
        extent: int,
        along_k: bool,
    ) -> None:
        self.source, self.locate, self.along_k = source, locate, along_k
        self.tile, self.mma, self.vector = plan.tile, plan.mma, plan.mma.depth // 2
        self.lines, self.length = (extent, plan.tile.k) if along_k else (plan.tile.k, extent)
        self.pitch = self.length + (self.vector if along_k else ROW_PADDING)
        self.ring = tl.local(plan.mma.dtype, plan.stages * self.lines * self.pitch, "ring")

    def _place(self, stage: tl.Integer, position: tl.Index, k: tl.Index) -> tl.Index:
        line, along = (position, k) if self.along_k else (k, position)
        return (line + stage * self.lines) * self.pitch + along

    def _shares(self, lanes: int) -> Iterator[tuple[tl.Index, tl.Index]]:
        for first in range(0, self.lines * self.length, lanes * self.tile.threads):
            line, along = divmod(tl.thread_index() * lanes + tl.lane(lanes) + first, self.length)
            yield (line, along) if self.along_k else (along, line)

    def fetch(self, stage: tl.Integer, step: tl.Index, wanted: tl.Condition) -> list[Store]:
        """Start the widest copies or loads that are aligned. Loads must be stored later."""

        def located(lanes: int) -> list[Share]:
            return [
                (self._place(stage, position, k), *self.locate(position, step * self.tile.k + k))
                for position, k in self._shares(lanes)
            ]

        widest = min(self.vector, self.lines * self.length // self.tile.threads)
        for nbytes in 16, 8, 4:
            if (lanes := nbytes // self.ring.dtype.itemsize) <= widest:
                shares = located(lanes)
                if all(_is_one_piece(offset, present, lanes) for _, offset, present in shares):
                    return self._move(shares, nbytes, wanted)
        loaded = [
            (to, tl.load(self.source, at, tl.all_of(wanted, x))) for to, at, x in located(widest)
        ]
        return [functools.partial(tl.store, self.ring, *each) for each in loaded]

    def _move(self, shares: list[Share], nbytes: int, wanted: tl.Condition) -> list[Store]:
        stores: list[Store] = []
        with tl.when(self.mma.turing or wanted):
            for to, at, present in shares:
                target, source = (self.ring, to.at_lane(0)), (self.source, at.at_lane(0))
                if self.mma.turing:
                    words = ptx.load_piece(source, nbytes, tl.all_of(wanted, present))
                    stores.append(functools.partial(ptx.store_piece, target, words))
                else:
                    self.mma.copy(target, source, nbytes, present)
        return stores

    def fragment(self, stage: tl.Index, position: tl.Index, k: int, *, k_first: bool) -> tl.Value:
        """16 positions by 32 bytes, in quarters that step first along k (B) or across it (A)."""
        is_tf32 = self.ring.dtype.itemsize == 4
        if is_tf32 and not self.along_k:  # ldmatrix cannot turn these.
            across, deep = divmod(tl.thread_index() % 32, 4)
            quarters = [(a, d) if k_first else (d, a) for a in range(2) for d in range(2)]
            places = [(position + across + 8 * a, k + deep + 4 * d) for a, d in quarters]
            values = [tl.load(self.ring, self._place(stage, *each)) for each in places]
            return ptx.to_tf32(tl.pack(values).bits_as(tl.Type.U32))
        high, low, row = tl.unravel(tl.thread_index() % 32, (2, 2, 8))
        across, deep = (high * 8, low * self.vector) if k_first else (low * 8, high * self.vector)
        across, deep = (across + row, deep) if self.along_k else (across, deep + row)
        address = self.ring, self._place(stage, position + across, deep + k)
        words = ptx.load_matrices(address, transposed=not self.along_k)
        return ptx.to_tf32(words) if is_tf32 else words


@dataclass(frozen=True)
class MmaPlan(TiledPlan[MmaTile]):
    mma: ptx.Mma

    @property
    def stages(self) -> int:
        return max(1, min(self.tile.stages, self.steps + 1 if self.steps > 1 else 1))

    @property
    def residents(self) -> int:
        registers = self.tile.threads * (self.tile.warp_m * self.tile.warp_n // 32 + 64)
        by_memory = self.machine.local_bytes // self.tile.local_bytes(self.mma, self.stages)
        return max(1, min(65536 // registers, by_memory, 512 // self.tile.threads))

    def cycles(self) -> float:
        """A step takes as long as its products, its reads of shared memory, or its copies."""
        tile, product = self.tile, self.product
        depth = tile.k * 16 / self.mma.depth
        volume = tile.m * tile.n * depth
        shared = volume * (1 / tile.warp_m + 1 / tile.warp_n) / 64
        pieces = 16 // math.gcd(product.a.shape[1] * self.mma.dtype.itemsize, 16)
        gathers = pieces == 8
        copies = depth * (tile.m * min(pieces, 6) + tile.n) / 18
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
            self,
            extent=tile.m,
            along_k=not product.transposed,
        )
        b = _Stream(
            product.b.buffer,
            lambda n, k: product.locate_b(corner.group, corner.column + n, k),
            self,
            extent=tile.n,
            along_k=product.b_along_k,
        )
        return a, b

    def _multiply(
        self, corner: Site, top: tl.Index, left: tl.Index
    ) -> dict[tuple[int, int], tl.Variable]:
        tile, stages, mma = self.tile, self.stages, self.mma
        rows, columns = range(0, tile.warp_m, 16), range(0, tile.warp_n, 8)
        sums = {(row, column): tl.zeros(4, "sum") for row in rows for column in columns}
        if not self.product.k:
            return sums
        a, b = self._streams(corner)
        first, ahead = corner.split * self.steps, max(1, stages - 1)

        def fetch(step: tl.Index, wanted: tl.Condition) -> list[Store]:
            stores = [x for each in (a, b) for x in each.fetch(step % stages, first + step, wanted)]
            mma.commit_copies()
            return stores

        tl.comment("Fill the ring")
        with tl.loop("stage", ahead, unroll=0) as stage:
            for store in fetch(stage, True):
                store()

        with tl.loop("step", self.steps) as step:
            mma.wait_for_copies(ahead - 1)
            tl.barrier()
            for k in range(0, tile.k, mma.depth):
                lefts = [a.fragment(step % stages, top + row, k, k_first=False) for row in rows]
                for column in columns[::2]:
                    both = b.fragment(step % stages, left + column, k, k_first=True)
                    for half in range(2):
                        right = tl.shuffle([both], [2 * half, 2 * half + 1])
                        for row, fragment in zip(rows, lefts, strict=True):
                            mma.multiply(sums[row, column + 8 * half], fragment, right)
                if k == 0:
                    tl.comment("With the tensor cores busy, refill the stage of the last step")
                    is_wanted = step + ahead < self.steps
                    stores = fetch(step + ahead, is_wanted)
            with tl.when(is_wanted):
                for store in stores:
                    store()
        tl.barrier()
        return sums
