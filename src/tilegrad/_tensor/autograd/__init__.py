"""Backward passes, and the gradients that they leave in tensors."""

from tilegrad._tensor.autograd.engine import backward, gradients
from tilegrad._tensor.autograd.hooks import (
    register_hook,
    register_post_accumulate_hook,
    retain_gradient,
)
from tilegrad._tensor.autograd.leaves import gradient_of, renewed_gradients, set_gradient

__all__ = [
    "backward",
    "gradient_of",
    "gradients",
    "register_hook",
    "register_post_accumulate_hook",
    "renewed_gradients",
    "retain_gradient",
    "set_gradient",
]
