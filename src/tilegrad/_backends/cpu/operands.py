"""How a CPU product's operands reach its register tiles, in words of 32 bits.

A word is one float32 or, for the processor's bfloat16 dot product, two steps of k side by side. B
is always packed into panels, one tile wide, as [word][column]. A is read where it lies, if it can
be: images come padded, so each element is at (its row's offset) + (its column's offset), and along
k the offsets advance in evenly strided runs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tilegrad import _lang as tl
from tilegrad._backends.cpu.block import LINE
from tilegrad._backends.cpu.registers import RegisterTile, paired, transpose, widened
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.machine import ceil_div, round_up
from tilegrad._kernels.matmul.epilogue import Site
from tilegrad._kernels.matmul.problem import Axes, Product
from tilegrad._kernels.vectors import Vectors

AHEAD = 8
"""How many lines before it is copied one is prefetched."""
PANEL_BYTES = 20 << 10
"""A panel of B takes most of a 32 KiB L1 cache, and leaves the rest to A."""


@dataclass(frozen=True)
class Packing:
    """The words of k are cut into chunks, and chunks into runs. The last chunk may be short."""

    product: Product
    tile: RegisterTile

    @cached_property
    def depth(self) -> Axes:
        """The words along k, as they lie in A or in its copy."""
        if self.tile.pairs:
            return Axes((round_up(ceil_div(self.product.k, 2), 4),), (1,))
        return (self.product.a.rows if self.product.transposed else self.product.a.columns).merged()

    @cached_property
    def most(self) -> int:
        """A transposed A takes a line of the cache for every word, so its chunks are short."""
        return 128 if self.product.transposed else max(128, PANEL_BYTES // (4 * self.tile.columns))

    @cached_property
    def run(self) -> int:
        longest = max(self.depth.shape[-1], 1)
        if len(self.depth.shape) == 1:
            return math.gcd(longest, 8)
        return max(size for size in range(1, min(longest, self.most) + 1) if longest % size == 0)

    @cached_property
    def chunk(self) -> int:
        total, unit = max(self.depth.size, 1), math.lcm(self.run, self.tile.lanes)
        unit = unit if unit <= self.most else self.run
        return round_up(ceil_div(total, ceil_div(total, self.most // unit * unit)), unit)

    @cached_property
    def chunks(self) -> int:
        return ceil_div(self.depth.size, self.chunk)

    @cached_property
    def copies_a(self) -> bool:
        """Lines that lie a large power of two apart fight over a few sets of the cache."""
        product, lanes = self.product, self.tile.lanes
        pitch = product.a.rows.merged().strides[-1]
        if self.tile.pairs or not has_whole_vectors(product, lanes):
            return self.tile.pairs
        return pitch % 128 == 0 if product.transposed else pitch % 1024 == self.chunk % lanes == 0

    def read_a(self, group: tl.Index, m: tl.Index, word: tl.Index) -> tl.Value:
        product = self.product
        return self._words(
            lambda k: tl.load(product.a.buffer, *product.locate_a(group, m, k)), word
        )

    def read_b(self, group: tl.Index, n: tl.Index, word: tl.Index) -> tl.Value:
        product = self.product
        return self._words(
            lambda k: tl.load(product.b.buffer, *product.locate_b(group, n, k)), word
        )

    def _words(self, read: Callable[[tl.Index], tl.Value], word: tl.Index) -> tl.Value:
        if not self.tile.pairs:
            return read(word)
        if word.lanes == 1:
            return paired(read(word * 2), read(word * 2 + 1))
        lanes = word.lanes
        halves = [read(word.at_lane(0) * 2 + tl.lane(lanes) + start) for start in (0, lanes)]
        return paired(*(tl.shuffle(halves, range(first, 2 * lanes, 2)) for first in range(2)))

    def pack_b(
        self, target: tuple[tl.Buffer, tl.Index], corner: Site, chunk: tl.Index, columns: int
    ) -> None:
        """Copy a chunk of some columns of B to `target`, as [panel][word][column].

        What lies beyond B may be left as it was, since no sum that is used depends on it.
        """
        lanes, width, size = self.tile.lanes, self.tile.columns, self.chunk

        def write(vector: tl.Index, word: tl.Index, value: tl.Value) -> None:
            panel, column = divmod(vector * lanes, width)
            offset = (panel * size + word) * width + column + tl.lane(value.lanes)
            tl.store(target[0], target[1] + offset, value)

        *outer, contiguous = self.product.b.rows.merged().shape
        if self.product.b_along_k and size % lanes == 0 and (contiguous % lanes == 0 or not outer):
            along_k = Vectors(self.depth.size, lanes)
            with tl.loop("vector", columns // lanes) as vector:
                with tl.loop("square", size // lanes) as square:
                    left = corner.column + vector * lanes
                    for words in along_k.numbered(chunk * (size // lanes) + square):
                        rows = [self.read_b(corner.group, left + n, words) for n in range(lanes)]
                        for row, value in enumerate(transpose([widened(x, lanes) for x in rows])):
                            write(vector, square * lanes + row, value)
            return
        along_n = Vectors(self.product.n, lanes)
        with tl.loop("word", size) as word, tl.loop("panel", columns // width) as panel:
            for own in range(self.tile.vectors):
                vector = panel * self.tile.vectors + own
                for at in along_n.numbered(corner.column // lanes + vector):
                    write(vector, word, self.read_b(corner.group, at, chunk * size + word))
            k = (chunk * size + word + AHEAD) * (1 + self.tile.pairs)
            for column in range(0, width, LINE):
                ahead = self.product.b.locate(
                    corner.group, k, corner.column + panel * width + column
                )
                tl.prefetch(self.product.b.buffer, ahead)

    def prefetch_b(
        self, corner: Site, chunk: tl.Index, columns: int, part: tl.Index, parts: int
    ) -> None:
        """One of so many parts of what `pack_b` will read."""
        product, depth = self.product, self.chunk * (1 + self.tile.pairs)
        width = 4 * LINE // product.b.buffer.dtype.itemsize
        lines, length = (columns, depth) if product.b_along_k else (depth, columns)
        across = ceil_div(length, width)
        each = ceil_div(lines * across, parts)
        with tl.loop("line", each) as number:
            line, piece = divmod(part * each + number, across)
            n, k = (line, piece * width) if product.b_along_k else (piece * width, line)
            offset = product.b.locate(corner.group, chunk * depth + k, corner.column + n)
            tl.prefetch(product.b.buffer, offset)


def has_whole_vectors(product: Product, lanes: int) -> bool:
    """Whether A can be copied without gathers."""
    run = product.a.columns.merged()
    return run.strides[-1] == 1 and run.shape[-1] % lanes == 0


class RowsInPlace:
    """A task's rows of A where they lie, through a table of their offsets."""

    def __init__(self, packing: Packing, corner: Site, rows: int) -> None:
        self.packing, product = packing, packing.product
        self.buffer, self.stride = product.a.buffer, packing.depth.strides[-1]
        self.starts = tl.local(DType.int32, rows, "starts")
        axes = product.a.columns if product.transposed else product.a.rows
        with tl.loop("row", rows) as row:
            start = axes.locate(tl.minimum(corner.row + row, product.m - 1))
            start += product.a.groups.locate(corner.group) + product.a.corner
            tl.store(self.starts, row, start.value().to(tl.Type.I32))

    def prepare(self, chunk: tl.Index) -> None:
        pass

    def prefetch(self, strip: tl.Index, chunk: tl.Index) -> None:
        """Rows that lie far apart are too short for the processor to notice a pattern."""
        packing = self.packing
        if (
            packing.depth.strides == (1,)
            and packing.product.a.rows.merged().strides[-1] > packing.chunk
        ):
            rows = self.strip(tl.minimum(strip, self.starts.size // packing.tile.rows - 1))
            with tl.loop("line", ceil_div(packing.chunk, LINE)) as line:
                for row in rows:
                    tl.prefetch(self.buffer, row + chunk * packing.chunk + line * LINE)

    def strip(self, number: tl.Index) -> list[tl.Index]:
        count = self.packing.tile.rows
        offsets = (tl.load(self.starts, number * count + row) for row in range(count))
        return [tl.symbol(each, self.buffer.size + 1) for each in offsets]

    def run_start(self, chunk: tl.Index, number: tl.Index) -> tl.Index:
        return self.packing.depth.locate(chunk * self.packing.chunk + number * self.packing.run)


class RowsCopied:
    """A chunk of a task's rows of A, copied to scratch the same way round."""

    def __init__(self, packing: Packing, corner: Site, rows: int) -> None:
        self.packing, self.corner, self.turned = packing, corner, packing.product.transposed
        lanes = packing.tile.lanes
        self.lines, length = (
            (packing.chunk, rows + lanes - 1) if self.turned else (rows, packing.chunk)
        )
        self.vectors = ceil_div(length, lanes)
        self.pitch = (ceil_div(self.vectors * lanes, LINE) | 1) * LINE  # Odd, to use every set.
        self.stride = self.pitch if self.turned else 1
        self.buffer = tl.local(DType.float32, self.lines * self.pitch, "rows")
        # Copies start at whole vectors, and a block of rows may not.
        self.top, self.skipped = divmod(corner.row, lanes if self.turned else 1)

    def prepare(self, chunk: tl.Index) -> None:
        packing, lanes = self.packing, self.packing.tile.lanes
        with tl.loop("line", self.lines) as line, tl.loop("vector", self.vectors) as vector:
            along = vector * lanes + tl.lane(lanes)
            m, word = (self.top * lanes + along, line) if self.turned else (self.top + line, along)
            value = packing.read_a(self.corner.group, m, chunk * packing.chunk + word)
            tl.store(self.buffer, line * self.pitch + along, value)
            m, word = (m, word + AHEAD) if self.turned else (m + AHEAD, word)
            k = (chunk * packing.chunk + word).at_lane(0) * (1 + packing.tile.pairs)
            offset, _ = packing.product.locate_a(self.corner.group, m.at_lane(0), k)
            tl.prefetch(packing.product.a.buffer, offset)

    def prefetch(self, strip: tl.Index, chunk: tl.Index) -> None:
        pass

    def strip(self, number: tl.Index) -> list[tl.Index]:
        count, step = self.packing.tile.rows, 1 if self.turned else self.pitch
        return [(self.skipped + number * count + row) * step for row in range(count)]

    def run_start(self, chunk: tl.Index, number: tl.Index) -> tl.Index:
        return number * (self.packing.run * self.stride)
