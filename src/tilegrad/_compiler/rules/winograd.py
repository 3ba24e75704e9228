"""Winograd's convolution: fewer products, for more passes over memory.

A tile of m outputs under r taps is a product of polynomials, so it follows from its values at
m + r - 1 points. With matrices that evaluate and interpolate at those points, along both axes:

    forward           y  = A' [(B' x) . (G w)]
    weight gradient   dw = G' [(B' x) . (A dy)]
    input gradient    the forward pass over dy, with the weights flipped

The sum over channels at each point is a 1x1 convolution with a group for every point, so it runs
on the ordinary kernels. A 4x4 tile under 3x3 taps takes 36 products instead of 144, and 2 steps of
a sequence under 5 taps take 6 instead of 10.

In a tile of 4, every output has the rounding errors and NaNs of all the tile's inputs. In a tile of
2, the first input enters only at the point zero and the last only at infinity, and each output
leaves one of those out: it depends on its own window alone. So sequences get only tiles of 2.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Pair
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._kernels.winograd import InputTransform, Matrix, OutputTransform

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
def matrices(outputs: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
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


def _tile(side: int, window: ops.Window) -> Pair:
    """An axis with a single tap has nothing to gain."""
    height, width = (side if taps > 1 else 1 for taps in window.size)
    return height, width


def _points(side: int, window: ops.Window) -> Pair:
    (height, width), taps = _tile(side, window), window.size
    return height + taps[0] - 1, width + taps[1] - 1


def _tiles(side: int, node: Node, op: ops.ConvPass) -> Pair:
    image = node.shape[2:] if isinstance(op, ops.ConvInputGrad) else op.window.positions
    height, width = map(ceil_div, image, _tile(side, op.window))
    return height, width


def choose_tile(node: Node, op: ops.ConvPass, machine: Machine) -> int | None:
    """The side of the fastest output tile, if that clearly beats direct convolution."""
    window = op.window
    plain = op.groups == 1 and window.stride == window.dilation == (1, 1)
    is_line = 1 in window.size and 3 <= window.taps <= 5 and not machine.gpu
    if not plain or not (is_line or window.size in ((3, 3), (5, 5))):
        return None
    outputs, inputs = (node if isinstance(op, ops.ConvWeightGrad) else node.inputs[1]).shape[:2]
    height, width = node.shape[2:] if isinstance(op, ops.ConvInputGrad) else window.positions
    images = node.inputs[0].shape[0]

    def cost(side: int) -> float:
        """In operations."""
        points, tiles = math.prod(_points(side, window)), images * math.prod(_tiles(side, node, op))
        transformed = points * (tiles * (inputs + outputs) + inputs * outputs)
        moved = 4 * (1.3 * transformed + images * height * width * (inputs + outputs))
        if points * tiles * max(inputs, outputs) * 4 > min(machine.largest_allocation, 2 << 30):
            return np.inf
        launches = (
            4 * machine.launch_cycles * machine.units * machine.multipliers if machine.gpu else 4e7
        )
        return 2.3 * points * tiles * inputs * outputs + moved * machine.balance + launches

    best = 2 if op.sequence else min(2, 4, key=cost)
    direct = 2.0 * images * height * width * inputs * outputs * window.taps
    if op.precision.is_mixed:  # Padding and pairing the operands cost part of the gain.
        direct /= max(1, 0.8 * machine.pair_speedup)
    return best if cost(best) < 0.9 * direct else None


def winograd(node: Node, side: int) -> Node:
    op = node.op
    assert isinstance(op, ops.ConvPass)
    (first, second), taps, tile = node.inputs, op.window.size, _tile(side, op.window)
    of_inputs, of_taps, of_outputs = zip(*map(matrices, tile, taps), strict=True)
    backward, last = isinstance(op, ops.ConvInputGrad), (taps[0] - 1, taps[1] - 1)
    points, tiles = math.prod(_points(side, op.window)), _tiles(side, node, op)
    top, left = op.window.padding
    padding = (last[0] - top, last[1] - left) if backward else (top, left)

    def transform(x: Node, each_axis: Sequence[Matrix], padding: Pair, positions: Pair) -> Node:
        down, along = each_axis
        window = ops.Window((len(down[0]), len(along[0])), tile, padding, (1, 1), positions)
        shape = x.shape[0], points * x.shape[1], *positions
        return Node(
            InputTransform(down, along, window, type(op).__name__), (x,), shape, DType.float32
        )

    def at_points(a: Node, b: Node, shape: ops.Shape) -> Node:
        window = ops.Window((1, 1), (1, 1), (0, 0), (1, 1), tiles)
        return Node(replace(op, window=window, groups=points), (a, b), shape, DType.float32)

    def restore(x: Node, each_axis: Sequence[Matrix], shape: ops.Shape) -> Node:
        transposed = (tuple(zip(*matrix, strict=True)) for matrix in each_axis)
        return Node(OutputTransform(*transposed), (x,), shape, node.dtype)

    images = transform(first, of_inputs, padding, tiles)
    if isinstance(op, ops.ConvWeightGrad):
        outputs, inputs = node.shape[:2]
        gradient = transform(second, of_outputs, (0, 0), tiles)
        sums = _by_input(at_points(images, gradient, (points * outputs, inputs, 1, 1)))
        return _by_input(restore(sums, of_taps, (inputs, outputs, *taps)))
    if backward:
        second = ops.strided(second, (0, 0, *last), (1, 1, -1, -1), second.shape)
    weights = _by_input(transform(_by_input(second), of_taps, (0, 0), (1, 1)))
    sums = at_points(images, weights, (node.shape[0], points * node.shape[1], *tiles))
    return restore(sums, of_outputs, node.shape)


def _by_input(weights: Node) -> Node:
    """Weights as images, one for each input channel; or the other way round."""
    return ops.permute(weights, (1, 0, 2, 3))
