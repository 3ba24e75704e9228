"""Max unpooling: values go back to the pixels that won their windows, between zeros.

Each pixel gathers from the windows that cover it. So an index must lie within its window, as those
do that max pooling gave with the same kernel, stride and padding.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Shape, cast, custom_vjp, reshape, where
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import Sizes, operand
from tilegrad._tensor.axis_orders import Order, Strided, input_format, ordered
from tilegrad._tensor.tensor import Tensor, record
from tilegrad.nn._module import Layer
from tilegrad.nn._windows import sliding
from tilegrad.nn._windows.images import Images, per_axis
from tilegrad.nn._windows.sliding import Sliding


def _output_size(images: Images, window: Sliding, wanted: Sequence[int] | None) -> Shape:
    axes = zip(images.size, window.size, window.stride, window.padding, strict=True)
    size = usual = tuple((n - 1) * stride + taps - 2 * margin for n, taps, stride, margin in axes)
    if wanted is not None:
        has_batch = len(wanted) == images.dimensions + 2
        size = images.setting(wanted[2:] if has_batch else wanted, "output_size")
    gaps = zip(size, usual, window.stride, strict=True)
    if min(size) < 1 or any(abs(a - b) >= stride for a, b, stride in gaps):
        raise ValueError(
            f"unpooling {images.described} gives a size within a stride of "
            f"{list(usual[-images.dimensions :])}, not {list(size[-images.dimensions :])}"
        )
    return size


def _is_overwritten(indices: Node, window: Sliding) -> Node:
    """Whether a later, overlapping window has the same index."""
    reach = tuple((taps - 1) // step for taps, step in zip(window.size, window.stride, strict=True))
    ones = (1,) * len(reach)
    around = Sliding(tuple(2 * n + 1 for n in reach), ones, reach, ones, window.positions)
    seen, last = sliding.patches(indices + 1, around), indices.rank
    is_later = ops.iota(seen.shape, last) > around.taps // 2
    is_same = apply("eq", seen, reshape(indices + 1, (*indices.shape, 1)))
    return ops.reduce("max", is_later & is_same, [last])


def _result_order(
    shape: Shape, input: Strided, indices: Strided, dimensions: int, *_: Any
) -> Order:
    return input_format(shape, input) if dimensions == 2 else None


@ordered(_result_order)
def _max_unpool(
    input: Node,
    indices: Node,
    dimensions: int,
    what: str,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    output_size: Sequence[int] | None,
) -> Node:
    images = Images(input, dimensions, what)
    if (operand(indices).shape, indices.dtype) != (input.shape, DType.int64):
        raise ValueError(
            f"{what} needs int64 indices of the input's shape, {images.described}, "
            f"not {indices.dtype} {list(indices.shape)}"
        )
    x, size = images.node, images.setting(size, "kernel_size")
    stride = size if stride is None else images.setting(stride, "stride")
    padding = images.setting(padding, "padding", neutral=0)
    if min(*size, *stride) < 1 or min(padding) < 0:
        raise ValueError(
            f"kernel size {size} and stride {stride} must be positive, "
            f"and padding {padding} not negative"
        )
    window = Sliding(size, stride, padding, (1,) * len(size), images.size)
    image = _output_size(images, window, output_size)
    clamped = apply("minimum", apply("maximum", reshape(indices, x.shape), -2), math.prod(image))
    places, column = cast(clamped, DType.int32), (*x.shape, 1)
    pixels = sliding.patches(sliding.pixel_numbers(image) + 1, window) - 1  # Padding is -1.
    hits = apply("eq", pixels, reshape(places, column)) & (pixels >= 0)
    effects.check(
        apply("eq", ops.reduce("max", hits, [x.rank]), False),
        "an index of max unpooling lies outside its window; give it the pooling's kernel_size, "
        "stride and padding, and the size before pooling as output_size",
    )
    hits = apply("eq", ops.iota(hits.shape, x.rank), ops.reduce("argmax", hits, [x.rank]))
    spread = sliding.fold(where(hits, reshape(x, column), 0), window, image)
    if any(taps > step for taps, step in zip(size, stride, strict=True)):
        # As in PyTorch, the last value for a pixel wins, and all of them get its gradient.
        kept = where(_is_overwritten(places, window), 0, reshape(x, column))
        value = sliding.fold(where(hits, kept, 0), window, image)
        spread = custom_vjp(value, [spread], lambda g, *_: [g])
    return images.restored(spread)


def _unpooling(dimensions: int) -> Callable[..., Tensor]:
    def max_unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        settings = kernel_size, stride, padding, output_size
        return record(_max_unpool, input, indices, dimensions, name, *settings)

    name = max_unpool.__name__ = max_unpool.__qualname__ = f"max_unpool{dimensions}d"
    return max_unpool


max_unpool1d, max_unpool2d, max_unpool3d = map(_unpooling, (1, 2, 3))


class _MaxUnpool(Layer):
    _dimensions: ClassVar[int]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__()
        count = self._dimensions
        self.kernel_size = per_axis(kernel_size, count, "kernel_size")
        self.stride = per_axis(kernel_size if stride is None else stride, count, "stride")
        self.padding = per_axis(padding, count, "padding")

    def forward(
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, output_size
        return record(_max_unpool, input, indices, self._dimensions, type(self).__name__, *settings)


class MaxUnpool1d(_MaxUnpool):
    _dimensions = 1


class MaxUnpool2d(_MaxUnpool):
    _dimensions = 2


class MaxUnpool3d(_MaxUnpool):
    _dimensions = 3
