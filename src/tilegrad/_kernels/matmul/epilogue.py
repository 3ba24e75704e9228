"""What becomes of a product's elements while they are in registers, and a main loop's contract."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.accumulators import Partials, Running, State, Totals
from tilegrad._kernels.fused import Element, Fused
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.pointwise import narrowed
from tilegrad._kernels.views import BufferView, squeeze

MOST_FIELDS = 4
"""The state of an epilogue's column totals has at most so many float32 fields."""


@dataclass(frozen=True)
class Site:
    """Where an element belongs: in which piece of the sum over k, which group, row and column."""

    split: tl.Index
    group: tl.Index
    row: tl.Index
    column: tl.Index

    def moved(self, rows: tl.Integer, columns: tl.Integer) -> "Site":
        return Site(self.split, self.group, self.row + rows, self.column + columns)


def row_if(product: Product, row: tl.Index, is_real: tl.Condition) -> tl.Index:
    """`row` or, unless it `is_real`, one past the last, where an epilogue drops it."""
    if is_real is True:
        return row
    return tl.symbol(tl.where(is_real, row.value(), product.m), max(row.high, product.m) + 1)


class Epilogue(ABC):
    """A main loop evaluates each of its elements, stores it, and adds its terms up by column.

    It saves each column's state once in every one of its plan's `slots`. It may first round the
    elements to `dtype`. An epilogue that `is_heavy` reads so much that a GPU thread has registers
    for only half as many elements at a time. For `is_costly`, see `Fused`. Vectors of up to
    `most_lanes` need no gathers, and it takes none of fewer than `least_lanes`, at most 4.
    `seams` are the columns at which the parts of any concatenation that it reads end. `reads` are
    the tensors of which it reads an element for each of its own.
    """

    product: Product
    dtype: DType
    totals: Totals
    is_heavy = is_costly = False
    least_lanes, most_lanes = 1, 64
    seams: Collection[int] = ()
    reads: Collection[Node] = ()

    @abstractmethod
    def evaluate(self, site: Site, value: tl.Value, guard: tl.Condition = True) -> Element: ...

    def save(self, slot: tl.Index, group: tl.Index, column: tl.Index, state: State) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no column totals")

    def prefetch(self, site: Site, *, stores: bool = True) -> None:
        """Ask for the lines that the element at `site` loads from, and those of its `stores`."""
        return

    def covers(self, site: Site) -> tl.Condition:
        return tl.all_of(site.row < self.product.m, site.column < self.product.n)

    def saver(self, slot: tl.Index, corner: Site) -> Callable[[tl.Index, State], None]:
        """What saves the state of a column, counted from `corner`."""
        return lambda column, state: self.save(slot, corner.group, corner.column + column, state)

    def finish(self, site: Site, value: tl.Value, running: Running) -> None:
        """One element, which lies within C."""
        element = self.evaluate(site, value)
        element.store()
        running.add(element.terms)

    def run(self, elements: Sequence[tuple[Site, tl.Value]], running: Running) -> None:
        """Finish elements of one column that may lie outside C. All loads precede all stores."""
        pending = []
        for site, value in elements:
            if (inside := self.covers(site)) is not False:
                pending.append((inside, self.evaluate(site, value, inside)))
        for inside, element in pending:
            with tl.when(inside):
                element.store()
                running.add(element.terms)


class FusedEpilogue(Epilogue):
    """Runs the work that follows `node`. Column states go to `partials`, from `first_slot` on."""

    def __init__(
        self, product: Product, node: Node, fused: Fused, partials: Partials, first_slot: int
    ) -> None:
        self.product, self.dtype, self.totals = product, node.dtype, fused.totals
        self.is_heavy, self.most_lanes = len(fused.sources) > 11, fused.seam
        self.is_costly = fused.is_costly
        self.seams = fused.seams if fused.inner == product.n else ()
        self.reads = fused.read_beside(node)
        self.node, self.fused, self.partials, self.first_slot = node, fused, partials, first_slot

    def evaluate(self, site: Site, value: tl.Value, guard: tl.Condition = True) -> Element:
        at = squeeze(self.product.place(site.group, site.row, site.column), self.node.shape)
        return self.fused.evaluate(at, guard, {self.node: narrowed(value, self.dtype)})

    def prefetch(self, site: Site, *, stores: bool = True) -> None:
        at = squeeze(self.product.place(site.group, site.row, site.column), self.node.shape)
        views = {self.fused.sources[each]: each for each in self.reads}
        if stores:
            views |= {each.view: each.node for each in self.fused.outputs}
        for view, node in views.items():
            tl.prefetch(view.buffer, view.locate(self.fused.place(node, at)))

    def save(self, slot: tl.Index, group: tl.Index, column: tl.Index, state: State) -> None:
        with tl.when(column < self.product.n):
            self.partials.store(slot + self.first_slot, group * self.product.n + column, state)


