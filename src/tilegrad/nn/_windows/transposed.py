"""Transposed convolutions: each input pixel spreads over a window of the output."""

import operator
from collections.abc import Sequence
from typing import Any

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Shape
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import Sizes
from tilegrad._tensor.axis_orders import Order, Strided, ordered
from tilegrad._tensor.tensor import Tensor, record
from tilegrad.nn._parameter import for_weight
from tilegrad.nn._windows import conv_lowering
from tilegrad.nn._windows.convolution import Convolution, filters
from tilegrad.nn._windows.images import Images, convolved_order, per_axis
from tilegrad.nn._windows.sliding import Sliding


def _least_size(*axes: Sequence[int]) -> list[int]:
    """The output's size without `output_padding`."""
    return [
        (length - 1) * stride + dilation * (kernel - 1) + 1 - 2 * padding
        for length, kernel, stride, padding, dilation in zip(*axes, strict=True)
    ]


def _result_order(
    shape: Shape, input: Strided, dimensions: int, what: str, weight: Strided, *_: Any
) -> Order:
    return convolved_order(shape, dimensions, input, weight)


@ordered(_result_order)
def _convolve_transposed(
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
    effects.saves_factors(*([input, weight] if input.rank == weight.rank else [weight]))
    stride, dilation = images.setting(stride, "stride"), images.setting(dilation, "dilation")
    padding = images.setting(padding, "padding", neutral=0)
    extra = images.setting(output_padding, "output_padding", neutral=0)
    if not all(0 <= n < max(pair) for n, *pair in zip(extra, stride, dilation, strict=True)):
        raise ValueError(f"output_padding {extra} must be below stride {stride} or the dilation")
    least = _least_size(images.size, w.shape[2:], stride, padding, dilation)
    size = tuple(map(operator.add, least, extra))
    if min(*size, *stride, *dilation) < 1 or min(padding) < 0:
        raise ValueError(
            f"with stride {stride}, dilation {dilation} and padding {padding}, the input "
            f"{images.described} gives a {'x'.join(map(str, size))} output; all must be positive"
        )
    window = Sliding(w.shape[2:], stride, padding, dilation, images.size)
    return images.restored(conv_lowering.conv_transpose(images.node, w, bias, window, size, groups))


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
    return record(_convolve_transposed, for_weight(input, weight), 1, "conv_transpose1d", *settings)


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
    return record(_convolve_transposed, for_weight(input, weight), 2, "conv_transpose2d", *settings)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """[n, in, depth, height, width] with a weight [in, out / groups, planes, rows, columns]."""
    settings = weight, bias, stride, padding, output_padding, groups, dilation
    return record(_convolve_transposed, for_weight(input, weight), 3, "conv_transpose3d", *settings)


class TransposedConvolution(Convolution):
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

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        assert not isinstance(self.padding, str)
        count = self._dimensions
        window = self.kernel_size, self.stride, self.padding, self.dilation
        least = _least_size(input.shape[-count:], *window)
        extra = tuple(map(operator.sub, output_size[-count:], least))
        fits = len(output_size) in (count, input.ndim)
        if not fits or not all(0 <= n < step for n, step in zip(extra, self.stride, strict=True)):
            raise ValueError(
                f"for the input {list(input.shape)}, output_size is {least} or less than a "
                f"stride {self.stride} more, not {list(output_size)}"
            )
        return extra

    def forward(  # type: ignore[override]
        self, input: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        extra = (
            self.output_padding if output_size is None else self._padding_for(input, output_size)
        )
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        described = self._dimensions, type(self).__name__
        weight = self.weight  # Each read of a parametrized weight computes it.
        return record(
            _convolve_transposed,
            for_weight(input, weight),
            *described,
            weight,
            self.bias,
            *settings,
        )


class ConvTranspose1d(TransposedConvolution):
    _dimensions = 1


class ConvTranspose2d(TransposedConvolution):
    _dimensions = 2


class ConvTranspose3d(TransposedConvolution):
    _dimensions = 3
