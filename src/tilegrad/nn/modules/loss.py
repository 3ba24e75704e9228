"""The bases of hand-written losses."""

from tilegrad.nn._losses.base import Loss, WeightedLoss

_Loss, _WeightedLoss = Loss, WeightedLoss

__all__ = ["_Loss", "_WeightedLoss"]
