"""The base of all distributions, and `Independent`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad._graph.dtypes import DType
from tilegrad._runtime.operations import Size
from tilegrad._tensor import factories
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.operations import sampling
from tilegrad._tensor.tensor import Tensor, checked_tensor, record


def broadcast(*values: Tensor | float) -> list[Tensor]:
    """Tensors of one shape. Numbers get the type and device of the first tensor."""
    first = next((each for each in values if isinstance(each, Tensor)), None)
    dtype, device = (DType.float32, None) if first is None else (first.dtype, first.device)
    tensors = [
        factories.full((), x, dtype=dtype, device=device)
        if isinstance(x, int | float | np.number)
        else checked_tensor(x)
        for x in values
    ]
    shape = np.broadcast_shapes(*(each.shape for each in tensors))
    return [each if each.shape == shape else each.expand(shape) for each in tensors]


def sum_of_last(x: Tensor, count: int) -> Tensor:
    return x.sum(list(range(-count, 0))) if count else x


class Distribution:
    """A batch of independent distributions, each over events of one shape."""

    has_rsample = False
    _validate_args = True

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        event_shape: Sequence[int] = (),
        validate_args: bool | None = None,
    ) -> None:
        self.batch_shape, self.event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        Distribution._validate_args = value

    def _require(self, holds: Tensor, need: str) -> None:
        """Record a check that `holds` is true everywhere. `need` words it for the error."""
        if self._validate_args:
            record(sampling.checked, holds, f"{type(self).__name__} needs {need}")

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws of the shape [*sample_shape, *batch_shape, *event_shape], without a gradient."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """As `sample`, with a gradient for the parameters."""
        raise self._lacks("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        raise self._lacks("log_prob")

    def entropy(self) -> Tensor:
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        return self.entropy().exp()

    @property
    def variance(self) -> Tensor:
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def __repr__(self) -> str:
        shapes = f"batch_shape={list(self.batch_shape)}, event_shape={list(self.event_shape)}"
        return f"{type(self).__name__}({shapes})"


class Independent(Distribution):
    """Another distribution, with the last dimensions of its batch as part of the event."""

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        self.base_dist: Any = base_distribution
        self.reinterpreted_batch_ndims = count = reinterpreted_batch_ndims
        self.has_rsample, batch = base_distribution.has_rsample, base_distribution.batch_shape
        if not 0 <= count <= len(batch):
            raise ValueError(f"a batch of shape {list(batch)} has no {count} last dimensions")
        cut = len(batch) - count
        super().__init__(batch[:cut], batch[cut:] + base_distribution.event_shape, validate_args)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return checked_tensor(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return checked_tensor(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_of_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_of_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    @property
    def mean(self) -> Any:
        return self.base_dist.mean

    @property
    def mode(self) -> Any:
        return self.base_dist.mode

    @property
    def variance(self) -> Any:
        return self.base_dist.variance
