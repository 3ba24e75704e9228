"""Convolutions with few channels to a group, restated in forms that suit the kernels."""

import math
from collections.abc import Callable
from dataclasses import replace

from tilegrad._graph import ops, shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape, widen
from tilegrad._graph.ops import Pair
from tilegrad._kernels.machine import ceil_div, round_up


def in_float32(node: Node, op: ops.ConvPass) -> Node:
    """The same sums as a float32 pass, whose operands have been rounded to the precision."""
    inputs = [widen(cast(each, op.precision)) for each in node.inputs]
    return Node(replace(op, precision=DType.float32), inputs, node.shape, DType.float32)


def depthwise(node: Node, op: ops.ConvPass) -> Node:
    """With one channel to a group there is no matrix, only a short sum over the taps."""
    first, second = in_float32(node, op).inputs
    if isinstance(op, ops.ConvWeightGrad):
        terms = shapes.patches(first, op.window) * reshape(second, (*second.shape, 1))
        return cast(reshape(shapes.reduce("sum", terms, (0, 2, 3)), node.shape), node.dtype)
    taps = reshape(second, (1, op.groups, 1, 1, op.window.taps))
    if isinstance(op, ops.ConvInputGrad):
        terms = reshape(first, (*first.shape, 1)) * taps
        return cast(shapes.fold(terms, op.window, node.shape[2:]), node.dtype)
    terms = shapes.patches(first, op.window) * taps
    return reshape(cast(shapes.reduce("sum", terms, [4]), node.dtype), node.shape)


def is_stem(node: Node, op: ops.ConvPass) -> bool:
    """A large strided window over a picture's few channels."""
    window = op.window
    if isinstance(op, ops.ConvInputGrad) or op.groups > 1 or window.dilation != (1, 1):
        return False
    return node.inputs[0].shape[1] < 8 and window.stride != (1, 1) and window.taps > 16


def space_to_depth(
    node: Node, op: ops.ConvPass, lower: Callable[[Node, ops.ConvPass], Node]
) -> Node:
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
        return lower(Node(blocked, (images, weights), node.shape, node.dtype), blocked)
    outputs = node.shape[0]
    gradient = Node(blocked, (images, second), (outputs, images.shape[1], *size), node.dtype)
    gradient = reshape(lower(gradient, blocked), (outputs, *stride, channels, *size))
    spread = outputs, channels, size[0] * stride[0], size[1] * stride[1]
    gradient = reshape(shapes.permute(gradient, (0, 3, 4, 1, 5, 2)), spread)
    return shapes.strided(gradient, (0,) * 4, (1,) * 4, node.shape)


def _in_blocks(x: Node, before: Pair, channels: int, blocks: Pair, stride: Pair) -> Node:
    count, height, width = x.shape[0], blocks[0] * stride[0], blocks[1] * stride[1]
    used = min(x.shape[2], height - before[0]), min(x.shape[3], width - before[1])
    x = shapes.strided(x, (0,) * 4, (1,) * 4, (*x.shape[:2], max(used[0], 0), max(used[1], 0)))
    x = shapes.pad(x, (0, 0, *before), (count, channels, height, width))
    x = reshape(x, (count, channels, blocks[0], stride[0], blocks[1], stride[1]))
    x = shapes.permute(x, (0, 3, 5, 1, 2, 4))
    return reshape(x, (count, stride[0] * stride[1] * channels, *blocks))
