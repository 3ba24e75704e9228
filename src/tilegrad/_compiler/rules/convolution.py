"""The choice of algorithm for each pass of a convolution."""

import math
from dataclasses import replace

from tilegrad._compiler.rules.choices import Choices
from tilegrad._compiler.rules.float64 import convolution_as_matmul
from tilegrad._compiler.rules.winograd import choose_tile, is_better_fused, winograd
from tilegrad._graph import ops
from tilegrad._graph.node import Node, cast, reshape, widen
from tilegrad._graph.ops import Pair
from tilegrad._graph.precision import FLOAT64, PRECISIONS
from tilegrad._kernels.machine import Machine, ceil_div, round_up
from tilegrad._kernels.matmul.problem import overhang
from tilegrad._kernels.matmul.small_groups import MOST_WIDTH
from tilegrad._kernels.sparse.gpu_searched import TEAM, pieces_for
from tilegrad._kernels.sparse.passes import SparseInputGrad, SparseWeightGrad


def select_convolution(node: Node, options: Choices) -> Node:
    """A pass that is left as it is becomes a product over windows."""
    op, machine = node.op, options.target.machine
    assert isinstance(op, ops.ConvPass)
    if op.winograd:
        return node
    if op.precision is FLOAT64:
        return convolution_as_matmul(node, op)
    window = op.window
    if op.is_depthwise(node):
        return node if window.size[1] <= MOST_WIDTH else depthwise(node, op)
    pointwise = window.taps == 1 and window.padding == (0, 0) and window.stride != (1, 1)
    if isinstance(op, ops.ConvInputGrad) and pointwise:
        # Only every stride'th pixel has a gradient, and the zeros between need no product.
        dense_op = replace(op, window=replace(window, stride=(1, 1)))
        dense = Node(dense_op, node.inputs, node.shape[:2] + window.positions, node.dtype)
        return ops.pad(dense, (0, 0, 0, 0), node.shape, steps=(1, 1, *window.stride))
    if isinstance(op, ops.ConvInputGrad) and machine.gpu and is_patchwise(node, op):
        return depth_to_space(node, op)
    if op.precision in options.target.tensor_cores:
        return space_to_depth(node, op) if is_stem(node, op) else with_even_channels(node, op)
    if is_worth_skipping_zeros(node, op, machine):
        return cast(skipping_zeros(widened(node, op), machine), node.dtype)
    if options.winograd and (side := choose_tile(node, op, machine)):
        if is_better_fused(node, op, side, machine):
            return cast(widened(node, replace(op, winograd=side)), node.dtype)
        return cast(winograd(widened(node, op), side), node.dtype)
    return node


def widened(node: Node, op: ops.ConvPass) -> Node:
    """The same sums as a pass in the accumulator's type, of operands that have been rounded."""
    inputs = [widen(cast(each, op.precision.operands)) for each in node.inputs]
    wide = PRECISIONS[op.precision.accumulator.value]
    return Node(replace(op, precision=wide), inputs, node.shape, wide.operands)


def depthwise(node: Node, op: ops.ConvPass) -> Node:
    """With one channel to a group there is no matrix, only a short sum over the taps."""
    first, second = widened(node, op).inputs
    if isinstance(op, ops.ConvWeightGrad):
        terms = ops.patches(first, op.window) * reshape(second, (*second.shape, 1))
        return cast(reshape(ops.sum_over(terms, (0, 2, 3)), node.shape), node.dtype)
    taps = reshape(second, (1, op.groups, 1, 1, op.window.taps))
    if isinstance(op, ops.ConvInputGrad):
        terms = reshape(first, (*first.shape, 1)) * taps
        return cast(ops.fold(terms, op.window, node.shape[2:]), node.dtype)
    terms = ops.patches(first, op.window) * taps
    return reshape(cast(ops.sum_over(terms, [4]), node.dtype), node.shape)


def is_worth_skipping_zeros(node: Node, op: ops.ConvPass, machine: Machine) -> bool:
    """A term costs a CPU about twice what it does in a dense product, if a window's rows are long.

    It costs a GPU some twenty times as much, since nothing that it loads is used again.
    """
    if isinstance(op, ops.Conv) or op.groups > 1 or op.window.dilation != (1, 1):
        return False
    run = op.window.size[1] * node.shape[1]
    long = run * op.window.size[0] >= 128
    if machine.gpu:
        wide = isinstance(op, ops.ConvWeightGrad) or node.shape[1] >= TEAM
        return long and wide and op.density <= 1 / 48
    return long and (op.density <= 1 / 8 or (run % 8 == 0 and op.density <= 1 / 4))


