"""Margin losses: between ranks, between pairs of vectors, or around zero."""

from collections.abc import Callable
from typing import Any

from tilegrad._graph import ops
from tilegrad._graph.node import Node, Shape, reshape, where, widen
from tilegrad._graph.ops import apply, clamped, smooth_relu
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.axis_orders import Order, Strided, elementwise, ordered, target_first
from tilegrad._tensor.operations.indexing import checked_indices
from tilegrad._tensor.tensor import Tensor, checked_tensor, record, recorded
from tilegrad.nn._layers.distances import pairwise_distance
from tilegrad.nn._losses.base import Loss, WeightedLoss, reduced


def _hinge(x: Node) -> Node:
    return clamped(x, 0, None)


def _wide(*tensors: Node) -> list[Node]:
    return [widen(operand(each)) for each in tensors]


def _check_ranks(*tensors: Node | Tensor) -> None:
    if len({len(each.shape) for each in tensors}) > 1:
        shapes = ", ".join(str(list(each.shape)) for each in tensors)
        raise ValueError(f"this loss takes tensors with as many dimensions each, not {shapes}")


def _ranking_order(
    shape: Shape, input1: Strided, input2: Strided, target: Strided, *_: Any, **settings: Any
) -> Order:
    return elementwise(shape, target, input1, input2) if shape else None


@recorded
@ordered(_ranking_order)
def margin_ranking_loss(
    input1: Node, input2: Node, target: Node, margin: float = 0, *, reduction: str = "mean"
) -> Node:
    """`target` is 1 where `input1` should be the larger, and otherwise -1."""
    a, b, y = _wide(input1, input2, target)
    _check_ranks(a, b, y)
    return reduced(_hinge(margin - y * (a - b)), reduction)


@recorded
@ordered(target_first)
def hinge_embedding_loss(
    input: Node, target: Node, margin: float = 1.0, *, reduction: str = "mean"
) -> Node:
    """`input` holds distances, and `target` is 1 for a pair that belongs together, or -1."""
    x, y = _wide(input, target)
    losses = where(apply("ne", y, 1), _hinge(margin - x), 0) + where(apply("ne", y, -1), x, 0)
    return reduced(losses, reduction)


@recorded
def cosine_embedding_loss(
    input1: Node, input2: Node, target: Node, margin: float = 0, *, reduction: str = "mean"
) -> Node:
    """`target` is 1 for a pair of vectors that should point the same way, or -1."""
    a, b, y = _wide(input1, input2, target)
    if not a.rank == b.rank == y.rank + 1 <= 2:
        raise ValueError(
            "cosine_embedding_loss takes two of [batch, features] and a target [batch], not "
            f"{list(a.shape)}, {list(b.shape)} and {list(y.shape)}"
        )
    both, first, second = (ops.sum_over(x, [y.rank]) for x in (a * b, a * a, b * b))
    cosine = both / apply("sqrt", (first + 1e-12) * (second + 1e-12))
    cosine = reshape(cosine, cosine.shape[:-1])
    apart = where(apply("eq", y, -1), _hinge(cosine - margin), 0)
    return reduced(where(apply("eq", y, 1), 1 - cosine, apart), reduction)


def _triplet(near: Node, far: Node, margin: float, reduction: str) -> Node:
    return reduced(_hinge(widen(near) - widen(far) + margin), reduction)


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """With `swap`, the negative is measured from the nearer of the anchor and the positive."""
    if margin <= 0:
        raise ValueError(f"the margin must be positive, unlike {margin}")
    _check_ranks(*map(checked_tensor, (anchor, positive, negative)))
    distance = distance_function or pairwise_distance
    near, far = distance(anchor, positive), distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    return record(_triplet, near, far, margin, reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction,
    )


@recorded
def soft_margin_loss(input: Node, target: Node, *, reduction: str = "mean") -> Node:
    """The logistic loss, for targets of 1 and -1."""
    x, y = _wide(input, target)
    return reduced(smooth_relu(-x * ops.expand(y, x.shape)), reduction)


@recorded
def multilabel_soft_margin_loss(
    input: Node, target: Node, weight: Node | None = None, *, reduction: str = "mean"
) -> Node:
    """Binary cross-entropy, averaged over each sample's classes."""
    x, y = _wide(input, target)
    losses = y * smooth_relu(-x) + (1 - y) * smooth_relu(x)
    losses = losses if weight is None else losses * operand(weight)
    sums = ops.sum_over(losses, [losses.rank - 1])
    return reduced(reshape(sums, sums.shape[:-1]) / x.shape[-1], reduction)


@recorded
def multi_margin_loss(
    input: Node,
    target: Node,
    p: int = 1,
    margin: float = 1.0,
    weight: Node | None = None,
    *,
    reduction: str = "mean",
) -> Node:
    """The hinge loss of scores [batch, classes], as in a support vector machine."""
    x = widen(operand(input))
    if p not in (1, 2) or x.rank not in (1, 2) or operand(target).shape != x.shape[:-1]:
        raise ValueError(
            "multi_margin_loss takes scores [batch, classes], labels [batch] and a p of 1 or 2; "
            f"not {list(x.shape)}, {list(target.shape)} and {p}"
        )
    last, classes = x.rank - 1, x.shape[-1]
    labels = reshape(checked_indices(target, classes), (*target.shape, 1))
    chosen = apply("eq", ops.iota(x.shape, last), labels)
    gaps = where(chosen, 0, apply("relu", x - ops.sum_over(where(chosen, x, 0), [last]) + margin))
    losses = ops.sum_over(gaps if p == 1 else gaps * gaps, [last]) / classes
    if weight is not None:
        if operand(weight).shape != (classes,):
            raise ValueError(f"{classes} classes need as many weights, not {list(weight.shape)}")
        losses = losses * ops.take(weight, labels)
    return reduced(reshape(losses, target.shape), reduction)


class _Margin(Loss):
    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin


class MarginRankingLoss(_Margin):
    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:
        return margin_ranking_loss(input1, input2, target, self.margin, reduction=self.reduction)


class CosineEmbeddingLoss(_Margin):
    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:
        return cosine_embedding_loss(input1, input2, target, self.margin, reduction=self.reduction)


class HingeEmbeddingLoss(_Margin):
    def __init__(self, margin: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(margin, reduction=reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return hinge_embedding_loss(input, target, self.margin, reduction=self.reduction)


class TripletMarginLoss(_Margin):
    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(margin, reduction=reduction)
        self.p, self.eps, self.swap = p, eps, swap

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        settings = self.margin, self.p, self.eps, self.swap
        return triplet_margin_loss(anchor, positive, negative, *settings, reduction=self.reduction)


class TripletMarginWithDistanceLoss(_Margin):
    def __init__(
        self,
        *,
        distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__(margin, reduction=reduction)
        self.distance_function, self.swap = distance_function, swap

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=self.distance_function,
            margin=self.margin,
            swap=self.swap,
            reduction=self.reduction,
        )


class SoftMarginLoss(Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return soft_margin_loss(input, target, reduction=self.reduction)


class MultiLabelSoftMarginLoss(WeightedLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return multilabel_soft_margin_loss(input, target, self.weight, reduction=self.reduction)


class MultiMarginLoss(WeightedLoss):
    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.p, self.margin = p, margin

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        settings = self.p, self.margin, self.weight
        return multi_margin_loss(input, target, *settings, reduction=self.reduction)
