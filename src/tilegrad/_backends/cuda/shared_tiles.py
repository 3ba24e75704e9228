"""Operands of `mma.sync` in shared memory: how they get there, and how warps read them.

A tile keeps the orientation that it has in global memory, and is turned as warps read it.
It comes by asynchronous copies, which fill any padding with zeros. An operand whose lines are not
runs of 4 aligned bytes cannot be copied that way, and on sm_75 none can. Those wait in registers
while a step multiplies, and are stored after it.

The eight lines that a warp reads at once must lie on different banks. Either each line is padded,
or it is swizzled: its 16-byte chunks change places according to its number.
"""

import copy
import functools
from collections.abc import Callable

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx

Locate = Callable[[tl.Index, tl.Index], tuple[tl.Index, tl.Condition]]
"""From (position along m or n, k) to an element's offset, and whether it is present."""
PendingStore = Callable[[], None]


def pitch_for(length: int, mma: ptx.Mma, *, along_k: bool = True) -> int:
    """Of a padded line."""
    unit = mma.depth // 2 if along_k else 8
    return (length // unit | 1) * unit


def _is_one_piece(offset: tl.Index, present: tl.Condition, lanes: int) -> bool:
    start = offset.run_start()
    is_whole = isinstance(present, bool) or present.lanes == 1
    return start is not None and start.alignment >= lanes and is_whole


class SharedTile:
    """A ring of `stages`, each of `shape` (positions, k), which `threads` threads fill together."""

    def __init__(
        self,
        source: tl.Buffer,
        shape: tuple[int, int],
        *,
        along_k: bool,
        stages: int,
        threads: int,
        mma: ptx.Mma,
        swizzled: bool = False,
    ) -> None:
        self.source, self.along_k, self.threads, self.mma = source, along_k, threads, mma
        self.lines, self.length = shape if along_k else shape[::-1]
        self.swizzled = swizzled
        self.pitch = self.length if swizzled else pitch_for(self.length, mma, along_k=along_k)
        self.ring = tl.local(mma.dtype, stages * self.lines * self.pitch, "ring")

    def address(
        self, stage: tl.Integer, position: tl.Index, k: tl.Index
    ) -> tuple[tl.Buffer, tl.Index]:
        line, along = (position, k) if self.along_k else (k, position)
        if self.swizzled:
            width = self.mma.depth // 2
            chunks = min(8, self.length // width)
            outer, chunk, inner = tl.unravel(along, (0, chunks, width))
            chunk = tl.symbol(chunk.value() ^ (line % 8 // (8 // chunks)).value(), chunks)
            along = (outer * chunks + chunk) * width + inner
        return self.ring, (line + stage * self.lines) * self.pitch + along

    def transposed(self) -> "SharedTile":
        """The same memory, with the positions as k."""
        other = copy.copy(self)
        other.along_k = not self.along_k
        return other

    def fetch(
        self, stage: tl.Integer, locate: Locate, wanted: tl.Condition = True
    ) -> list[PendingStore]:
        """Start the widest copies or loads that are aligned. Loads must be stored later."""
        size, itemsize = self.lines * self.length, self.mma.dtype.itemsize
        widths = [
            n // itemsize for n in (16, 8, 4) if n == 4 or n * self.threads <= size * itemsize
        ]

        def shares(lanes: int) -> list[tuple[tl.Condition, tl.Index, tl.Index, tl.Condition]]:
            """Whether the thread has each piece, its place in the ring, and where it is found."""
            found = []
            for first in range(0, size // lanes, self.threads):
                piece = tl.thread_index() + first
                line, along = divmod(piece * lanes + tl.lane(lanes), self.length)
                at = (line, along) if self.along_k else (along, line)
                own, place = tl.all_of(wanted, piece < size // lanes), self.address(stage, *at)[1]
                found.append((own, place, *locate(*at)))
            return found

        for lanes in widths:
            if all(_is_one_piece(*each[2:], lanes) for each in shares(lanes)):
                started = (self._start(lanes * itemsize, *each) for each in shares(lanes))
                return list(filter(None, started))
        return [
            functools.partial(
                tl.store, self.ring, to, tl.load(self.source, at, tl.all_of(own, x)), own
            )
            for own, to, at, x in shares(widths[0])
        ]

    def _start(
        self, nbytes: int, own: tl.Condition, to: tl.Index, at: tl.Index, present: tl.Condition
    ) -> PendingStore | None:
        target, source = (self.ring, to.at_lane(0)), (self.source, at.at_lane(0))
        if not self.mma.turing:
            with tl.when(own):
                self.mma.copy(target, source, nbytes, present)
            return None
        words = ptx.load_piece(source, nbytes, tl.all_of(own, present))

        def store() -> None:
            with tl.when(own):
                ptx.store_piece(target, words)

        return store

    def fragment(
        self,
        stage: tl.Integer,
        position: tl.Integer,
        k: tl.Integer,
        *,
        k_first: bool,
        paired: bool = False,
    ) -> tl.Value:
        """16 positions by 32 bytes, in quarters that step first along k (B) or across it (A).

        A lane has tf32 numbers that are four apart along k or, if they are `paired`, neighbours.
        """
        is_tf32, half = self.mma.dtype.itemsize == 4, self.mma.depth // 2
        if is_tf32 and not self.along_k:  # ldmatrix cannot turn these.
            across, deep = divmod(tl.thread_index() % 32, 4)
            quarters = [(a, d) if k_first else (d, a) for a in range(2) for d in range(2)]
            ks = [k + (2 * deep + d if paired else deep + half * d) for d in range(2)]
            places = [(position + across + 8 * a, ks[d]) for a, d in quarters]
            values = [tl.load(*self.address(stage, *each)) for each in places]
            return self.mma.to_tf32(tl.pack(values).bits_as(tl.Type.U32))
        high, low, row = tl.unravel(tl.thread_index() % 32, (2, 2, 8))
        across, deep = (high * 8, low * half) if k_first else (low * 8, high * half)
        across, deep = (across + row, deep) if self.along_k else (across, deep + row)
        address = self.address(stage, position + across, k + deep)
        words = ptx.load_matrices(address, transposed=not self.along_k)
        return self.mma.to_tf32(words) if is_tf32 else words

    def columns(
        self, stage: tl.Integer, left: tl.Integer, k: tl.Integer, *, paired: bool = False
    ) -> Callable[[int], tl.Value]:
        """What gives the fragments of B, by their column counted from `left`."""
        return lambda column: self.fragment(stage, left + column, k, k_first=True, paired=paired)


class WarpSums:
    """A warp's accumulators: `slabs` of 16 rows, by `columns`."""

    def __init__(self, mma: ptx.Mma, slabs: int, columns: int) -> None:
        self.mma = mma
        self.sums = {
            (slab, left): tl.zeros(4, "sum")
            for slab in range(slabs)
            for left in range(0, columns, 8)
        }

    def add(self, lefts: list[tl.Value], right: Callable[[int], tl.Value]) -> None:
        self.mma.add_product(self.sums, lefts, right)

    def pairs(self) -> list[tuple[tl.Index, tl.Index, tl.Value]]:
        """(row, columns, sums) for each pair of neighbours that this thread holds."""
        row, pair = divmod(tl.thread_index() % 32, 4)
        return [
            (
                row + 16 * slab + 8 * half,
                pair * 2 + left + tl.lane(2),
                tl.shuffle([total.get()], [2 * half, 2 * half + 1]),
            )
            for (slab, left), total in self.sums.items()
            for half in range(2)
        ]
