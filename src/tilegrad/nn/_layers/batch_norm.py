"""Batch normalisation, with its running statistics."""

import math
from typing import Any, ClassVar

from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, Shape, detach, reshape, widen
from tilegrad._runtime import effects
from tilegrad._tensor import factories
from tilegrad._tensor.axis_orders import Order, Strided, channels_last, input_format, ordered
from tilegrad._tensor.recording import number
from tilegrad._tensor.tensor import Tensor, assign, checked_tensor, record, record_many
from tilegrad.nn import init
from tilegrad.nn._layers.normalization import Affine, channel_values, with_channels
from tilegrad.nn._parameter import for_weight


def _result_order(shape: Shape, input: Strided, *_: Any) -> Order:
    """Packed inputs keep their format, whatever the strides of their axes of size one."""
    if len(shape) not in (4, 5) or input.lies_in():
        return None
    order = channels_last(len(shape))
    return order if input.lies_in(order) else input_format(shape, input)


@ordered(_result_order)
def _inference(
    input: Node,
    mean: Node | None,
    variance: Node | None,
    weight: Node | None,
    bias: Node | None,
    eps: float,
) -> Node:
    if mean is None or variance is None:
        raise ValueError("outside training, batch norm needs running_mean and running_var")
    x = with_channels(input, "batch norm")
    affine = channel_values(weight, 1, x), channel_values(bias, 0, x)
    statistics = channel_values(mean, 0, x), channel_values(variance, 1, x)
    effects.saves_operands(x, mean, variance, weight)
    return ops.batch_norm_inference(x, *affine, *statistics, eps)


@ordered(_result_order)
def _training(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None,
    bias: Node | None,
    eps: float,
    momentum: Operand | None,
    counter: Node | None,
) -> list[Node]:
    """The output, then the next values of the running statistics and the counter, where given.

    With `momentum` None, the running statistics are cumulative averages.
    """
    x = with_channels(input, "batch norm")
    scale, shift = channel_values(weight, 1, x), channel_values(bias, 0, x)
    old = channel_values(running_mean, 0, x), channel_values(running_var, 1, x)
    count = x.shape[0] * math.prod(x.shape[2:])
    if count < 2:
        raise ValueError(
            f"in training, batch norm needs more than one value per channel, and shape "
            f"{list(x.shape)} has {count}; use a larger batch, drop the last one, or call .eval()"
        )
    if momentum is None:
        momentum = 0.0 if counter is None else 1 / widen(counter + 1)
    effects.saves_operands(weight)
    effects.saves_operands(bias, how=effects.Saved.NOT)
    y, mean, variance = ops.norm(x, [0, *range(2, x.rank)], scale, shift, eps)
    latest = zip(
        (running_mean, running_var), old, (mean, variance * (count / (count - 1))), strict=True
    )
    statistics = [
        detach(reshape(before * (1 - momentum) + new * momentum, running.shape))
        for running, before, new in latest
        if running is not None
    ]
    return [y, *statistics, *([] if counter is None else [counter + 1])]


def _by_batch_statistics(
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    affine: tuple[Tensor | None, Tensor | None],
    momentum: float | None,
    eps: float,
    counter: Tensor | None = None,
) -> Tensor:
    """Normalise by the batch's own statistics, and update `running` and `counter` in place."""
    wide = dtypes.accumulator(checked_tensor(input).dtype)
    factor = None if momentum is None else number(float(momentum), wide)
    output, *updates = record_many(_training, input, *running, *affine, eps, factor, counter)
    assign(*zip([x for x in (*running, counter) if x is not None], updates, strict=True))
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
    if not training:
        return record(_inference, input, running_mean, running_var, weight, bias, eps)
    return _by_batch_statistics(input, (running_mean, running_var), (weight, bias), momentum, eps)


class WithStatistics(Affine):
    """A norm that can keep running statistics."""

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
        self._add_affine((num_features,), affine, bias, device, dtype)
        for name, value in self._STATISTICS.items():
            shape = () if isinstance(value, int) else (num_features,)
            start = (
                factories.full(shape, value, device=device, dtype=dtype if shape else None)
                if track_running_stats
                else None
            )
            self.register_buffer(name, start)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            for name, value in self._STATISTICS.items():
                init.constant_(getattr(self, name), value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()


class _BatchNorm(WithStatistics):
    _ranks: ClassVar[tuple[int, ...]]

    def _check_input_dim(self, input: Tensor) -> None:
        if (rank := input.ndim) not in self._ranks:
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(map(str, self._ranks))} dimensions, "
                f"not shape {list(input.shape)}; "
                f"use BatchNorm{min(max(rank - 2, 1), 3)}d or reshape"
            )

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(checked_tensor(input))
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        input = for_weight(input, running[0] if affine[0] is None else affine[0])
        if not self.training and running[0] is not None:
            return record(_inference, input, *running, *affine, self.eps)
        if not (self.training and self.track_running_stats):
            return _by_batch_statistics(input, (None, None), affine, None, self.eps)
        counter = self.num_batches_tracked
        return _by_batch_statistics(input, running, affine, self.momentum, self.eps, counter)


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)
