"""Losses of single elements. All losses are computed and returned in float32."""

import warnings

from tilegrad._graph import ops
from tilegrad._graph.node import Node, Operand, custom_vjp, expand, where, widen
from tilegrad._graph.ops import apply, clamped, smooth_relu
from tilegrad._runtime import effects
from tilegrad._tensor.core import device_of, read, result
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._module import Layer


def reduced(losses: Node, reduction: str, count: Operand | None = None) -> Node:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "none":
        return losses
    total = ops.total(losses)
    return total if reduction == "sum" else total / (losses.size if count is None else count)


def _difference(input: Tensor, target: Tensor) -> Node:
    x, y = widen(read(input)), widen(read(target))
    difference = x - y
    if x.shape != y.shape:
        warnings.warn(
            f"the input {list(x.shape)} and the target {list(y.shape)} differ in shape and are "
            "broadcast, which is seldom meant; reshape one to match the other",
            stacklevel=3,
        )
    return difference


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    difference = _difference(input, target)
    return result(reduced(difference * difference, reduction), input, target)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return result(reduced(apply("abs", _difference(input, target)), reduction), input, target)


def _smoothed(difference: Node, width: float) -> Node:
    """The absolute value, with a parabola for its corner. No far value is squared."""
    gap = apply("abs", difference)
    if not width:
        return gap
    near = where(far := gap >= width, 0, gap)
    return where(far, gap - 0.5 * width, near * near * (0.5 / width))


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    if beta < 0:
        raise ValueError(f"beta cannot be negative, as {beta} is")
    return result(reduced(_smoothed(_difference(input, target), beta), reduction), input, target)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    if delta <= 0:
        raise ValueError(f"delta must be positive, unlike {delta}")
    losses = _smoothed(_difference(input, target), delta) * delta
    return result(reduced(losses, reduction), input, target)


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """`input` holds log probabilities. The reduction `batchmean` gives the true divergence."""
    x, y = widen(read(input)), widen(read(target))
    if log_target:
        losses = apply("exp", y) * (y - x)
    else:
        losses = y * (apply("log", where(apply("eq", y, 0), 1, y)) - x)
    if reduction == "batchmean":
        return result(reduced(losses, "mean", x.shape[0] if x.rank else 1), input, target)
    return result(reduced(losses, reduction), input, target)


def _binary_operands(input: Tensor, target: Tensor) -> tuple[Node, Node]:
    x, y = widen(read(input)), widen(read(target))
    if x.shape != y.shape:
        raise ValueError(
            f"binary cross-entropy needs a target of the input's shape, {list(x.shape)}, "
            f"not {list(y.shape)}; use squeeze or unsqueeze"
        )
    return x, y


def _weighted(losses: Node, weight: Tensor | None) -> Node:
    return losses if weight is None else losses * expand(read(weight), losses.shape)


def _bounded_logs(p: Node) -> tuple[Node, Node]:
    """Of 1 - p and of p."""
    return clamped(apply("log1p", -p), -100, None), clamped(apply("log", p), -100, None)


def _binary_gradients(g: Node, _: Node, p: Node, target: Node) -> list[Node]:
    no, yes = _bounded_logs(p)
    return [g * (p - target) / apply("maximum", p * (1 - p), 1e-12), g * (no - yes)]


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`input` holds probabilities. Logarithms stop at -100, so that the loss stays finite."""
    x, y = _binary_operands(input, target)
    effects.check(
        (x < 0) | (x > 1) | (y < 0) | (y > 1),
        "binary_cross_entropy takes inputs and targets from 0 to 1; "
        "for raw scores, use binary_cross_entropy_with_logits",
        device_of(input, target),
    )
    no, yes = _bounded_logs(x)
    losses = custom_vjp((y - 1) * no - y * yes, [x, y], _binary_gradients)
    return result(reduced(_weighted(losses, weight), reduction), input, target)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    x, y = _binary_operands(input, target)
    losses = _weighted(y * smooth_relu(-x), pos_weight) + (1 - y) * smooth_relu(x)
    return result(reduced(_weighted(losses, weight), reduction), input, target)


class _Loss(Layer):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class WeightedLoss(_Loss):
    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class MSELoss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(_Loss):
    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(_Loss):
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return huber_loss(input, target, self.reduction, self.delta)


class KLDivLoss(_Loss):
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
