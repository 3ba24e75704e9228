"""Max and average pooling with fixed windows."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, Shape, cast
from tilegrad._graph.ops import apply
from tilegrad._tensor.arguments import Sizes, floats
from tilegrad._tensor.axis_orders import Order, Strided, image_format, ordered
from tilegrad._tensor.tensor import Tensor, record, record_many
from tilegrad.nn._module import Layer
from tilegrad.nn._windows import sliding
from tilegrad.nn._windows.images import Images, pooled_order
from tilegrad.nn._windows.sliding import Sliding


def _window(
    images: Images,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Sliding:
    size, dilation = images.setting(size, "kernel_size"), images.setting(dilation, "dilation")
    stride = size if stride in (None, (), []) else images.setting(stride or 0, "stride")
    padding = images.setting(padding, "padding", neutral=0)
    if any(2 * margin > taps for margin, taps in zip(padding, size, strict=True)):
        raise ValueError(f"pooling's padding {padding} can be at most half its kernel {size}")
    return sliding.slide(images.size, size, stride, padding, padding, dilation, ceil_mode=ceil_mode)


def _max_pool_order(
    shape: Shape, input: Strided, dimensions: int, what: str, return_indices: bool, *_: Any
) -> Order:
    """PyTorch has a row-major kernel for sequences, which it uses if it needs no indices."""
    is_plain = dimensions == 1 and not return_indices and not input.is_tracked
    return None if is_plain else image_format(shape, dimensions, input)


@ordered(_max_pool_order)
def _max_pool(
    input: Node, dimensions: int, what: str, return_indices: bool, *settings: Any
) -> list[Node]:
    images = Images(input, dimensions, what)
    window = _window(images, *settings)
    if not return_indices:
        return [images.restored(sliding.max_pool(images.node, window))]
    numbers = sliding.pixel_numbers(images.size)
    largest, indices = sliding.max_pool_with_indices(images.node, window, numbers)
    return [images.restored(largest), images.restored(cast(indices, DType.int64))]


def one_or_pair(results: list[Tensor]) -> Any:
    """The maxima, or (maxima, indices)."""
    return results[0] if len(results) == 1 else tuple(results)


def _max_pooling(dimensions: int) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """Indices count the pixels of one channel, row by row. The first of equals wins."""
        settings = bool(return_indices), kernel_size, stride, padding, dilation, ceil_mode
        return one_or_pair(record_many(_max_pool, input, dimensions, name, *settings))

    name = max_pool.__name__ = max_pool.__qualname__ = f"max_pool{dimensions}d"
    return max_pool


max_pool1d, max_pool2d, max_pool3d = map(_max_pooling, (1, 2, 3))


def _pixels_counted(window: Sliding, axis: int, length: int, count_padding: bool) -> Operand:
    """How many pixels count in each window, along one axis. ceil_mode's overhang never does."""
    size, stride, padding = window.size[axis], window.stride[axis], window.padding[axis]
    low, high = (-padding, length + padding) if count_padding else (0, length)
    positions = window.positions[axis]
    if low <= -padding and (positions - 1) * stride - padding + size <= high:
        return size
    shape = [positions if each == axis else 1 for each in range(len(window.size))]
    starts = ops.iota(shape, axis) * stride - padding
    return apply("minimum", starts + size, high) - apply("maximum", starts, low)


@ordered(pooled_order)
def _avg_pool(
    input: Node,
    dimensions: int,
    what: str,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Node:
    if divisor == 0:
        raise ValueError("divisor_override cannot be zero")
    images = Images(input, dimensions, what)
    window = _window(images, size, stride, padding, 1, ceil_mode)
    counts: list[Any] = [
        _pixels_counted(window, *each, count_padding) for each in enumerate(images.size)
    ]
    x = floats(images.node, "averaging")
    return images.restored(cast(sliding.avg_pool(x, window, divisor or math.prod(counts)), x.dtype))


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, None
    return record(_avg_pool, input, 1, "avg_pool1d", *settings)


def _avg_pooling(dimensions: int) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        return record(_avg_pool, input, dimensions, name, *settings)

    name = avg_pool.__name__ = avg_pool.__qualname__ = f"avg_pool{dimensions}d"
    return avg_pool


avg_pool2d, avg_pool3d = map(_avg_pooling, (2, 3))


class _MaxPool(Layer):
    _dimensions: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Tensor) -> Any:
        described = self._dimensions, type(self).__name__, bool(self.return_indices)
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return one_or_pair(record_many(_max_pool, input, *described, *window))


class MaxPool1d(_MaxPool):
    _dimensions = 1


class MaxPool2d(_MaxPool):
    _dimensions = 2


class MaxPool3d(_MaxPool):
    _dimensions = 3


class AvgPool1d(Layer):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad = count_include_pad

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool1d(input, *window, self.count_include_pad)


class _AvgPool(Layer):
    _dimensions: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        divisor = self.count_include_pad, self.divisor_override
        return record(_avg_pool, input, self._dimensions, type(self).__name__, *window, *divisor)


class AvgPool2d(_AvgPool):
    _dimensions = 2


class AvgPool3d(_AvgPool):
    _dimensions = 3
