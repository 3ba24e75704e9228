"""Convolutions, and the windows that they see (im2col and col2im)."""

from collections.abc import Sequence
from typing import ClassVar, cast

from tilegrad._graph import layers, shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, reshape
from tilegrad._graph.ops import Pair
from tilegrad._runtime import effects
from tilegrad._tensor.core import read, result
from tilegrad._tensor.ragged import Batch, Ragged
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn import init
from tilegrad.nn._images import Images, RaggedImages, Size, as_images, per_axis
from tilegrad.nn._module import Layer
from tilegrad.nn._padding import BORDER_MODES, pad
from tilegrad.nn._parameter import Parameter


def _margins(
    padding: Size | str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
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


def filters(
    images: Images | RaggedImages, weight: Tensor, groups: int, *, transposed: bool
) -> Node:
    """The weight with four axes, once it is known to fit the input."""
    w, channels = read(weight), images.node.shape[1]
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
    return reshape(w, (*w.shape[:2], *images.pair(w.shape[2:], "the kernel")))


def biased(y: Node, bias: Tensor | None) -> Node:
    if bias is None:
        return y
    if bias.shape != y.shape[1:2]:
        raise ValueError(f"{y.shape[1]} output channels cannot take a bias of {list(bias.shape)}")
    return layers.add_bias(y, layers.per_channel(read(bias), 4))


def _convolve(
    what: str,
    dimensions: int,
    input: Batch,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
) -> Batch:
    images = as_images(input, dimensions, what)
    w = filters(images, weight, groups, transposed=False)
    settings = (
        per_axis(each, images.dimensions, "stride or dilation") for each in (stride, dilation)
    )
    margins = _margins(padding, weight.shape[2:], *settings)
    before, after = (images.pair(each, "padding", neutral=0) for each in margins)
    stride, dilation = images.pair(stride, "stride"), images.pair(dilation, "dilation")
    window = images.slide((w.shape[2], w.shape[3]), stride, before, after, dilation)
    y = layers.conv(images.node, w, window, groups, effects.precision())
    return cast(Batch, images.restored(biased(y, bias), weight))


def conv1d(
    input: Batch,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Batch:
    """[n, in, length], or ragged items [length, in], with a weight [out, in / groups, width]."""
    return _convolve("conv1d", 1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Batch,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Batch:
    """[n, in, height, width] with a weight [out, in / groups, rows, columns].

    Over ragged items [length, in, height], the rows slide along the length.
    """
    return _convolve("conv2d", 2, input, weight, bias, stride, padding, dilation, groups)


def _pair(value: Size, name: str) -> Pair:
    first, second = per_axis(value, 2, name)
    return first, second


def _settings(kernel_size: Size, dilation: Size, padding: Size, stride: Size) -> list[Pair]:
    size, margin = _pair(kernel_size, "kernel_size"), _pair(padding, "padding")
    return [size, _pair(stride, "stride"), margin, margin, _pair(dilation, "dilation")]


def unfold(
    input: Batch, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Batch:
    """im2col: [n, c, height, width] to [n, c * taps, windows].

    Ragged items [length, c, height] become [windows, c * taps].
    """
    images = as_images(input, 2, "unfold")
    window = images.slide(*_settings(kernel_size, dilation, padding, stride))
    return cast(Batch, images.unfolded(shapes.patches(images.node, window)))


def fold(
    input: Tensor,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> Tensor:
    """col2im: [n, c * taps, windows] to [n, c, height, width], adding where windows overlap."""
    x, image = read(input), _pair(output_size, "output_size")
    window = layers.slide(image, *_settings(kernel_size, dilation, padding, stride))
    (rows, columns), taps = window.positions, window.taps
    if x.rank not in (2, 3) or x.shape[-2] % taps or x.shape[-1] != rows * columns:
        raise ValueError(
            f"folding to {image[0]}x{image[1]} with this kernel takes shape "
            f"[batch, channels * {taps}, {rows * columns}], not {list(x.shape)}"
        )
    batch, channels = x.shape[:-2], x.shape[-2] // taps
    seen = reshape(x, (*(batch or (1,)), channels, taps, rows, columns))
    y = shapes.fold(shapes.permute(seen, (0, 1, 3, 4, 2)), window, image)
    return result(reshape(y, (*batch, channels, *image)), input)


class Convolution(Layer):
    _dimensions: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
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
        first, second = (out_channels, in_channels)[:: -1 if self._transposed else 1]
        shape = (first, second // groups, *self.kernel_size)
        self.weight = Parameter._filled(0, shape, device, dtype)
        self.register_parameter(
            "bias", Parameter._filled(0, (out_channels,), device, dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init._reset_weighted(self.weight, self.bias)

    def forward(self, input: Batch) -> Batch:
        padding: Size | str = self.padding
        if self.padding_mode != "zeros":
            if isinstance(input, Ragged):
                raise ValueError(f"ragged batches are padded with zeros, not {self.padding_mode!r}")
            before, after = _margins(padding, self.kernel_size, self.stride, self.dilation)
            widths = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
            input, padding = pad(input, widths, self.padding_mode), 0
        settings = self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        return _convolve(type(self).__name__, self._dimensions, input, *settings)


class Conv1d(Convolution):
    _dimensions = 1


class Conv2d(Convolution):
    _dimensions = 2
