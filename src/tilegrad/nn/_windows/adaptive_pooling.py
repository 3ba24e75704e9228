"""Max and average pooling to a fixed size."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Shape, cast, expand, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.axis_orders import ordered
from tilegrad._tensor.tensor import Tensor, record, record_many
from tilegrad.nn._module import Layer
from tilegrad.nn._windows import sliding
from tilegrad.nn._windows.images import Images, pooled_order
from tilegrad.nn._windows.pooling import one_or_pair
from tilegrad.nn._windows.sliding import Sliding

OutputSize = int | Sequence[int | None]


def _output_size(images: Images, output_size: OutputSize) -> Shape:
    if isinstance(output_size, Sequence):
        own = images.size[-images.dimensions :]
        output_size = [own[a % len(own)] if n is None else n for a, n in enumerate(output_size)]
    size = images.setting(output_size, "output_size")
    if min(*size, *images.size) < 1:
        raise ValueError(f"cannot pool {list(images.input.shape)} to {output_size}: one is empty")
    return size


def _even_bins(image: Shape, size: Shape) -> Sliding | None:
    """The equivalent fixed window if `size` divides `image`, or else None."""
    bins, extra = zip(*map(divmod, image, size), strict=True)
    return None if any(extra) else Sliding(bins, bins, extra, (1,) * len(size), size)


def _bins(x: Node, axis: int, count: int) -> tuple[Node, Node]:
    """The elements of `count` uneven bins along `axis`, and which of them lie inside their bin.

    The bins' axis comes first, and the places within a bin second. Places outside a bin repeat
    its last element.
    """
    length = x.shape[axis]
    shape = (count, -(-length // count) + 1)
    number = ops.iota(shape, 0)
    places = apply("floordiv", number * length, count) + ops.iota(shape, 1)
    last = apply("floordiv", (number + 1) * length - 1, count)
    table = ops.permute(x, [axis, *(each for each in range(x.rank) if each != axis)])
    inside = reshape(places <= last, shape + (1,) * (x.rank - 1))
    return ops.take(table, apply("minimum", places, last)), inside


def _moved_to_axis(pooled: Node, axis: int) -> Node:
    """Reduced bins [count, 1, ...], with their first axis moved back to `axis`."""
    y = reshape(pooled, (pooled.shape[0], *pooled.shape[2:]))
    return ops.permute(y, [*range(1, axis + 1), 0, *range(axis + 1, y.rank)])


def _changed_axes(image: Shape, size: Shape) -> list[int]:
    """The axes to pool, last first, so that of equal maxima the first in memory wins."""
    return [2 + axis for axis in reversed(range(len(size))) if image[axis] != size[axis]]


@ordered(pooled_order)
def adaptive_average(input: Node, dimensions: int, what: str, output_size: OutputSize) -> Node:
    images = Images(input, dimensions, what)
    size, x = _output_size(images, output_size), widen(floats(images.node, "averaging"))
    if set(size) == {1}:
        x = ops.reduce("mean", x, range(2, x.rank))
    elif window := _even_bins(images.size, size):
        x = sliding.avg_pool(x, window, window.taps)
    else:
        for axis in _changed_axes(images.size, size):
            values, inside = _bins(x, axis, size[axis - 2])
            sums = ops.reduce("sum", where(inside, values, 0), [1])
            x = _moved_to_axis(sums / ops.reduce("sum", widen(inside), [1]), axis)
    return images.restored(cast(x, images.node.dtype))


@ordered(pooled_order)
def _adaptive_max(
    input: Node, dimensions: int, what: str, output_size: OutputSize, return_indices: bool
) -> list[Node]:
    images = Images(input, dimensions, what)
    size, x = _output_size(images, output_size), images.node
    indices = expand(sliding.pixel_numbers(images.size), x.shape)
    if not (window := _even_bins(images.size, size)):
        for axis in _changed_axes(images.size, size):
            values, numbers = (_bins(each, axis, size[axis - 2])[0] for each in (x, indices))
            largest, winners = ops.largest_with_place(values, [1])
            chosen = where(apply("eq", ops.iota(numbers.shape, 1), winners), numbers, 0)
            x, indices = (
                _moved_to_axis(y, axis) for y in (largest, ops.reduce("max", chosen, [1]))
            )
    elif return_indices:
        x, indices = sliding.max_pool_with_indices(x, window, indices)
    else:
        x = sliding.max_pool(x, window)
    return [
        images.restored(y) for y in ([x, cast(indices, DType.int64)] if return_indices else [x])
    ]


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    return record(adaptive_average, input, 1, "adaptive_avg_pool1d", output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return record(adaptive_average, input, 2, "adaptive_avg_pool2d", output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    return record(adaptive_average, input, 3, "adaptive_avg_pool3d", output_size)


def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    settings = output_size, bool(return_indices)
    return one_or_pair(record_many(_adaptive_max, input, 1, "adaptive_max_pool1d", *settings))


def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    settings = output_size, bool(return_indices)
    return one_or_pair(record_many(_adaptive_max, input, 2, "adaptive_max_pool2d", *settings))


def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    settings = output_size, bool(return_indices)
    return one_or_pair(record_many(_adaptive_max, input, 3, "adaptive_max_pool3d", *settings))


class _AdaptiveAvgPool(Layer):
    _dimensions: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        described = self._dimensions, type(self).__name__
        return record(adaptive_average, input, *described, self.output_size)


class _AdaptiveMaxPool(Layer):
    _dimensions: ClassVar[int]

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Tensor) -> Any:
        described = self._dimensions, type(self).__name__
        settings = self.output_size, bool(self.return_indices)
        return one_or_pair(record_many(_adaptive_max, input, *described, *settings))


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _dimensions = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _dimensions = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _dimensions = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _dimensions = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _dimensions = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _dimensions = 3
