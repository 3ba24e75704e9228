"""Distributions over classes, given by either probabilities or logits."""

import math
from collections.abc import Sequence

import numpy as np

from tilegrad._tensor.limits import finfo
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.distributions._distribution import Distribution, broadcast
from tilegrad.nn.functional import binary_cross_entropy_with_logits


def _probs_or_logits(probs: Tensor | float | None, logits: Tensor | float | None) -> Tensor:
    given = [each for each in (probs, logits) if each is not None]
    if len(given) != 1:
        raise ValueError("give either probs or logits, and not both")
    return broadcast(*given)[0]


def _clamped(probs: Tensor) -> Tensor:
    """Kept off 0 and 1, so that logarithms are finite."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


class Categorical(Distribution):
    """The classes lie along the last dimension. `probs` need not add up to one."""

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given, self._has_logits = _probs_or_logits(probs, logits), probs is None
        if not given.shape or not given.shape[-1]:
            raise ValueError(f"the last dimension of shape {list(given.shape)} must hold classes")
        super().__init__(given.shape[:-1], (), validate_args)
        if self._has_logits:
            self._param = given.log_softmax(-1)
            self._require(~self._param.isnan(), "logits without NaN, and a finite largest one")
        else:
            self._param = given / given.sum(-1, keepdim=True)
            self._require(self._param >= 0, "finite probs from 0 up, with a positive sum")

    @property
    def probs(self) -> Tensor:
        return self._param.exp() if self._has_logits else self._param

    @property
    def logits(self) -> Tensor:
        """The logarithms of `probs`."""
        return self._param if self._has_logits else _clamped(self._param).log()

    @property
    def mode(self) -> Tensor:
        return self._param.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rows = self.probs.detach().reshape(-1, self._param.shape[-1])
        draws = rows.multinomial(math.prod(sample_shape), replacement=True)
        return draws.T.reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        classes = self._param.shape[-1]
        is_class = (checked_tensor(value) >= 0) & (value < classes) & (value == value.floor())
        self._require(is_class, f"whole values from 0 to {classes - 1}")
        shape = np.broadcast_shapes(value.shape, self.batch_shape)
        places = value.long().expand(shape).unsqueeze(-1)
        return self.logits.expand(*shape, classes).gather(-1, places).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.logits.clamp(min=finfo(self._param.dtype).min) * self.probs).sum(-1)


class Bernoulli(Distribution):
    """Gives 1 with the probability `probs`, and otherwise 0."""

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._param, self._has_logits = _probs_or_logits(probs, logits), probs is None
        super().__init__(self._param.shape, (), validate_args)
        if self._has_logits:
            self._require(~self._param.isnan(), "logits without NaN")
        else:
            self._require((self._param >= 0) & (self._param <= 1), "probs from 0 to 1")

    @property
    def probs(self) -> Tensor:
        return self._param.sigmoid() if self._has_logits else self._param

    mean = probs

    @property
    def logits(self) -> Tensor:
        if self._has_logits:
            return self._param
        probs = _clamped(self._param)
        return probs.log() - (-probs).log1p()

    @property
    def mode(self) -> Tensor:
        """NaN where both values are equally likely."""
        probs = self.probs
        return (probs > 0.5).to(probs.dtype).masked_fill(probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        self._require((checked_tensor(value) == 0) | (value == 1), "values of 0 or 1")
        return -binary_cross_entropy_with_logits(*broadcast(self.logits, value), reduction="none")

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")
