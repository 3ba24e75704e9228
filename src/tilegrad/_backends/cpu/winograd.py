"""Winograd's convolution in one kernel, whose transformed tiles never leave the caches.

The mathematics is in `_compiler/rules/winograd.py`. A task takes a slab of tiles, transforms it
into scratch as [point][tile][channel], and then has a small product to do at each point:

    forward, input gradient   sums[tile, column] = images[tile, channel] weights[channel, column]
    weight gradient           sums[channel, column] += images'[channel, tile] gradient[tile, column]

The sums are transformed back on their way to the epilogue. Transforms alone would wait for memory,
so what they will read and write is prefetched among the multiplications.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tilegrad import _lang as tl
from tilegrad._backends.cpu.block import LINE, columns_of, sweep
from tilegrad._backends.cpu.registers import Accumulators, RegisterTile
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.accumulators import Running
from tilegrad._kernels.machine import Machine, ceil_div, round_up
from tilegrad._kernels.matmul.epilogue import Epilogue, MatmulPlan, Site
from tilegrad._kernels.matmul.problem import Axes, Product
from tilegrad._kernels.vectors import Vectors
from tilegrad._kernels.winograd import (
    Read,
    Tiling,
    Transform,
    Write,
    transform_in_scratch,
    transposed,
)

SLAB, BLOCK = 24, 64
"""The tiles of a slab, and the columns of a block, if a tile has 36 points. Fewer allow more."""
PACKED_CHANNELS = 16

Locate = Callable[[tl.Index, tl.Index, tl.Index], tl.Index]
"""From (point, row or column of the sums, k) to an operand's offset."""


def plan(product: Product, machine: Machine) -> MatmulPlan:
    tiling = Tiling(product.a.window, product.a.shape[0], product.winograd)
    if product.transposed:
        return GradientWinogradPlan(product, tiling, machine)
    return ImageWinogradPlan(product, tiling, machine)


def _even(size: int, most: int, unit: int) -> int:
    """The least multiple of `unit` that covers `size` in as few parts as `most` does."""
    return round_up(ceil_div(size, ceil_div(size, most)), unit)


@dataclass(frozen=True)
class _Turn:
    """One of the `count` turns of a main loop."""

    number: tl.Index
    count: int

    def share_of(self, lines: int) -> list[tl.Index]:
        """This turn's, if so many lines are spread evenly over the loop."""
        first = self.number * lines // self.count
        return [first + n for n in range(ceil_div(lines, self.count))]


