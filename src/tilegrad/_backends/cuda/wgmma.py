"""Products on Hopper: the copy engine feeds `wgmma`, and the epilogue runs alongside.

There is one persistent group on each multiprocessor. It keeps to one band of columns and walks
down the rows, so that column totals stay in registers until the end. Its warpgroups have roles:

    producer       one thread has the copy engine fill a ring of stages, each 128 bytes of k deep
    2 consumers    each multiplies half the tile's rows, then leaves them in shared memory
    finishers      run the epilogue from there, while the consumers multiply the next tile

The pieces of a split sum have no epilogue to hide, so the consumers store those themselves. A group
with only one tile has nothing to hide its epilogue behind, so its consumers run that too, from the
ring's memory. Bands may have any width, so that such tiles can come to one for each multiprocessor.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.operands import Operand, TapRow, boxes_along_k, operand_a, operand_b
from tilegrad._backends.cuda.tensor_maps import BOX_BYTES, box_width
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.accumulators import Running
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above, round_up
from tilegrad._kernels.matmul.epilogue import Epilogue, Site, row_if, split_choices
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.matmul.staging import ROW_PADDING, Locator, Sweep, prefetch_tile
from tilegrad._kernels.reduce import Team

WARPGROUP, CONSUMERS = 128, 2
TILES = (128, 256), (256, 128), (128, 128), (256, 64), (128, 64)
MOST_SUMS, STAGED_BYTES, L2_SHARE = 128 * 256, 64 << 10, 320 << 10
PREFETCH_STEPS = 12
"""So long before its last step, a group with one tile asks for what its epilogue reads."""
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
    boxes = boxes_along_k(product)
    choices = split_choices(product, 4 * boxes.width, machine.units)
    choices = [n for n in choices if (n - 1) * ceil_div(boxes.count, n) < boxes.count]
    found = []
    for m, n in dict.fromkeys([*TILES, *_even_tiles(product.n)]):
        if not ((a := operand_a(product, m)) and (b := operand_b(product, n))):
            continue
        if (m, n) in TILES:
            found += [WgmmaPlan(product, a, b, splits, machine) for splits in choices]
        elif (plan := WgmmaPlan(product, a, b, 1, machine)).fuses:
            found.append(plan)
    if row := TapRow.of(product):
        whole = ((x, row.operand(x.a.extent)) for x in found if x.fuses)
        by_rows = (replace(plan, a=a, tap_row=row) for plan, a in whole if a)
        # Their stages are large, and a ring of two loses more than the shared box gains.
        found += [plan for plan in by_rows if plan.stages >= 3]
    return found


def _even_tiles(columns: int) -> Iterator[tuple[int, int]]:
    """The narrowest that cover the columns in each number of bands."""
    for m in 128, 256:
        for most in range(80, MOST_SUMS // m + 1, 16):
            yield m, max(64, round_up(ceil_div(columns, ceil_div(columns, most)), 16))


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
        return (self.a.extent + self.taps * self.b.lines) * BOX_BYTES

    @property
    def stages(self) -> int:
        staged = self.a.extent * (self.b.extent + ROW_PADDING) if self.finishers else 0
        room = self.machine.local_bytes - 256 - self.product.dtype.itemsize * staged
        return min(8, room // self.stage_bytes)

    @property
    def fuses(self) -> bool:
        staged = self.a.extent * self.b.extent * self.product.dtype.itemsize
        return self.splits == 1 and (staged <= STAGED_BYTES or self.slots == self.row_tiles)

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
        if not self.fuses or self.slots == self.row_tiles:
            return 0
        return 2 if self.a.extent * self.b.extent <= 128 * 128 else 1

    def cycles(self) -> float:
        return math.hypot(self._cycles_from_l2(), self.machine.memory_cycles(self.product.nbytes))

    @property
    def _part_filled(self) -> float:
        """The share of steps with a box that overhangs its rows, which takes twice as long."""
        across = self.a.across if self.product.transposed else boxes_along_k(self.product)
        is_narrow = self.product.n < self.depth and not self.b.along_k
        return max(is_narrow, (across.run != across.padded_run) * across.width / across.padded_run)

    def _step_cycles(self) -> float:
        """A step takes as long as its products, or as its bytes take to come.

        They come more slowly from a B that is cut in the middle of its squares, and from bands that
        together do not stay in the L2 cache.
        """
        fetching = self.stage_bytes / 60 * (1 if self.b.lines == self.b.extent else 1.1)
        if self.bands > 32 and self.b.extent * self.steps * BOX_BYTES > L2_SHARE:
            fetching *= 1.3
        step = max(self.taps * self.a.extent * max(self.columns, 74) / 32, fetching)
        return step * (1 + self._part_filled / self.taps + (0.05 if self.tap_row else 0))

    def _finishing_cycles(self) -> float:
        """An epilogue takes as long as its bytes, and a lone finisher also waits for each load.

        Prefetching hides half of those bytes, except in a weight gradient's few tiles. A sweep is
        hardly quicker over an odd width than over the next power of two.
        """
        product, swept = self.product, self.a.extent * power_of_two_above(self.b.extent)
        cycles = swept * (0.15 + (1 if product.transposed else 0.5) * product.epilogue_cycles)
        if product.epilogue_reads:
            cycles += 1200 if self.finishers == 2 else 0.4 * swept
        return cycles

    def _cycles_from_l2(self) -> float:
        size, product = self.a.extent * self.b.extent, self.product
        groups = self.splits * self.slots * self.bands
        tiles = ceil_div(self.row_tiles, self.slots) * ceil_div(groups, self.machine.units)
        starting, multiplying = 3000 + size / 8, self.steps * self._step_cycles() + 300 + size / 60
        if self.finishers:  # They take some of the consumers' register ports and issue slots.
            shorter, longer = sorted([multiplying, self._finishing_cycles()])
            return starting + shorter + longer + (tiles - 1) * (longer + 0.2 * shorter)
        if self.fuses:
            return starting + tiles * (multiplying + size * (0.2 + product.epilogue_cycles / 2))
        elements = product.groups * product.m * product.n / self.machine.units
        adding = elements * (0.5 * self.splits + product.epilogue_cycles)
        return starting + tiles * max(multiplying, size / 5) + self.machine.launch_cycles + adding

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        is_staged = self.fuses and epilogue.dtype is self.product.dtype
        finishers = self.finishers if is_staged else 0
        for_consumer, for_finisher = REGISTERS[finishers]
        groups, threads = self.splits * self.slots * self.bands, WARPGROUP * (3 + finishers)
        with tl.kernel(self.product.name, groups, threads, residents=1) as kernel:
            group = _Group(self, epilogue, finishers, is_staged=is_staged)
            role = ptx.uniform(tl.thread_index() // WARPGROUP)
            with tl.when(role < CONSUMERS):
                ptx.set_registers(for_consumer, grow=True)
                group.consume(role)
            with tl.otherwise():
                with tl.when(role < CONSUMERS + 1):
                    ptx.set_registers(24, grow=False)
                    warp = ptx.uniform(tl.thread_index() % WARPGROUP // 32)
                    with tl.when(warp.equals(0)), tl.when(ptx.elected()):
                        group.produce()
                if finishers:
                    with tl.otherwise():
                        ptx.set_registers(for_finisher, grow=True)
                        group.finish()
        kernel.operations = self.product.operations
        return [kernel]


class _Group:
    """The shared memory of one group, and the code of each of its roles.

    A finished tile `is_staged` in shared memory, or else stored straight from the registers.
    """

    def __init__(
        self, plan: WgmmaPlan, epilogue: Epilogue, finishers: int, *, is_staged: bool
    ) -> None:
        self.plan, self.epilogue = plan, epilogue
        self.finishers, self.is_staged = finishers, is_staged
        size = (finishers or CONSUMERS) * WARPGROUP
        self.sweepers = Team(tl.thread_index() % size, size, lambda: ptx.named_barrier(1, size))
        self.m, self.n = plan.a.extent, plan.b.extent
        self.split, self.slot, band = tl.unravel(
            tl.group_index(), (plan.splits, plan.slots, plan.bands)
        )
        self.band = Site(self.split, tl.ZERO, tl.ZERO, band * self.n)
        self.boxes = boxes_along_k(plan.product)
        self.steps = tl.minimum(self.boxes.count // plan.taps - self.split * plan.steps, plan.steps)

        staged_size = self.m * (self.n + ROW_PADDING) if is_staged else 0
        self.stages, dtype = plan.stages, plan.product.precision.operands
        self.stage_size = plan.stage_bytes // dtype.itemsize
        self.ring = tl.local(dtype, self.stages * self.stage_size, "ring", align=1024)
        with nullcontext() if finishers else tl.reusing_local_memory():
            self.staged = tl.local(epilogue.dtype, staged_size, "staged")
        self.full = ptx.Barriers(self.stages, 1, "full")
        self.empty = ptx.Barriers(self.stages, 4 * CONSUMERS, "empty")
        self.ready = ptx.Barriers(1, CONSUMERS * WARPGROUP, "ready")
        self.drained = ptx.Barriers(1, size, "drained")
        ptx.publish_barriers()

    @contextmanager
    def _tiles(self) -> Iterator[tuple[tl.Index, Site]]:
        """Loop over the group's tiles, giving each one's number and corner."""
        slots = self.plan.slots
        with tl.loop("tile", (self.plan.row_tiles + slots - 1 - self.slot) // slots) as number:
            # The bound says, where it is so, that no row needs a check.
            tile = tl.symbol((number * slots + self.slot).value(), self.plan.row_tiles)
            group, row = divmod(tile, self.plan.row_tiles // self.plan.product.groups)
            yield number, replace(self.band, group=group, row=row * self.plan.rows)

    def produce(self) -> None:
        tl.comment("Producer")
        plan, cursor, channels = self.plan, tl.Counter([2, self.stages]), self.boxes.run
        with self._tiles() as (_, corner), tl.loop("step", self.steps) as step:
            parity, stage = divmod(cursor.take(), self.stages)
            self.empty.wait(stage, 1 - parity)
            self.full.arrive_expecting(stage, plan.stage_bytes)
            k, start = self.boxes.start(self.split * plan.steps + step), stage * self.stage_size
            done = self.full.buffer, stage
            plan.a.fetch((self.ring, start), corner.group, corner.row, k, done)
            for tap in range(plan.taps):  # With a `TapRow`, k has counted one tap to a row.
                own = k + (k // channels * (plan.taps - 1) + tap) * channels
                target = self.ring, start + (self.m + tap * plan.b.lines) * plan.depth
                plan.b.fetch(target, corner.group, corner.column, own, done)

    def consume(self, role: tl.Index) -> None:
        tl.comment("Consumer")
        plan, share, cursor = self.plan, self.m // CONSUMERS, tl.Counter([2, self.stages])
        # Among 512 threads, ptxas has no registers for an instruction of more than 192 columns.
        most = 128 if self.finishers and plan.columns > 192 else plan.columns
        blocks = itertools.product(range(0, share, 64), range(0, plan.columns, most))
        sums = {at: ptx.unset_sums(min(most, plan.columns - at[1]) // 2) for at in blocks}
        descriptors = [
            ptx.matrix_descriptor((self.ring, line * plan.depth), along_k=operand.along_k)
            for line, operand in ((role * share, plan.a), (tl.Index(self.m), plan.b))
        ]
        last_stage = tl.Variable(tl.ZERO.value(), "last_stage")

        def release(wanted: tl.Condition) -> None:
            with tl.when(tl.all_of(wanted, ptx.elected())):
                self.empty.arrive(tl.symbol(last_stage.get(), self.stages))

        with self._tiles() as (number, corner):
            site = functools.partial(self._site, corner)
            with tl.loop("step", self.steps) as step:
                parity, stage = divmod(cursor.take(), self.stages)
                self.full.wait(stage, parity)
                rows, columns = (ptx.moved(x, stage * plan.stage_bytes // 16) for x in descriptors)
                self._multiply(sums, rows, columns, add=step >= 1)
                ptx.wait_for_products(1)  # So the step before has finished with its stage.
                release(step >= 1)
                last_stage.set(stage.value())
                if self.is_staged and not self.finishers:
                    with tl.when(step.equals(max(0, plan.steps - PREFETCH_STEPS))):
                        prefetch_tile(self.epilogue, self.sweepers, self.m, self.n, site)
            ptx.wait_for_products(0, list(sums.values()))
            release(True)
            warp_top = role * share + tl.thread_index() % WARPGROUP // 32 * 16
            if self.finishers:
                self.drained.wait(0, 1 - number % 2)
                self._stage(sums, warp_top)
                self.ready.arrive()
            elif self.is_staged:
                self._finish_only_tile(sums, warp_top, site)
            else:
                elements = [(site(m, n), pair) for m, n, pair in _pairs(sums, warp_top)]
                self.epilogue.run(elements, Running(self.epilogue.totals, 2))

    def _multiply(
        self, sums: Sums, rows: tl.Value, columns: tl.Value, *, add: tl.Condition
    ) -> None:
        """One step, from the descriptors of its stage."""
        a, b = self.plan.a, self.plan.b
        depth, dtype = self.plan.depth, self.ring.dtype
        shift = self.plan.tap_row.shift if self.plan.tap_row else 0
        ptx.begin_products()
        for tap, k in itertools.product(range(self.plan.taps), range(0, BOX_BYTES, 32)):
            a_step, b_step = (k if each.along_k else k * depth for each in (a, b))
            # The swizzle follows from the address, so a descriptor may begin at any row of a box.
            a_step, b_step = a_step + tap * shift * BOX_BYTES, b_step + tap * b.lines * BOX_BYTES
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

    def _finish_only_tile(self, sums: Sums, warp_top: tl.Index, site: Locator) -> None:
        self.sweepers.wait()  # Both consumers have finished with the ring.
        self._stage(sums, warp_top)
        self.sweepers.wait()
        sweep = Sweep(self.epilogue, self.sweepers, self.m, self.n)
        sweep.run(self.staged, site)
        sweep.save_totals(self.slot, self.band)

    def _site(self, corner: Site, row: tl.Index, column: tl.Index) -> Site:
        site, plan = corner.moved(row, column), self.plan
        if plan.tap_row:
            own, is_real = plan.tap_row.window(site.row)
            return replace(site, row=row_if(plan.product, own, tl.all_of(is_real, row < plan.rows)))
        return replace(site, row=plan.a.across.unpadded(site.row))

    def finish(self) -> None:
        tl.comment("Finisher")
        sweep = Sweep(self.epilogue, self.sweepers, self.m, self.n)
        with self._tiles() as (number, corner):
            site = functools.partial(self._site, corner)
            prefetch_tile(self.epilogue, self.sweepers, self.m, self.n, site)
            self.ready.wait(0, number % 2)
            sweep.run(self.staged, site)
            self.drained.arrive()
        sweep.save_totals(self.slot, self.band)


def _pairs(sums: Sums, warp_top: tl.Index) -> Iterator[tuple[tl.Index, tl.Index, tl.Value]]:
    """(row, columns, sums) for each pair of neighbours that this thread holds."""
    row, pair = divmod(tl.thread_index() % 32, 4)
    for (top, left), total in sums.items():
        values = total.get()
        for first in range(0, values.lanes, 2):
            down, across = top + first % 4 * 4, left + first // 4 * 8
            columns = pair * 2 + across + tl.lane(2)
            yield warp_top + down + row, columns, tl.shuffle([values], [first, first + 1])
