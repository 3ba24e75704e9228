"""Convolution and pooling, in up to three dimensions. A sequence is an image of height one."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Shape, cast, constant, reshape
from tilegrad.nn._windows import conv_lowering, sliding
from tilegrad.nn._windows.sliding import Sliding
from tilegrad.onnx._scope import Scope

Ints = Sequence[int]
AutoPad = Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _axes(values: Ints, image: Ints, neutral: int = 1) -> Shape:
    """A value for each of two axes or, if `image` is a volume, three."""
    if len(image) > 3:
        raise ValueError(f"windows have up to three dimensions, and this one has {len(image)}")
    return (neutral, neutral, neutral, *values)[-max(len(image), 2) :]


def _images(x: Node) -> Node:
    return reshape(x, (*x.shape[:2], *_axes(x.shape[2:], x.shape[2:])))


def _restored(y: Node, like: Node) -> Node:
    return reshape(y, (*y.shape[:2], *y.shape[2 - like.rank :]))


def _check_axes(image: Ints, pads: Ints, *settings: Ints) -> None:
    """A setting has one value for each axis, and `pads` two, or else is left out."""
    for values, each in (pads, 2), *((values, 1) for values in settings):
        if not image or len(values) not in (0, each * len(image)):
            raise ValueError(f"{list(values)} does not suit a window over {len(image)} axes")


def _halves(pads: Ints, image: Ints, auto_pad: AutoPad) -> tuple[Shape, Shape]:
    pads = () if auto_pad == "VALID" else pads
    return _axes(pads[: len(pads) // 2], image, 0), _axes(pads[len(pads) // 2 :], image, 0)


def _evenly(totals: Ints, auto_pad: AutoPad) -> list[int]:
    """Padding before each axis and then after each. SAME_UPPER puts an odd pixel after."""
    before = [(total + (auto_pad != "SAME_UPPER")) // 2 for total in totals]
    return before + [total - first for total, first in zip(totals, before, strict=True)]


def _slide(
    image: Ints,
    size: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    auto_pad: AutoPad,
    ceil: int = 0,
) -> tuple[Sliding, Shape]:
    """The window, and the padding after the image."""
    _check_axes(image, pads, size, strides, dilations)
    image, size, stride, dilation = (_axes(x, image) for x in (image, size, strides, dilations))
    if auto_pad.startswith("SAME"):
        axes = zip(image, size, stride, dilation, strict=True)
        pads = _evenly([max(0, d * (k - 1) - (n - 1) % s) for n, k, s, d in axes], auto_pad)
    before, after = _halves(pads, image, auto_pad)
    window = sliding.slide(image, size, stride, before, after, dilation, ceil_mode=bool(ceil))
    return window, after


def _check_filters(x: Node, w: Node, group: int, kernel_shape: Ints, channels: int) -> None:
    fits = x.rank == w.rank > 2 and tuple(kernel_shape) in ((), w.shape[2:])
    if not fits or group < 1 or w.shape[0] % group or x.shape[1] != channels:
        raise ValueError(
            f"a weight of {list(w.shape)} with group={group} does not fit the input {list(x.shape)}"
        )


def conv(
    scope: Scope,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    _check_filters(x, w, group, kernel_shape, w.shape[1] * group)
    window, _ = _slide(x.shape[2:], w.shape[2:], strides, pads, dilations, auto_pad)
    return _restored(conv_lowering.conv(_images(x), _images(w), bias, window, group), x)


def conv_transpose(
    scope: Scope,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    _check_filters(x, w, group, kernel_shape, w.shape[0])
    output_shape = output_shape[2:] if len(output_shape) == x.rank else output_shape
    _check_axes(x.shape[2:], pads, strides, dilations, output_padding, output_shape)
    given = x.shape[2:], w.shape[2:], strides, dilations
    places, size, stride, dilation = (_axes(each, x.shape[2:]) for each in given)
    axes = zip(places, size, stride, dilation, _axes(output_padding, places, 0), strict=True)
    full = [(n - 1) * s + d * (k - 1) + 1 + extra for n, k, s, d, extra in axes]
    before, after = _halves(pads, places, auto_pad)
    image = tuple(n - a - b for n, a, b in zip(full, before, after, strict=True))
    if output_shape or auto_pad.startswith("SAME"):
        image = _axes(output_shape or [n * s for n, s in zip(places, stride, strict=True)], places)
        totals = [max(0, n - wanted) for n, wanted in zip(full, image, strict=True)]
        before = tuple(_evenly(totals, auto_pad)[: len(image)])
    if min(*image, *stride, *dilation) < 1 or min(before) < 0:
        raise ValueError(f"its strides, dilations and output {list(image)} must be positive")
    window = Sliding(size, stride, before, dilation, places)
    return _restored(
        conv_lowering.conv_transpose(_images(x), _images(w), bias, window, image, group), x
    )


def _element_numbers(shape: Shape, storage_order: int) -> Node:
    """Each element's place in the flattened input. `storage_order` reverses an image's axes."""
    pixels = range(2, len(shape))
    order = [0, 1, *(reversed(pixels) if storage_order else pixels)]
    numbers = reshape(ops.iota([math.prod(shape)], 0), [shape[axis] for axis in order])
    return ops.permute(numbers, ops.inverse(order))


def max_pool(
    scope: Scope,
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Node]:
    window, _ = _slide(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    images = _images(x)
    if scope.output_count == 1:
        return [_restored(sliding.max_pool(images, window), x)]
    numbers = _element_numbers(images.shape, storage_order)
    largest, places = sliding.max_pool_with_indices(images, window, numbers)
    return [_restored(largest, x), _restored(cast(places, DType.int64), x)]


def average_pool(
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    window, after = _slide(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    counts, last = [], len(window.size)
    for axis, length in enumerate(_images(x).shape[2:]):
        shape = (*window.positions, window.size[axis])
        pixels = ops.iota(shape, axis) * window.stride[axis] - window.padding[axis]
        pixels += ops.iota(shape, last) * window.dilation[axis]
        inside = (
            pixels < length + after[axis]
            if count_include_pad
            else (pixels >= 0) & (pixels < length)
        )
        counts.append(reshape(ops.reduce("sum", inside, [last]), window.positions))
    all_count = not ceil_mode and (count_include_pad or not any(window.padding + after))
    # ONNX's reference counts the overhang of `ceil_mode` as padding, and PyTorch does not. A node
    # that lists its `pads`, as PyTorch's all do, has only those counted.
    if count_include_pad and not pads:
        all_count = True
    divisor = constant(window.taps) if all_count else functools.reduce(operator.mul, counts)
    return _restored(sliding.avg_pool(_images(x), window, divisor), x)


def col2im(
    x: Node,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    window, _ = _slide(image_shape, block_shape, strides, pads, dilations, "NOTSET")
    seen = reshape(x, (x.shape[0], x.shape[1] // window.taps, window.taps, *window.positions))
    terms = ops.permute(seen, (0, 1, *range(3, seen.rank), 2))
    y = sliding.fold(terms, window, _axes(image_shape, image_shape))
    return reshape(y, (*y.shape[:2], *image_shape))


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": average_pool,
    "Col2Im": col2im,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
}
