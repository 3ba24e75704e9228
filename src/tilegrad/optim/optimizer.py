"""Where hand-written optimizers import their base from."""

from tilegrad.optim._optimizer import Optimizer, required

__all__ = ["Optimizer", "required"]
