"""Winograd's convolution: fewer products, for more passes over memory.

A tile of m outputs under r taps is a product of polynomials, so it follows from its values at
m + r - 1 points. With matrices that evaluate and interpolate at those points, along both axes:

    forward           y  = A' [(B' x) . (G w)]
    weight gradient   dw = G' [(B' x) . (A dy)]
    input gradient    the forward pass over dy, with the weights flipped

The sum over channels at each point is a 1x1 convolution with a group for every point, so it runs
on the ordinary kernels. A 4x4 tile under 3x3 taps takes 36 products instead of 144, and 2 steps of
a sequence under 5 taps take 6 instead of 10. A CPU mostly does all of it in one kernel instead.

In a tile of 4, every output has the rounding errors and NaNs of all the tile's inputs. In a tile of
2, the first input enters only at the point zero and the last only at infinity, and each output
leaves one of those out: it depends on its own window alone. So sequences get only tiles of 2.
"""

import math
from dataclasses import replace

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Pair
from tilegrad._kernels.machine import Machine, ceil_div, round_up
from tilegrad._kernels.winograd import (
    InputTransform,
    OutputTransform,
    Tiling,
    Transform,
    transposed,
)

_COLD_BALANCE = 16
"""A small CPU's images mostly stay in its caches, but transformed weights come from memory."""
_CACHED_BYTES = 12 << 20


def _tiling(node: Node, op: ops.ConvPass, side: int) -> Tiling:
    """Of the pixels that the pass gives or, for a weight gradient, sums over."""
    height, width = node.shape[2:] if isinstance(op, ops.ConvInputGrad) else op.window.positions
    return Tiling(replace(op.window, positions=(height, width)), node.inputs[0].shape[0], side)


def _channels(node: Node, op: ops.ConvPass) -> Pair:
    """Those of the pass's own (inputs, outputs)."""
    return node.inputs[0].shape[1], node.shape[0 if isinstance(op, ops.ConvWeightGrad) else 1]


def _separate_cost(node: Node, op: ops.ConvPass, side: int, machine: Machine) -> float:
    """In operations, with a kernel for each transform."""
    tiling, (inputs, outputs) = _tiling(node, op, side), _channels(node, op)
    rows, weights = tiling.points * tiling.count, tiling.points * inputs * outputs
    is_too_large = 4 * rows * max(inputs, outputs) > min(machine.largest_allocation, 2 << 30)
    if is_too_large or op.window.dilation != (1, 1):
        return math.inf
    pixels = 1.3 * rows + tiling.images * math.prod(tiling.window.positions)
    moving = 4 * pixels * (inputs + outputs) * machine.balance
    moving += 4 * 1.3 * weights * max(machine.balance, _COLD_BALANCE)
    launches = 4 * machine.launch_cycles * machine.units * machine.multipliers
    return 2.3 * rows * inputs * outputs + moving + (launches if machine.gpu else 4e7)


def _fused_cost(node: Node, op: ops.ConvPass, side: int, machine: Machine) -> float:
    """In operations, in a CPU's one kernel. Each core takes tiles by the dozen."""
    if machine.gpu:
        return math.inf
    tiling, (inputs, outputs) = _tiling(node, op, side), _channels(node, op)
    weights, lanes = tiling.points * inputs * outputs, machine.lanes
    are_cached = 4 * weights <= _CACHED_BYTES

    def transforming(channels: int) -> float:
        return (16 + lanes) * lanes * ceil_div(channels, lanes)

    multiplying = 2.15 * inputs * round_up(outputs, lanes)
    if 4 * weights > machine.local_bytes:  # They come again for each slab, and many cores queue.
        multiplying *= max(1, machine.balance / 12)
    if isinstance(op, ops.ConvWeightGrad):  # Each block of 64 by 64 transforms its own operands.
        down, across = (ceil_div(each * tiling.points, 64 * 36) for each in (inputs, outputs))
        each_row = multiplying + transforming(inputs) * across + transforming(outputs) * down
        splits = ceil_div(2 * machine.units, down * across)
        storing = 32 * weights * splits
        return each_row * tiling.points * round_up(tiling.count, 4 * splits) + storing
    rows = tiling.points * round_up(tiling.count, 12 * machine.units)
    each_row = multiplying + transforming(inputs) + transforming(outputs)
    passes = 1.3 if are_cached else 1.3 + tiling.count / 48
    return each_row * rows + 4 * weights * passes * max(machine.balance, _COLD_BALANCE)


def choose_tile(node: Node, op: ops.ConvPass, machine: Machine) -> int | None:
    """The side of the fastest output tile, if that clearly beats direct convolution."""
    window = op.window
    is_line = 1 in window.size and 3 <= window.taps <= 5 and not machine.gpu
    if op.groups > 1 or window.stride != (1, 1) or not (is_line or window.size in ((3, 3), (5, 5))):
        return None

    def cost(side: int) -> float:
        arguments = node, op, side, machine
        return min(_separate_cost(*arguments) / 0.9, _fused_cost(*arguments))

    best = 2 if op.sequence else min(2, 4, key=cost)
    tiling, (inputs, outputs) = _tiling(node, op, best), _channels(node, op)
    if not machine.gpu:  # It works on whole vectors, and with only one it waits for its loads.
        outputs = max(round_up(outputs, machine.lanes), 3 * machine.lanes // 2)
    pixels = tiling.images * math.prod(tiling.window.positions)
    direct = 2.0 * pixels * inputs * outputs * window.taps
    if op.precision.is_mixed:  # Padding and pairing the operands cost part of the gain.
        direct /= max(1, 0.8 * machine.pair_speedup)
    return best if cost(best) < direct else None


def is_better_fused(node: Node, op: ops.ConvPass, side: int, machine: Machine) -> bool:
    """Whether to leave the pass whole, for a main loop that does the transforms itself."""
    return 0.9 * _fused_cost(node, op, side, machine) < _separate_cost(node, op, side, machine)


def winograd(node: Node, side: int) -> Node:
    """The pass as separate transforms and a product."""
    op = node.op
    assert isinstance(op, ops.ConvPass)
    (first, second), taps, tiling = node.inputs, op.window.size, _tiling(node, op, side)
    of_inputs, of_taps, of_outputs = tiling.matrices
    backward, last = isinstance(op, ops.ConvInputGrad), (taps[0] - 1, taps[1] - 1)
    tile, points, tiles = tiling.sides, tiling.points, tiling.grid
    top, left = op.window.padding
    padding = (last[0] - top, last[1] - left) if backward else (top, left)

    def transform(x: Node, each_axis: Transform, padding: Pair, positions: Pair) -> Node:
        down, along = each_axis
        window = ops.Window((len(down[0]), len(along[0])), tile, padding, (1, 1), positions)
        shape = x.shape[0], points * x.shape[1], *positions
        return Node(
            InputTransform(down, along, window, type(op).__name__), (x,), shape, DType.float32
        )

    def at_points(a: Node, b: Node, shape: ops.Shape) -> Node:
        window = ops.Window((1, 1), (1, 1), (0, 0), (1, 1), tiles)
        return Node(replace(op, window=window, groups=points), (a, b), shape, DType.float32)

    def restore(x: Node, each_axis: Transform, shape: ops.Shape) -> Node:
        return Node(OutputTransform(*transposed(each_axis)), (x,), shape, node.dtype)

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
