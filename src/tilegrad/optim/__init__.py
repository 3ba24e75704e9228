"""Optimizers and learning-rate schedules, with PyTorch's names, defaults and state."""

from typing import TYPE_CHECKING

from tilegrad._missing import explaining as _explaining
from tilegrad.optim import lr_scheduler, optimizer, swa_utils
from tilegrad.optim._adam import Adam, AdamW
from tilegrad.optim._adaptive import Adadelta, Adagrad, RMSprop
from tilegrad.optim._muon import Muon
from tilegrad.optim._optimizer import Optimizer
from tilegrad.optim._sgd import SGD

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
    "optimizer",
    "swa_utils",
]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