def skipping_zeros(node: Node, machine: Machine) -> Node:
    """A backward pass on the kernels for gradients that are mostly zeros. They take no padding."""
    op, (first, second) = node.op, node.inputs
    assert isinstance(op, ops.ConvPass)
    window, rare = replace(op.window, padding=(0, 0)), op.density <= 1 / 8
    images = first if isinstance(op, ops.ConvWeightGrad) else node
    rows, columns = overhang(op.window, images.shape[2:])
    corner = 0, 0, rows[0], columns[0]
    padded = *images.shape[:2], images.shape[2] + sum(rows), images.shape[3] + sum(columns)
    if isinstance(op, ops.ConvInputGrad):
        whole = Node(SparseInputGrad(window, rare), node.inputs, padded, node.dtype)
        return ops.strided(whole, corner, (1,) * 4, node.shape)
    pieces = pieces_for(second.size // node.shape[0]) if machine.gpu else 1
    inputs, shape = (
        (second, ops.pad(first, corner, padded)),
        (pieces * node.shape[0], *node.shape[1:]),
    )
    sums = Node(SparseWeightGrad(window, rare), inputs, shape, node.dtype)
    return reshape(ops.sum_over(reshape(sums, (pieces, *node.shape)), [0]), node.shape)


def with_even_channels(node: Node, op: ops.ConvPass) -> Node:
    """Odd channels cannot be copied to the tensor cores in pieces, so a picture gets a fourth.

    That pays while it adds no more than a third.
    """
    images, second = node.inputs
    channels = round_up(given := images.shape[1], 4)
    is_worth_it = given % 2 and 3 * channels <= 4 * given
    if isinstance(op, ops.ConvInputGrad) or op.groups > 1 or not is_worth_it:
        return node

    def padded(x: Node) -> Node:
        return ops.pad(x, (0, 0, 0, 0), (x.shape[0], channels, *x.shape[2:]))

    if isinstance(op, ops.Conv):
        return node.over([padded(images), padded(second)])
    wide = Node(op, (padded(images), second), padded(node).shape, node.dtype)
    return ops.narrow(wide, 1, 0, node.shape[1])


def is_patchwise(node: Node, op: ops.ConvPass) -> bool:
    """Whether its windows lie edge to edge, as those of most transposed convolutions do."""
    window = op.window
    covered = tuple(size * count for size, count in zip(window.size, window.positions, strict=True))
    plain = op.groups == 1 and window.padding == (0, 0) and window.dilation == (1, 1)
    return plain and window.taps > 1 and window.size == window.stride and covered == node.shape[2:]


def depth_to_space(node: Node, op: ops.ConvPass) -> Node:
    """One product gives all of a window's pixels, where one for each would read the input again."""
    (gradient, weights), (count, channels, _, _), window = node.inputs, node.shape, op.window
    depth = window.taps * channels
    weights = reshape(ops.permute(weights, (0, 2, 3, 1)), (weights.shape[0], depth, 1, 1))
    pointwise = replace(op, window=replace(window, size=(1, 1), stride=(1, 1)))
    deep = Node(pointwise, (gradient, weights), (count, depth, *window.positions), node.dtype)
    blocks = reshape(deep, (count, *window.size, channels, *window.positions))
    pixels = reshape(ops.permute(blocks, (0, 4, 1, 5, 2, 3)), (count, *node.shape[2:], channels))
    return ops.permute(pixels, (0, 3, 1, 2))


def is_stem(node: Node, op: ops.ConvPass) -> bool:
    """A large strided window over a picture's few channels."""
    window = op.window
    if isinstance(op, ops.ConvInputGrad) or op.groups > 1 or window.dilation != (1, 1):
        return False
    return node.inputs[0].shape[1] < 8 and window.stride != (1, 1) and window.taps > 16


def space_to_depth(node: Node, op: ops.ConvPass) -> Node:
    """The stride-1 convolution whose channels are blocks of pixels, one stride high and wide.

    Three channels are too few for 16-byte copies. A 7x7 window at stride 2 becomes 4x4 over 16
    channels, and a row of that window is 128 contiguous bytes.
    """
    (images, second), window = node.inputs, op.window
    stride = window.stride
    channels = round_up(images.shape[1], 8 // math.gcd(8, stride[0] * stride[1]))
    size = ceil_div(window.size[0], stride[0]), ceil_div(window.size[1], stride[1])
    blocks = window.positions[0] + size[0] - 1, window.positions[1] + size[1] - 1
    blocked = replace(op, window=ops.Window(size, (1, 1), (0, 0), (1, 1), window.positions))
    images = _in_blocks(images, window.padding, channels, blocks, stride)
    if isinstance(op, ops.Conv):
        weights = _in_blocks(second, (0, 0), channels, size, stride)
        return node.over([images, weights], blocked)
    outputs = node.shape[0]
    gradient = Node(blocked, (images, second), (outputs, images.shape[1], *size), node.dtype)
    gradient = reshape(gradient, (outputs, *stride, channels, *size))
    spread = outputs, channels, size[0] * stride[0], size[1] * stride[1]
    gradient = reshape(ops.permute(gradient, (0, 3, 4, 1, 5, 2)), spread)
    return ops.strided(gradient, (0,) * 4, (1,) * 4, node.shape)


def _in_blocks(x: Node, before: Pair, channels: int, blocks: Pair, stride: Pair) -> Node:
    count, height, width = x.shape[0], blocks[0] * stride[0], blocks[1] * stride[1]
    used = min(x.shape[2], height - before[0]), min(x.shape[3], width - before[1])
    x = ops.strided(x, (0,) * 4, (1,) * 4, (*x.shape[:2], max(used[0], 0), max(used[1], 0)))
    x = ops.pad(x, (0, 0, *before), (count, channels, height, width))
    x = reshape(x, (count, channels, blocks[0], stride[0], blocks[1], stride[1]))
    x = ops.permute(x, (0, 3, 5, 1, 2, 4))
    return reshape(x, (count, stride[0] * stride[1] * channels, *blocks))
