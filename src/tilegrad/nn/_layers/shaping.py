"""Layers that only rearrange their input."""

from collections.abc import Sequence
from typing import Any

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
    return blocks.reshape(*batch, channels // factor**2, height * factor, width * factor)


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
