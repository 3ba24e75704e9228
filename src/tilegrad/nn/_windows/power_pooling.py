"""Sums of powers over windows: Lp pooling over pixels, and a norm over neighbouring channels."""

import math
from collections.abc import Callable
from typing import ClassVar

from tilegrad._tensor.arguments import Sizes
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.nn._module import Layer
from tilegrad.nn._windows import pooling
from tilegrad.nn._windows.images import per_axis
from tilegrad.nn._windows.padding import pad

_AVERAGES = pooling.avg_pool1d, pooling.avg_pool2d, pooling.avg_pool3d
_MAXIMA = pooling.max_pool1d, pooling.max_pool2d, pooling.max_pool3d


def _lp_pooling(dimensions: int) -> Callable[..., Tensor]:
    def lp_pool(
        input: Tensor,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
    ) -> Tensor:
        """The root of each window's sum of powers. Where that is zero, so is the gradient."""
        if norm_type == 0:
            raise ValueError("norm_type cannot be zero")
        x, window = checked_tensor(input), (kernel_size, stride)
        if math.isinf(norm_type):
            sign = math.copysign(1, norm_type)
            largest: Tensor = _MAXIMA[dimensions - 1](x.abs() * sign, *window, ceil_mode=ceil_mode)
            return largest * sign
        means: Tensor = _AVERAGES[dimensions - 1](x.pow(norm_type), *window, 0, ceil_mode)
        taps = math.prod(per_axis(kernel_size, dimensions, "kernel_size"))
        return (means.sign() * means.abs().relu() * taps).pow(1 / norm_type)

    lp_pool.__name__ = lp_pool.__qualname__ = f"lp_pool{dimensions}d"
    return lp_pool


lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pooling, (1, 2, 3))


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide by (k + alpha * the mean square of `size` neighbouring channels) ** beta."""
    if checked_tensor(input).ndim < 3:
        raise ValueError(
            f"a local response norm takes [batch, channels, length, ...], not {list(input.shape)}"
        )
    squares = pad(input.square().flatten(2).unsqueeze(1), (0, 0, size // 2, (size - 1) // 2))
    means = pooling.avg_pool2d(squares, (size, 1), 1).reshape(input.shape)
    return input / (means * alpha + k).pow(beta)


class _LPPool(Layer):
    _dimensions: ClassVar[int]

    def __init__(
        self,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.norm_type, self.kernel_size = norm_type, kernel_size
        self.stride, self.ceil_mode = stride, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        pool = (lp_pool1d, lp_pool2d, lp_pool3d)[self._dimensions - 1]
        return pool(input, float(self.norm_type), self.kernel_size, self.stride, self.ceil_mode)


class LPPool1d(_LPPool):
    _dimensions = 1


class LPPool2d(_LPPool):
    _dimensions = 2


class LPPool3d(_LPPool):
    _dimensions = 3


class LocalResponseNorm(Layer):
    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)
