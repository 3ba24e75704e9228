"""Activation functions that are short formulas in the others."""

from collections.abc import Callable

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, where, widen
from tilegrad._graph.ops import apply
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.factories import empty_like, zeros_like
from tilegrad._tensor.ragged import Batch, stepwise
from tilegrad._tensor.tensor import Tensor, checked_tensor, record
from tilegrad.nn._layers.activations import _AlongDimension, _Plain, logsigmoid, softmax
from tilegrad.nn._module import Layer

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_FORMULAS: dict[str, Callable[..., Node]] = {
    "celu": lambda x, a: where(x > 0, x, apply("expm1", where(x > 0, 0, x) / a) * a),
    "hardshrink": lambda x, width: where(apply("abs", x) <= width, 0, x),
    "hardtanh": lambda x, low, high: where(x <= low, low, where(x >= high, high, x)),
    "selu": lambda x: where(x > 0, x, apply("expm1", where(x > 0, 0, x)) * SELU_ALPHA) * SELU_SCALE,
    "softshrink": lambda x, w: where(apply("abs", x) <= w, 0, where(x > 0, x - w, x + w)),
    "softsign": lambda x: x / (apply("abs", x) + 1),
    "tanhshrink": lambda x: x - apply("tanh", x),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
}


def _formula(name: str, x: Node, *settings: float) -> Node:
    return cast(_FORMULAS[name](widen(floats(x, name)), *settings), x.dtype)


def _activated(name: str, input: Tensor, *settings: float, inplace: bool = False) -> Tensor:
    output = record(_formula, name, checked_tensor(input), *map(float, settings))
    return input._take(output) if inplace else output


@stepwise
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activated("selu", input, inplace=inplace)


@stepwise
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if alpha == 0:
        raise ValueError("celu's alpha cannot be zero")
    return _activated("celu", input, alpha, inplace=inplace)


@stepwise
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Unlike in clamp, an element on a bound has no gradient."""
    if min_val > max_val:
        raise ValueError(f"min_val={min_val} cannot be above max_val={max_val}")
    return _activated("hardtanh", input, min_val, max_val, inplace=inplace)


@stepwise
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return _activated("threshold", input, threshold, value, inplace=inplace)


@stepwise
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return _activated("hardshrink", input, lambd)


@stepwise
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if lambd < 0:
        raise ValueError(f"lambd cannot be negative, as {lambd} is")
    return _activated("softshrink", input, lambd)


@stepwise
def softsign(input: Tensor) -> Tensor:
    return _activated("softsign", input)


@stepwise
def tanhshrink(input: Tensor) -> Tensor:
    return _activated("tanhshrink", input)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    if checked_tensor(input).size(dim) % 2:
        raise ValueError(f"glu halves dimension {dim} of {list(input.shape)}, which must be even")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def softmin(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    return softmax(-checked_tensor(input), dim, dtype=dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Tensor:
    """A relaxed draw of a class. With `hard` it is one-hot, and has the relaxed one's gradient."""
    waits = empty_like(logits, dtype=DType.float32).exponential_().clamp_min(2.0**-126)
    soft = ((logits - waits.log()) / tau).softmax(dim).to(logits.dtype)
    if not hard:
        return soft
    return zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1) + (soft - soft.detach())


class SELU(_Plain):
    def forward(self, input: Batch) -> Batch:
        return selu(input, self.inplace)


class CELU(Layer):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Batch) -> Batch:
        return celu(input, self.alpha, self.inplace)


class Hardtanh(Layer):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: Batch) -> Batch:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)


class Threshold(Layer):
    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__()
        self.threshold, self.value, self.inplace = threshold, value, inplace

    def forward(self, input: Batch) -> Batch:
        return threshold(input, self.threshold, self.value, self.inplace)


class _Shrink(Layer):
    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd


class Hardshrink(_Shrink):
    def forward(self, input: Batch) -> Batch:
        return hardshrink(input, self.lambd)


class Softshrink(_Shrink):
    def forward(self, input: Batch) -> Batch:
        return softshrink(input, self.lambd)


class Softsign(Layer):
    forward = staticmethod(softsign)


class Tanhshrink(Layer):
    forward = staticmethod(tanhshrink)


class LogSigmoid(Layer):
    forward = staticmethod(logsigmoid)


class GLU(Layer):
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return glu(input, self.dim)


class Softmin(_AlongDimension):
    def forward(self, input: Tensor) -> Tensor:
        return softmin(input, self.dim)


class Softmax2d(Layer):
    def forward(self, input: Tensor) -> Tensor:
        if checked_tensor(input).ndim not in (3, 4):
            raise ValueError(f"Softmax2d takes 3 or 4 dimensions, not shape {list(input.shape)}")
        return input.softmax(-3)
