"""PyTorch's `torch.utils`, of which there is `data`."""

from tilegrad.utils import data

__all__ = ["data"]
