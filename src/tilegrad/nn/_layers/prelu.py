"""The activation that learns its slope."""

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape, where
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.tensor import Tensor, recorded
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter, for_weight
from tilegrad.nn.init import constant_


@recorded
def prelu(input: Node, weight: Node) -> Node:
    """`weight` is the slope below zero: one for all, or one for each channel."""
    x, w = operand(input), operand(weight)
    if w.size != 1 and w.shape != x.shape[1:2]:
        raise ValueError(f"{w.size} slopes do not fit the channels of {list(x.shape)}")
    slope = reshape(w, ()) if w.size == 1 else ops.per_channel(w, x.rank)
    return where(x > 0, x, cast(x * slope, x.dtype))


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
        self.reset_parameters()

    def reset_parameters(self) -> None:
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        return prelu(for_weight(input, weight), weight)