class PartialSums(Epilogue):
    """Stores each piece of a split sum as it is. A later kernel adds them and does the rest."""

    def __init__(self, product: Product, view: BufferView) -> None:
        self.product, self.dtype, self.totals, self.view = product, DType.float32, Totals([]), view

    def evaluate(self, site: Site, value: tl.Value, guard: tl.Condition = True) -> Element:
        at = self.product.place(site.group, site.row, site.column)
        return Element([(self.view.buffer, self.view.locate(at, site.split), value, True)])

    def prefetch(self, site: Site, *, stores: bool = True) -> None:
        if stores:
            at = self.product.place(site.group, site.row, site.column)
            tl.prefetch(self.view.buffer, self.view.locate(at, site.split))


class MatmulPlan(Protocol):
    """A back end's choice of main loop and tiles for one product."""

    @property
    def label(self) -> str:
        """Tells it from the other plans for the same product."""

    @property
    def splits(self) -> int:
        """Into how many pieces the sum over k is cut."""

    @property
    def slots(self) -> int:
        """How many partial states each column's totals come in."""

    @property
    def fuses(self) -> bool:
        """Whether the main loop takes any epilogue, or only `PartialSums`."""

    def cycles(self) -> float:
        """An estimate of its time, good enough to rank it."""

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]: ...


class Extents(Protocol):
    @property
    def m(self) -> int: ...
    @property
    def n(self) -> int: ...
    @property
    def k(self) -> int: ...


T = TypeVar("T", bound=Extents)


@dataclass(frozen=True)
class TiledPlan(Generic[T]):
    """What GPU plans share if they have a group for each tile of C and each piece of k."""

    product: Product
    tile: T
    splits: int
    machine: Machine

    @property
    def label(self) -> str:
        """Stored tunings hold these labels, in which any kind of tile is just a Tile."""
        tile = re.sub(r"^\w+Tile", "Tile", repr(self.tile))
        return f"{type(self).__name__} {tile} in {self.splits}"

    @property
    def slots(self) -> int:
        return self.grid[2]

    @property
    def fuses(self) -> bool:
        return self.splits == 1

    @cached_property
    def grid(self) -> tuple[int, ...]:
        product, tile = self.product, self.tile
        return self.splits, product.groups, ceil_div(product.m, tile.m), ceil_div(product.n, tile.n)

    @property
    def steps(self) -> int:
        return ceil_div(self.product.k, self.tile.k * self.splits)

    def place_group(self) -> tuple[tl.Index, Site]:
        """The running group's slot, and its tile's corner."""
        split, group, row, column = tl.unravel(tl.group_index(), self.grid)
        return row, Site(split, group, row * self.tile.m, column * self.tile.n)

    def waves(self, residents: int) -> list[tuple[int, int]]:
        """(how many waves, groups in each) on the busiest unit, if `residents` fit at once."""
        full, rest = divmod(ceil_div(math.prod(self.grid), self.machine.units), residents)
        return [(full, residents), (rest > 0, rest)]

    def split_cycles(self) -> float:
        """The cost of adding the pieces up."""
        pieces = self.splits * self.product.groups * self.product.m * self.product.n
        return (self.splits > 1) * (self.machine.launch_cycles + 0.7 * pieces / self.machine.units)


def split_choices(product: Product, step: int, most: int) -> list[int]:
    """Split counts worth trying: up to `most`, and none that leaves a piece empty."""
    steps = ceil_div(product.k, step)
    if not product.may_split or steps < 2:
        return [1]
    limit = min(most, steps, (1 << 26) // (product.groups * product.m * product.n) + 1)
    filling = (most // waves // tiles for waves in (1, 2) for tiles in range(1, 25))
    counts = {min(count, limit) for count in (*range(1, 9), *filling)}
    return sorted({ceil_div(steps, ceil_div(steps, count)) for count in counts if count})
