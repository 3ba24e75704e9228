"""Thin layers on the tensor cores, at the speed of memory: all three passes.

With few channels to a group, a product over windows would spend its time fetching each pixel once
for every tap. Here a patch of the image is fetched once, with its halo. Each lane gives `ldmatrix`
an address of its own, so a tap is only an offset.

Groups of threads are persistent. Each keeps to one group of channels, and fetches its next patch
while it multiplies this one:

    forward, input gradient    all the weights stay in shared memory, and warps share the pixels
    weight gradient            all the sums stay in registers, and warps share the taps
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.patches import Patch
from tilegrad._backends.cuda.shared_tiles import (
    Locate,
    PendingStore,
    SharedTile,
    WarpSums,
    pitch_for,
)
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.accumulators import Running
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above, round_up
from tilegrad._kernels.matmul.epilogue import MOST_FIELDS, Epilogue, Site, row_if
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.matmul.staging import ROW_PADDING, Sweep, prefetch_tile
from tilegrad._kernels.reduce import Team

MOST_SUMS, MOST_WARPS, STAGES = 96, 12, 2
UNROLLED_RUNS = 72
"""The runs of a longer window are multiplied in a loop."""


@dataclass(frozen=True)
class HaloPlan(ABC):
    """Each of the `warps` has `slabs` times 16 rows of C."""

    product: Product
    patch: Patch
    warps: int
    slabs: int
    mma: ptx.Mma
    machine: Machine

    fuses: ClassVar[bool]

    @property
    def label(self) -> str:
        return f"HaloPlan {self.windows} by {self.warps}x{self.slabs}"

    @property
    def windows(self) -> int:
        return math.prod(self.patch.shape)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def columns(self) -> int:
        return round_up(self.product.n, 8)

    @property
    def patch_bytes(self) -> int:
        return 2 * self.patch.pixels * pitch_for(self.patch.channels, self.mma)

    @property
    def residents(self) -> int:
        by_memory = (self.machine.local_bytes + 1024) // (self.local_bytes + 1280)
        sums = self.slabs * self.columns // 2
        registers = (max(128, sums + 96) if self.fuses else sums + 56) + 32 * self.mma.turing
        return min(by_memory, 65536 // (self.threads * registers))

    @property
    def bands(self) -> int:
        """Into how many the rows of C are cut, if one group's warps cannot hold them all."""
        return 1

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """(the groups of threads that share the tiles, groups of channels, bands)"""
        room = max(1, self.residents * self.machine.units // (self.product.groups * self.bands))
        turns = ceil_div(self.patch.count, room)
        return ceil_div(self.patch.count, turns), self.product.groups, self.bands

    @property
    @abstractmethod
    def local_bytes(self) -> int: ...

    def cycles(self) -> float:
        """Memory, the tensor cores and shared memory overlap, as far as there are warps."""
        patch, columns = self.patch, self.columns
        squares = self.windows / 16 * ceil_div(patch.runs, 2 * self.bands)
        multiplying = squares * max(columns / 5, 4 + 4 * ceil_div(columns, 16) / self.slabs)
        multiplying += (
            patch.pixels * patch.channels / (4 * math.gcd(patch.a.shape[1], 8))
            + self.windows * columns / 16
        )
        multiplying *= ceil_div(patch.count, self.grid[0])
        multiplying *= ceil_div(math.prod(self.grid), self.machine.units)
        moving = self.machine.memory_cycles(self.product.nbytes)
        exposed = min(1, 3 / (self.residents * self.warps))
        return 6000 + max(multiplying, moving) + exposed * min(multiplying, moving)

    def corner(self) -> Site:
        """The running group's place in the grid, with its slot as `split` and its band as `row`."""
        slot, group, band = tl.unravel(tl.group_index(), self.grid)
        return Site(slot, group, band, tl.ZERO)

    def site(self, corner: Site, row: tl.Index, inside: tl.Condition, column: tl.Index) -> Site:
        return Site(corner.split, corner.group, row_if(self.product, row, inside), column)

    def shared(
        self, source: tl.Buffer, shape: tuple[int, int], along_k: bool, stages: int = STAGES
    ) -> SharedTile:
        return SharedTile(
            source, shape, along_k=along_k, stages=stages, threads=self.threads, mma=self.mma
        )

    @contextmanager
    def kernel(self) -> Iterator[tl.Kernel]:
        name, groups = self.product.name, math.prod(self.grid)
        with tl.kernel(name, groups, self.threads, residents=self.residents) as kernel:
            kernel.operations = self.product.operations
            yield kernel

    @contextmanager
    def tiles(
        self, streams: Sequence[tuple[SharedTile, Callable[[tl.Index, tl.Index], Locate]]]
    ) -> Iterator[tuple[tl.Index, tl.Index]]:
        """Loop over the group's (tile, stage). Each stream has a locator by (group, tile)."""
        count, mma, sharers = self.patch.count, self.mma, self.grid[0]
        slot, group, _ = tl.unravel(tl.group_index(), self.grid)

        def fetch(turn: tl.Index) -> list[PendingStore]:
            tile = turn * sharers + slot
            stage, last = turn % STAGES, tl.minimum(tile, count - 1)
            stores = [
                x for to, at in streams for x in to.fetch(stage, at(group, last), tile < count)
            ]
            mma.commit_copies()
            return stores

        for store in fetch(tl.ZERO):
            store()
        with tl.loop("turn", (count + sharers - 1 - slot) // sharers) as turn:
            mma.wait_for_copies(0)
            tl.barrier()
            stores = fetch(turn + 1)
            yield tl.symbol((turn * sharers + slot).value(), count), turn % STAGES
            for store in stores:
                store()


class ForwardHaloPlan(HaloPlan):
    splits, fuses = 1, True

    @property
    def slots(self) -> int:
        return self.grid[0]

    @property
    def weights(self) -> tuple[int, int]:
        return round_up(self.columns, 16), 8 * round_up(self.patch.runs, 2)

    @property
    def swept(self) -> int:
        """The columns that the epilogue sweeps, which its threads must share evenly."""
        odd = self.warps // math.gcd(self.warps, 16)
        return 8 * odd * power_of_two_above(ceil_div(self.columns, 8 * odd))

    @property
    def local_bytes(self) -> int:
        staged = self.product.dtype.itemsize * self.windows * (self.swept + ROW_PADDING)
        weights = 2 * math.prod(each + 8 for each in self.weights)
        totals = 32 * MOST_FIELDS * self.threads
        return max(STAGES * self.patch_bytes + weights + staged, totals)

    def cycles(self) -> float:
        """The epilogue takes longer if threads idle, or if there are few to wait for its loads."""
        places = (
            self.product.groups * self.patch.count * self.windows * self.swept / self.machine.units
        )
        busy = min(512, self.residents * self.threads)
        return super().cycles() + places * (8 + 4 * self.product.epilogue_reads) / busy

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        product, patch = self.product, self.patch
        with self.kernel() as kernel:
            corner = self.corner()
            images = self.shared(product.a.buffer, (patch.pixels, patch.channels), True)
            weights = self.shared(product.b.buffer, self.weights, product.b_along_k, stages=1)
            staged = tl.local(epilogue.dtype, self.windows * (self.swept + ROW_PADDING), "staged")
            team = Team(tl.thread_index(), self.threads)
            sweep = Sweep(epilogue, team, self.windows, self.swept)
            for store in weights.fetch(0, functools.partial(self._locate_weight, corner.group)):
                store()
            with self.tiles([(images, patch.locator)]) as (tile, stage):

                def site(row: tl.Index, column: tl.Index) -> Site:
                    return self.site(corner, *patch.window(tile, row), column)

                prefetch_tile(epilogue, team, self.windows, self.swept, site)
                top = tl.thread_index() // 32 * (16 * self.slabs)
                for row, column, pair in self._multiply(images, stage, weights, top).pairs():
                    tl.store(staged, (top + row) * (self.swept + ROW_PADDING) + column, pair)
                tl.barrier()
                sweep.run(staged, site)
            sweep.save_totals(corner.split, corner)
        return [kernel]

    def _locate_weight(
        self, group: tl.Index, n: tl.Index, k: tl.Index
    ) -> tuple[tl.Index, tl.Condition]:
        k, inside = self.patch.unpadded(k)
        return self.product.b.locate(group, k, n), tl.all_of(inside, n < self.product.n)

    def _multiply(
        self, images: SharedTile, stage: tl.Index, weights: SharedTile, top: tl.Index
    ) -> WarpSums:
        """Half of a warp's lanes name the rows of one run, and half those of the next."""
        patch, sums = self.patch, WarpSums(self.mma, self.slabs, self.columns)
        second, row = divmod(tl.thread_index() % 32, 16)

        def place(slab: int, run: tl.Integer) -> tl.Index:
            return images.address(stage, *patch.element(top + 16 * slab + row, run))[1]

        def fragments(run: tl.Integer, skip: tl.Integer = 0) -> list[tl.Value]:
            addresses = ((images.ring, place(slab, run) + skip) for slab in range(self.slabs))
            return [ptx.load_matrices(each, transposed=False) for each in addresses]

        if patch.runs > UNROLLED_RUNS:
            with tl.loop("pair", patch.runs // 2, unroll=4) as pair:
                sums.add(fragments(2 * pair + second), weights.columns(0, 0, 16 * pair))
        else:
            for run in range(0, patch.runs - 1, 2):
                step = (place(0, run + 1) - place(0, run)).constant
                sums.add(fragments(run, second * step), weights.columns(0, 0, 8 * run))
        if patch.runs % 2:
            zero, last = tl.literal(0, tl.Type.U32), patch.runs - 1
            halves = [tl.pack([each[0], each[1], zero, zero]) for each in fragments(last)]
            sums.add(halves, weights.columns(0, 0, 8 * last))
        return sums


class WeightGradientHaloPlan(HaloPlan):
    """If a few warps hold all of C, several such teams share a tile's pixels."""

    slots, fuses = 1, False

    @property
    def splits(self) -> int:
        return self.grid[0]

    @property
    def bands(self) -> int:
        return ceil_div(self.patch.runs, 2 * self.slabs * MOST_WARPS)

    @property
    def members(self) -> int:
        return ceil_div(self.patch.runs, 2 * self.slabs * self.bands)

    @property
    def teams(self) -> int:
        return self.warps // self.members

    @property
    def local_bytes(self) -> int:
        gradients = 2 * self.windows * (round_up(self.columns, 16) + 8)
        table = 64 * self.slabs * self.columns * (self.warps - self.members)
        return max(STAGES * (self.patch_bytes + gradients), table)

    def cycles(self) -> float:
        pieces = self.splits * self.product.groups * self.product.m * self.product.n
        return super().cycles() + self.machine.launch_cycles + 0.7 * pieces / self.machine.units

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        product, patch = self.product, self.patch
        with self.kernel() as kernel:
            corner = self.corner()
            images = self.shared(product.a.buffer, (patch.pixels, patch.channels), True)
            shape = round_up(self.columns, 16), self.windows
            gradients = self.shared(product.b.buffer, shape, False)
            team, member = divmod(tl.thread_index() // 32, self.members)
            member += corner.row * self.members
            sums = WarpSums(self.mma, self.slabs, self.columns)
            half, second, row = tl.unravel(tl.thread_index() % 32, (2, 2, 8))
            runs = [(member * self.slabs + n) * 2 + second for n in range(self.slabs)]
            runs = [tl.minimum(run, patch.runs - 1) for run in runs]
            share = self.windows // self.teams
            with self.tiles([(images, patch.locator), (gradients, self._locator)]) as (_, stage):
                for k in (team * share + n for n in range(0, share, 16)):
                    places = (patch.element(k + half * 8 + row, run) for run in runs)
                    lefts = [
                        ptx.load_matrices(images.address(stage, *x), transposed=True)
                        for x in places
                    ]
                    sums.add(lefts, gradients.columns(stage, 0, k))
            self._gather(sums, team)
            with tl.when(team.equals(0)):
                self._store(sums, corner, member * (16 * self.slabs), epilogue)
        return [kernel]

    def _locator(self, group: tl.Index, tile: tl.Index) -> Locate:
        def locate(n: tl.Index, row: tl.Index) -> tuple[tl.Index, tl.Condition]:
            k, inside = self.patch.window(tile, row)
            return self.product.b.locate(group, k, n), tl.all_of(inside, n < self.product.n)

        return locate

    def _gather(self, sums: WarpSums, team: tl.Index) -> None:
        """Add the other teams' sums to those of the first."""
        if self.teams == 1:
            return
        size, others = 32 * self.members, self.threads - 32 * self.members
        with tl.reusing_local_memory():
            table = tl.local(DType.float32, 4 * others * len(sums.sums), "sums")
        own = [(n * others + tl.thread_index()) * 4 + tl.lane(4) for n in range(len(sums.sums))]
        tl.barrier()
        with tl.when(team >= 1):
            for place, total in zip(own, sums.sums.values(), strict=True):
                tl.store(table, place - 4 * size, total.get())
        tl.barrier()
        with tl.when(team < 1), tl.loop("team", self.teams - 1) as other:
            for place, total in zip(own, sums.sums.values(), strict=True):
                total.set(total.get() + tl.load(table, place + other * (4 * size)))

    def _store(self, sums: WarpSums, corner: Site, top: tl.Index, epilogue: Epilogue) -> None:
        elements = []
        for row, columns, pair in sums.pairs():
            first = self.site(corner, *self.patch.unpadded(top + row), tl.ZERO)
            parts = [(columns.at_lane(n), pair[n]) for n in range(2)]
            for column, value in parts if self.product.n % 2 else [(columns, pair)]:
                elements.append((first.moved(0, column), value))
        epilogue.run(elements, Running(epilogue.totals, 1))


def plans(product: Product, mma: ptx.Mma, machine: Machine) -> list[HaloPlan]:
    a, columns = product.a, round_up(product.n, 8)
    is_thin = columns <= 2 * MOST_SUMS and a.shape[1] <= 2 * MOST_SUMS and product.k
    if not is_thin or (product.batch and product.groups > 1) or not product.precision.is_mixed:
        return []
    found: list[HaloPlan] = []
    if product.transposed:
        for windows, teams in itertools.product((128, 256), (1, 2, 4, 8)):
            patch = Patch.choose(a, windows)
            squares = ceil_div(patch.runs, 2)
            slabs = ceil_div(squares, ceil_div(squares, min(4, 2 * MOST_SUMS // columns)))
            plan = WeightGradientHaloPlan(product, patch, 0, slabs, mma, machine)
            if 4 <= (warps := teams * plan.members) <= MOST_WARPS:
                found.append(replace(plan, warps=warps))
    else:
        for warps, slabs in itertools.product((4, 5, 6, 8, 9, 12), (1, 2, 4)):
            if slabs * columns <= 2 * MOST_SUMS and 96 <= 16 * slabs * warps <= 384:
                patch = Patch.choose(a, 16 * slabs * warps)
                found.append(ForwardHaloPlan(product, patch, warps, slabs, mma, machine))
    most = 160 if mma.turing or a.shape[1] % 2 else 512  # Bytes a thread may have on their way.
    return [x for x in found if x.residents and x.patch_bytes <= most * x.threads]
