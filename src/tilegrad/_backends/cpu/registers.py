"""Pieces of CPU kernels that live in vector registers: the outer-product tile and the transpose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._kernels.machine import Machine, ceil_div


@dataclass(frozen=True)
class RegisterTile:
    """`rows` by `vectors` accumulators. A step loads one row of B and broadcasts a column of A.

    With `pairs`, each word of A and B holds two bfloat16, and a step adds both products.
    """

    rows: int
    vectors: int
    lanes: int
    pairs: bool = False

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @staticmethod
    def choose(m: int, n: int, machine: Machine) -> "RegisterTile":
        """The tile that wastes least on padding and on loads, among those that do not spill.

        4 by 3 would just fit in 16 registers, but LLVM needs one to spare.
        """
        shapes = [(6, 2), (3, 3), (5, 2), (4, 2), (8, 1)]
        if machine.registers == 32:
            shapes = [(6, 4), (8, 3), (8, 2), (5, 4), (8, 1)]

        def cost(tile: RegisterTile) -> float:
            products, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
            tiles = ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
            return tiles * (max(products, loads, 8) + 0.2 * loads + 0.4 * tile.vectors)

        return min((RegisterTile(*shape, machine.lanes) for shape in shapes), key=cost)


class Accumulators:
    """A tile of C in registers. `place(row)` is the offset in `buffer` of that row's first sum.

    They start from zero, and join any sums to `resume` only at the end, which rounds far less.
    """

    def __init__(
        self,
        tile: RegisterTile,
        buffer: tl.Buffer,
        place: Callable[[int], tl.Index],
        resume: tl.Condition,
    ) -> None:
        self.tile, self.buffer, self.place, self.resume = tile, buffer, place, resume
        self.sums = {
            (row, vector): tl.zeros(tile.lanes, "sum")
            for row in range(tile.rows)
            for vector in range(tile.vectors)
        }

    def _offset(self, row: int, vector: int) -> tl.Index:
        return self.place(row) + vector * self.tile.lanes + tl.lane(self.tile.lanes)

    def step(self, a: tl.Buffer, a_at: Sequence[tl.Index], b: tl.Buffer, b_at: tl.Index) -> None:
        lanes = self.tile.lanes
        row_of_b = [tl.load(b, b_at + v * lanes + tl.lane(lanes)) for v in range(self.tile.vectors)]
        for row, offset in enumerate(a_at):
            factor = tl.load(a, offset)
            for vector, values in enumerate(row_of_b):
                total = self.sums[row, vector]
                total.set((dot_pairs if self.tile.pairs else tl.fma)(factor, values, total.get()))

    def store(self) -> None:
        with tl.when(self.resume):
            for key, total in self.sums.items():
                total.set(total.get() + tl.load(self.buffer, self._offset(*key)))
        for key, total in self.sums.items():
            tl.store(self.buffer, self._offset(*key), total.get())


def paired(low: tl.Value, high: tl.Value) -> tl.Value:
    """Two values that are exact in bfloat16, in one word."""
    bits = (low.bits_as(tl.Type.U32) >> 16) | high.bits_as(tl.Type.U32)
    return bits.bits_as(tl.Type.F32)


def dot_pairs(a: tl.Value, b: tl.Value, total: tl.Value) -> tl.Value:
    return tl.compute("dot_pairs", a, b, total)


def widened(vector: tl.Value, lanes: int) -> tl.Value:
    """With copies of its last lane after it."""
    if vector.lanes == lanes:
        return vector
    return tl.shuffle([vector], [min(lane, vector.lanes - 1) for lane in range(lanes)])


def transpose(rows: Sequence[tl.Value]) -> list[tl.Value]:
    """A square of vectors, turned. Each round exchanges one bit of the row with one of the lane."""
    rows, size, bit = list(rows), len(rows), 1
    while bit < size:
        low = [lane + (size - bit) * bool(lane & bit) for lane in range(size)]
        high = [lane + bit for lane in low]
        for row in (row for row in range(size) if not row & bit):
            pair = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = tl.shuffle(pair, low), tl.shuffle(pair, high)
        bit *= 2
    return rows
