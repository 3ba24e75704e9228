"""Layers that only rearrange their input."""

from collections.abc import Sequence
from typing import Any

from tilegrad._tensor.axis_orders import input_format
from tilegrad._tensor.emulation import lay_out
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._module import Layer


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """[..., channels * factor**2, height, width] to [..., channels, height, width] times factor."""
    shape, factor = input.shape, upscale_factor
    if len(shape) < 3 or factor < 1 or shape[-3] % factor**2:
        raise ValueError(
            f"to shuffle {list(shape)} by {factor}, its channels must be a multiple of {factor**2}"
        )
    *batch, channels, height, width = shape
    blocks = input.reshape(-1, factor, factor, height, width).permute(0, 3, 1, 4, 2)
    shuffled = blocks.reshape(*batch, channels // factor**2, height * factor, width * factor)
    return lay_out(shuffled.clone(), input_format, input)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    shape, factor = input.shape, downscale_factor
    if len(shape) < 3 or factor < 1 or shape[-2] % factor or shape[-1] % factor:
        raise ValueError(f"to unshuffle {list(shape)}, {factor} must divide its height and width")
    *batch, channels, height, width = shape
    rows, columns = height // factor, width // factor
    blocks = input.reshape(-1, rows, factor, columns, factor).permute(0, 2, 4, 1, 3)
    shuffled = blocks.reshape(*batch, channels * factor**2, rows, columns)
    return lay_out(shuffled.clone(), input_format, input)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """The channels of [batch, channels, ...], taken from each group in turn."""
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups:
        raise ValueError(
            f"to shuffle [batch, channels, ...], {groups} groups must divide the channels "
            f"of {list(input.shape)}"
        )
    shuffled = input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    return lay_out(shuffled.clone(), input_format, input)


class ChannelShuffle(Layer):
    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Tensor:
        return channel_shuffle(input, self.groups)


class PixelUnshuffle(Layer):
    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_unshuffle(input, self.downscale_factor)


class PixelShuffle(Layer):
    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_shuffle(input, self.upscale_factor)


class Identity(Layer):
    """It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Layer):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Layer):
    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)
