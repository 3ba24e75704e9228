"""Activation functions. With `inplace=True` they still only return their result."""

import math
from collections.abc import Callable

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, apply, cast, where, widen
from tilegrad._tensor.core import floats, read, result
from tilegrad._tensor.ragged import Batch, Ragged, stepwise
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._module import Layer


def _in_float32(input: Tensor, function: Callable[[Node], Node]) -> Tensor:
    x = floats(read(input), "this activation")
    return result(cast(function(widen(x)), x.dtype), input)


def _saturated(x: Node, low: float, high: float) -> Node:
    """Unlike in clamp, an element on a bound has no gradient."""
    return where(x <= low, low, where(x >= high, high, x))


def smooth_relu(x: Node) -> Node:
    """log(1 + exp(x)), without overflow, and with the right gradient at zero."""
    positive = x > 0
    return where(positive, x, 0) + apply("log1p", apply("exp", where(positive, -x, x)))


@stepwise
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return result(apply("relu", read(input)), input)


@stepwise
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return _in_float32(input, lambda x: _saturated(x, 0, 6))


@stepwise
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _in_float32(input, lambda x: where(x > 0, x, x * negative_slope))


@stepwise
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _in_float32(input, lambda x: where(x > 0, x, apply("expm1", where(x > 0, 0, x)) * alpha))


@stepwise
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")

    def gate(x: Node) -> Node:
        if approximate == "none":
            return (apply("erf", x * math.sqrt(0.5)) + 1) * 0.5
        # (1 + tanh u) / 2 is sigmoid(2u), which keeps its digits where it is small.
        return apply("sigmoid", (x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))

    return _in_float32(input, lambda x: x * gate(x))


@stepwise
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _in_float32(input, lambda x: x * apply("sigmoid", x))


@stepwise
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _in_float32(
        input, lambda x: where(x * beta > threshold, x, smooth_relu(x * beta) / beta)
    )


@stepwise
def logsigmoid(input: Tensor) -> Tensor:
    return _in_float32(input, lambda x: -smooth_relu(-x))


@stepwise
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _in_float32(input, lambda x: x * apply("tanh", smooth_relu(x)))


@stepwise
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _in_float32(input, lambda x: _saturated(x + 3, 0, 6) * (1 / 6))


@stepwise
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _in_float32(input, lambda x: x * _saturated(x + 3, 0, 6) * (1 / 6))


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
