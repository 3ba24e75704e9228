"""Instance normalisation: each channel of each sample by itself."""

import math
from typing import ClassVar

from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, detach, reshape
from tilegrad._tensor.axis_orders import row_major
from tilegrad._tensor.emulation import lay_out
from tilegrad._tensor.recording import number
from tilegrad._tensor.tensor import Tensor, assign, checked_tensor, record_many
from tilegrad.nn._layers.batch_norm import WithStatistics, batch_norm
from tilegrad.nn._layers.normalization import channel_values, with_channels
from tilegrad.nn._parameter import for_weight


def _by_instance_statistics(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None,
    bias: Node | None,
    momentum: Operand,
    eps: float,
) -> list[Node]:
    """The output, then the next values of the running statistics, where given."""
    x = with_channels(input, "instance norm")
    if (count := math.prod(x.shape[2:])) < 2:
        raise ValueError(
            f"instance norm needs more than one value in each channel of a sample, and shape "
            f"{list(x.shape)} has {count}; use a larger input, or GroupNorm"
        )
    scale, shift = channel_values(weight, 1, x), channel_values(bias, 0, x)
    y, mean, variance = ops.norm(x, range(2, x.rank), scale, shift, eps)
    results = [y]
    for running, new in (running_mean, mean), (running_var, variance * (count / (count - 1))):
        if running is not None:
            old, latest = channel_values(running, 0, x), ops.reduce("mean", new, [0])
            results.append(detach(reshape(old * (1 - momentum) + latest * momentum, running.shape)))
    return results


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample, by its own statistics or by the running ones.

    With `use_input_stats`, running statistics are updated in place from the mean over the batch.
    """
    running = running_mean, running_var
    if not use_input_stats:
        return lay_out(batch_norm(input, *running, weight, bias, eps=eps), row_major)
    factor = number(float(momentum), dtypes.accumulator(checked_tensor(input).dtype))
    output, *updates = record_many(
        _by_instance_statistics, input, *running, weight, bias, factor, eps
    )
    if updates:
        assign(*zip([x for x in running if x is not None], updates, strict=True))
    return output


class _InstanceNorm(WithStatistics):
    _dimensions: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        options = affine, track_running_stats, device, dtype
        super().__init__(num_features, eps, momentum, *options, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        leading = checked_tensor(input).ndim - self._dimensions
        if leading not in (1, 2):
            raise ValueError(
                f"{type(self).__name__} takes {self._dimensions + 2} dimensions or, without a "
                f"batch, {self._dimensions + 1}; not shape {list(input.shape)}"
            )
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        x = for_weight(input, running[0] if affine[0] is None else affine[0])
        use_input_stats = self.training or not self.track_running_stats
        settings = *running, *affine, use_input_stats, self.momentum or 0.0, self.eps
        if leading == 1:
            return instance_norm(x.unsqueeze(0), *settings).squeeze(0)
        return instance_norm(x, *settings)


class InstanceNorm1d(_InstanceNorm):
    _dimensions = 1


class InstanceNorm2d(_InstanceNorm):
    _dimensions = 2


class InstanceNorm3d(_InstanceNorm):
    _dimensions = 3
