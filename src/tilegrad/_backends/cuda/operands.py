"""How Hopper's copy engine fetches the operands of a product.

A stage holds 128 bytes of k. An operand that is contiguous along k comes as one box, of all the
tile's rows. One that is not comes as squares of 64 by 64, which the tensor cores turn. They can do
that only for 16-bit floats.

A box never spans two taps. Where a tap's channels do not fill its last box, the engine adds zeros.

Fetching every pixel once for each tap is more than the L2 cache can do beside a narrow tile. But at
stride 1, the next tap along a row is the same box from one pixel further on: see `TapRow`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.tensor_maps import Im2colMap, TiledMap, box_width
from tilegrad._kernels.machine import round_up
from tilegrad._kernels.matmul.problem import Product, Windows, overhang

SQUARE, MOST_HALO = 64, 32
CopyBox = Callable[[ptx.Address, tl.Index, tl.Index, tl.Index, ptx.Address], None]
"""Starts the copy to a place of the box at (group, contiguous coordinate, other coordinate)."""


@dataclass(frozen=True)
class Boxes:
    """An axis of `size`, in runs that each begin a new box of `width`."""

    size: int
    run: int
    width: int

    @property
    def padded_run(self) -> int:
        return round_up(self.run, self.width)

    @property
    def count(self) -> int:
        return self.size // self.run * self.padded_run // self.width

    def unpadded(self, position: tl.Index) -> tl.Index:
        """For a position among the zeros, at least `size`."""
        if self.run in (self.size, self.padded_run):
            return position
        number, within = divmod(position, self.padded_run)
        real = tl.where(within < self.run, (number * self.run + within).value(), self.size)
        return tl.symbol(real, max(position.high, self.size) + 1)

    def start(self, box: tl.Index) -> tl.Index:
        if self.run in (self.size, self.padded_run):
            return box * self.width
        number, within = divmod(box, self.padded_run // self.width)
        return number * self.run + within * self.width


@dataclass(frozen=True)
class Operand:
    """The tile takes `extent` of the operand's positions, which are `across` k."""

    copy_box: CopyBox
    along_k: bool
    extent: int
    across: Boxes

    @property
    def lines(self) -> int:
        """The lines of 128 bytes that it fills in a stage."""
        return self.extent if self.along_k else round_up(self.extent, SQUARE)

    def fetch(
        self, target: ptx.Address, group: tl.Index, first: tl.Index, k: tl.Index, done: ptx.Address
    ) -> None:
        if self.along_k:
            self.copy_box(target, group, k, first, done)
            return
        for box in range(self.lines // SQUARE):
            # Boxes past the edge repeat the last one. The epilogue drops their results.
            number = tl.minimum(first // SQUARE + box, self.across.count - 1)
            square = target[0], target[1] + box * SQUARE**2
            self.copy_box(square, group, self.across.start(number) + first % SQUARE, k, done)


@dataclass(frozen=True)
class TapRow:
    """One box serves a whole row of the window: its `taps` begin `shift` rows of the box apart.

    For that, the boxes are of `windows` one tap wide, which go on past the `width` real ones to
    the end of the padding. The tile's rows for those, and for its `halo`, are never stored.
    """

    windows: Windows
    width: int
    taps: int
    shift: int

    @staticmethod
    def of(product: Product) -> "TapRow | None":
        a, window = product.a, product.a.window
        (height, taps), (rows, width), shift = window.size, window.positions, window.dilation[1]
        if product.transposed or taps < 2 or window.stride[1] > 1 or _run_of(a) != a.shape[1]:
            return None
        halo = (taps - 1) * shift
        shared = min(halo, *overhang(window, a.shape[2:])[1])  # Zeros that also begin the next row.
        narrow = replace(window, size=(height, 1), positions=(rows, width + halo - shared))
        return TapRow(replace(a, window=narrow), width, taps, shift) if halo <= MOST_HALO else None

    @property
    def halo(self) -> int:
        return (self.taps - 1) * self.shift

    def window(self, row: tl.Index) -> tuple[tl.Index, tl.Condition]:
        """The row of the product that is `row` here, and whether there is one."""
        line, place = divmod(row, self.windows.window.positions[1])
        return line * self.width + place, place < self.width

    def operand(self, extent: int) -> Operand | None:
        copy, size = _from_windows(self.windows, extent), self.windows.rows.size
        return Operand(copy, True, extent, Boxes(size, size, 1)) if copy else None


def _from_matrix(source: TiledMap) -> CopyBox | None:
    def copy(
        target: ptx.Address, group: tl.Index, inner: tl.Index, outer: tl.Index, done: ptx.Address
    ) -> None:
        ptx.copy_tile(target, source, tl.unravel(group, source.batch.shape), outer, inner, done)

    return copy if source.is_valid else None


def _is_matrix(windows: Windows) -> bool:
    lines, run = windows.rows.merged(), windows.columns.merged()
    return _is_unpadded(windows) and len(lines.shape) == 1 and run.strides == (1,)


def _is_unpadded(windows: Windows) -> bool:
    return overhang(windows.window, windows.shape[2:]) == [(0, 0), (0, 0)]


def _in_long_runs(windows: Windows) -> Windows:
    """If it fills boxes better, the same matrix from pixels that each hold a row of the window."""
    window, (images, channels, height, width) = windows.window, windows.shape
    run, box = windows.columns.merged(), box_width(windows.buffer)
    if (
        not _is_unpadded(windows)
        or not channels % box
        or run.shape[-1] % box
        or run.strides[-1] != 1
    ):
        return windows
    return replace(
        windows,
        shape=(images, channels * window.size[1], height, width - window.size[1] + 1),
        window=replace(window, size=(window.size[0], 1)),
    )


def _run_of(windows: Windows) -> int:
    """How many of its columns follow each other in one box after another."""
    return windows.columns.size if _is_matrix(windows) else _in_long_runs(windows).shape[1]


def boxes_along_k(product: Product) -> Boxes:
    run = product.k if product.transposed else _run_of(product.a)
    return Boxes(product.k, run, box_width(product.a.buffer))


def _from_windows(windows: Windows, rows: int) -> CopyBox | None:
    if _is_matrix(windows):
        lines = windows.rows.merged()
        matrix = windows.columns.size, lines.size, lines.strides[0], rows, windows.groups.merged()
        return _from_matrix(TiledMap(windows.buffer, windows.corner, *matrix))
    windows = _in_long_runs(windows)
    window, source = windows.window, Im2colMap(windows, rows)

    def copy(
        target: ptx.Address, _: tl.Index, column: tl.Index, row: tl.Index, done: ptx.Address
    ) -> None:
        image, p, q = tl.unravel(row, windows.rows.shape)
        r, s, channel = tl.unravel(column, windows.columns.shape)
        h, w = p * window.stride[0] - window.padding[0], q * window.stride[1] - window.padding[1]
        tap = s * window.dilation[1], r * window.dilation[0]
        ptx.copy_windows(target, source, (channel, w, h, image), tap, done)

    return copy if source.is_valid and windows.groups.size == 1 else None


def operand_a(product: Product, extent: int) -> Operand | None:
    copy = _from_windows(product.a, SQUARE if product.transposed else extent)
    across = Boxes(product.m, _run_of(product.a) if product.transposed else product.m, SQUARE)
    return Operand(copy, not product.transposed, extent, across) if copy else None


def operand_b(product: Product, extent: int) -> Operand | None:
    b, depth = product.b, product.b.rows.merged()
    (pitch,) = b.columns.strides
    copy, batch = None, b.groups.merged()
    if pitch == 1 and len(depth.shape) == 1:
        copy = _from_matrix(
            TiledMap(b.buffer, b.offset, product.n, product.k, depth.strides[0], SQUARE, batch)
        )
    elif depth.strides == (1,):
        copy = _from_matrix(
            TiledMap(b.buffer, b.offset, product.k, product.n, pitch, extent, batch)
        )
    elif product.b_along_k and product.groups == 1:
        copy = _from_taps(product, extent)
    across = Boxes(product.n, product.n, SQUARE)
    return Operand(copy, product.b_along_k, extent, across) if copy else None


def _from_taps(product: Product, extent: int) -> CopyBox | None:
    """Weights for an input gradient: each tap is a band of rows in one matrix, in any order."""
    b, depth = product.b, product.b.rows.merged()
    (pitch,), run = b.columns.strides, depth.shape[-1]
    bands = b.offset, *depth.strides[:-1]
    is_cut_alike = run % box_width(b.buffer) == 0 or run == _run_of(product.a)
    if not is_cut_alike or pitch < run or any(each % pitch for each in bands):
        return None
    source = TiledMap(b.buffer, 0, run, b.buffer.size // pitch, pitch, extent)

    def copy(
        target: ptx.Address, _: tl.Index, k: tl.Index, column: tl.Index, done: ptx.Address
    ) -> None:
        *tap, inner = tl.unravel(k, depth.shape)
        band = tl.dot(tap, [each // pitch for each in depth.strides[:-1]]) + b.offset // pitch
        ptx.copy_tile(target, source, (), band + column, inner, done)

    return copy if source.is_valid else None
