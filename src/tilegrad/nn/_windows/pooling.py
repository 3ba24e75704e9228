"""Max and average pooling with fixed windows."""

from typing import ClassVar

from tilegrad._graph import ops
from tilegrad._graph.node import Node, cast
from tilegrad._graph.ops import apply
from tilegrad._tensor.arguments import Sizes, floats
from tilegrad._tensor.tensor import Tensor, record, recorded
from tilegrad.nn._module import Layer
from tilegrad.nn._windows.images import Images


def _window(
    images: Images,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> ops.Window:
    size, dilation = images.pair(size, "kernel_size"), images.pair(dilation, "dilation")
    stride = size if stride in (None, (), []) else images.pair(stride or 0, "stride")
    padding = images.pair(padding, "padding", neutral=0)
    if any(2 * padding[axis] > size[axis] for axis in range(2)):
        raise ValueError(f"pooling's padding {padding} can be at most half its kernel {size}")
    return ops.slide(images.size, size, stride, padding, padding, dilation, ceil_mode=ceil_mode)


def _refuse_indices(return_indices: bool) -> None:
    if return_indices:
        raise NotImplementedError("max pooling does not return indices; use unfold and argmax")


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    _refuse_indices(return_indices)
    return record(
        _max_pool, input, 1, "max_pool1d", kernel_size, stride, padding, dilation, ceil_mode
    )


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    _refuse_indices(return_indices)
    return record(
        _max_pool, input, 2, "max_pool2d", kernel_size, stride, padding, dilation, ceil_mode
    )


def _max_pool(
    input: Node,
    dimensions: int,
    what: str,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Node:
    images = Images(input, dimensions, what)
    window = _window(images, size, stride, padding, dilation, ceil_mode)
    return images.restored(ops.max_pool(images.node, window))


def _covered(window: ops.Window, axis: int, length: int, count_padding: bool) -> Node | int:
    """How many pixels count in each window, along one axis. ceil_mode's overhang never does."""
    size, stride, padding = window.size[axis], window.stride[axis], window.padding[axis]
    low, high = (-padding, length + padding) if count_padding else (0, length)
    positions = window.positions[axis]
    if low <= -padding and (positions - 1) * stride - padding + size <= high:
        return size
    starts = ops.iota((1, positions) if axis else (positions, 1), axis) * stride - padding
    return apply("minimum", starts + size, high) - apply("maximum", starts, low)


def _average(images: Images, window: ops.Window, count_padding: bool, divisor: int | None) -> Node:
    if divisor == 0:
        raise ValueError("divisor_override cannot be zero")
    rows, columns = (_covered(window, axis, images.size[axis], count_padding) for axis in range(2))
    means = ops.avg_pool(floats(images.node, "averaging"), window, divisor or rows * columns)
    return images.restored(cast(means, images.node.dtype))


@recorded
def avg_pool1d(
    input: Node,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Node:
    images = Images(input, 1, "avg_pool1d")
    window = _window(images, kernel_size, stride, padding, 1, ceil_mode)
    return _average(images, window, count_include_pad, None)


@recorded
def avg_pool2d(
    input: Node,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    images = Images(input, 2, "avg_pool2d")
    window = _window(images, kernel_size, stride, padding, 1, ceil_mode)
    return _average(images, window, count_include_pad, divisor_override)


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
        _refuse_indices(return_indices)
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return record(_max_pool, input, self._dimensions, type(self).__name__, *window)


class MaxPool1d(_MaxPool):
    _dimensions = 1


class MaxPool2d(_MaxPool):
    _dimensions = 2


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


class AvgPool2d(Layer):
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
        return avg_pool2d(input, *window, self.count_include_pad, self.divisor_override)
