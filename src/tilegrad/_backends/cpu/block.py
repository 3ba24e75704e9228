"""A task's part of C. It grows in the thread's scratch memory, and the epilogue then sweeps it."""

import math
from collections.abc import Callable, Iterator

from tilegrad import _lang as tl
from tilegrad._backends.cpu.registers import Accumulators, RegisterTile
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.accumulators import Running, State
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._kernels.matmul.epilogue import Epilogue, Site
from tilegrad._kernels.vectors import Vectors

LINE = 16
"""Floats in a cache line."""


class Block:
    """Of its `rows` by `columns`, `height` by `width` lie within C."""

    def __init__(self, epilogue: Epilogue, corner: Site, rows: int, columns: int) -> None:
        self.epilogue, self.corner, self.columns = epilogue, corner, columns
        self.height = tl.minimum(epilogue.product.m - corner.row, rows)
        self.width = tl.minimum(epilogue.product.n - corner.column, columns)
        self.pitch = columns + LINE * (columns % 128 == 0)  # Keeps rows off each other's sets.
        self.sums = tl.local(DType.float32, rows * self.pitch, "block")

    def tile(
        self, tile: RegisterTile, strip: tl.Index, panel: tl.Index, resume: tl.Condition
    ) -> Accumulators:
        corner = strip * (tile.rows * self.pitch) + panel * tile.columns
        return Accumulators(tile, self.sums, lambda row: corner + row * self.pitch, resume)

    def prefetch(self, tile: RegisterTile, strip: tl.Index, panel: tl.Index) -> None:
        """Have what the epilogue needs for a tile arrive while the tile is being multiplied."""
        with tl.loop("row", tile.rows) as row:
            for column in range(0, tile.columns, LINE):
                site = self.corner.moved(strip * tile.rows + row, panel * tile.columns + column)
                self.epilogue.prefetch(site)

    def prefetch_part(
        self, tile: RegisterTile, strip: tl.Index, panel: tl.Index, part: tl.Index, parts: int
    ) -> None:
        """One of so many parts of the same, as straight code for the main loop.

        A core has only about ten lines under way at once. Where the sum is short, asking for all
        together holds up the multiplication that should hide them.
        """
        lines = ceil_div(tile.columns, LINE)
        each = ceil_div(tile.rows * lines, parts)
        for number in range(each):
            row, line = divmod(part * each + number, lines)
            site = self.corner.moved(strip * tile.rows + row, panel * tile.columns + line * LINE)
            self.epilogue.prefetch(site)

    def finish(self, slot: tl.Index, machine: Machine) -> None:
        epilogue = self.epilogue
        lanes = machine.lanes * (4 if epilogue.is_costly else 2)
        vectors = columns_of(epilogue, self.corner, self.columns, lanes, machine)

        def visit(row: tl.Index, column: tl.Index, running: Running) -> None:
            value = tl.load(self.sums, row * self.pitch + column)
            epilogue.finish(self.corner.moved(row, column), value, running)

        sweep(epilogue, self.height, vectors, visit, epilogue.saver(slot, self.corner))


def columns_of(
    epilogue: Epilogue, corner: Site, width: int, lanes: int, machine: Machine
) -> Callable[[], Iterator[tl.Index]]:
    """A function that yields the vectors of a block's `width` columns, counted from its corner."""
    product = epilogue.product

    def visit(row: tl.Index, column: tl.Index) -> None:
        site = Site(tl.ZERO, *divmod(row, product.m), column)
        epilogue.evaluate(site, tl.zeros(column.lanes, "sum").get()).store()

    widest = Vectors(product.n, lanes, epilogue.seams)
    if width < product.n:
        widest = Vectors(product.n, math.gcd(width, lanes))
    vectors = widest.or_narrower(epilogue.most_lanes, product.groups * product.m, visit, machine)
    return lambda: vectors.in_block(corner.column, width)


def sweep(
    epilogue: Epilogue,
    rows: tl.Index,
    vectors: Callable[[], Iterator[tl.Index]],
    visit: Callable[[tl.Index, tl.Index, Running], None],
    save: Callable[[tl.Index, State], None],
) -> None:
    """Go by rows, as memory runs; or by columns, if their totals must stay in registers."""
    if not epilogue.totals.fields:
        with tl.loop("row", rows) as row:
            for column in vectors():
                visit(row, column, Running(epilogue.totals, column.lanes))
        return
    for column in vectors():
        running = Running(epilogue.totals, column.lanes)
        with tl.loop("row", rows) as row:
            visit(row, column, running)
        save(column, running.get())
