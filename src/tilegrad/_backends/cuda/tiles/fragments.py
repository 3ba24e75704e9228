"""What `mma.sync` and `wgmma` share: how a warp's registers hold 16 rows of a matrix.

Lane l has rows l / 4 and l / 4 + 8, and in each 8 columns the pair from 2 * (l % 4) on. Sums come
out that way, and the left operand goes in that way, so scores need only be rounded to become one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.attention.tiles import Corner, Heads, ScorePlace, Tiles, Update
from tilegrad._kernels.machine import ceil_div
from tilegrad._lang import maths


@dataclass(frozen=True)
class Piece:
    """The accumulators of one instruction: 16 rows of slab `slab`, from column `left` on."""

    slab: int
    left: int
    sums: tl.Variable

    @property
    def width(self) -> int:
        return 2 * self.sums.register.lanes


Pieces = Sequence[Piece]


class WarpTiles(Tiles):
    """Each warp has `slabs` times 16 consecutive rows."""

    lanes = 2

    def __init__(self, dtype: DType, slabs: int, block: int, warps: int) -> None:
        self.dtype, self.slabs, self.block, self.warps = dtype, slabs, block, warps
        self.warp, self.lane = divmod(tl.thread_index(), 32)
        self.warp_top, self.pair = self.warp * (16 * slabs), self.lane % 4
        self.rows = [self.warp_top + self.lane // 4 + 8 * slot for slot in range(2 * slabs)]

    def _columns(self, first: int) -> tl.Index:
        return self.pair * 2 + first + tl.lane(2)

    def as_operands(self, scores: Pieces) -> dict[tuple[int, int], tl.Value]:
        """The scores as left operands, by slab and by their first column."""
        values: dict[int, list[tl.Value]] = {slab: [] for slab in range(self.slabs)}
        for piece in scores:
            sums = piece.sums.get()
            values[piece.slab] += [sums[lane] for lane in range(sums.lanes)]
        return {
            (slab, 2 * first): ptx.rounded_pairs(self.dtype, own[first : first + 8])
            for slab, own in values.items()
            for first in range(0, len(own), 8)
        }

    def update(self, fragments: Sequence[Pieces], change: Update) -> None:
        for pieces in zip(*fragments, strict=True):
            before, (slab, left) = [x.sums.get() for x in pieces], (pieces[0].slab, pieces[0].left)
            changed = []
            for first in range(0, before[0].lanes, 2):
                cell = ScorePlace(2 * slab + first // 2 % 2, self._columns(left + first // 4 * 8))
                changed.append(change(cell, *(tl.shuffle([x], [first, first + 1]) for x in before)))
            for n, piece in enumerate(pieces if changed[0] else ()):
                pairs = [values[n] for values in changed if values]
                piece.sums.set(tl.pack([pair[lane] for pair in pairs for lane in range(2)]))

    def store(self, sums: Pieces, out: Heads, at: Corner, factors: Sequence[tl.Value]) -> None:
        """A row's four lanes first trade their 16-bit pairs, so that each stores 16 bytes."""
        buffer = out.view.buffer
        if buffer.dtype.itemsize != 2:
            super().store(sums, out, at, factors)
            return
        rows: list[list[tl.Value]] = [[] for _ in self.rows]

        def note(cell: ScorePlace, pair: tl.Value) -> None:
            scaled = pair * factors[cell.slot]
            rows[cell.slot].append(ptx.rounded_pairs(buffer.dtype, [scaled[0], scaled[1]]))

        self.update([sums], note)
        for row, words in zip(self.rows, rows, strict=True):
            for first in range(0, len(words), 4):
                own = self._transposed([words[min(first + n, len(words) - 1)] for n in range(4)])
                offset, inside = out.locate(at, row, (self.pair + first) * 8)
                with tl.when(inside):
                    ptx.store_words((buffer, offset), own)

    def _transposed(self, words: list[tl.Value]) -> tl.Value:
        """Of four lanes with four words each, lane n gets every word n."""
        for bit in 1, 2:
            partner = tl.symbol(self.lane.value() ^ bit, 32)
            is_upper = (self.lane // bit % 2).equals(1)
            for low, high in ((n, n | bit) for n in range(4) if not n & bit):
                got = tl.from_lane(tl.where(is_upper, words[low], words[high]), partner)
                words[low] = tl.where(is_upper, got, words[low])
                words[high] = tl.where(is_upper, words[high], got)
        return tl.pack(words)

    def across_rows(
        self, parts: Sequence[tl.Value], combine: Callable[[tl.Value, tl.Value], tl.Value]
    ) -> list[tl.Value]:
        values = [combine(part[0], part[1]) for part in parts]
        for bit in 1, 2:
            partner = tl.symbol(self.lane.value() ^ bit, 32)
            values = [combine(value, tl.from_lane(value, partner)) for value in values]
        return values

    def owns_rows(self) -> tl.Condition:
        return self.pair.equals(0)

    def larger(self, a: tl.Value, b: tl.Value) -> tl.Value:
        return maths.maximum(a, b)

    def by_column(
        self, read: Callable[[tl.Index], Sequence[tl.Value]]
    ) -> Callable[[ScorePlace], Sequence[tl.Value]]:
        """Each lane loads a few while the scores are formed. They meet in the warp's own table."""
        turns = ceil_div(self.block, 32)
        loaded = [read(self.lane + 32 * turn) for turn in range(turns)]
        count = len(loaded[0])
        table = tl.local(DType.float32, self.warps * turns * 32 * count, "columns")

        def place(column: tl.Index, number: int) -> tl.Index:
            pair, half = divmod(self.warp * (turns * 32) + column, 2)
            return (pair * count + number) * 2 + half

        def fill() -> None:
            ptx.warp_barrier()
            for turn, values in enumerate(loaded):
                for number, value in enumerate(values):
                    tl.store(table, place(self.lane + 32 * turn, number), value)
            ptx.warp_barrier()

        def of_column(column: tl.Index) -> list[tl.Value]:
            together = tl.load(table, place(column.at_lane(0), 0) + tl.lane(2 * count))
            return [tl.shuffle([together], [2 * n, 2 * n + 1]) for n in range(count)]

        def of_cell(cell: ScorePlace) -> list[tl.Value]:
            tl.memoize(table, fill)
            return tl.memoize((table, cell.column), lambda: of_column(cell.column))

        return of_cell
