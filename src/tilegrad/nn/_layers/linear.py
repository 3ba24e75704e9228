"""The dense layer."""

import math

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, reshape
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.ragged import Batch, Ragged
from tilegrad._tensor.tensor import Tensor, record
from tilegrad.nn import init
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter, for_weight


def linear(input: Batch, weight: Tensor, bias: Tensor | None = None) -> Batch:
    """[..., in] times the transpose of [out, in], plus [out]."""
    if isinstance(input, Ragged):
        return input._with(linear(input._ending_in(weight.shape[1:], "linear"), weight, bias))
    return record(_linear, for_weight(input, weight), weight, bias)


def _linear(input: Node, weight: Node, bias: Node | None) -> Node:
    x = operand(input)
    w = operand(weight)
    if w.rank != 2 or x.shape[-1:] != w.shape[1:]:
        raise ValueError(
            f"a linear layer with weight {list(w.shape)} ([out_features, in_features]) cannot take "
            f"an input of shape {list(x.shape)}: its last size must be in_features. "
            "Flatten the input, or change in_features"
        )
    rows = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    y = ops.matmul(rows, ops.transposed(w), effects.precision())
    if bias is not None:
        if operand(bias).shape not in ((), (1,), w.shape[:1]):
            raise ValueError(
                f"weight {list(w.shape)} needs a bias [{w.shape[0]}], not {bias.shape}"
            )
        y = ops.add_bias(y, bias)
    return reshape(y, (*x.shape[:-1], w.shape[0]))


class Linear(Layer):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter._filled(0, (out_features, in_features), device, dtype)
        self.register_parameter(
            "bias", Parameter._filled(0, (out_features,), device, dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init._reset_weighted(self.weight, self.bias)

    def forward(self, input: Batch) -> Batch:
        return linear(input, self.weight, self.bias)
