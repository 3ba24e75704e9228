"""Products on any card's tensor cores, by `mma.sync`.

A group computes one tile of C, and each warp a part of it. Slices of A and B travel through a ring
of stages in shared memory.
"""

import math
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.shared_tiles import PendingStore, SharedTile, WarpSums
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._kernels.matmul.epilogue import Epilogue, Site, TiledPlan, split_choices
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.matmul.staging import ROW_PADDING, Sweep, prefetch_tile
from tilegrad._kernels.reduce import Team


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
        padding = 16 if mma.dtype.itemsize == 4 else 0
        ring = stages * (self.m + self.n) * (mma.dtype.itemsize * self.k + padding)
        return max(ring, mma.dtype.itemsize * self.m * (self.n + ROW_PADDING))


TILES = (
    MmaTile(256, 128, 64, 64, 64, 3),
    MmaTile(128, 128, 64, 64, 64, 3),
    MmaTile(128, 128, 32, 64, 64, 4),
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
        for splits in split_choices(product, 2 * tile.k, 4 * machine.units)
        if (splits == 1 and product.dtype is mma.dtype)
        or 4 * tile.m * (tile.n + ROW_PADDING) <= machine.local_bytes
    ]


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
        """A step takes as long as its products, its reads of shared memory, or its copies.

        The groups on a unit hide each other's epilogues, except for one in each wave. A weight
        gradient has few waves, and its epilogue counts by its bytes alone.
        """
        tile, product = self.tile, self.product
        depth = tile.k * 16 / self.mma.depth
        volume = tile.m * tile.n * depth
        shared = volume * (1 / tile.warp_m + 1 / tile.warp_n) / 64
        pieces = 16 // math.gcd(product.a.shape[1] * self.mma.dtype.itemsize, 16)
        gathers = pieces == 8
        copies = depth * (tile.m * min(pieces, 6) + tile.n) / 18
        step = max(volume / 1000, shared + copies / 3, copies) + 300 * (not product.transposed)
        stalls = 1.5 if tile.threads <= 128 else 1.05  # Few warps cannot hide each other's waits.
        alone = max(stalls * step + 100, (900 if gathers else 700 / (tile.stages - 1)))
        ending = tile.m * tile.n / 4
        epilogue = product.epilogue_cycles
        exposed = 2500 + (0 if product.transposed else tile.m * tile.n * epilogue)
        elements = product.groups * product.m * product.n / self.machine.units
        cycles = self.split_cycles() + elements * (epilogue if product.transposed else epilogue / 2)
        for waves, groups in self.waves(self.residents):
            cycles += waves * (self.steps * max(groups * step, alone) + groups * ending + exposed)
        return math.hypot(cycles, self.machine.memory_cycles(product.nbytes))

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        tile, groups = self.tile, math.prod(self.grid)
        with tl.kernel(self.product.name, groups, tile.threads, residents=self.residents) as kernel:
            slot, corner = self.place_group()
            warp_row, warp_column = divmod(tl.thread_index() // 32, tile.n // tile.warp_n)
            top, left = warp_row * tile.warp_m, warp_column * tile.warp_n
            sums = WarpSums(self.mma, tile.warp_m // 16, tile.warp_n)
            if self.product.k:
                self._multiply(sums, corner, top, left, epilogue)

            tl.comment("Epilogue")
            pitch = tile.n + ROW_PADDING
            with tl.reusing_local_memory():
                staged = tl.local(epilogue.dtype, tile.m * pitch, "staged")
            for row, column, pair in sums.pairs():
                tl.store(staged, (top + row) * pitch + left + column, pair)
            tl.barrier()
            sweep = Sweep(epilogue, Team(tl.thread_index(), tile.threads), tile.m, tile.n)
            sweep.run(staged, corner.moved)
            sweep.save_totals(slot, corner)
        kernel.operations = self.product.operations
        return [kernel]

    def _ring(self, source: tl.Buffer, extent: int, *, along_k: bool) -> SharedTile:
        """tf32 that lies across k is read word by word, which padding serves better."""
        return SharedTile(
            source,
            (extent, self.tile.k),
            along_k=along_k,
            stages=self.stages,
            threads=self.tile.threads,
            mma=self.mma,
            swizzled=along_k or self.product.precision.is_mixed,
        )

    @property
    def _step_digits(self) -> tuple[int, ...]:
        """A shape to count the steps of all splits in, so that finding a tap takes no division."""
        a, depth = self.product.a, self.tile.k
        _, middle, inner = (a.rows if self.product.transposed else a.columns).shape
        digits = (middle, inner // depth) if inner % depth == 0 else ()
        return ceil_div(self.steps * self.splits, math.prod(digits)), *digits

    def _multiply(
        self, sums: WarpSums, corner: Site, top: tl.Index, left: tl.Index, epilogue: Epilogue
    ) -> None:
        product, tile, stages, mma = self.product, self.tile, self.stages, self.mma
        a = self._ring(product.a.buffer, tile.m, along_k=not product.transposed)
        b = self._ring(product.b.buffer, tile.n, along_k=product.b_along_k)
        rows, columns = range(0, tile.warp_m, 16), range(0, tile.warp_n, 16)
        ahead = max(1, stages - 1)
        fetching = tl.Counter(self._step_digits, corner.split * self.steps)
        filling, reading = tl.Counter([stages]), tl.Counter([stages])

        def fetch(wanted: tl.Condition) -> list[PendingStore]:
            stage, group, first = filling.take(), corner.group, fetching.take() * tile.k
            stores = a.fetch(
                stage, lambda m, k: product.locate_a(group, corner.row + m, first + k), wanted
            )
            stores += b.fetch(
                stage, lambda n, k: product.locate_b(group, corner.column + n, first + k), wanted
            )
            mma.commit_copies()
            return stores

        def fragments(k: int) -> list[tl.Value]:
            stage = reading.get()
            lefts = [a.fragment(stage, top + row, k, k_first=False) for row in rows]
            return lefts + [b.fragment(stage, left + column, k, k_first=True) for column in columns]

        def arrived(stores: list[PendingStore]) -> list[tl.Value]:
            """A stage's first fragments, once all threads have filled it."""
            for store in stores:
                store()
            mma.wait_for_copies(ahead - 1)
            tl.barrier()
            return fragments(0)

        def prefetch() -> None:
            team = Team(tl.thread_index(), tile.threads)
            prefetch_tile(epilogue, team, tile.m, tile.n, corner.moved)

        tl.comment("Fill the ring")
        with tl.loop("stage", ahead, unroll=0):
            for store in fetch(True):
                store()
        if self.residents == 1:  # No other group will keep memory busy during the epilogue.
            prefetch()
        first = [tl.Variable(each, "fragment") for each in arrived([])]

        with tl.loop("step", self.steps) as step:
            now = [each.get() for each in first]
            tl.comment("Refill the stage of the last step")
            stores = fetch(step + ahead < self.steps)
            for k in range(mma.depth, tile.k + 1, mma.depth):
                tl.comment("The next fragments load while these are multiplied")
                if k < tile.k:
                    coming = fragments(k)
                else:
                    reading.advance()
                    coming = arrived(stores)
                rights = dict(zip(columns, now[len(rows) :], strict=True))
                sums.add(now[: len(rows)], rights.__getitem__)
                now = coming
            for variable, value in zip(first, now, strict=True):
                variable.set(value)
        if self.residents > 1:
            prefetch()
        tl.barrier()
