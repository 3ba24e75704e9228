"""Activation functions. With `inplace=True` they still only return their result."""

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.ops import apply
from tilegrad._tensor.core import floats, read, result
from tilegrad._tensor.ragged import Batch, Ragged, stepwise
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._module import Layer


def _activated(name: str, input: Tensor, *settings: float) -> Tensor:
    return result(ops.activation(name, floats(read(input), "this activation"), *settings), input)


@stepwise
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return result(apply("relu", read(input)), input)


@stepwise
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("relu6", input)


@stepwise
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activated("leaky_relu", input, negative_slope)


@stepwise
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activated("elu", input, alpha)


@stepwise
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")

    return _activated("gelu" if approximate == "none" else "gelu_tanh", input)


@stepwise
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("silu", input)


@stepwise
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _activated("softplus", input, beta, threshold)


@stepwise
def logsigmoid(input: Tensor) -> Tensor:
    return _activated("logsigmoid", input)


@stepwise
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("mish", input)


@stepwise
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("hardsigmoid", input)


@stepwise
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("hardswish", input)


@stepwise
def sigmoid(input: Tensor) -> Tensor:
    return result(apply("sigmoid", read(input)), input)


@stepwise
def tanh(input: Tensor) -> Tensor:
    return result(apply("tanh", read(input)), input)


def _class_axis(input: Tensor | Ragged, dim: int | None) -> int:
    """Without `dim`, PyTorch's old rule."""
    if dim is not None:
        return dim
    return -1 if isinstance(input, Ragged) else int(read(input).rank not in (0, 1, 3))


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
    forward = staticmethod(relu)


class ReLU6(_Plain):
    forward = staticmethod(relu6)


class SiLU(_Plain):
    forward = staticmethod(silu)


class Mish(_Plain):
    forward = staticmethod(mish)


class Hardsigmoid(_Plain):
    forward = staticmethod(hardsigmoid)


class Hardswish(_Plain):
    forward = staticmethod(hardswish)


class Sigmoid(Layer):
    forward = staticmethod(sigmoid)


class Tanh(Layer):
    forward = staticmethod(tanh)


class LeakyReLU(Layer):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Batch) -> Batch:
        return leaky_relu(input, self.negative_slope)


class ELU(Layer):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Batch) -> Batch:
        return elu(input, self.alpha)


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
