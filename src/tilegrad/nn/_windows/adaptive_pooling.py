"""Max and average pooling to a fixed size."""

from collections.abc import Sequence
from typing import ClassVar

from tilegrad._graph import ops
from tilegrad._graph.node import Node, cast, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.tensor import Tensor, record
from tilegrad.nn._module import Layer
from tilegrad.nn._windows.images import Images

OutputSize = int | Sequence[int | None]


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
    number = ops.iota(shape, 0)
    places = apply("floordiv", number * length, count) + ops.iota(shape, 1)
    last = apply("floordiv", (number + 1) * length - 1, count)
    table = ops.permute(x, [axis, *(each for each in range(4) if each != axis)])
    inside = reshape(places <= last, (*shape, 1, 1, 1))
    return ops.take(table, apply("minimum", places, last)), inside


def _adaptive(
    input: Node, dimensions: int, what: str, output_size: OutputSize, largest: bool
) -> Node:
    images = Images(input, dimensions, what)
    size, x = (
        _output_size(images, output_size),
        images.node if largest else widen(floats(images.node, "averaging")),
    )
    (height, extra_rows), (width, extra_columns) = map(divmod, images.size, size)
    if size == (1, 1) and not largest:
        x = ops.reduce("mean", x, (2, 3))
    elif not extra_rows and not extra_columns:
        window = ops.Window((height, width), (height, width), (0, 0), (1, 1), size)
        x = ops.max_pool(x, window) if largest else ops.avg_pool(x, window, window.taps)
    else:
        for axis in 3, 2:
            values, inside = _bins(x, axis, size[axis - 2])
            if largest:
                pooled, _ = ops.largest_with_place(values, [1])
            else:
                sums = ops.reduce("sum", where(inside, values, 0), [1])
                pooled = sums / ops.reduce("sum", widen(inside), [1])
            pooled = reshape(pooled, (pooled.shape[0], *pooled.shape[2:]))
            x = ops.permute(pooled, (1, 2, 3, 0) if axis == 3 else (1, 2, 0, 3))
    return images.restored(cast(x, images.node.dtype))


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    return record(_adaptive, input, 1, "adaptive_avg_pool1d", output_size, False)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return record(_adaptive, input, 2, "adaptive_avg_pool2d", output_size, False)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    return record(_adaptive, input, 1, "adaptive_max_pool1d", output_size, True)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return record(_adaptive, input, 2, "adaptive_max_pool2d", output_size, True)


class _AdaptivePool(Layer):
    _dimensions: ClassVar[int]
    _largest: ClassVar[bool]

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        described = self._dimensions, type(self).__name__
        return record(_adaptive, input, *described, self.output_size, self._largest)


class AdaptiveAvgPool1d(_AdaptivePool):
    _dimensions, _largest = 1, False


class AdaptiveAvgPool2d(_AdaptivePool):
    _dimensions, _largest = 2, False


class AdaptiveMaxPool1d(_AdaptivePool):
    _dimensions, _largest = 1, True


class AdaptiveMaxPool2d(_AdaptivePool):
    _dimensions, _largest = 2, True
