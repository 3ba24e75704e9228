"""A GPU main loop's way out: a finished tile passes through local memory to the epilogue.

Tensor cores leave a row's sums scattered over lanes in pairs, and layers of threads each leave a
part of every sum. Read back from local memory, each thread has up to 16 consecutive bytes, always
of the same columns, whose totals it can keep in registers.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

from tilegrad import _lang as tl
from tilegrad._kernels.accumulators import Partials, Running
from tilegrad._kernels.machine import ceil_div
from tilegrad._kernels.matmul.epilogue import Epilogue, Site, row_if
from tilegrad._kernels.reduce import Team, merge_across

ROW_PADDING = 8
"""Elements after each row in shared memory, which put eight rows on eight different banks."""

PREFETCHED_BYTES = 64
Locator = Callable[[tl.Index, tl.Index], Site]
"""Says where a (row, column) of a tile belongs."""


def prefetch_tile(epilogue: Epilogue, team: Team, rows: int, columns: int, site: Locator) -> None:
    """Have the L2 cache fetch what the epilogue will read.

    A sweep has too few threads to keep memory busy with loads that they must wait for. Asking a
    whole tile ahead is too early: the lines would be gone again.
    """
    if not epilogue.reads:
        return
    width = PREFETCHED_BYTES // max(each.dtype.itemsize for each in epilogue.reads)
    across = ceil_div(min(columns, epilogue.product.n), width)
    with tl.loop("piece", ceil_div(rows * across, team.size), unroll=1) as turn:
        row, piece = divmod(turn * team.size + team.member, across)
        at = site(row, piece * width)
        with tl.when(tl.all_of(row < rows, epilogue.covers(at))):
            epilogue.prefetch(at, stores=False)


class Sweep:
    """A team's passes over staged tiles of `rows` by `columns`.

    It takes `down` rows at a turn. Any members that are left over stay idle.
    """

    def __init__(self, epilogue: Epilogue, team: Team, rows: int, columns: int) -> None:
        self.epilogue, self.team, self.rows, self.columns = epilogue, team, rows, columns
        lanes = math.gcd(
            epilogue.product.n,
            epilogue.most_lanes,
            16 // epilogue.dtype.itemsize,
            max(rows * columns // team.size, epilogue.least_lanes),
        )
        self.down = team.size // (columns // lanes)
        self.row, vector = divmod(team.member, columns // lanes)
        self.column = vector * lanes + tl.lane(lanes)
        self.running = Running(epilogue.totals, lanes)

    def run(self, staged: tl.Buffer, site: Locator, *, layers: int = 1) -> None:
        """An element is the sum of its `layers`, whose tiles follow each other in `staged`."""
        turns, busy = ceil_div(self.rows, self.down), min(self.down, self.rows)
        is_narrow = self.column.lanes * staged.dtype.itemsize < 16
        batches = ceil_div(turns, (2 if self.epilogue.is_heavy else 4) * (2 if is_narrow else 1))
        together, pitch = ceil_div(turns, batches), self.columns + ROW_PADDING

        def element(wanted: tl.Index) -> tuple[Site, tl.Value]:
            row = tl.minimum(wanted, self.rows - 1)
            places = ((layer * self.rows + row) * pitch + self.column for layer in range(layers))
            value = functools.reduce(operator.add, (tl.load(staged, x) for x in places))
            at = site(row, self.column)
            return replace(at, row=row_if(self.epilogue.product, at.row, wanted < self.rows)), value

        with tl.when(self.row < busy), tl.loop("turn", batches) as batch:
            first = batch * together * self.down + tl.minimum(self.row, busy - 1)
            elements = [element(first + turn * self.down) for turn in range(together)]
            self.epilogue.run(elements, self.running)

    def save_totals(self, slot: tl.Index, corner: Site) -> None:
        """The kernel must have finished with all its shared memory."""
        epilogue = self.epilogue
        if epilogue.totals.fields:
            self.team.wait()
            with tl.reusing_local_memory():
                table = Partials(epilogue.totals, self.down, self.columns, local=True)
            with tl.when(self.row < self.down):
                table.store(self.row, self.column, self.running.get())
            merge_across(table, epilogue.totals, self.team, epilogue.saver(slot, corner))
