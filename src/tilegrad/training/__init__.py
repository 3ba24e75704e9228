"""Training a model from start to end."""

from tilegrad.training._fit import Result, fit

__all__ = ["Result", "fit"]
