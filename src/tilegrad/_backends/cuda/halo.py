"""Thin layers on the tensor cores, at the speed of memory: all three passes.

With few channels, a product over windows would spend its time fetching each pixel once for every
tap. Here a group fetches a patch of the image once, with the halo that its windows reach into, as
[pixel][channel]. Each lane gives `ldmatrix` an address of its own, so a tap is only an offset.

Channels are padded with zeros to whole runs of 8, and k counts through (r, s, run). Groups are
persistent, and fetch their next patch while they multiply this one:

    forward, input gradient    all the weights stay in shared memory, and warps share the pixels
    weight gradient            all the sums stay in registers, and warps share the taps
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.shared_tiles import Locate, SharedTile, Store, WarpSums, pitch_for
from tilegrad._backends.cuda.staging import ROW_PADDING, Sweep
from tilegrad._graph.dtypes import DType
from tilegrad._graph.ops import Shape
from tilegrad._kernels.accumulators import Running
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above, round_up
from tilegrad._kernels.matmul.epilogue import MOST_FIELDS, Epilogue, Site
from tilegrad._kernels.matmul.problem import Product, Windows
from tilegrad._kernels.reduce import Team

MOST_SUMS, STAGES = 96, 2


@dataclass(frozen=True)
class Patch:
    """The pixels under a tile of `shape` (images, rows, columns) of the windows of `a`."""

    a: Windows
    shape: Shape

    @staticmethod
    def choose(a: Windows, windows: int) -> "Patch":
        """Of the tiles with so many windows, the one that has the least fetched and multiplied."""
        sides = [n for n in range(1, windows + 1) if windows % n == 0]
        widths = [n for n in sides if n % 8 == 0 or n & (n - 1) == 0]
        shapes = [
            (windows // (p * q), p, q)
            for p in sides
            for q in widths[::-1]
            if windows % (p * q) == 0
        ]
        return min((Patch(a, x) for x in shapes), key=lambda x: x.count * (x.pixels + windows))

    @cached_property
    def extent(self) -> Shape:
        window = self.a.window
        steps = zip(self.shape[1:], window.stride, window.size, window.dilation, strict=True)
        return self.shape[0], *((n - 1) * s + (size - 1) * d + 1 for n, s, size, d in steps)

    @property
    def pixels(self) -> int:
        return math.prod(self.extent)

    @property
    def grid(self) -> Shape:
        return tuple(map(ceil_div, self.a.rows.shape, self.shape))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def channels(self) -> int:
        return round_up(self.a.shape[1], 8)

    @property
    def runs(self) -> int:
        return self.a.window.taps * self.channels // 8

    def _corner(self, tile: tl.Index) -> list[tl.Index]:
        return [x * size for x, size in zip(tl.unravel(tile, self.grid), self.shape, strict=True)]

    def window(self, tile: tl.Index, row: tl.Index) -> tuple[tl.Index, tl.Condition]:
        """The number of a tile's window among all, and whether there is such a one."""
        whole = self.a.rows.shape
        at = [x + y for x, y in zip(self._corner(tile), tl.unravel(row, self.shape), strict=True)]
        inside = tl.all_of(*(x < size for x, size in zip(at, whole, strict=True)))
        return tl.dot(at, (whole[1] * whole[2], whole[2], 1)), inside

    def locator(self, tile: tl.Index) -> Locate:
        """Pixels that no window covers are absent, since they may hold anything."""
        a, window, (image, *first) = self.a, self.a.window, self._corner(tile)

        def locate(pixel: tl.Index, channel: tl.Index) -> tuple[tl.Index, tl.Condition]:
            own, *place = tl.unravel(pixel, self.extent)
            tests = [image + own < a.shape[0], channel < a.shape[1]]
            for axis in range(2):
                place[axis] += first[axis] * window.stride[axis] - window.padding[axis]
                reach = (window.positions[axis] - 1) * window.stride[axis] - window.padding[axis]
                reach += (window.size[axis] - 1) * window.dilation[axis]
                tests.append(place[axis].within(min(a.shape[2 + axis], reach + 1)))
            return a.offset + tl.dot((image + own, channel, *place), a.strides), tl.all_of(*tests)

        return locate

    def element(self, row: tl.Index, run: tl.Integer) -> tuple[tl.Index, tl.Index]:
        """The (pixel, channel) at which one of a window's runs begins."""
        window, (_, height, width) = self.a.window, self.extent
        image, p, q = tl.unravel(row, self.shape)
        r, s, part = tl.unravel(run, (*window.size, self.channels // 8))
        h = p * window.stride[0] + r * window.dilation[0]
        w = q * window.stride[1] + s * window.dilation[1]
        return (image * height + h) * width + w, part * 8

    def unpadded(self, k: tl.Index) -> tuple[tl.Index, tl.Condition]:
        """The column of `a` that is column `k` here, and whether there is one."""
        tap, channel = divmod(k, self.channels)
        inside = tl.all_of(tap < self.a.window.taps, channel < self.a.shape[1])
        return tap * self.a.shape[1] + channel, inside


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
        registers = (
            self.slabs * self.columns // 2 + (96 if self.fuses else 56) + 32 * self.mma.turing
        )
        return min(by_memory, 65536 // (self.threads * registers))

    @property
    def groups(self) -> int:
        turns = ceil_div(self.patch.count, self.residents * self.machine.units)
        return ceil_div(self.patch.count, turns)

    @property
    @abstractmethod
    def local_bytes(self) -> int: ...

    def cycles(self) -> float:
        """Memory, the tensor cores and shared memory overlap, as far as there are warps."""
        patch, columns = self.patch, self.columns
        squares = self.windows / 16 * ceil_div(patch.runs, 2)
        multiplying = squares * max(columns / 5, 4 + 4 * ceil_div(columns, 16) / self.slabs)
        multiplying += patch.pixels * patch.channels / 32 + self.windows * columns / 16
        multiplying *= ceil_div(patch.count, self.machine.units)
        moving = self.machine.memory_cycles(self.product.nbytes)
        exposed = min(1, 3 / (self.residents * self.warps))
        return 6000 + max(multiplying, moving) + exposed * min(multiplying, moving)

    def shared(
        self, source: tl.Buffer, shape: tuple[int, int], along_k: bool, stages: int = STAGES
    ) -> SharedTile:
        return SharedTile(
            source, shape, along_k=along_k, stages=stages, threads=self.threads, mma=self.mma
        )

    @contextmanager
    def tiles(
        self, streams: Sequence[tuple[SharedTile, Callable[[tl.Index], Locate]]]
    ) -> Iterator[tuple[tl.Index, tl.Index]]:
        """Loop over the group's (tile, stage). Each stream has what locates a tile's elements."""
        count, mma = self.patch.count, self.mma

        def fetch(turn: tl.Index) -> list[Store]:
            tile = turn * self.groups + tl.group_index()
            stage, last = turn % STAGES, tl.minimum(tile, count - 1)
            stores = [x for to, at in streams for x in to.fetch(stage, at(last), tile < count)]
            mma.commit_copies()
            return stores

        for store in fetch(tl.ZERO):
            store()
        with tl.loop("turn", (count + self.groups - 1 - tl.group_index()) // self.groups) as turn:
            mma.wait_for_copies(0)
            tl.barrier()
            stores = fetch(turn + 1)
            yield tl.symbol((turn * self.groups + tl.group_index()).value(), count), turn % STAGES
            for store in stores:
                store()


class ForwardHaloPlan(HaloPlan):
    splits, fuses = 1, True

    @property
    def slots(self) -> int:
        return self.groups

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
        weights, totals = (
            2 * math.prod(x + 8 for x in self.weights),
            32 * MOST_FIELDS * self.threads,
        )
        return max(STAGES * self.patch_bytes + weights + staged, totals)

    def cycles(self) -> float:
        """The epilogue takes longer if threads idle, or if there are few to wait for its loads."""
        places = self.patch.count * self.windows * self.swept / self.machine.units
        busy = min(512, self.residents * self.threads)
        return super().cycles() + places * (8 + 4 * self.product.epilogue_reads) / busy

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        product, patch = self.product, self.patch
        with tl.kernel(product.name, self.groups, self.threads, residents=self.residents) as kernel:
            images = self.shared(product.a.buffer, (patch.pixels, patch.channels), True)
            weights = self.shared(product.b.buffer, self.weights, product.b_along_k, stages=1)
            staged = tl.local(epilogue.dtype, self.windows * (self.swept + ROW_PADDING), "staged")
            sweep = Sweep(epilogue, Team(tl.thread_index(), self.threads), self.windows, self.swept)
            for store in weights.fetch(0, self._locate_weight):
                store()
            with self.tiles([(images, patch.locator)]) as (tile, stage):
                top = tl.thread_index() // 32 * (16 * self.slabs)
                for row, column, pair in self._multiply(images, stage, weights, top).pairs():
                    tl.store(staged, (top + row) * (self.swept + ROW_PADDING) + column, pair)
                tl.barrier()
                sweep.run(
                    staged, lambda row, column: _site(product.m, *patch.window(tile, row), column)
                )
            sweep.save_totals(tl.group_index(), Site(tl.ZERO, tl.ZERO, tl.ZERO, tl.ZERO))
        kernel.operations = product.operations
        return [kernel]

    def _locate_weight(self, n: tl.Index, k: tl.Index) -> tuple[tl.Index, tl.Condition]:
        k, inside = self.patch.unpadded(k)
        return self.product.b.locate(tl.ZERO, k, n), tl.all_of(inside, n < self.product.n)

    def _multiply(
        self, images: SharedTile, stage: tl.Index, weights: SharedTile, top: tl.Index
    ) -> WarpSums:
        """Half of a warp's lanes name the rows of one run, and half those of the next."""
        patch, sums = self.patch, WarpSums(self.mma, self.slabs, self.columns)
        second, row = divmod(tl.thread_index() % 32, 16)
        for run in range(0, patch.runs, 2):
            is_alone, lefts = run + 1 == patch.runs, []
            for slab in range(self.slabs):
                places = [patch.element(top + 16 * slab + row, n) for n in (run, run + 1)]
                first, following = (images.address(stage, *x)[1] for x in places)
                step = 0 if is_alone else (following - first).constant
                words = ptx.load_matrices((images.ring, first + second * step), transposed=False)
                zero = tl.literal(0, tl.Type.U32)
                lefts.append(tl.pack([words[0], words[1], zero, zero]) if is_alone else words)
            sums.add(lefts, weights.columns(0, 0, 8 * run))
        return sums


class WeightGradientHaloPlan(HaloPlan):
    """If a few warps hold all of C, several such teams share a tile's pixels."""

    slots, fuses = 1, False

    @property
    def splits(self) -> int:
        return self.groups

    @property
    def members(self) -> int:
        return ceil_div(self.patch.runs, 2 * self.slabs)

    @property
    def teams(self) -> int:
        return self.warps // self.members

    @property
    def local_bytes(self) -> int:
        gradients = 2 * self.windows * (round_up(self.columns, 16) + 8)
        table = 64 * self.slabs * self.columns * (self.warps - self.members)
        return max(STAGES * (self.patch_bytes + gradients), table)

    def cycles(self) -> float:
        pieces = self.splits * self.product.m * self.product.n
        return super().cycles() + self.machine.launch_cycles + 0.7 * pieces / self.machine.units

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        product, patch = self.product, self.patch
        with tl.kernel(product.name, self.groups, self.threads, residents=self.residents) as kernel:
            images = self.shared(product.a.buffer, (patch.pixels, patch.channels), True)
            shape = round_up(self.columns, 16), self.windows
            gradients = self.shared(product.b.buffer, shape, False)
            team, member = divmod(tl.thread_index() // 32, self.members)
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
                self._store(sums, member * (16 * self.slabs), epilogue)
        kernel.operations = product.operations
        return [kernel]

    def _locator(self, tile: tl.Index) -> Locate:
        def locate(n: tl.Index, row: tl.Index) -> tuple[tl.Index, tl.Condition]:
            k, inside = self.patch.window(tile, row)
            return self.product.b.locate(tl.ZERO, k, n), tl.all_of(inside, n < self.product.n)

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

    def _store(self, sums: WarpSums, top: tl.Index, epilogue: Epilogue) -> None:
        elements = []
        for row, columns, pair in sums.pairs():
            corner = _site(self.product.m, *self.patch.unpadded(top + row), tl.ZERO)
            parts = [(columns.at_lane(n), pair[n]) for n in range(2)]
            for column, value in parts if self.product.n % 2 else [(columns, pair)]:
                elements.append((Site(tl.group_index(), tl.ZERO, corner.row, column), value))
        epilogue.run(elements, Running(epilogue.totals, 1))


def _site(rows: int, row: tl.Index, inside: tl.Condition, column: tl.Index) -> Site:
    """An element that is not `inside` gets a row past the last, where an epilogue drops it."""
    if inside is not True:
        row = tl.symbol(tl.where(inside, row.value(), rows), rows + 1)
    return Site(tl.ZERO, tl.ZERO, row, column)


def plans(product: Product, mma: ptx.Mma, machine: Machine) -> list[HaloPlan]:
    a, columns = product.a, round_up(product.n, 8)
    is_thin = columns <= 2 * MOST_SUMS and 0 < a.columns.size <= 1024
    if not is_thin or product.groups > 1 or not product.precision.is_mixed or not product.k:
        return []
    found: list[HaloPlan] = []
    if product.transposed:
        for windows, teams in itertools.product((128, 256), (1, 2, 4, 8)):
            patch = Patch.choose(a, windows)
            squares = ceil_div(patch.runs, 2)
            members = ceil_div(squares, min(4, 2 * MOST_SUMS // columns))
            if 4 <= (warps := teams * members) <= 12:
                slabs = ceil_div(squares, members)
                found.append(WeightGradientHaloPlan(product, patch, warps, slabs, mma, machine))
    else:
        for warps, slabs in itertools.product((4, 5, 6, 8, 9, 12), (1, 2, 4)):
            if slabs * columns <= 2 * MOST_SUMS and 96 <= 16 * slabs * warps <= 384:
                patch = Patch.choose(a, 16 * slabs * warps)
                found.append(ForwardHaloPlan(product, patch, warps, slabs, mma, machine))
    most = 160 if mma.turing or a.shape[1] % 2 else 512  # Bytes a thread may have on their way.
    return [x for x in found if x.residents and x.patch_bytes <= most * x.threads]
