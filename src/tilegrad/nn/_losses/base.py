"""What all losses share: the reduction, and the base classes of their modules."""

from tilegrad._graph import ops
from tilegrad._graph.node import Node, Operand
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._module import Layer


def reduced(losses: Node, reduction: str, count: Operand | None = None) -> Node:
    """The losses, their sum, or their sum over `count`, which defaults to their number."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "none":
        return losses
    total = ops.total(losses)
    return total if reduction == "sum" else total / (losses.size if count is None else count)


class Loss(Layer):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class WeightedLoss(Loss):
    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)
