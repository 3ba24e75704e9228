"""Initial values for weights, with PyTorch's distributions.

The numbers are drawn on the host, so a seed gives the same model on every device.
"""

import math

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._tensor.seeds import Generator, HostRandom
from tilegrad._tensor.tensor import Tensor

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = (
    "linear",
    "sigmoid",
    *(f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in "123"),
)
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def _set(tensor: Tensor, values: Array) -> Tensor:
    tensor._load(values)
    return tensor


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """How many inputs feed one output, and how many outputs one input feeds."""
    if tensor.ndim < 2:
        raise ValueError(
            f"this initialisation needs a weight of two or more dimensions, not "
            f"{list(tensor.shape)}; for a bias, use zeros_ or uniform_"
        )
    taps = math.prod(tensor.shape[2:])
    return max(tensor.shape[1] * taps, 1), max(tensor.shape[0] * taps, 1)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"no gain is known for {nonlinearity!r}; use {[*_GAINS, 'leaky_relu']}")
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: float) -> Tensor:
    return _set(tensor, np.broadcast_to(val, tensor.shape))


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    if tensor.ndim != 2:
        raise ValueError(f"eye_ needs a matrix, not {list(tensor.shape)}; for filters, use dirac_")
    return _set(tensor, np.eye(tensor.shape[0], tensor.shape[1]))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Filters that pass on as many of each group's input channels as they can."""
    if tensor.ndim not in (3, 4, 5) or groups < 1 or tensor.shape[0] % groups:
        raise ValueError(f"shape {list(tensor.shape)} is not that of filters in {groups} groups")
    outputs, inputs, *window = tensor.shape
    centre = np.zeros(window)
    centre[tuple(size // 2 for size in window)] = 1
    channels = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _set(tensor, np.multiply.outer(channels, centre))


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    draws = HostRandom.generator(generator).random(tensor.shape, np.float32)
    return _set(tensor, draws * (b - a) + a)


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    draws = HostRandom.generator(generator).standard_normal(tensor.shape, np.float32)
    return _set(tensor, draws * std + mean)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, but within [a, b]: values that fall outside are drawn again, from inside."""
    import statistics

    stream, normal = HostRandom.generator(generator), statistics.NormalDist(mean, std)
    values = stream.normal(mean, std, tensor.shape)
    outside = (values < a) | (values > b)
    quantiles = stream.uniform(normal.cdf(a), normal.cdf(b), outside.sum())
    values[outside] = [normal.inv_cdf(p) for p in quantiles.clip(1e-300, 1 - 1e-16)]
    return _set(tensor, values.clip(a, b))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    bound = gain * math.sqrt(6 / sum(_calculate_fan_in_and_fan_out(tensor)))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    std = gain * math.sqrt(2 / sum(_calculate_fan_in_and_fan_out(tensor)))
    return normal_(tensor, 0, std, generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    fan_in, fan_out = _calculate_fan_in_and_fan_out(tensor)
    return calculate_gain(nonlinearity, a) / math.sqrt(fan_in if mode == "fan_in" else fan_out)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows or columns, whichever are fewer, with trailing dimensions flattened."""
    rows, columns = tensor.size(0), _calculate_fan_in_and_fan_out(tensor)[0]
    draws = HostRandom.generator(generator).standard_normal(
        (max(rows, columns), min(rows, columns))
    )
    q, r = np.linalg.qr(draws)
    q = q * np.sign(np.diag(r)) * gain
    return _set(tensor, (q.T if rows < columns else q).reshape(tensor.shape))


def _reset_weighted(weight: Tensor, bias: Tensor | None) -> None:
    """The default for dense and convolutional layers."""
    bound = 1 / math.sqrt(_calculate_fan_in_and_fan_out(weight)[0])
    uniform_(weight, -bound, bound)
    if bias is not None:
        uniform_(bias, -bound, bound)
