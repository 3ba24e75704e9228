"""Activation functions."""

from collections.abc import Callable

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import floats, operand
from tilegrad._tensor.axis_orders import like_input, ordered, row_major
from tilegrad._tensor.emulation import lay_out
from tilegrad._tensor.ragged import Batch, stepwise
from tilegrad._tensor.tensor import Tensor, checked_tensor, record, recorded
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter, for_weight
from tilegrad.nn.init import constant_

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_IN_PRIMITIVES: dict[str, Callable[..., Node]] = {
    "celu": lambda x, a: where(x > 0, x, apply("expm1", where(x > 0, 0, x) / a) * a),
    "hardshrink": lambda x, width: where(apply("abs", x) <= width, 0, x),
    "hardtanh": lambda x, low, high: where(x <= low, low, where(x >= high, high, x)),
    "selu": lambda x: where(x > 0, x, apply("expm1", where(x > 0, 0, x)) * SELU_ALPHA) * SELU_SCALE,
    "softshrink": lambda x, w: where(apply("abs", x) <= w, 0, where(x > 0, x - w, x + w)),
    "softsign": lambda x: x / (apply("abs", x) + 1),
    "tanhshrink": lambda x: x - apply("tanh", x),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
}
"""Activations that are recorded as primitives. The others are whole `ops.Activation` nodes."""


def _activation(name: str, x: Node, *settings: float) -> Node:
    if name in _IN_PRIMITIVES:
        return cast(_IN_PRIMITIVES[name](widen(floats(x, name)), *settings), x.dtype)
    effects.saves_operands(x)
    return ops.activation(name, floats(x, "this activation"), *settings)


def _activation_in_place(name: str, x: Node, *settings: float) -> Node:
    y = _activation(name, x, *settings)
    if name in ("celu", "elu", "leaky_relu", "selu"):
        effects.saves_result(instead_of=x)
    return y


def _activated(name: str, input: Tensor, *settings: float, inplace: bool = False) -> Tensor:
    build = _activation_in_place if inplace else _activation
    output = record(build, name, checked_tensor(input), *map(float, settings))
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
    return lay_out(_activated("logsigmoid", input), row_major)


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


@recorded
@ordered(like_input)
def prelu(input: Node, weight: Node) -> Node:
    """`weight` is the slope below zero: one for all, or one for each channel."""
    x, w = operand(input), operand(weight)
    if w.size != 1 and w.shape != x.shape[1:2]:
        raise ValueError(f"{w.size} slopes do not fit the channels of {list(x.shape)}")
    slope = reshape(w, ()) if w.size == 1 else ops.per_channel(w, x.rank)
    return where(x > 0, x, cast(x * slope, x.dtype))


class _WithInplace(Layer):
    """An activation whose only setting is `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def extra_repr(self) -> str:
        return "inplace=True" if self.inplace else ""


class ReLU(_WithInplace):
    def forward(self, input: Batch) -> Batch:
        return relu(input, self.inplace)


class ReLU6(_WithInplace):
    def forward(self, input: Batch) -> Batch:
        return relu6(input, self.inplace)


class SiLU(_WithInplace):
    def forward(self, input: Batch) -> Batch:
        return silu(input, self.inplace)


class Mish(_WithInplace):
    def forward(self, input: Batch) -> Batch:
        return mish(input, self.inplace)


class Hardsigmoid(_WithInplace):
    def forward(self, input: Batch) -> Batch:
        return hardsigmoid(input, self.inplace)


class Hardswish(_WithInplace):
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


class SELU(_WithInplace):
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
