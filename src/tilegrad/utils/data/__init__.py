"""Data sets and loaders, with PyTorch's names."""

from tilegrad.utils.data._datasets import (
    ConcatDataset,
    Dataset,
    Subset,
    TensorDataset,
    random_split,
)
from tilegrad.utils.data._loader import DataLoader, default_collate

__all__ = [
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "Subset",
    "TensorDataset",
    "default_collate",
    "random_split",
]