class _AtPoints:
    """Scratch for a matrix at each point. Points lie an odd number of lines apart."""

    def __init__(self, tiling: Tiling, rows: int, columns: int, name: str) -> None:
        self.tiling, self.rows, self.columns = tiling, rows, columns
        self.pitch = round_up(columns, LINE // 2) + LINE * (columns % 128 == 0)
        self.size = (ceil_div(rows * self.pitch + LINE, LINE) | 1) * LINE
        self.buffer = tl.local(DType.float32, tiling.points * self.size, name)

    def locate(self, point: tl.Index, row: tl.Index, column: tl.Index) -> tl.Index:
        return point * self.size + row * self.pitch + column

    def locate_turned(self, point: tl.Index, column: tl.Index, row: tl.Index) -> tl.Index:
        return self.locate(point, row, column)

    def fill(self, row: tl.Index, column: tl.Index, transform: Transform, read: Read) -> None:
        """Take a tile to the points."""

        def write(i: int, j: tl.Index, value: tl.Value) -> None:
            tl.store(self.buffer, self.locate(i * self.tiling.width + j, row, column), value)

        transform_in_scratch(*transform, read, write, column.lanes)

    def restore(self, row: tl.Index, column: tl.Index, transform: Transform, write: Write) -> None:
        """Bring one back from them."""

        def read(i: tl.Index, j: int) -> tl.Value:
            return tl.load(self.buffer, self.locate(i * self.tiling.width + j, row, column))

        transform_in_scratch(*transposed(transform), read, write, column.lanes)

    def multiply(
        self,
        tile: RegisterTile,
        shape: tuple[tl.Index, tl.Index, int],
        a: tuple[tl.Buffer, Locate],
        b: tuple[tl.Buffer, Locate],
        *,
        resume: tl.Condition,
    ) -> Iterator[_Turn]:
        """At each point, a product of (rows, columns, k), in whole register tiles.

        Yields inside the innermost loop, for whatever should be spread among its turns.
        """
        rows, columns, depth = shape
        unroll = min(depth, 4 if tile.rows * tile.vectors > 12 else 8)
        panels, strips, runs = self.columns // tile.columns, self.rows // tile.rows, depth // unroll

        def step(k: tl.Index) -> None:
            a_at = [a[1](point, top + n, k) for n in range(tile.rows)]
            sums.step(a[0], a_at, b[0], b[1](point, left, k))

        with (
            tl.loop("point", self.tiling.points) as point,
            tl.loop("panel", (columns + tile.columns - 1) // tile.columns) as panel,
            tl.loop("strip", (rows + tile.rows - 1) // tile.rows) as strip,
        ):
            top, left = strip * tile.rows, panel * tile.columns
            sums = Accumulators(
                tile, self.buffer, lambda n: self.locate(point, top + n, left), resume
            )
            with tl.loop("run", runs) as run:
                number = ((point * panels + panel) * strips + strip) * runs + run
                yield _Turn(number, self.tiling.points * panels * strips * runs)
                for n in range(unroll):
                    step(run * unroll + n)
            with tl.loop("k", depth, start=runs * unroll) as k:
                step(k)
            sums.store()


@dataclass(frozen=True)
class _WinogradPlan:
    product: Product
    tiling: Tiling
    machine: Machine

    @property
    def label(self) -> str:
        return f"Winograd's tiles of {self.tiling.side}"

    def cycles(self) -> float:
        """It has no rival: the compiler has already chosen it."""
        return 0

    @property
    def channels(self) -> int:
        return self.product.a.shape[1]

    @property
    def operations(self) -> int:
        return 2 * self.tiling.points * self.tiling.count * self.channels * self.product.n

    def _scaled(self, size: int) -> int:
        return size * min(4, 36 // min(36, self.tiling.points))

    def _lines(
        self, tiles: tuple[tl.Index, int], image: Sequence[int], channels: int, turn: _Turn
    ) -> Iterator[tuple[tl.Index, tl.Index]]:
        """The turn's share of the lines that (first, count) tiles reach before any others do.

        Each is a (pixel, channel) in images of this size. They are only roughly the right ones: the
        pixels are taken in memory's order, a row of tiles ahead of a steady pace.
        """
        (first, count), pixels, grid = tiles, math.prod(image), self.tiling.grid
        number, tile = divmod(first, math.prod(grid))
        lead = image[1] * (image[0] - self.tiling.window.positions[0] + self.tiling.sides[0] - 1)
        start = number * pixels + tile * pixels // math.prod(grid) + lead
        across = ceil_div(channels, LINE)
        for line in turn.share_of(across * ceil_div(count * pixels, math.prod(grid))):
            yield start + line // across, line % across * LINE

    def _prefetch_images(
        self, tiles: tuple[tl.Index, int], first_channel: tl.Index, channels: int, turn: _Turn
    ) -> None:
        a = self.product.a
        pixels = Axes((a.shape[0], *a.shape[2:]), (a.strides[0], *a.strides[2:]))
        for pixel, channel in self._lines(tiles, a.shape[2:], channels, turn):
            tl.prefetch(a.buffer, pixels.locate(pixel) + first_channel + channel + a.corner)

    def _read_image(self, tile: tl.Index, channel: tl.Index, i: tl.Index, j: int) -> tl.Value:
        """Pixels that no window covers repeat the last that one does."""
        a, window = self.product.a, self.tiling.window
        image, *place = self.tiling.pixel(tile, i, j)
        axes = zip(place, window.positions, window.size, window.dilation, strict=True)
        h, w = (tl.minimum(at, size - 1 + (taps - 1) * gap) for at, size, taps, gap in axes)
        return tl.load(a.buffer, tl.dot((image, channel, h, w), a.strides) + a.corner)


@dataclass(frozen=True)
class ImageWinogradPlan(_WinogradPlan):
    """A task has one slab, and takes the columns by blocks.

    A launch of its own transforms the weights, as [block][point][panel][channel][column].
    """

    splits, fuses = 1, True

    @cached_property
    def tile(self) -> RegisterTile:
        return RegisterTile.choose(SLAB, self.product.n, self.machine)

    @cached_property
    def slab(self) -> int:
        count, units = self.tiling.count, self.machine.units
        return _even(ceil_div(count, units), self._scaled(SLAB), self.tile.rows)

    @cached_property
    def columns(self) -> int:
        return _even(self.product.n, BLOCK, self.tile.columns)

    @property
    def slots(self) -> int:
        return ceil_div(self.tiling.count, self.slab)

    @property
    def blocks(self) -> int:
        return ceil_div(self.product.n, self.columns)

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        size = self.blocks * self.tiling.points * self.channels * self.columns
        weights = tl.Buffer(DType.float32, size, "packed")
        return [self._pack(weights), self._multiply(weights, epilogue)]

    def _packed(self, block: tl.Index, point: tl.Index, column: tl.Index, k: tl.Index) -> tl.Index:
        panel, within = divmod(column, self.tile.columns)
        matrix = (block * self.tiling.points + point) * (self.channels * self.columns)
        return matrix + (panel * self.channels + k) * self.tile.columns + within

    def _pack(self, weights: tl.Buffer) -> tl.Kernel:
        product, tiling, width = self.product, self.tiling, self.tile.columns

        def read(column: tl.Index, r: tl.Index, s: int) -> tl.Value:
            k = (r * tiling.window.size[1] + s) * self.channels + channel
            n = block * self.columns + column
            return tl.load(product.b.buffer, *product.locate_b(tl.ZERO, n, k))

        def write(column: tl.Index, i: int, j: tl.Index, value: tl.Value) -> None:
            tl.store(weights, self._packed(block, i * tiling.width + j, column, channel), value)

        grid = self.blocks, self.columns // width, ceil_div(self.channels, PACKED_CHANNELS)
        with tl.kernel(f"pack_winograd_{product.name}", math.prod(grid)) as kernel:
            block, panel, part = tl.unravel(tl.group_index(), grid)
            first = part * PACKED_CHANNELS
            stop = tl.minimum(first + PACKED_CHANNELS, self.channels)
            with tl.loop("channel", stop, start=first) as channel:
                for column in Vectors(width, math.gcd(width, LINE)):
                    own = panel * width + column
                    ends = partial(read, own), partial(write, own)
                    transform_in_scratch(*tiling.matrices[1], *ends, column.lanes)
        return kernel

    def _multiply(self, weights: tl.Buffer, epilogue: Epilogue) -> tl.Kernel:
        product, tiling, tile = self.product, self.tiling, self.tile

        def tile_at(row: tl.Index) -> tl.Index:
            return tl.minimum(tl.group_index() * self.slab + row, tiling.count - 1)

        def finish(row: tl.Index, column: tl.Index, running: Running) -> None:
            def write(i: int, j: tl.Index, value: tl.Value) -> None:
                number, is_real = tiling.output(tile_at(row), i, j)
                with tl.when(is_real):
                    epilogue.finish(corner.moved(number, column), value, running)

            sums.restore(row, column, tiling.matrices[2], write)

        with tl.kernel(f"winograd_{product.name}", self.slots) as kernel:
            images = _AtPoints(tiling, self.slab, self.channels, "images")
            sums = _AtPoints(tiling, self.slab, self.columns, "sums")
            count = tl.minimum(tiling.count - tl.group_index() * self.slab, self.slab)
            with tl.loop("tile", (count + tile.rows - 1) // tile.rows * tile.rows) as row:
                for channel in Vectors(self.channels, LINE):
                    read = partial(self._read_image, tile_at(row), channel)
                    images.fill(row, channel, tiling.matrices[0], read)
            with tl.loop("block", self.blocks) as block:
                corner = Site(tl.ZERO, tl.ZERO, tl.ZERO, block * self.columns)
                width = tl.minimum(product.n - corner.column, self.columns)
                a, b = (images.buffer, images.locate), (weights, partial(self._packed, block))
                for turn in sums.multiply(tile, (count, width, self.channels), a, b, resume=False):
                    self._prefetch(weights, epilogue, block, turn)
                vectors = columns_of(epilogue, corner, self.columns, LINE, self.machine)
                sweep(epilogue, count, vectors, finish, epilogue.saver(tl.group_index(), corner))
        kernel.operations = self.operations
        return kernel

    def _prefetch(
        self, weights: tl.Buffer, epilogue: Epilogue, block: tl.Index, turn: _Turn
    ) -> None:
        """The next panel of weights, this block's results, and the next task's images."""
        size, first = weights.size // self.blocks, tl.group_index() * self.slab
        for line in turn.share_of(size // LINE):
            tl.prefetch(weights, block * size + line * LINE + self.channels * self.tile.columns)
        outputs = self.tiling.window.positions
        for pixel, column in self._lines((first, self.slab), outputs, self.columns, turn):
            epilogue.prefetch(Site(tl.ZERO, tl.ZERO, pixel, block * self.columns + column))
        of_task = _Turn(block * turn.count + turn.number, self.blocks * turn.count)
        self._prefetch_images((first + self.slab, self.slab), tl.ZERO, self.channels, of_task)


@dataclass(frozen=True)
class GradientWinogradPlan(_WinogradPlan):
    """A task has a block of the channels and one of the columns, over its split of the slabs."""

    @cached_property
    def depth(self) -> int:
        """The channels of a block."""
        return min(self.channels, _even(self.channels, self._scaled(BLOCK), LINE))

    @cached_property
    def tile(self) -> RegisterTile:
        return RegisterTile.choose(self.depth, self.product.n, self.machine)

    @cached_property
    def columns(self) -> int:
        return _even(self.product.n, self._scaled(BLOCK), self.tile.columns)

    @cached_property
    def slab(self) -> int:
        return _even(self.tiling.count, self._scaled(SLAB + 8), 4)

    @property
    def slots(self) -> int:
        return ceil_div(self.channels, self.depth)

    @property
    def blocks(self) -> int:
        return ceil_div(self.product.n, self.columns)

    @cached_property
    def splits(self) -> int:
        slabs = ceil_div(self.tiling.count, self.slab)
        wanted = ceil_div(2 * self.machine.units, self.slots * self.blocks)
        return ceil_div(slabs, ceil_div(slabs, wanted))

    @property
    def fuses(self) -> bool:
        return self.splits == 1

    def _read_gradient(self, wanted: tl.Index, column: tl.Index, i: tl.Index, j: int) -> tl.Value:
        b, tiling = self.product.b, self.tiling
        tile = tl.minimum(wanted, tiling.count - 1)
        offset = tl.dot(tiling.pixel(tile, i, j), b.rows.strides) + b.columns.locate(column)
        is_real = tl.all_of(wanted < tiling.count, tiling.output(tile, i, j)[1])
        return tl.load(b.buffer, offset + b.offset, is_real)

    def _prefetch(self, first: tl.Index, corner: Site, turn: _Turn) -> None:
        """Both operands of the slab that begins with tile `first`."""
        b, tiles = self.product.b, (first, self.slab)
        self._prefetch_images(tiles, corner.row, self.depth, turn)
        for pixel, column in self._lines(tiles, self.tiling.window.positions, self.columns, turn):
            tl.prefetch(b.buffer, b.locate(tl.ZERO, pixel, corner.column + column))

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        product, tiling = self.product, self.tiling
        grid, slabs = (self.splits, self.slots, self.blocks), ceil_div(tiling.count, self.slab)
        share, lanes = ceil_div(slabs, self.splits), math.gcd(self.columns, LINE)

        def transform(row: tl.Index, wanted: tl.Index) -> None:
            tile = tl.minimum(wanted, tiling.count - 1)
            for channel in Vectors(self.channels, LINE).in_block(corner.row, self.depth):
                read = partial(self._read_image, tile, corner.row + channel)
                images.fill(row, channel, tiling.matrices[0], read)
            for column in Vectors(product.n, lanes).in_block(corner.column, self.columns):
                read = partial(self._read_gradient, wanted, corner.column + column)
                gradient.fill(row, column, tiling.matrices[2], read)

        def finish(channel: tl.Index, column: tl.Index, running: Running) -> None:
            def write(r: int, s: tl.Index, value: tl.Value) -> None:
                row = (r * tiling.window.size[1] + s) * self.channels + channel
                epilogue.prefetch(corner.moved(row + 2, column.at_lane(0)))
                epilogue.finish(corner.moved(row, column), value, running)

            sums.restore(channel, column, tiling.matrices[1], write)

        with tl.kernel(f"winograd_{product.name}", math.prod(grid)) as kernel:
            split, slot, block = tl.unravel(tl.group_index(), grid)
            corner = Site(split, tl.ZERO, slot * self.depth, block * self.columns)
            depth = tl.minimum(self.channels - corner.row, self.depth)
            width = tl.minimum(product.n - corner.column, self.columns)
            images = _AtPoints(tiling, self.slab, self.depth, "images")
            gradient = _AtPoints(tiling, self.slab, self.columns, "gradient")
            sums = _AtPoints(tiling, round_up(self.depth, self.tile.rows), self.columns, "sums")
            a, b = ((each.buffer, each.locate_turned) for each in (images, gradient))
            with tl.loop("slab", tl.minimum(slabs - split * share, share)) as slab:
                with tl.loop("tile", self.slab) as row:
                    transform(row, (split * share + slab) * self.slab + row)
                shape = depth, width, self.slab
                for turn in sums.multiply(self.tile, shape, a, b, resume=slab >= 1):
                    self._prefetch((split * share + slab + 1) * self.slab, corner, turn)
            vectors = columns_of(epilogue, corner, self.columns, LINE, self.machine)
            sweep(epilogue, depth, vectors, finish, epilogue.saver(slot, corner))
        kernel.operations = self.operations
        return [kernel]
