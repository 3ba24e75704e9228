"""PyTorch's `torch.utils`, of which there are `checkpoint` and `data`."""

from typing import TYPE_CHECKING

from tilegrad._missing import explaining as _explaining
from tilegrad.utils import checkpoint, data

__all__ = ["checkpoint", "data"]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
