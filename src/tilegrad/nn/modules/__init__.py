"""The paths by which model files import PyTorch's base classes and helpers."""

from tilegrad.nn._module import Module
from tilegrad.nn.modules import batchnorm, loss, module, utils

__all__ = ["Module", "batchnorm", "loss", "module", "utils"]
