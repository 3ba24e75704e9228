"""Max and average pooling, with fixed windows or to a fixed size."""

from collections.abc import Sequence
from typing import ClassVar

from tilegrad._graph import layers, ops, shapes
from tilegrad._graph.node import Node, apply, cast, reshape, where, widen
from tilegrad._tensor.reductions import largest_with_place
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._images import Images, Size
from tilegrad.nn._module import Layer

OutputSize = int | Sequence[int | None]


def _window(
    images: Images, size: Size, stride: Size | None, padding: Size, dilation: Size, ceil_mode: bool
) -> ops.Window:
    size, dilation = images.pair(size, "kernel_size"), images.pair(dilation, "dilation")
    stride = size if stride in (None, (), []) else images.pair(stride or 0, "stride")
    padding = images.pair(padding, "padding", neutral=0)
    if any(2 * padding[axis] > size[axis] for axis in range(2)):
        raise ValueError(f"pooling's padding {padding} can be at most half its kernel {size}")
    return layers.slide(images.size, size, stride, padding, padding, dilation, ceil_mode=ceil_mode)


def _refuse_indices(return_indices: bool) -> None:
    if return_indices:
        raise NotImplementedError("max pooling does not return indices; use unfold and argmax")


def max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    _refuse_indices(return_indices)
    return _max_pool(
        Images(input, 1, "max_pool1d"), kernel_size, stride, padding, dilation, ceil_mode
    )


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    _refuse_indices(return_indices)
    return _max_pool(
        Images(input, 2, "max_pool2d"), kernel_size, stride, padding, dilation, ceil_mode
    )


def _max_pool(
    images: Images, size: Size, stride: Size | None, padding: Size, dilation: Size, ceil_mode: bool
) -> Tensor:
    window = _window(images, size, stride, padding, dilation, ceil_mode)
    return images.restored(layers.max_pool(images.node, window))


def _floats(images: Images) -> Node:
    if not images.node.dtype.is_floating_point:
        raise TypeError(f"averaging needs floats, not {images.node.dtype}; convert with .float()")
    return widen(images.node)


def _covered(window: ops.Window, axis: int, length: int, count_padding: bool) -> Node | int:
    """How many pixels count in each window, along one axis. ceil_mode's overhang never does."""
    size, stride, padding = window.size[axis], window.stride[axis], window.padding[axis]
    low, high = (-padding, length + padding) if count_padding else (0, length)
    positions = window.positions[axis]
    if low <= -padding and (positions - 1) * stride - padding + size <= high:
        return size
    starts = shapes.iota((1, positions) if axis else (positions, 1), axis) * stride - padding
    return apply("minimum", starts + size, high) - apply("maximum", starts, low)


def _average(
    images: Images, window: ops.Window, count_padding: bool, divisor: int | None
) -> Tensor:
    if divisor == 0:
        raise ValueError("divisor_override cannot be zero")
    rows, columns = (_covered(window, axis, images.size[axis], count_padding) for axis in range(2))
    means = layers.sum_pool(_floats(images), window) / (divisor or rows * columns)
    return images.restored(cast(means, images.node.dtype))


def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    images = Images(input, 1, "avg_pool1d")
    window = _window(images, kernel_size, stride, padding, 1, ceil_mode)
    return _average(images, window, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    images = Images(input, 2, "avg_pool2d")
    window = _window(images, kernel_size, stride, padding, 1, ceil_mode)
    return _average(images, window, count_include_pad, divisor_override)


def _output_size(images: Images, output_size: OutputSize) -> ops.Pair:
    if isinstance(output_size, Sequence):
        own = images.size[-images.dimensions :]
        output_size = [own[a % len(own)] if n is None else n for a, n in enumerate(output_size)]
    size = images.pair(output_size, "output_size")
    if min(*size, *images.size) < 1:
        raise ValueError(f"cannot pool {list(images.input.shape)} to {output_size}: one is empty")
    return size


def _bins(x: Node, axis: int, count: int) -> tuple[Node, Node]:
    """The elements of `count` uneven bins along `axis`, and which of them lie inside their bin.

    The bins' axis comes first, and the places within a bin second. Places outside a bin repeat
    its last element.
    """
    length = x.shape[axis]
    shape = (count, -(-length // count) + 1)
    number = shapes.iota(shape, 0)
    places = apply("floordiv", number * length, count) + shapes.iota(shape, 1)
    last = apply("floordiv", (number + 1) * length - 1, count)
    table = shapes.permute(x, [axis, *(each for each in range(4) if each != axis)])
    inside = reshape(places <= last, (*shape, 1, 1, 1))
    return shapes.take(table, apply("minimum", places, last)), inside


def _adaptive(images: Images, output_size: OutputSize, *, largest: bool) -> Tensor:
    size, x = _output_size(images, output_size), images.node if largest else _floats(images)
    (height, extra_rows), (width, extra_columns) = map(divmod, images.size, size)
    if size == (1, 1) and not largest:
        x = shapes.reduce("mean", x, (2, 3))
    elif not extra_rows and not extra_columns:
        window = ops.Window((height, width), (height, width), (0, 0), (1, 1), size)
        x = layers.max_pool(x, window) if largest else layers.sum_pool(x, window) / window.taps
    else:
        for axis in 3, 2:
            values, inside = _bins(x, axis, size[axis - 2])
            if largest:
                pooled, _ = largest_with_place(values, [1])
            else:
                sums = shapes.reduce("sum", where(inside, values, 0), [1])
                pooled = sums / shapes.reduce("sum", widen(inside), [1])
            pooled = reshape(pooled, (pooled.shape[0], *pooled.shape[2:]))
            x = shapes.permute(pooled, (1, 2, 3, 0) if axis == 3 else (1, 2, 0, 3))
    return images.restored(cast(x, images.node.dtype))


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _adaptive(Images(input, 1, "adaptive_avg_pool1d"), output_size, largest=False)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _adaptive(Images(input, 2, "adaptive_avg_pool2d"), output_size, largest=False)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _adaptive(Images(input, 1, "adaptive_max_pool1d"), output_size, largest=True)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _adaptive(Images(input, 2, "adaptive_max_pool2d"), output_size, largest=True)


class _MaxPool(Layer):
    _dimensions: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        _refuse_indices(return_indices)
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        images = Images(input, self._dimensions, type(self).__name__)
        return _max_pool(
            images, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


class MaxPool1d(_MaxPool):
    _dimensions = 1


class MaxPool2d(_MaxPool):
    _dimensions = 2


class _AvgPool(Layer):
    _dimensions: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        images = Images(input, self._dimensions, type(self).__name__)
        window = _window(images, self.kernel_size, self.stride, self.padding, 1, self.ceil_mode)
        return _average(images, window, self.count_include_pad, self.divisor_override)


class AvgPool1d(_AvgPool):
    _dimensions = 1


class AvgPool2d(_AvgPool):
    _dimensions = 2


class _AdaptivePool(Layer):
    _dimensions: ClassVar[int]
    _largest: ClassVar[bool]

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        images = Images(input, self._dimensions, type(self).__name__)
        return _adaptive(images, self.output_size, largest=self._largest)


class AdaptiveAvgPool1d(_AdaptivePool):
    _dimensions, _largest = 1, False


class AdaptiveAvgPool2d(_AdaptivePool):
    _dimensions, _largest = 2, False


class AdaptiveMaxPool1d(_AdaptivePool):
    _dimensions, _largest = 1, True


class AdaptiveMaxPool2d(_AdaptivePool):
    _dimensions, _largest = 2, True
