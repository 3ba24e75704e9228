"""Winograd's transforms: each tile X of an image becomes D X A', channel by channel.

Transformed tiles are held as channels-last images with a pixel for each tile, whose channels run
through (point, channel). A thread takes one tile, for a few neighbouring channels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above
from tilegrad._kernels.pointwise import Evaluator
from tilegrad._kernels.vectors import Vectors
from tilegrad._kernels.views import BufferView

Matrix = tuple[tuple[float, ...], ...]
Transform = tuple[Matrix, Matrix]
"""One matrix works down the columns, and one along the rows."""
Read = Callable[[tl.Index, int], tl.Value]
Write = Callable[[int, tl.Index, tl.Value], None]

# Beside these, the points are zero and infinity. Points near 1 that are about each other's
# reciprocals keep the matrices well conditioned.
_POINTS = {
    4: (1.0, -1.0),
    5: (1.0, -1.0, 0.5),
    6: (0.625, -0.625, 1.5, -1.5),
    8: (0.5, -0.5, 1.0, -1.0, 2.0, -2.0),
}
_UNCHANGED = ((1.0,),)


@functools.cache
def _matrices(outputs: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """(B', G, A): what takes the inputs, the taps and the outputs to the points."""
    count = outputs + taps - 1
    if count == 1:
        return _UNCHANGED, _UNCHANGED, _UNCHANGED
    points = [0.0, *_POINTS[count]]

    def evaluation(terms: int) -> np.ndarray[tuple[int, ...], np.dtype[np.float64]]:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    inputs = np.linalg.inv(evaluation(count)).T
    scale = np.array([row[np.abs(row) > 1e-9][-1] for row in inputs])[:, None]
    found = inputs / scale, evaluation(taps) * scale, evaluation(outputs)
    first, second, third = (tuple(map(tuple, each.round(12).tolist())) for each in found)
    return first, second, third


def transposed(transform: Transform) -> Transform:
    """That of the outputs or the taps then leads back from the points."""
    down, along = (tuple(zip(*matrix, strict=True)) for matrix in transform)
    return down, along


@dataclass(frozen=True)
class Tiling:
    """The outputs of a `window` over some `images`, in tiles of `side` along each axis of taps.

    Under a dilation, a tile's pixels lie that far apart, and neighbouring tiles interleave.
    """

    window: ops.Window
    images: int
    side: int

    @property
    def sides(self) -> ops.Pair:
        height, width = (self.side if taps > 1 else 1 for taps in self.window.size)
        return height, width

    @property
    def grid(self) -> ops.Pair:
        """The tiles of one image."""
        axes = zip(self.window.positions, self.sides, self.window.dilation, strict=True)
        height, width = (ceil_div(size, side * gap) * gap for size, side, gap in axes)
        return height, width

    @property
    def count(self) -> int:
        return self.images * math.prod(self.grid)

    @property
    def matrices(self) -> list[Transform]:
        """What takes the inputs, the taps and the outputs to the points."""
        return list(zip(*map(_matrices, self.sides, self.window.size), strict=True))

    @property
    def width(self) -> int:
        """The points in a row."""
        return self.sides[1] + self.window.size[1] - 1

    @property
    def points(self) -> int:
        return (self.sides[0] + self.window.size[0] - 1) * self.width

    def pixel(self, tile: tl.Index, i: tl.Integer, j: tl.Integer) -> tuple[tl.Index, ...]:
        """The (image, row, column) of a tile's element."""
        image, *places = tl.unravel(tile, (self.images, *self.grid))
        axes = zip(places, (i, j), self.sides, self.window.dilation, strict=True)
        return image, *((at // gap * side + n) * gap + at % gap for at, n, side, gap in axes)

    def output(self, tile: tl.Index, i: tl.Integer, j: tl.Integer) -> tuple[tl.Index, tl.Condition]:
        """The number of an element's window, and whether there is one."""
        (image, p, q), (height, width) = self.pixel(tile, i, j), self.window.positions
        return (image * height + p) * width + q, tl.all_of(p < height, q < width)


@dataclass(frozen=True)
class WinogradTransform(ops.Op):
    down: Matrix
    along: Matrix


@dataclass(frozen=True)
class InputTransform(WinogradTransform):
    """[n, c, h, w] to [n, points * c, p, q].

    Passes with another `purpose` do not share the result: it is too large to keep in between.
    """

    window: ops.Window
    purpose: str


@dataclass(frozen=True)
class OutputTransform(WinogradTransform):
    """[n, points * c, p, q] to [n, c, h, w]. The results lie side by side, cut off at the edge."""


def is_streamed(node: Node, machine: Machine) -> bool:
    """Whether `node` is a set of transformed tiles too large for the caches to keep.

    A tile's points lie far apart, so an ordinary store would wait for each line to be fetched.
    """
    return (
        isinstance(node.op, InputTransform)
        and node.nbytes > 4 * machine.units * machine.local_bytes
    )


def _combine(weights: Sequence[float], values: Sequence[tl.Value]) -> tl.Value:
    terms = sorted(
        (pair for pair in zip(weights, values, strict=True) if pair[0]), key=lambda t: t[0] != 1
    )
    (weight, value), *others = terms
    total = value if weight == 1 else value * weight
    for weight, value in others:
        total = total + value if weight == 1 else tl.fma(value, weight, total)
    return total


def _apply(matrix: Matrix, values: Sequence[tl.Value]) -> list[tl.Value]:
    return [_combine(row, values) for row in matrix]


def transform_in_registers(down: Matrix, along: Matrix, read: Read, write: Write) -> None:
    """One tile. Its elements are read and written by (row, column), and its rows go first."""
    rows = [_row(along, read, tl.Index(i)) for i in range(len(down[0]))]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(_apply(down, column)):
            write(i, tl.Index(j), value)


def transform_in_scratch(down: Matrix, along: Matrix, read: Read, write: Write, lanes: int) -> None:
    """The same on a CPU, which has too few registers for a tile of several rows."""
    rows, columns = len(down[0]), len(along)
    if rows == 1:
        transform_in_registers(down, along, read, write)
        return
    pitch = power_of_two_above(lanes)
    half_done = tl.local(DType.float32, rows * columns * pitch, "half_done")

    def place(i: tl.Integer, j: tl.Integer) -> tl.Index:
        return tl.lane(lanes) + (i * columns + j) * pitch

    with tl.loop("row", rows) as row:
        for j, value in enumerate(_row(along, read, row)):
            tl.store(half_done, place(row, j), value)
    with tl.loop("column", columns) as column:
        values = [tl.load(half_done, place(i, column)) for i in range(rows)]
        for i, value in enumerate(_apply(down, values)):
            write(i, column, value)


def _row(along: Matrix, read: Read, i: tl.Index) -> list[tl.Value]:
    return _apply(along, [read(i, j) for j in range(len(along[0]))])


def transform_kernel(
    node: Node, evaluator: Evaluator, out: BufferView, machine: Machine
) -> tl.Kernel:
    (x,), tiling = node.inputs, isinstance(node.op, InputTransform)
    plain, tiled = (x, node) if tiling else (node, x)
    (images, channels, *_), tiles = plain.shape, tiled.shape[2:]

    def tile(number: tl.Index, channel: tl.Index) -> _OneTile:
        image, p, q = tl.unravel(number, (images, *tiles))
        return _OneTile(node, evaluator, out, (image, channel, p, q))

    rows = images * math.prod(tiles)
    if machine.gpu:
        vectors = Vectors(channels, math.gcd(channels, 2 if tiled.shape[1] <= 36 * channels else 1))
    else:
        vectors = Vectors(channels, 16).or_narrower(
            16, rows, lambda *at: tile(*at).read(tl.ZERO, 0), machine
        )
    count = rows * vectors.count
    name = f"winograd_{'input' if tiling else 'output'}_{'x'.join(map(str, plain.shape))}"
    share = min(128, machine.threads) if machine.gpu else 32
    with tl.kernel(name, ceil_div(count, share), share if machine.gpu else 1) as kernel:
        first = tl.group_index() * share
        if machine.gpu:
            with tl.when(first + tl.thread_index() < count):
                row, vector = divmod(first + tl.thread_index(), vectors.count)
                transform_in_registers(*tile(row, vectors.runs[0].vector(vector)).transform)
        else:
            with tl.loop("tile", tl.minimum(first + share, count), start=first) as number:
                row, vector = divmod(number, vectors.count)
                for channel in vectors.numbered(vector):
                    transform_in_scratch(*tile(row, channel).transform, channel.lanes)
    return kernel


class _OneTile:
    """Where its elements come from and go. The tile has `size`, and the result `side`."""

    def __init__(
        self, node: Node, evaluator: Evaluator, out: BufferView, at: Sequence[tl.Index]
    ) -> None:
        assert isinstance(node.op, WinogradTransform)
        self.node, self.op, self.evaluator, self.out, self.at = node, node.op, evaluator, out, at
        self.size = len(node.op.down[0]), len(node.op.along[0])
        self.side = len(node.op.down), len(node.op.along)

    @property
    def transform(self) -> tuple[Matrix, Matrix, Read, Write]:
        return self.op.down, self.op.along, self.read, self.write

    def read(self, i: tl.Index, j: int) -> tl.Value:
        (x,), (image, channel, p, q) = self.node.inputs, self.at
        if not isinstance(self.op, InputTransform):
            point = i * self.size[1] + j
            return self.evaluator.at(x, (image, point * self.node.shape[1] + channel, p, q))
        window = self.op.window
        h, w = (
            p * window.stride[0] + i - window.padding[0],
            q * window.stride[1] + j - window.padding[1],
        )
        inside = tl.all_of(h.within(x.shape[2]), w.within(x.shape[3]))
        value = self.evaluator.at(x, (image, channel, h, w), inside)
        return tl.where(inside, value, 0)

    def write(self, i: int, j: tl.Index, value: tl.Value) -> None:
        node, out, (image, channel, p, q) = self.node, self.out, self.at
        if isinstance(self.op, InputTransform):
            point = j + i * self.side[1]
            tl.store(
                out.buffer,
                out.locate((image, point * node.inputs[0].shape[1] + channel, p, q)),
                value,
            )
        else:
            h, w = p * self.side[0] + i, q * self.side[1] + j
            inside = tl.all_of(h < node.shape[2], w < node.shape[3])
            tl.store(out.buffer, out.locate((image, channel, h, w)), value, inside)
