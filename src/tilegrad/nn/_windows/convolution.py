"""Convolutions of sequences, images and volumes."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Shape, reshape
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import Sizes, operand
from tilegrad._tensor.axis_orders import Order, Strided, ordered
from tilegrad._tensor.ragged import Batch, Ragged, RaggedNodes, record_on_batch
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn import init
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter, for_weight
from tilegrad.nn._windows import conv_lowering
from tilegrad.nn._windows.images import Images, RaggedImages, as_images, convolved_order, per_axis
from tilegrad.nn._windows.padding import BORDER_MODES, pad


def _margins(
    padding: Sizes | str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[Sequence[int], Sequence[int]]:
    """The padding before and after each axis."""
    if not isinstance(padding, str) or padding == "valid":
        widths = per_axis(0 if isinstance(padding, str) else padding, len(kernel), "padding")
        return widths, widths
    if padding != "same" or set(stride) != {1}:
        raise ValueError(
            f"padding is integers, 'valid' or, with stride 1, 'same'; "
            f"not {padding!r} with stride {tuple(stride)}"
        )
    spans = [step * (size - 1) for size, step in zip(kernel, dilation, strict=True)]
    return [span // 2 for span in spans], [span - span // 2 for span in spans]


def filters(images: Images | RaggedImages, weight: Node, groups: int, *, transposed: bool) -> Node:
    """The weight, checked against the input, and reshaped to as many axes as the images."""
    w, channels = operand(weight), images.node.shape[1]
    if w.rank != images.dimensions + 2 or groups < 1 or w.shape[0] % groups:
        raise ValueError(
            f"the weight {list(w.shape)} needs {images.dimensions + 2} dimensions, "
            f"and a first size that groups={groups} divides"
        )
    wanted = w.shape[0] if transposed else w.shape[1] * groups
    if channels != wanted:
        raise ValueError(
            f"a convolution with weight {list(w.shape)} and groups={groups} takes {wanted} "
            f"channels, but the input {images.described} has {channels}. Channels are a "
            "tensor's or a ragged item's second dimension: permute it, or change in_channels"
        )
    return reshape(w, (*w.shape[:2], *images.setting(w.shape[2:], "the kernel")))


def _result_order(
    shape: Shape, input: Strided, what: str, dimensions: int, weight: Strided, *_: Any
) -> Order:
    return convolved_order(shape, dimensions, input, weight)


@ordered(_result_order)
def _convolve(
    input: Node | RaggedNodes,
    what: str,
    dimensions: int,
    weight: Node,
    bias: Node | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Node | RaggedNodes:
    images = as_images(input, dimensions, what)
    w = filters(images, weight, groups, transposed=False)
    settings = (
        per_axis(each, images.dimensions, "stride or dilation") for each in (stride, dilation)
    )
    margins = _margins(padding, weight.shape[2:], *settings)
    before, after = (images.setting(each, "padding", neutral=0) for each in margins)
    stride, dilation = images.setting(stride, "stride"), images.setting(dilation, "dilation")
    window = images.slide(w.shape[2:], stride, before, after, dilation)
    is_ragged = isinstance(input, RaggedNodes)
    effects.saves_factors(weight)
    if isinstance(input, Node) and input.rank == weight.rank and before == after:
        effects.saves_factors(input)
    return images.restored(
        conv_lowering.conv(images.node, w, bias, window, groups, sequence=is_ragged)
    )


def conv1d(
    input: Batch,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Batch:
    """[n, in, length], or ragged items [length, in], with a weight [out, in / groups, width]."""
    settings = weight, bias, stride, padding, dilation, groups
    return cast(
        Batch, record_on_batch(_convolve, for_weight(input, weight), "conv1d", 1, *settings)
    )


def conv2d(
    input: Batch,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Batch:
    """[n, in, height, width] with a weight [out, in / groups, rows, columns].

    Over ragged items [length, in, height], the rows slide along the length.
    """
    settings = weight, bias, stride, padding, dilation, groups
    return cast(
        Batch, record_on_batch(_convolve, for_weight(input, weight), "conv2d", 2, *settings)
    )


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """[n, in, depth, height, width] with a weight [out, in / groups, planes, rows, columns]."""
    settings = weight, bias, stride, padding, dilation, groups
    return cast(
        Tensor, record_on_batch(_convolve, for_weight(input, weight), "conv3d", 3, *settings)
    )


class Convolution(Layer):
    _dimensions: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups={groups} must divide both in_channels={in_channels} "
                f"and out_channels={out_channels}"
            )
        modes = ("zeros",) if self._transposed else ("zeros", *BORDER_MODES)
        if padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, not {padding_mode!r}")
        count = self._dimensions
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis(kernel_size, count, "kernel_size")
        self.stride = per_axis(stride, count, "stride")
        self.padding = padding if isinstance(padding, str) else per_axis(padding, count, "padding")
        self.dilation = per_axis(dilation, count, "dilation")
        self.groups, self.padding_mode = groups, padding_mode
        _margins(self.padding, self.kernel_size, self.stride, self.dilation)
        first, second = out_channels, in_channels
        if self._transposed:
            first, second = second, first
        shape = (first, second // groups, *self.kernel_size)
        self.weight = Parameter._filled(0, shape, device, dtype)
        self.register_parameter(
            "bias", Parameter._filled(0, (out_channels,), device, dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init._reset_weighted(self.weight, self.bias)

    def forward(self, input: Batch) -> Batch:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Batch, weight: Tensor, bias: Tensor | None) -> Batch:
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros":
            if isinstance(input, Ragged):
                raise ValueError(f"ragged batches are padded with zeros, not {self.padding_mode!r}")
            before, after = _margins(padding, self.kernel_size, self.stride, self.dilation)
            widths = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
            input, padding = pad(input, widths, self.padding_mode), 0
        settings = self._dimensions, weight, bias, self.stride, padding, self.dilation, self.groups
        return cast(
            Batch,
            record_on_batch(_convolve, for_weight(input, weight), type(self).__name__, *settings),
        )


class Conv1d(Convolution):
    _dimensions = 1


class Conv2d(Convolution):
    _dimensions = 2


class Conv3d(Convolution):
    _dimensions = 3
