"""The dense layer, and its form for two inputs."""

import math

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, reshape
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.ragged import Batch, Ragged
from tilegrad._tensor.tensor import Tensor, checked_tensor, record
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
    if x.rank == 2:
        effects.saves_factors(x)
    effects.saves_factors(w, how=effects.Saved.VIEW)
    rows = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    y = ops.matmul(rows, ops.transposed(w), effects.precision())
    if bias is not None:
        if operand(bias).shape not in ((), (1,), w.shape[:1]):
            raise ValueError(
                f"weight {list(w.shape)} needs a bias [{w.shape[0]}], not {bias.shape}"
            )
        y = ops.add_bias(y, bias)
    return reshape(y, (*x.shape[:-1], w.shape[0]))


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., in1] and [..., in2] with a weight [out, in1, in2], to [..., out]."""
    first, second, shape = (checked_tensor(x).shape for x in (input1, input2, weight))
    if len(shape) != 3 or first[:-1] != second[:-1] or first[-1:] + second[-1:] != shape[1:]:
        raise ValueError(
            f"a bilinear layer with weight {list(shape)} ([out, in1, in2]) takes [..., in1] and "
            f"[..., in2], not {list(first)} and {list(second)}"
        )
    partial = linear(input2, weight.flatten(0, 1)).unflatten(-1, shape[:2])
    y = (partial * for_weight(input1, weight).unsqueeze(-2)).sum(-1)
    return y if bias is None else y + bias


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


class Bilinear(Layer):
    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        shape = out_features, in1_features, in2_features
        self.weight = Parameter._filled(0, shape, device, dtype)
        self.register_parameter(
            "bias", Parameter._filled(0, (out_features,), device, dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(self.in1_features, 1))
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return bilinear(input1, input2, self.weight, self.bias)
