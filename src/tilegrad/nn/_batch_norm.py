"""Batch normalisation, with its running statistics."""

import math
from typing import ClassVar

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Operand, reshape, widen
from tilegrad._runtime import effects
from tilegrad._tensor import factories
from tilegrad._tensor.core import read, result
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn import init
from tilegrad.nn._normalisation import Affine, channel_values, with_channels


def _batch_norm(
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    affine: tuple[Tensor | None, Tensor | None],
    training: bool,
    momentum: Operand,
    eps: float,
) -> Tensor:
    x = with_channels(input, "batch norm")
    weight, bias = channel_values(affine[0], 1, x), channel_values(affine[1], 0, x)
    for statistic in running:
        if statistic is not None and training:
            statistic._refuse_view()
            statistic._cell()
    old_mean, old_variance = channel_values(running[0], 0, x), channel_values(running[1], 1, x)
    if not training:
        if running[0] is None or running[1] is None:
            raise ValueError("outside training, batch norm needs running_mean and running_var")
        y = ops.batch_norm_inference(x, weight, bias, old_mean, old_variance, eps)
        return result(y, input, *running)
    count = x.shape[0] * math.prod(x.shape[2:])
    if count < 2:
        raise ValueError(
            f"in training, batch norm needs more than one value per channel, and shape "
            f"{list(x.shape)} has {count}; use a larger batch, drop the last one, or call .eval()"
        )
    y, mean, variance = ops.norm(x, [0, *range(2, x.rank)], weight, bias, eps)
    output = result(y, input, *affine)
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


class _BatchNorm(Affine):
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
