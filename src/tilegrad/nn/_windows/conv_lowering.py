"""Convolution and its transpose, of images and volumes, on the graph's 2-D convolution.

A volume's planes are a batch of images, and the taps along its depth become channels, in one of two
ways. Either the planes that an output sees are stacked as the input channels of one convolution,
or each plane is convolved for all taps at once, as output channels that are then added up along
the depth. The stack is the only copy, so the way with the smaller one is taken.
"""

import math
from dataclasses import replace

from tilegrad._graph import ops
from tilegrad._graph.node import Node, Shape, cast, reshape, widen
from tilegrad._graph.precision import for_operands
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad.nn._windows import sliding
from tilegrad.nn._windows.sliding import Sliding


def biased(y: Node, bias: Node | None) -> Node:
    if bias is None:
        return y
    if operand(bias).shape != y.shape[1:2]:
        raise ValueError(f"{y.shape[1]} output channels cannot take a bias of {list(bias.shape)}")
    return ops.add_bias(y, ops.per_channel(operand(bias), y.rank))


def conv(
    x: Node, w: Node, bias: Node | None, window: Sliding, groups: int, *, sequence: bool = False
) -> Node:
    """[n, c, *image] and [k, c / groups, *window.size] to [n, k, *window.positions]."""

    def planar(images: Node, filters: Node, window: ops.Window = window.plane) -> Node:
        return ops.conv(images, filters, window, groups, effects.precision(), sequence=sequence)

    if x.rank == 4:
        return biased(planar(x, w), bias)
    count, _, depth, *plane = x.shape
    if window.size[0] > 1 and window.keeps(1, plane[0]) and window.keeps(2, plane[1]):
        y = planar(sliding.columns(x), sliding.columns(w), window.down(math.prod(plane)))
        return sliding.from_columns(biased(y, bias), plane)
    if w.shape[:2] == (groups, 1) and groups > 1 and window.size[0] > 1:
        return biased(_depthwise(x, w, window), bias)
    if _should_stack_outputs(x, w, window, depth, w.shape[0] * math.prod(window.positions[1:])):
        y = planar(sliding.planes(x), _taps_in_first(_flipped(w), groups))
        return biased(
            _summed_over_taps(y, _mirrored(window, depth), count, window.positions[0], groups), bias
        )
    y = planar(_stacked_inputs(x, window, groups), _taps_in_second(w))
    return sliding.from_planes(biased(y, bias), count, window.positions[0])


def conv_transpose(
    x: Node, w: Node, bias: Node | None, window: Sliding, image: Shape, groups: int
) -> Node:
    """The input gradient of the convolution that slides `window` over `image`."""

    def planar(
        images: Node, filters: Node, window: ops.Window = window.plane, size: Shape = image
    ) -> Node:
        pair = size[-2], size[-1]
        return ops.conv_transpose(images, filters, window, pair, groups, effects.precision())

    if x.rank == 4:
        return biased(planar(x, w), bias)
    count, (depth, *plane) = x.shape[0], image
    if window.keeps(1, plane[0]) and window.keeps(2, plane[1]):
        size = depth, math.prod(plane)
        y = planar(sliding.columns(x), sliding.columns(w), window.down(size[1]), size)
        return sliding.from_columns(biased(y, bias), plane)
    y = planar(sliding.planes(x), _taps_in_second(w))
    return biased(_summed_over_taps(y, window, count, depth, groups), bias)


def _should_stack_outputs(x: Node, w: Node, window: Sliding, depth: int, plane_out: int) -> bool:
    """Whether that copy is the smaller one, and neither adds products nor rounds a partial sum."""
    precision = for_operands(effects.precision(), "a convolution", x.dtype, w.dtype)
    is_even = window.stride[0] == 1 and window.positions[0] == depth
    fits = is_even and window.size[0] > 1 and _mirrored(window, depth).padding[0] >= 0
    plane_in = x.shape[1] * math.prod(x.shape[3:])
    return fits and precision.operands is precision.accumulator and plane_out < plane_in


def _mirrored(window: Sliding, depth: int) -> Sliding:
    """At stride 1: for each plane of the input, the outputs that it reaches, last tap first."""
    padding = window.dilation[0] * (window.size[0] - 1) - window.padding[0]
    return replace(
        window, padding=(padding, *window.padding[1:]), positions=(depth, *window.positions[1:])
    )


def _flipped(w: Node) -> Node:
    return ops.strided(w, (0, 0, w.shape[2] - 1, 0, 0), (1, 1, -1, 1, 1), w.shape)


def _taps_in_first(w: Node, groups: int) -> Node:
    """[k, c, taps, r, s] to [(groups, taps, k / groups), c, r, s]."""
    k, c, taps, r, s = w.shape
    split = reshape(w, (groups, k // groups, c, taps, r, s))
    return reshape(ops.permute(split, (0, 3, 1, 2, 4, 5)), (taps * k, c, r, s))


def _taps_in_second(w: Node) -> Node:
    """[k, c, taps, r, s] to [k, (taps, c), r, s]."""
    k, c, taps, r, s = w.shape
    return reshape(ops.permute(w, (0, 2, 1, 3, 4)), (k, taps * c, r, s))


def _stacked_inputs(x: Node, window: Sliding, groups: int) -> Node:
    """The planes that each output plane sees, as channels (groups, taps, c / groups)."""
    if window.keeps(0, x.shape[2]):
        return sliding.planes(x)
    n, positions, taps, c, h, w = (seen := sliding.stacked(x, window)).shape
    split = reshape(seen, (n * positions, taps, groups, c // groups, h, w))
    return reshape(ops.permute(split, (0, 2, 1, 3, 4, 5)), (n * positions, taps * c, h, w))


def _summed_over_taps(y: Node, window: Sliding, count: int, depth: int, groups: int) -> Node:
    """The transpose of `_stacked_inputs`."""
    if window.keeps(0, depth):
        return sliding.from_planes(y, count, depth)
    (images, channels, h, w), taps = y.shape, window.size[0]
    split = reshape(y, (images, groups, taps, channels // taps // groups, h, w))
    shape = count, window.positions[0], taps, channels // taps, h, w
    terms = reshape(ops.permute(split, (0, 2, 1, 3, 4, 5)), shape)
    return sliding.unstacked(terms, window, depth)


def _depthwise(x: Node, w: Node, window: Sliding) -> Node:
    """The sum of one 2-D depthwise convolution for each tap along the depth."""
    n, positions, taps, c, height, width = (seen := sliding.stacked(x, window)).shape
    terms = [
        ops.conv(
            reshape(ops.narrow(seen, 2, tap, 1), (n * positions, c, height, width)),
            reshape(ops.narrow(w, 2, tap, 1), (c, 1, *w.shape[3:])),
            window.plane,
            c,
            effects.precision(),
        )
        for tap in range(taps)
    ]
    total = sum(map(widen, terms[1:]), widen(terms[0]))
    return sliding.from_planes(cast(total, terms[0].dtype), n, positions)
