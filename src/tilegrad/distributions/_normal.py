"""The normal distribution."""

import math
from collections.abc import Sequence

from tilegrad._tensor import factories
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.distributions._distribution import Distribution, broadcast

_LOG_ROOT_TAU = math.log(math.tau) / 2


class Normal(Distribution):
    has_rsample = True

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale = broadcast(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._require((self.scale > 0) & ~self.loc.isnan(), "a scale above 0, and no NaN as loc")

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        noise = factories.randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + noise * self.scale

    def _standardised(self, value: Tensor) -> Tensor:
        self._require(~checked_tensor(value).isnan(), "values that are not NaN")
        return (value - self.loc) / self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return self._standardised(value).square() * -0.5 - self.scale.log() - _LOG_ROOT_TAU

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._standardised(value) * math.sqrt(0.5)).erf() + 1) * 0.5

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_ROOT_TAU)
