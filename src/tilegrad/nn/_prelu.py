"""The activation that learns its slope."""

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import cast, reshape, where
from tilegrad._tensor.core import read, result
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter
from tilegrad.nn.init import constant_


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`weight` is the slope below zero: one for all, or one for each channel."""
    x, w = read(input), read(weight)
    if w.size != 1 and w.shape != x.shape[1:2]:
        raise ValueError(f"{w.size} slopes do not fit the channels of {list(x.shape)}")
    slope = reshape(w, ()) if w.size == 1 else ops.per_channel(w, x.rank)
    return result(where(x > 0, x, cast(x * slope, x.dtype)), input, weight)


class PReLU(Layer):
    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter._filled(init, (num_parameters,), device, dtype)

    def reset_parameters(self) -> None:
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)
