"""Convolution and pooling, in one and two dimensions. A sequence is an image of height one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, detach, reshape
from tilegrad._graph.ops import Pair, apply
from tilegrad._runtime import effects
from tilegrad.nn._windows.convolution import biased
from tilegrad.onnx._scope import Scope

Ints = Sequence[int]
AutoPad = Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _pair(values: Ints, neutral: int = 1) -> Pair:
    if len(values) > 2:
        raise ValueError(f"windows have one or two dimensions, and this one has {len(values)}")
    *_, rows, columns = neutral, neutral, *values
    return rows, columns


def _images(x: Node) -> Node:
    return reshape(x, (*x.shape[:2], *_pair(x.shape[2:])))


def _restored(y: Node, like: Node) -> Node:
    return reshape(y, (*y.shape[:2], *y.shape[2 - like.rank :]))


def _check_axes(image: Ints, pads: Ints, *settings: Ints) -> None:
    """A setting has one value for each axis, and `pads` two, or else is left out."""
    for values, each in (pads, 2), *((values, 1) for values in settings):
        if not image or len(values) not in (0, each * len(image)):
            raise ValueError(f"{list(values)} does not suit a window over {len(image)} axes")


def _halves(pads: Ints, auto_pad: AutoPad) -> tuple[Pair, Pair]:
    pads = () if auto_pad == "VALID" else pads
    return _pair(pads[: len(pads) // 2], 0), _pair(pads[len(pads) // 2 :], 0)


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
) -> tuple[ops.Window, Pair]:
    """The window, and the padding after the image."""
    _check_axes(image, pads, size, strides, dilations)
    image, size, stride, dilation = map(_pair, (image, size, strides, dilations))
    if auto_pad.startswith("SAME"):
        axes = zip(image, size, stride, dilation, strict=True)
        pads = _evenly([max(0, d * (k - 1) - (n - 1) % s) for n, k, s, d in axes], auto_pad)
    before, after = _halves(pads, auto_pad)
    return ops.slide(image, size, stride, before, after, dilation, ceil_mode=bool(ceil)), after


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
    y = ops.conv(_images(x), _images(w), window, group, effects.precision())
    return _restored(biased(y, bias), x)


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
    places, size, stride, dilation = map(_pair, (x.shape[2:], w.shape[2:], strides, dilations))
    axes = zip(places, size, stride, dilation, _pair(output_padding, 0), strict=True)
    full = [(n - 1) * s + d * (k - 1) + 1 + extra for n, k, s, d, extra in axes]
    before, after = _halves(pads, auto_pad)
    image = _pair([full[axis] - before[axis] - after[axis] for axis in range(2)])
    if output_shape or auto_pad.startswith("SAME"):
        image = _pair(output_shape or [places[axis] * stride[axis] for axis in range(2)])
        before = _pair(_evenly([max(0, full[a] - image[a]) for a in range(2)], auto_pad)[:2])
    if min(*image, *stride, *dilation) < 1 or min(before) < 0:
        raise ValueError(f"its strides, dilations and output {list(image)} must be positive")
    window = ops.Window(size, stride, before, dilation, places)
    y = ops.conv_transpose(_images(x), _images(w), window, image, group, effects.precision())
    return _restored(biased(y, bias), x)


def _winners(x: Node, window: ops.Window, storage_order: int) -> Node:
    """Where each window's largest element lies in the flattened input."""
    tap = ops.reduce("argmax", ops.patches(detach(x), window, -math.inf), [4])
    n, c, h, w = (ops.iota(x.shape, axis) for axis in range(4))
    _, channels, height, width = x.shape
    pixel = w * height + h if storage_order else h * width + w
    seen = ops.patches((n * channels + c) * height * width + pixel, window)
    chosen = ops.reduce("sum", seen * apply("eq", ops.iota(seen.shape, 4), tap), [4])
    return reshape(chosen, chosen.shape[:4])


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
    results = [ops.max_pool(_images(x), window)]
    if scope.output_count > 1:
        results.append(_winners(cast(_images(x), DType.float32), window, storage_order))
    return [_restored(each, x) for each in results]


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
    counts = []
    for axis, length in enumerate(_pair(x.shape[2:])):
        shape = (*window.positions, window.size[axis])
        pixels = ops.iota(shape, axis) * window.stride[axis] - window.padding[axis]
        pixels += ops.iota(shape, 2) * window.dilation[axis]
        inside = (
            pixels < length + after[axis]
            if count_include_pad
            else (pixels >= 0) & (pixels < length)
        )
        counts.append(reshape(ops.reduce("sum", inside, [2]), window.positions))
    all_count = not ceil_mode and (count_include_pad or not any(window.padding + after))
    divisor = constant(window.taps) if all_count else counts[0] * counts[1]
    return _restored(ops.avg_pool(_images(x), window, divisor), x)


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
    y = ops.fold(ops.permute(seen, (0, 1, 3, 4, 2)), window, _pair(image_shape))
    return reshape(y, (*y.shape[:2], *image_shape))


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": average_pool,
    "Col2Im": col2im,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
}
