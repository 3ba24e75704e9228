"""How Hopper's copy engine fetches the operands of a product.

A stage holds 128 bytes of k. An operand that is contiguous along k comes as one box, of all the
tile's rows. One that is not comes as squares of 64 by 64, which the tensor cores turn. They can do
that only for 16-bit floats.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._backends.cuda.tensor_maps import Im2colMap, TiledMap, box_width
from tilegrad._kernels.machine import ceil_div
from tilegrad._kernels.matmul.problem import Product, Windows, overhang

SQUARE = 64
CopyBox = Callable[[ptx.Address, tl.Index, tl.Index, tl.Index, ptx.Address], None]
"""Starts the copy to a place of the box at (group, contiguous coordinate, other coordinate)."""


@dataclass(frozen=True)
class Operand:
    """The tile takes `extent` of the operand's `size` positions along m or n."""

    copy_box: CopyBox
    along_k: bool
    extent: int
    size: int

    def fetch(
        self, target: ptx.Address, group: tl.Index, first: tl.Index, k: tl.Index, done: ptx.Address
    ) -> None:
        if self.along_k:
            self.copy_box(target, group, k, first, done)
            return
        for box in range(self.extent // SQUARE):
            # Boxes past the edge repeat the last one. The epilogue drops their results.
            number = tl.minimum(first // SQUARE + box, ceil_div(self.size, SQUARE) - 1)
            self.copy_box((target[0], target[1] + box * SQUARE**2), group, number * SQUARE, k, done)


def _from_matrix(source: TiledMap) -> CopyBox | None:
    def copy(
        target: ptx.Address, group: tl.Index, inner: tl.Index, outer: tl.Index, done: ptx.Address
    ) -> None:
        ptx.copy_tile(target, source, tl.unravel(group, source.batch.shape), outer, inner, done)

    return copy if source.is_valid else None


def _from_windows(windows: Windows, rows: int) -> CopyBox | None:
    window, lines, run = windows.window, windows.rows.merged(), windows.columns.merged()
    unpadded = overhang(window, windows.shape[2:]) == [(0, 0), (0, 0)]
    if unpadded and len(lines.shape) == 1 and run.strides == (1,):
        matrix = run.size, lines.size, lines.strides[0], rows, windows.groups.merged()
        return _from_matrix(TiledMap(windows.buffer, windows.corner, *matrix))
    if windows.groups.size > 1:
        return None
    box = box_width(windows.buffer)
    if unpadded and windows.shape[1] % box and run.shape[-1] % box == 0 and run.strides[-1] == 1:
        windows = _row_as_channels(windows)
        window = windows.window
    source = Im2colMap(windows, rows)

    def copy(
        target: ptx.Address, _: tl.Index, column: tl.Index, row: tl.Index, done: ptx.Address
    ) -> None:
        image, p, q = tl.unravel(row, windows.rows.shape)
        r, s, channel = tl.unravel(column, windows.columns.shape)
        h, w = p * window.stride[0] - window.padding[0], q * window.stride[1] - window.padding[1]
        tap = s * window.dilation[1], r * window.dilation[0]
        ptx.copy_windows(target, source, (channel, w, h, image), tap, done)

    return copy if source.is_valid else None


def _row_as_channels(windows: Windows) -> Windows:
    """The same matrix, from overlapping pixels that each hold a whole row of the window."""
    window, (images, channels, height, width) = windows.window, windows.shape
    return replace(
        windows,
        shape=(images, channels * window.size[1], height, width - window.size[1] + 1),
        window=replace(window, size=(window.size[0], 1)),
    )


def operand_a(product: Product, extent: int) -> Operand | None:
    copy = _from_windows(product.a, SQUARE if product.transposed else extent)
    return Operand(copy, not product.transposed, extent, product.m) if copy else None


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
    return Operand(copy, product.b_along_k, extent, product.n) if copy else None


def _from_taps(product: Product, extent: int) -> CopyBox | None:
    """Weights for an input gradient: each tap is a band of rows in one matrix, in any order."""
    b, depth = product.b, product.b.rows.merged()
    (pitch,), run = b.columns.strides, depth.shape[-1]
    bands = b.offset, *depth.strides[:-1]
    if run % box_width(b.buffer) or pitch < run or any(each % pitch for each in bands):
        return None
    source = TiledMap(b.buffer, 0, run, b.buffer.size // pitch, pitch, extent)

    def copy(
        target: ptx.Address, _: tl.Index, k: tl.Index, column: tl.Index, done: ptx.Address
    ) -> None:
        *tap, inner = tl.unravel(k, depth.shape)
        band = tl.dot(tap, [each // pitch for each in depth.strides[:-1]]) + b.offset // pitch
        ptx.copy_tile(target, source, (), band + column, inner, done)

    return copy if source.is_valid else None
