"""The tile products that a main loop offers to attention, and to any kernel of its form.

A group of threads holds a tile of rows of one or two matrices, and streams past it the rows of two
others, a block at a time. All four are contiguous along their `size`. At each step it can form

    scores  = held[n] streamed[n]'        [rows, block]
    sums   += scores streamed[n]          [rows, size]

and work on every element of either in between. Those are `Fragment`s: each thread has some cells.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tilegrad import _lang as tl
from tilegrad._graph.ops import Shape
from tilegrad._graph.precision import Precision
from tilegrad._kernels.views import BufferView


@dataclass(frozen=True)
class Heads:
    """A matrix for each batch and head: `shape` is [batch, heads, rows, size]."""

    view: BufferView
    shape: Shape

    @property
    def size(self) -> int:
        return self.shape[3]

    def locate(
        self, at: "Corner", row: tl.Index, column: tl.Index
    ) -> tuple[tl.Index, tl.Condition]:
        """The offset of an element, counted from `at`, and whether there is one."""
        inside = tl.all_of(at.row + row < self.shape[2], column < self.size)
        return self.view.locate((at.batch, at.head, at.row + row, column)), inside

    def load(self, at: "Corner", row: tl.Index, column: tl.Index) -> tl.Value:
        """Zero beyond the matrix."""
        return tl.load(self.view.buffer, *self.locate(at, row, column))

    def store(self, at: "Corner", row: tl.Index, column: tl.Index, value: tl.Value) -> None:
        offset, inside = self.locate(at, row, column)
        tl.store(self.view.buffer, offset, value, inside)


class Corner(NamedTuple):
    """Where a tile or a block begins."""

    batch: tl.Index
    head: tl.Index
    row: tl.Index


class ScorePlace(NamedTuple):
    """Some elements of a fragment: in the thread's row number `slot`, at `column` of the tile."""

    slot: int
    column: tl.Index


@dataclass(frozen=True, kw_only=True)
class TileProblem:
    """What a target chooses its tiles for.

    `rows` are held, and `columns` streamed, in all. `sizes` are those of the two streamed matrices,
    of which the first `held` have a partner. `sums` lists the ones that are accumulated.
    It `is_heavy` if a bias or dropout takes registers beside each score.
    """

    rows: int
    columns: int
    sizes: tuple[int, int]
    held: int
    sums: tuple[int, ...]
    precision: Precision
    causal: bool
    is_heavy: bool = False


@dataclass(frozen=True)
class BlockStream:
    """The blocks that a tile meets.

    `count(first, rows)` is how many steps so many rows need, from row `first` of the matrix on.
    It either `rises` with `first` or falls, and rows that need fewer leave out the last steps.
    `block(step)` is where that step's block begins.
    """

    count: Callable[[tl.Index, int], tl.Index]
    block: Callable[[tl.Index], Corner]
    rises: bool


Fragment = Any
"""Each kind of `Tiles` has its own."""

Update = Callable[..., Sequence[tl.Value] | None]
"""From a place and its value in each of some fragments, to their new values if they change."""


class Tiles(ABC):
    """One group's tile, while its kernel is built.

    `rows` has the row in the tile of each of the thread's slots. A cell has `lanes` elements, along
    its column or along its row. Threads that work in step have `team_rows` rows from `team_top`.
    """

    rows: Sequence[tl.Index]
    lanes: int
    team_top: tl.Index
    team_rows: int

    @abstractmethod
    def steps(self, stream: BlockStream) -> Iterator[Corner]:
        """Yields once, inside the loop over the steps, where the block in hand begins."""

    @abstractmethod
    def scores(self) -> list[Fragment]:
        """Each held matrix times its partner's block, transposed."""

    @abstractmethod
    def zeros(self, size: int) -> Fragment:
        """Sums, with `size` columns."""

    @abstractmethod
    def accumulate(self, terms: Sequence[tuple[Fragment, Fragment, int]]) -> None:
        """For each (sums, scores, n), add scores times the block of streamed matrix n."""

    @abstractmethod
    def update(self, fragments: Sequence[Fragment], change: Update) -> None:
        """Visit every cell of fragments that have one shape."""

    @abstractmethod
    def across_rows(
        self, parts: Sequence[tl.Value], combine: Callable[[tl.Value, tl.Value], tl.Value]
    ) -> Sequence[tl.Value]:
        """For each slot, from a value shaped as its cells, that of its whole row."""

    @abstractmethod
    def owns_rows(self) -> tl.Condition:
        """True for one of the threads that share a row."""

    def by_column(
        self, read: Callable[[tl.Index], Sequence[tl.Value]]
    ) -> Callable[[ScorePlace], Sequence[tl.Value]]:
        """Values that go with the block's columns. Ask before `scores`, and use them after."""
        return lambda cell: read(cell.column)

    def larger(self, a: tl.Value, b: tl.Value) -> tl.Value:
        """The cheapest maximum. It may pass over a NaN."""
        return tl.where(b > a, b, a)

    def store(self, sums: Fragment, out: Heads, at: Corner, factors: Sequence[tl.Value]) -> None:
        """Write the sums, each row times its slot's factor."""

        def store(cell: ScorePlace, value: tl.Value) -> None:
            out.store(at, self.rows[cell.slot], cell.column, value * factors[cell.slot])

        self.update([sums], store)


class TilePlan(Protocol):
    """A target's choice for a job: `rows` to a tile, and blocks of `block` columns."""

    @property
    def rows(self) -> int: ...
    @property
    def block(self) -> int: ...
    @property
    def threads(self) -> int: ...
    @property
    def residents(self) -> int: ...

    def begin(self, held: Sequence[Heads], at: Corner, streamed: Sequence[Heads]) -> Tiles:
        """Take up the tile that begins `at`."""


class StreamedSums(Protocol):
    """A row of sums for each streamed row. One group keeps them through all the tiles of a head."""

    def hold(self, source: Heads, at: Corner) -> None:
        """Take up the rows of the tile that begins `at`."""

    def accumulate(self, block: Corner, scores: Fragment) -> None:
        """To the block's sums, add the scores, transposed, times the held rows."""

    def store(self, out: Heads, at: Corner, factor: float) -> None:
        """Write all the sums, for the heads from `at` on."""


@runtime_checkable
class WholeHeadPlan(TilePlan, Protocol):
    """A plan whose groups have the memory for `StreamedSums`, of `sharing` streamed heads."""

    def suits_whole_heads(self, heads: int, sharing: int) -> bool: ...
    def streamed_sums(self, sharing: int) -> StreamedSums: ...
