"""Probability distributions, with PyTorch's names."""

from typing import TYPE_CHECKING

from tilegrad._missing import explaining as _explaining
from tilegrad.distributions._discrete import Bernoulli, Categorical
from tilegrad.distributions._distribution import Distribution, Independent
from tilegrad.distributions._divergence import kl_divergence
from tilegrad.distributions._normal import Normal

__all__ = ["Bernoulli", "Categorical", "Distribution", "Independent", "Normal", "kl_divergence"]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
