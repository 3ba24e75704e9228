"""What becomes of a product's elements while they are in registers, and a main loop's contract."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.accumulators import Partials, Running, State, Totals
from tilegrad._kernels.fused import Element, Fused
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.pointwise import narrowed
from tilegrad._kernels.views import View, squeeze

MOST_FIELDS = 4
"""The state of an epilogue's column totals has at most so many float32 fields."""


@dataclass(frozen=True)
class Site:
    """Where an element belongs: in which piece of the sum over k, which group, row and column."""

    split: tl.Index
    group: tl.Index
    row: tl.Index
    column: tl.Index


class Epilogue(ABC):
    """A main loop evaluates each of its elements, stores it, and adds its terms up by column.

    It saves each column's state once in every one of its plan's `slots`. It may first round the
    elements to `dtype`.
    """

    product: Product
    dtype: DType
    totals: Totals

    @abstractmethod
    def evaluate(self, site: Site, value: tl.Value, guard: tl.Condition = True) -> Element: ...

    @abstractmethod
    def save(self, slot: tl.Index, group: tl.Index, column: tl.Index, state: State) -> None: ...

    def run(self, elements: Sequence[tuple[Site, tl.Value]], running: Running) -> None:
        """Finish elements of one column that may lie outside C. All loads precede all stores."""
        pending = []
        for site, value in elements:
            inside = tl.all_of(site.row < self.product.m, site.column < self.product.n)
            if inside is not False:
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
        self.node, self.fused, self.partials, self.first_slot = node, fused, partials, first_slot

    def evaluate(self, site: Site, value: tl.Value, guard: tl.Condition = True) -> Element:
        at = squeeze(self.product.place(site.group, site.row, site.column), self.node.shape)
        return self.fused.evaluate(at, guard, {self.node: narrowed(value, self.dtype)})

    def save(self, slot: tl.Index, group: tl.Index, column: tl.Index, state: State) -> None:
        with tl.when(column < self.product.n):
            self.partials.store(slot + self.first_slot, group * self.product.n + column, state)


class PartialSums(Epilogue):
    """Stores each piece of a split sum as it is. A later kernel adds them and does the rest."""

    def __init__(self, product: Product, view: View) -> None:
        self.product, self.dtype, self.totals, self.view = product, DType.float32, Totals([]), view

    def evaluate(self, site: Site, value: tl.Value, guard: tl.Condition = True) -> Element:
        at = self.product.place(site.group, site.row, site.column)
        return Element([(self.view.buffer, self.view.locate(at, site.split), value, True)])

    def save(self, slot: tl.Index, group: tl.Index, column: tl.Index, state: State) -> None:
        raise AssertionError("partial sums have no column totals")


class Plan(Protocol):
    """A back end's choice of main loop and tiles for one product."""

    @property
    def splits(self) -> int:
        """Into how many pieces the sum over k is cut."""

    @property
    def slots(self) -> int:
        """How many partial states each column's totals come in."""

    @property
    def fuses(self) -> bool:
        """Whether the main loop takes any epilogue, or only `PartialSums`."""

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]: ...


def split_choices(product: Product, step: int, most: int) -> list[int]:
    """Split counts worth trying: up to `most`, and none that leaves a piece empty."""
    steps = -(-product.k // step)
    if not product.may_split or steps < 2:
        return [1]
    return sorted({-(-steps // -(-steps // count)) for count in range(1, min(steps, most) + 1)})
