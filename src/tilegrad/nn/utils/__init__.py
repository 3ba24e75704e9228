"""Gradient clipping, packed sequences, and weights that are computed from other parameters."""

from typing import TYPE_CHECKING

from tilegrad._missing import explaining as _explaining
from tilegrad.nn.utils import parametrizations, parametrize, rnn
from tilegrad.nn.utils._clipping import clip_grad_norm_, clip_grad_value_
from tilegrad.nn.utils._norm_hooks import (
    remove_spectral_norm,
    remove_weight_norm,
    spectral_norm,
    weight_norm,
)
from tilegrad.nn.utils._vectors import parameters_to_vector, vector_to_parameters

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "parametrizations",
    "parametrize",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
