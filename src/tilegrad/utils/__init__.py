"""PyTorch's `torch.utils`, of which there is `data`."""

from typing import TYPE_CHECKING

from tilegrad._missing import explaining as _explaining
from tilegrad.utils import data

__all__ = ["data"]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
