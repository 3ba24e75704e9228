"""Gradients of any tensors and of gradients, and functions with a backward pass of your own."""

from typing import TYPE_CHECKING

from tilegrad._missing import explaining as _explaining
from tilegrad._tensor.modes import enable_grad, no_grad, set_grad_enabled
from tilegrad.autograd import function
from tilegrad.autograd._gradients import Variable, backward, grad
from tilegrad.autograd.function import Function

__all__ = [
    "Function",
    "Variable",
    "backward",
    "enable_grad",
    "function",
    "grad",
    "no_grad",
    "set_grad_enabled",
]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
