"""Products on Hopper: the copy engine feeds `wgmma`, and the epilogue runs alongside.

There is one persistent group on each multiprocessor. It keeps to one band of columns and walks
down the rows, so that column totals stay in registers until the end. Its warpgroups have roles:

    producer       one thread has the copy engine fill a ring of stages, each 128 bytes of k deep
    2 consumers    each multiplies half the tile's rows, then leaves them in shared memory
    finishers      run the epilogue from there, while the consumers multiply the next tile

The pieces of a split sum have no epilogue to hide, so the consumers store those themselves.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.operands import Operand, TapRow, boxes_along_k, operand_a, operand_b
from tilegrad._backends.cuda.tensor_maps import BOX_BYTES, box_width
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.accumulators import Running
from tilegrad._kernels.machine import Machine, ceil_div, round_up
from tilegrad._kernels.matmul.epilogue import Epilogue, Site, row_if, split_choices
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.matmul.staging import ROW_PADDING, Sweep, prefetch_tile
from tilegrad._kernels.reduce import Team

WARPGROUP, CONSUMERS = 128, 2
TILES = (128, 256), (256, 128), (128, 128), (256, 64), (128, 64)
STAGED_BYTES = 64 << 10
REGISTERS = {0: (232, 0), 1: (168, 152), 2: (96, 128)}
"""By the number of finishers, the registers of a consumer's thread and of a finisher's."""

Sums = dict[tuple[int, int], tl.Variable]
"""A consumer's accumulators, by the row and column at which each block of 64 rows begins."""


def plans(product: Product, machine: Machine) -> list["WgmmaPlan"]:
    """There are none if the copy engine cannot fetch the operands."""
    if (product.groups > 1 and not product.batch) or product.n % 8 or not product.k:
        return []
    if not product.precision.is_mixed and (product.transposed or not product.b_along_k):
        return []
    operands = [(operand_a(product, m), operand_b(product, n)) for m, n in TILES]
    boxes = boxes_along_k(product)
    choices = split_choices(product, 4 * boxes.width, machine.units)
    choices = [n for n in choices if (n - 1) * ceil_div(boxes.count, n) < boxes.count]
    found = [WgmmaPlan(product, a, b, n, machine) for a, b in operands if a and b for n in choices]
    if row := TapRow.of(product):
        whole = ((x, row.operand(x.a.extent)) for x in found if x.fuses)
        by_rows = (replace(plan, a=a, tap_row=row) for plan, a in whole if a)
        # Their stages are large, and a ring of two loses more than the shared box gains.
        found += [plan for plan in by_rows if plan.stages(finishes=True) >= 3]
    return found


