"""Darknet's activations, by its names for them."""

from collections.abc import Callable

import tilegrad.nn.functional as F
from tilegrad._tensor.tensor import Tensor


def _sloped(x: Tensor, inside: Tensor, slope: float) -> Tensor:
    """`inside`, which is `x` clamped, continued by a slight slope."""
    return inside + (x - inside) * slope


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "leaky": lambda x: F.leaky_relu(x, 0.1),
    "relu": F.relu,
    "relu6": F.relu6,
    "logistic": F.sigmoid,
    "tanh": F.tanh,
    "mish": F.mish,
    "hard_mish": lambda x: x * (x * 0.5 + 1).clamp(0, 1),
    "swish": F.silu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "elu": F.elu,
    "selu": lambda x: F.elu(x, 1.6732) * 1.0507,
    "relie": lambda x: F.leaky_relu(x, 0.01),
    "ramp": lambda x: F.relu(x) + x * 0.1,
    "loggy": lambda x: F.sigmoid(x) * 2 - 1,
    "hardtan": lambda x: x.clamp(-1, 1),
    "lhtan": lambda x: _sloped(x, x.clamp(0, 1), 0.001),
    "plse": lambda x: _sloped(x, x.clamp(-4, 4), 0.08) * 0.125 + 0.5,
}
