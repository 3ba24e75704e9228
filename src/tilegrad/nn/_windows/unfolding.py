"""The windows that a convolution sees: im2col and col2im."""

from typing import cast

from tilegrad._graph import ops
from tilegrad._graph.node import Node, reshape
from tilegrad._graph.ops import Pair
from tilegrad._tensor.arguments import Sizes, operand
from tilegrad._tensor.ragged import Batch, RaggedNodes, record_on_batch
from tilegrad._tensor.tensor import Tensor, recorded
from tilegrad.nn._module import Layer
from tilegrad.nn._windows.images import as_images, per_axis


def _pair(value: Sizes, name: str) -> Pair:
    first, second = per_axis(value, 2, name)
    return first, second


def _settings(kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> list[Pair]:
    size, margin = _pair(kernel_size, "kernel_size"), _pair(padding, "padding")
    return [size, _pair(stride, "stride"), margin, margin, _pair(dilation, "dilation")]


def unfold(
    input: Batch, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Batch:
    """im2col: [n, c, height, width] to [n, c * taps, windows].

    Ragged items [length, c, height] become [windows, c * taps].
    """
    settings = _settings(kernel_size, dilation, padding, stride)
    return cast(Batch, record_on_batch(_unfolded, input, *settings))


def _unfolded(input: Node | RaggedNodes, *settings: Pair) -> Node | RaggedNodes:
    images = as_images(input, 2, "unfold")
    window = images.slide(*settings)
    return images.unfolded(ops.patches(images.node, window.plane))


@recorded
def fold(
    input: Node,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Node:
    """col2im: [n, c * taps, windows] to [n, c, height, width], adding where windows overlap."""
    x, image = operand(input), _pair(output_size, "output_size")
    window = ops.slide(image, *_settings(kernel_size, dilation, padding, stride))
    (rows, columns), taps = window.positions, window.taps
    if x.rank not in (2, 3) or x.shape[-2] % taps or x.shape[-1] != rows * columns:
        raise ValueError(
            f"folding to {image[0]}x{image[1]} with this kernel takes shape "
            f"[batch, channels * {taps}, {rows * columns}], not {list(x.shape)}"
        )
    batch, channels = x.shape[:-2], x.shape[-2] // taps
    seen = reshape(x, (*(batch or (1,)), channels, taps, rows, columns))
    y = ops.fold(ops.permute(seen, (0, 1, 3, 4, 2)), window, image)
    return reshape(y, (*batch, channels, *image))


class Unfold(Layer):
    def __init__(
        self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Batch) -> Batch:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Layer):
    def __init__(
        self,
        output_size: Sizes,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
    ) -> None:
        super().__init__()
        self.output_size, self.kernel_size = output_size, kernel_size
        self.dilation, self.padding, self.stride = dilation, padding, stride

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.dilation, self.padding, self.stride
        return fold(input, self.output_size, *window)