@dataclass(frozen=True)
class WgmmaPlan:
    product: Product
    a: Operand
    b: Operand
    splits: int
    machine: Machine
    tap_row: TapRow | None = None

    @property
    def label(self) -> str:
        by_rows = " by rows of taps" if self.tap_row else ""
        return f"WgmmaPlan {self.a.extent}x{self.b.extent} in {self.splits}{by_rows}"

    @property
    def taps(self) -> int:
        """Those of a step, each of which has its own box of B."""
        return self.tap_row.taps if self.tap_row else 1

    @property
    def rows(self) -> int:
        """From one tile to the next."""
        return self.a.extent - (self.tap_row.halo if self.tap_row else 0)

    @property
    def columns(self) -> int:
        """Those of a tile that are multiplied."""
        return min(self.b.extent, round_up(self.product.n, 16))

    @property
    def stage_bytes(self) -> int:
        return (self.a.extent + self.taps * self.b.extent) * BOX_BYTES

    def stages(self, *, finishes: bool) -> int:
        staged = self.a.extent * (self.b.extent + ROW_PADDING) if finishes else 0
        room = self.machine.local_bytes - 256 - self.product.dtype.itemsize * staged
        return min(8, room // self.stage_bytes)

    @property
    def fuses(self) -> bool:
        return (
            self.splits == 1
            and self.a.extent * self.b.extent * self.product.dtype.itemsize <= STAGED_BYTES
        )

    @property
    def row_tiles(self) -> int:
        """Of all the matrices in a batch."""
        return self.product.groups * ceil_div(self.a.across.count * self.a.across.width, self.rows)

    @property
    def bands(self) -> int:
        return ceil_div(self.product.n, self.b.extent)

    @property
    def slots(self) -> int:
        """The groups that share a band of columns."""
        most = max(1, self.machine.units // (self.bands * self.splits))
        return ceil_div(self.row_tiles, ceil_div(self.row_tiles, most))

    @property
    def depth(self) -> int:
        return box_width(self.product.a.buffer)

    @property
    def steps(self) -> int:
        return ceil_div(boxes_along_k(self.product).count, self.splits * self.taps)

    @property
    def finishers(self) -> int:
        """Beside the sums of a large tile, there are registers for only one."""
        return 2 if self.a.extent * self.b.extent <= 128 * 128 else 1

    def cycles(self) -> float:
        return math.hypot(self._cycles_from_l2(), self.machine.memory_cycles(self.product.nbytes))

    @property
    def _part_filled(self) -> float:
        """The share of steps with a box that overhangs its rows, which takes twice as long."""
        across = self.a.across if self.product.transposed else boxes_along_k(self.product)
        is_narrow = self.product.n < self.depth and not self.b.along_k
        return max(is_narrow, (across.run != across.padded_run) * across.width / across.padded_run)

    def _cycles_from_l2(self) -> float:
        """A step takes as long as its products, or as its bytes take to come.

        The epilogue takes as long as its bytes, and a lone finisher also waits for each load.
        Prefetching hides half of those bytes, except in a weight gradient's few tiles.
        """
        m, n, product = self.a.extent, self.b.extent, self.product
        step = max(self.taps * m * max(self.columns, 74) / 32, self.stage_bytes / 60)
        step *= 1 + self._part_filled / self.taps + (0.05 if self.tap_row else 0)
        groups = self.splits * self.slots * self.bands
        tiles = ceil_div(self.row_tiles, self.slots) * ceil_div(groups, self.machine.units)
        multiplying = self.steps * step + 300 + m * n / 60
        if self.fuses:
            hidden = 0 if product.transposed else 0.5
            finishing = m * n * (0.2 + (1 - hidden) * product.epilogue_cycles)
            if product.epilogue_reads:
                finishing += 1200 if self.finishers == 2 else 0.4 * m * n
            return (
                3000
                + m * n / 8
                + finishing
                + (tiles - 1) * max(multiplying, finishing)
                + multiplying
            )
        elements = product.groups * product.m * product.n / self.machine.units
        adding = self.machine.launch_cycles + elements * (
            0.5 * self.splits + product.epilogue_cycles
        )
        return 3000 + m * n / 8 + tiles * max(multiplying, m * n / 5) + adding

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        finishers = self.finishers if self.fuses and epilogue.dtype is self.product.dtype else 0
        for_consumer, for_finisher = REGISTERS[finishers]
        groups, threads = self.splits * self.slots * self.bands, WARPGROUP * (3 + finishers)
        with tl.kernel(self.product.name, groups, threads, residents=1) as kernel:
            group = _Group(self, epilogue, finishers)
            role = ptx.uniform(tl.thread_index() // WARPGROUP)
            with tl.when(role < CONSUMERS):
                ptx.set_registers(for_consumer, grow=True)
                group.consume(role)
            with tl.otherwise():
                with tl.when(role < CONSUMERS + 1):
                    ptx.set_registers(24, grow=False)
                    with tl.when((tl.thread_index() % WARPGROUP).equals(0)):
                        group.produce()
                if finishers:
                    with tl.otherwise():
                        ptx.set_registers(for_finisher, grow=True)
                        group.finish()
        kernel.operations = self.product.operations
        return [kernel]


class _Group:
    """The shared memory of one group, and the code of each of its roles."""

    def __init__(self, plan: WgmmaPlan, epilogue: Epilogue, finishers: int) -> None:
        self.plan, self.epilogue, self.finishes = plan, epilogue, finishers > 0
        self.m, self.n = plan.a.extent, plan.b.extent
        self.split, self.slot, band = tl.unravel(
            tl.group_index(), (plan.splits, plan.slots, plan.bands)
        )
        self.left, self.boxes = band * self.n, boxes_along_k(plan.product)
        self.steps = tl.minimum(self.boxes.count // plan.taps - self.split * plan.steps, plan.steps)

        staged_size = self.m * (self.n + ROW_PADDING) * self.finishes
        self.stages, dtype = plan.stages(finishes=self.finishes), plan.product.precision.operands
        self.stage_size = plan.stage_bytes // dtype.itemsize
        self.ring = tl.local(dtype, self.stages * self.stage_size, "ring", align=1024)
        self.staged = tl.local(epilogue.dtype, staged_size, "staged")
        self.full = ptx.Barriers(self.stages, 1, "full")
        self.empty = ptx.Barriers(self.stages, 4 * CONSUMERS, "empty")
        self.ready = ptx.Barriers(1, CONSUMERS * WARPGROUP, "ready")
        self.drained = ptx.Barriers(1, plan.finishers * WARPGROUP, "drained")
        ptx.publish_barriers()

    @contextmanager
    def _tiles(self) -> Iterator[tuple[tl.Index, Site]]:
        """Loop over the group's tiles, giving each one's number and corner."""
        slots = self.plan.slots
        with tl.loop("tile", (self.plan.row_tiles + slots - 1 - self.slot) // slots) as number:
            # The bound says, where it is so, that no row needs a check.
            tile = tl.symbol((number * slots + self.slot).value(), self.plan.row_tiles)
            group, row = divmod(tile, self.plan.row_tiles // self.plan.product.groups)
            yield number, Site(self.split, group, row * self.plan.rows, self.left)

    def produce(self) -> None:
        tl.comment("Producer")
        plan, cursor, channels = self.plan, tl.Counter([2 * self.stages]), self.boxes.run
        with self._tiles() as (_, corner), tl.loop("step", self.steps) as step:
            parity, stage = divmod(cursor.take(), self.stages)
            self.empty.wait(stage, 1 - parity)
            self.full.arrive_expecting(stage, plan.stage_bytes)
            k, start = self.boxes.start(self.split * plan.steps + step), stage * self.stage_size
            done = self.full.buffer, stage
            plan.a.fetch((self.ring, start), corner.group, corner.row, k, done)
            for tap in range(plan.taps):  # With a `TapRow`, k has counted one tap to a row.
                own = k + (k // channels * (plan.taps - 1) + tap) * channels
                target = self.ring, start + (self.m + tap * self.n) * plan.depth
                plan.b.fetch(target, corner.group, corner.column, own, done)

    def consume(self, role: tl.Index) -> None:
        tl.comment("Consumer")
        share, cursor = self.m // CONSUMERS, tl.Counter([2 * self.stages])
        # Among 512 threads, ptxas takes no instruction with more than 128 columns.
        columns, most = self.plan.columns, 128 if self.finishes else self.n
        blocks = itertools.product(range(0, share, 64), range(0, columns, most))
        sums = {(top, left): ptx.unset_sums(min(most, columns - left) // 2) for top, left in blocks}
        last_stage = tl.Variable(tl.ZERO.value(), "last_stage")

        def release(wanted: tl.Condition) -> None:
            with tl.when(tl.all_of(wanted, (tl.thread_index() % 32).equals(0))):
                self.empty.arrive(tl.symbol(last_stage.get(), self.stages))

        with self._tiles() as (number, corner):
            with tl.loop("step", self.steps) as step:
                parity, stage = divmod(cursor.take(), self.stages)
                self.full.wait(stage, parity)
                self._multiply(sums, stage, role * share, add=step >= 1)
                ptx.wait_for_products(1)  # So the step before has finished with its stage.
                release(step >= 1)
                last_stage.set(stage.value())
            ptx.wait_for_products(0, list(sums.values()))
            release(True)
            warp_top = role * share + tl.thread_index() % WARPGROUP // 32 * 16
            if self.finishes:
                self.drained.wait(0, 1 - number % 2)
                self._stage(sums, warp_top)
                self.ready.arrive()
            else:
                self._store(sums, corner, warp_top)

    def _multiply(
        self, sums: Sums, stage: tl.Index, first_row: tl.Index, *, add: tl.Condition
    ) -> None:
        a, b, start = self.plan.a, self.plan.b, stage * self.stage_size
        depth, dtype = self.plan.depth, self.ring.dtype
        shift = self.plan.tap_row.shift if self.plan.tap_row else 0
        rows = ptx.matrix_descriptor((self.ring, start + first_row * depth), along_k=a.along_k)
        columns = ptx.matrix_descriptor((self.ring, start + self.m * depth), along_k=b.along_k)
        ptx.begin_products()
        for tap, k in itertools.product(range(self.plan.taps), range(0, BOX_BYTES, 32)):
            a_step, b_step = (k if each.along_k else k * depth for each in (a, b))
            # The swizzle follows from the address, so a descriptor may begin at any row of a box.
            a_step, b_step = a_step + tap * shift * BOX_BYTES, b_step + tap * self.n * BOX_BYTES
            for (top, left), total in sums.items():
                ptx.wgmma(
                    dtype,
                    total,
                    rows + (top * BOX_BYTES + a_step) // 16,
                    columns + (left * BOX_BYTES + b_step) // 16,
                    add=True if tap or k else add,
                    along_k=(a.along_k, b.along_k),
                )
        ptx.commit_products()

    def _stage(self, sums: Sums, warp_top: tl.Index) -> None:
        pitch = self.n + ROW_PADDING
        if self.staged.dtype is DType.float32:
            for row, column, pair in _pairs(sums, warp_top):
                tl.store(self.staged, row * pitch + column, pair)
            return
        half, row = divmod(tl.thread_index() % 32, 16)
        for (top, left), total in sums.items():
            first, values = (warp_top + top + row) * pitch + left + half * 8, total.get()
            for start in range(0, values.lanes, 8):
                block = tl.shuffle([values], range(start, start + 8))
                ptx.store_matrices((self.staged, first + 2 * start), block)

    def _store(self, sums: Sums, corner: Site, warp_top: tl.Index) -> None:
        elements = [(self._site(corner, m, n), pair) for m, n, pair in _pairs(sums, warp_top)]
        self.epilogue.run(elements, Running(self.epilogue.totals, 2))

    def _site(self, corner: Site, row: tl.Index, column: tl.Index) -> Site:
        site, plan = corner.moved(row, column), self.plan
        if plan.tap_row:
            own, is_real = plan.tap_row.window(site.row)
            return replace(site, row=row_if(plan.product, own, tl.all_of(is_real, row < plan.rows)))
        return replace(site, row=plan.a.across.unpadded(site.row))

    def finish(self) -> None:
        tl.comment("Finisher")
        size = self.plan.finishers * WARPGROUP
        team = Team(tl.thread_index() % size, size, lambda: ptx.named_barrier(1, size))
        sweep = Sweep(self.epilogue, team, self.m, self.n)
        with self._tiles() as (number, corner):
            site = functools.partial(self._site, corner)
            prefetch_tile(self.epilogue, team, self.m, self.n, site)
            self.ready.wait(0, number % 2)
            sweep.run(self.staged, site)
            self.drained.arrive()
        sweep.save_totals(self.slot, Site(self.split, tl.ZERO, tl.ZERO, self.left))


def _pairs(sums: Sums, warp_top: tl.Index) -> Iterator[tuple[tl.Index, tl.Index, tl.Value]]:
    """(row, columns, sums) for each pair of neighbours that this thread holds."""
    row, pair = divmod(tl.thread_index() % 32, 4)
    for (top, left), total in sums.items():
        values = total.get()
        for first in range(0, values.lanes, 2):
            down, across = top + first % 4 * 4, left + first // 4 * 8
            columns = pair * 2 + across + tl.lane(2)
            yield warp_top + down + row, columns, tl.shuffle([values], [first, first + 1])
