"""Winograd's transforms: each tile X of an image becomes D X A', channel by channel.

Transformed tiles are held as channels-last images with a pixel for each tile, whose channels run
through (point, channel). A thread takes one tile, for a few neighbouring channels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._kernels.pointwise import Evaluator
from tilegrad._kernels.views import BufferView

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class WinogradTransform(ops.Op):
    """One matrix works `down` the columns, and one `along` the rows."""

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


def transform_kernel(
    node: Node, evaluator: Evaluator, out: BufferView, machine: Machine
) -> tl.Kernel:
    (x,), tiling = node.inputs, isinstance(node.op, InputTransform)
    plain, tiled = (x, node) if tiling else (node, x)
    images, channels = plain.shape[:2]
    points = tiled.shape[1] // channels
    lanes = math.gcd(channels, (2 if points <= 36 else 1) if machine.gpu else 16)
    grid = images, *tiled.shape[2:], channels // lanes
    count = math.prod(grid)
    name = f"winograd_{'input' if tiling else 'output'}_{'x'.join(map(str, plain.shape))}"
    share = min(128, machine.threads) if machine.gpu else 32

    def tile(number: tl.Index) -> _OneTile:
        image, p, q, vector = tl.unravel(number, grid)
        return _OneTile(node, evaluator, out, (image, vector * lanes + tl.lane(lanes), p, q))

    with tl.kernel(name, ceil_div(count, share), share if machine.gpu else 1) as kernel:
        first = tl.group_index() * share
        if machine.gpu:
            with tl.when(first + tl.thread_index() < count):
                tile(first + tl.thread_index()).in_registers()
        else:
            with tl.loop("tile", tl.minimum(first + share, count), start=first) as number:
                tile(number).through_scratch(lanes)
    return kernel


class _OneTile:
    """The rows are transformed first. The tile has `size`, and the result `side`."""

    def __init__(
        self, node: Node, evaluator: Evaluator, out: BufferView, at: Sequence[tl.Index]
    ) -> None:
        assert isinstance(node.op, WinogradTransform)
        self.node, self.op, self.evaluator, self.out, self.at = node, node.op, evaluator, out, at
        self.size = len(node.op.down[0]), len(node.op.along[0])
        self.side = len(node.op.down), len(node.op.along)

    def in_registers(self) -> None:
        rows = [self._row(tl.Index(i)) for i in range(self.size[0])]
        for j, column in enumerate(zip(*rows, strict=True)):
            self._column(tl.Index(j), column)

    def through_scratch(self, lanes: int) -> None:
        """A CPU has too few registers for a tile."""
        rows, columns = self.size[0], self.side[1]
        half_done = tl.local(DType.float32, rows * columns * lanes, "half_done")

        def place(i: tl.Integer, j: tl.Integer) -> tl.Index:
            return tl.lane(lanes) + (i * columns + j) * lanes

        with tl.loop("row", rows) as row:
            for j, value in enumerate(self._row(row)):
                tl.store(half_done, place(row, j), value)
        with tl.loop("column", columns) as column:
            self._column(column, [tl.load(half_done, place(i, column)) for i in range(rows)])

    def _row(self, i: tl.Index) -> list[tl.Value]:
        return _apply(self.op.along, [self._read(i, j) for j in range(self.size[1])])

    def _column(self, j: tl.Index, values: Sequence[tl.Value]) -> None:
        for i, value in enumerate(_apply(self.op.down, values)):
            self._write(i, j, value)

    def _read(self, i: tl.Index, j: int) -> tl.Value:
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

    def _write(self, i: int, j: tl.Index, value: tl.Value) -> None:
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
