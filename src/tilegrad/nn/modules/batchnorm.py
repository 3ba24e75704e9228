"""The batch norms, and the base by which model files recognise them."""

from tilegrad.nn._layers.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, _BatchNorm

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "_BatchNorm"]
