"""Losses of single elements: regression, divergence and binary cross-entropy."""

import math
import warnings
from collections.abc import Callable

from tilegrad._graph.node import Node, custom_vjp, expand, where, widen
from tilegrad._graph.ops import apply, clamped, smooth_relu
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.axis_orders import ordered, target_first
from tilegrad._tensor.tensor import Tensor, checked_tensor, record, recorded
from tilegrad.nn._losses.base import Loss, WeightedLoss, reduced


def _of_difference(
    loss: Callable[..., Node], x: Node, y: Node, reduction: str, *settings: float
) -> Node:
    return reduced(loss(widen(x) - widen(y), *settings), reduction)


def _regression(
    loss: Callable[..., Node], input: Tensor, target: Tensor, reduction: str, *settings: float
) -> Tensor:
    losses = record(
        _of_difference, loss, checked_tensor(input), checked_tensor(target), reduction, *settings
    )
    if input.shape != target.shape:
        warnings.warn(
            f"the input {list(input.shape)} and the target {list(target.shape)} differ in shape "
            "and are broadcast, which is seldom meant; reshape one to match the other",
            stacklevel=3,
        )
    return losses


def _squared(difference: Node) -> Node:
    return difference * difference


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _regression(_squared, input, target, reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return _regression(_smooth_l1, input, target, reduction, 0)


def _huber(difference: Node, delta: float) -> Node:
    return _smooth_l1(difference, delta) * delta


def _smooth_l1(difference: Node, beta: float) -> Node:
    """|difference|, but quadratic below `beta`. Larger values are never squared."""
    gap = apply("abs", difference)
    if not beta:
        return gap
    near = where(far := gap >= beta, 0, gap)
    return where(far, gap - 0.5 * beta, near * near * (0.5 / beta))


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    if beta < 0:
        raise ValueError(f"beta cannot be negative, as {beta} is")
    return _regression(_smooth_l1, input, target, reduction, beta)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    if delta <= 0:
        raise ValueError(f"delta must be positive, unlike {delta}")
    return _regression(_huber, input, target, reduction, delta)


@recorded
@ordered(target_first)
def kl_div(input: Node, target: Node, *, reduction: str = "mean", log_target: bool = False) -> Node:
    """`input` holds log probabilities. The reduction `batchmean` gives the true divergence."""
    x, y = widen(operand(input)), widen(operand(target))
    if log_target:
        losses = apply("exp", y) * (y - x)
    else:
        losses = y * (apply("log", where(apply("eq", y, 0), 1, y)) - x)
    if reduction == "batchmean":
        return reduced(losses, "mean", x.shape[0] if x.rank else 1)
    return reduced(losses, reduction)


def _binary_operands(input: Node, target: Node) -> tuple[Node, Node]:
    x, y = widen(operand(input)), widen(operand(target))
    if x.shape != y.shape:
        raise ValueError(
            f"binary cross-entropy needs a target of the input's shape, {list(x.shape)}, "
            f"not {list(y.shape)}; use squeeze or unsqueeze"
        )
    return x, y


def _weighted(losses: Node, weight: Node | None) -> Node:
    return losses if weight is None else losses * expand(operand(weight), losses.shape)


def _clamped_logs(p: Node) -> tuple[Node, Node]:
    """log(1 - p) and log(p), each at least -100."""
    return clamped(apply("log1p", -p), -100, None), clamped(apply("log", p), -100, None)


def _binary_gradients(g: Node, _: Node, p: Node, target: Node) -> list[Node]:
    log_q, log_p = _clamped_logs(p)
    return [g * (p - target) / apply("maximum", p * (1 - p), 1e-12), g * (log_q - log_p)]


@recorded
def binary_cross_entropy(
    input: Node, target: Node, weight: Node | None = None, *, reduction: str = "mean"
) -> Node:
    """`input` holds probabilities. Logarithms stop at -100, so that the loss stays finite."""
    x, y = _binary_operands(input, target)
    effects.check(
        (x < 0) | (x > 1) | (y < 0) | (y > 1),
        "binary_cross_entropy takes inputs and targets from 0 to 1; "
        "for raw scores, use binary_cross_entropy_with_logits",
    )
    log_q, log_p = _clamped_logs(x)
    losses = custom_vjp((y - 1) * log_q - y * log_p, [x, y], _binary_gradients)
    return reduced(_weighted(losses, weight), reduction)


def _weighted_softplus(weight: Node, logit: Node) -> Node:
    """weight * log(1 + exp(logit)). It is 0 where the weight is, even for an infinite logit."""
    is_ruled_out = apply("eq", weight, 0) & apply("eq", logit, math.inf)
    return weight * smooth_relu(where(is_ruled_out, 0, logit))


@recorded
@ordered(target_first)
def binary_cross_entropy_with_logits(
    input: Node,
    target: Node,
    weight: Node | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Node | None = None,
) -> Node:
    x, y = _binary_operands(input, target)
    losses = _weighted(_weighted_softplus(y, -x), pos_weight) + _weighted_softplus(1 - y, x)
    return reduced(_weighted(losses, weight), reduction)


class MSELoss(Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(Loss):
    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(Loss):
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return huber_loss(input, target, self.reduction, self.delta)


class KLDivLoss(Loss):
    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class BCELoss(WeightedLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(WeightedLoss):
    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )
