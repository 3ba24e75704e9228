"""Activation functions."""

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.ragged import Batch, Ragged, stepwise
from tilegrad._tensor.tensor import Tensor, checked_tensor, record
from tilegrad.nn._module import Layer


def _formula(name: str, x: Node, *settings: float) -> Node:
    effects.saves_operands(x)
    return ops.activation(name, floats(x, "this activation"), *settings)


def _activated(name: str, input: Tensor, *settings: float, inplace: bool = False) -> Tensor:
    output = record(_formula, name, checked_tensor(input), *map(float, settings))
    return input._take(output) if inplace else output


@stepwise
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    output = checked_tensor(input).relu()
    return input._take(output) if inplace else output


@stepwise
def relu_(input: Tensor) -> Tensor:
    return checked_tensor(input).relu_()


@stepwise
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("relu6", input, inplace=inplace)


@stepwise
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activated("leaky_relu", input, negative_slope, inplace=inplace)


@stepwise
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activated("elu", input, alpha, inplace=inplace)


@stepwise
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")

    return _activated("gelu" if approximate == "none" else "gelu_tanh", input)


@stepwise
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("silu", input, inplace=inplace)


@stepwise
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _activated("softplus", input, beta, threshold)


@stepwise
def logsigmoid(input: Tensor) -> Tensor:
    return _activated("logsigmoid", input)


@stepwise
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("mish", input, inplace=inplace)


@stepwise
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("hardsigmoid", input, inplace=inplace)


@stepwise
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("hardswish", input, inplace=inplace)


@stepwise
def sigmoid(input: Tensor) -> Tensor:
    return checked_tensor(input).sigmoid()


@stepwise
def tanh(input: Tensor) -> Tensor:
    return checked_tensor(input).tanh()


def _class_axis(input: Tensor | Ragged, dim: int | None) -> int:
    """Without `dim`, PyTorch's old rule."""
    if dim is not None:
        return dim
    if isinstance(input, Ragged):
        return -1
    return 0 if checked_tensor(input).ndim in (0, 1, 3) else 1


def softmax(input: Batch, dim: int | None = None, *, dtype: DType | None = None) -> Batch:
    return input.softmax(_class_axis(input, dim), dtype)


def log_softmax(input: Batch, dim: int | None = None, *, dtype: DType | None = None) -> Batch:
    return input.log_softmax(_class_axis(input, dim), dtype)


class _Plain(Layer):
    """An activation whose only setting is `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def extra_repr(self) -> str:
        return "inplace=True" if self.inplace else ""


class ReLU(_Plain):
    def forward(self, input: Batch) -> Batch:
        return relu(input, self.inplace)


class ReLU6(_Plain):
    def forward(self, input: Batch) -> Batch:
        return relu6(input, self.inplace)


class SiLU(_Plain):
    def forward(self, input: Batch) -> Batch:
        return silu(input, self.inplace)


class Mish(_Plain):
    def forward(self, input: Batch) -> Batch:
        return mish(input, self.inplace)


class Hardsigmoid(_Plain):
    def forward(self, input: Batch) -> Batch:
        return hardsigmoid(input, self.inplace)


class Hardswish(_Plain):
    def forward(self, input: Batch) -> Batch:
        return hardswish(input, self.inplace)


class Sigmoid(Layer):
    forward = staticmethod(sigmoid)


class Tanh(Layer):
    forward = staticmethod(tanh)


class LeakyReLU(Layer):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Batch) -> Batch:
        return leaky_relu(input, self.negative_slope, self.inplace)


class ELU(Layer):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Batch) -> Batch:
        return elu(input, self.alpha, self.inplace)


class GELU(Layer):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Batch) -> Batch:
        return gelu(input, self.approximate)


class Softplus(Layer):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Batch) -> Batch:
        return softplus(input, self.beta, self.threshold)


class _AlongDimension(Layer):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


class Softmax(_AlongDimension):
    def forward(self, input: Batch) -> Batch:
        return softmax(input, self.dim)


class LogSoftmax(_AlongDimension):
    def forward(self, input: Batch) -> Batch:
        return log_softmax(input, self.dim)
