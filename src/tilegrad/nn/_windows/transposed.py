"""Transposed convolutions: each input pixel spreads over a window of the output."""

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import Sizes
from tilegrad._tensor.tensor import Tensor, record
from tilegrad.nn._parameter import for_weight
from tilegrad.nn._windows.convolution import Convolution, biased, filters
from tilegrad.nn._windows.images import Images, per_axis


def _spread(
    input: Node,
    dimensions: int,
    what: str,
    weight: Node,
    bias: Node | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Node:
    images = Images(input, dimensions, what)
    w = filters(images, weight, groups, transposed=True)
    kernel = w.shape[2], w.shape[3]
    stride, dilation = images.pair(stride, "stride"), images.pair(dilation, "dilation")
    padding = images.pair(padding, "padding", neutral=0)
    extra = images.pair(output_padding, "output_padding", neutral=0)
    if not all(0 <= extra[axis] < max(stride[axis], dilation[axis]) for axis in range(2)):
        raise ValueError(f"output_padding {extra} must be below stride {stride} or the dilation")
    height, width = (
        (images.size[a] - 1) * stride[a]
        + dilation[a] * (kernel[a] - 1)
        + 1
        + extra[a]
        - 2 * padding[a]
        for a in range(2)
    )
    if min(height, width, *stride, *dilation) < 1 or min(padding) < 0:
        raise ValueError(
            f"with stride {stride}, dilation {dilation} and padding {padding}, the input "
            f"{images.described} gives a {height}x{width} output; all must be positive"
        )
    window = ops.Window(kernel, stride, padding, dilation, images.size)
    y = ops.conv_transpose(images.node, w, window, (height, width), groups, effects.precision())
    return images.restored(biased(y, bias))


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """[n, in, length] with a weight [in, out / groups, width]."""
    settings = weight, bias, stride, padding, output_padding, groups, dilation
    return record(_spread, for_weight(input, weight), 1, "conv_transpose1d", *settings)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """[n, in, height, width] with a weight [in, out / groups, rows, columns]."""
    settings = weight, bias, stride, padding, output_padding, groups, dilation
    return record(_spread, for_weight(input, weight), 2, "conv_transpose2d", *settings)


class _Transposed(Convolution):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        window = kernel_size, stride, per_axis(padding, self._dimensions, "padding"), dilation
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = per_axis(output_padding, self._dimensions, "output_padding")

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        assert not isinstance(self.padding, str)
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        described = self._dimensions, type(self).__name__
        weight = self.weight  # Each read of a parametrized weight computes it.
        return record(_spread, for_weight(input, weight), *described, weight, self.bias, *settings)


class ConvTranspose1d(_Transposed):
    _dimensions = 1


class ConvTranspose2d(_Transposed):
    _dimensions = 2
