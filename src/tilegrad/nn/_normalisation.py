"""Batch, layer and group normalisation."""

import math
from collections.abc import Sequence
from typing import ClassVar

from tilegrad._graph import layers
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, apply, cast, constant, reshape, widen
from tilegrad._runtime import effects
from tilegrad._tensor import factories
from tilegrad._tensor.arithmetic import clamped
from tilegrad._tensor.core import Dims, axes_of, integers, read, result
from tilegrad._tensor.ragged import Batch, Ragged
from tilegrad._tensor.reductions import vector_norm
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn import init
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter


def _floats(input: Tensor, what: str, least_rank: int) -> Node:
    x = read(input)
    if not x.dtype.is_floating_point:
        raise TypeError(f"{what} needs floats, not {x.dtype}; convert with .float()")
    if x.rank < least_rank:
        raise ValueError(f"{what} takes [batch, channels, ...], not shape {list(x.shape)}")
    return x


def _per_channel(values: Tensor | None, default: float, x: Node) -> Node:
    if values is not None and values.shape != x.shape[1:2]:
        raise ValueError(
            f"a normalisation of {values.numel()} channels cannot take shape {list(x.shape)}, "
            f"which has {x.shape[1]}; give it the previous layer's number of outputs"
        )
    vector = constant(default, x.shape[1:2]) if values is None else widen(read(values))
    return layers.per_channel(vector, x.rank)


def _batch_norm(
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    affine: tuple[Tensor | None, Tensor | None],
    training: bool,
    momentum: Operand,
    eps: float,
) -> Tensor:
    x = _floats(input, "batch norm", 2)
    weight, bias = _per_channel(affine[0], 1, x), _per_channel(affine[1], 0, x)
    for statistic in running:
        if statistic is not None and training:
            statistic._cell()
    old_mean, old_variance = _per_channel(running[0], 0, x), _per_channel(running[1], 1, x)
    if not training:
        if running[0] is None or running[1] is None:
            raise ValueError("outside training, batch norm needs running_mean and running_var")
        scale = weight / apply("sqrt", old_variance + eps)
        y = apply("fma", widen(x), scale, bias - old_mean * scale)
        return result(cast(y, x.dtype), input, *running)
    count = x.shape[0] * math.prod(x.shape[2:])
    if count < 2:
        raise ValueError(
            f"in training, batch norm needs more than one value per channel, and shape "
            f"{list(x.shape)} has {count}; use a larger batch, drop the last one, or call .eval()"
        )
    mean, variance = layers.moments(x, [0, *range(2, x.rank)])
    output = result(layers.normalise(x, mean, variance, weight, bias, eps), input, *affine)
    latest = (old_mean, mean), (old_variance, variance * (count / (count - 1)))
    effects.write(
        {
            statistic._cell(): reshape(old * (1 - momentum) + new * momentum, statistic.shape)
            for statistic, (old, new) in zip(running, latest, strict=True)
            if statistic is not None
        }
    )
    return output


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel. In training, the running statistics are updated in place."""
    return _batch_norm(input, (running_mean, running_var), (weight, bias), training, momentum, eps)


def _standardised(x: Node, axes: Sequence[int], eps: float) -> Node:
    x = widen(x)
    mean, variance = layers.moments(x, axes)
    one, zero = constant(1, mean.shape), constant(0, mean.shape)
    return layers.normalise(x, mean, variance, one, zero, eps)


def layer_norm(
    input: Batch,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Batch:
    """Normalise over the trailing dimensions, which must be `normalized_shape`."""
    if isinstance(input, Ragged):
        steps = input._ending_in(integers([normalized_shape]), "layer norm")
        return input._with(layer_norm(steps, normalized_shape, weight, bias, eps))
    x, shape = _floats(input, "layer norm", 0), integers([normalized_shape])
    given = [x.shape[-len(shape) :], *(each.shape for each in (weight, bias) if each is not None)]
    if any(each != shape for each in given):
        raise ValueError(
            f"layer norm over {list(shape)} needs a weight and bias of that shape, and an input "
            f"that ends in it, unlike {list(x.shape)}; change normalized_shape"
        )
    y = _standardised(x, range(x.rank - len(shape), x.rank), eps)
    y = y if weight is None else y * read(weight)
    y = y if bias is None else y + read(bias)
    return result(cast(y, x.dtype), input, weight)


def _check_groups(groups: int, channels: int) -> None:
    if groups < 1 or channels % groups:
        raise ValueError(f"num_groups={groups} must divide the {channels} channels")


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each sample's groups of channels."""
    x = _floats(input, "group norm", 2)
    scale, shift = _per_channel(weight, 1, x), _per_channel(bias, 0, x)
    _check_groups(num_groups, x.shape[1])
    groups = reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = reshape(_standardised(groups, range(2, groups.rank), eps), x.shape)
    return result(cast(apply("fma", y, scale, shift), x.dtype), input, weight)


def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Scale to a p-norm of one along `dim`."""
    x = _floats(input, "normalize", 0)
    length = clamped(vector_norm(x, p, axes_of(dim, x.shape)), eps, None)
    return result(cast(widen(x) / length, x.dtype), input)


class _Affine(Layer):
    """A normalisation's optional scale and shift."""

    def _add_affine(
        self,
        shape: tuple[int, ...],
        wanted: tuple[bool, bool],
        device: str | None,
        dtype: DType | None,
    ) -> None:
        for name, value, present in zip(("weight", "bias"), (1, 0), wanted, strict=True):
            parameter = Parameter._filled(value, shape, device, dtype) if present else None
            self.register_parameter(name, parameter)

    def reset_parameters(self) -> None:
        for parameter, value in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                init.constant_(parameter, value)


class _BatchNorm(_Affine):
    _ranks: ClassVar[tuple[int, ...]]
    _STATISTICS: ClassVar = {"running_mean": 0.0, "running_var": 1.0, "num_batches_tracked": 0}

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._add_affine((num_features,), (affine, affine and bias), device, dtype)
        for name, value in self._STATISTICS.items():
            shape = () if isinstance(value, int) else (num_features,)
            start = factories.full(shape, value, device=device) if track_running_stats else None
            self.register_buffer(name, start)

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            for name, value in self._STATISTICS.items():
                init.constant_(getattr(self, name), value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if (rank := read(input).rank) not in self._ranks:
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(map(str, self._ranks))} dimensions, "
                f"not shape {list(input.shape)}; use BatchNorm{2 if rank == 4 else 1}d or reshape"
            )
        running = self.running_mean, self.running_var
        if self.training and not self.track_running_stats:
            running = None, None
        counter = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum: Operand = self.momentum or 0.0
        if self.momentum is None and counter is not None:  # The plain mean of all batches so far.
            momentum = 1 / widen(read(counter) + 1)
        training = self.training or running[0] is None
        y = _batch_norm(input, running, (self.weight, self.bias), training, momentum, self.eps)
        if counter is not None:
            counter.add_(1)
        return y


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class LayerNorm(_Affine):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = integers([normalized_shape]), eps
        self.elementwise_affine = affine = elementwise_affine
        self._add_affine(self.normalized_shape, (affine, affine and bias), device, dtype)

    def forward(self, input: Batch) -> Batch:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(_Affine):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        _check_groups(num_groups, num_channels)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self._add_affine((num_channels,), (affine, affine and bias), device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
