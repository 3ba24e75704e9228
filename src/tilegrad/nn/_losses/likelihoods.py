"""Negative log likelihoods of counts and of measurements."""

import math
from typing import Any

from tilegrad._graph.node import Node, Shape, constant, custom_vjp, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.axis_orders import Order, Strided, elementwise, ordered
from tilegrad._tensor.tensor import Tensor, recorded
from tilegrad.nn._losses.base import Loss, reduced


@recorded
def poisson_nll_loss(
    input: Node,
    target: Node,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Node:
    """With `full`, it adds Stirling's form of log(target!)."""
    x, y = widen(operand(input)), widen(operand(target))
    losses = apply("exp", x) - y * x if log_input else x - y * apply("log", x + eps)
    if full:
        n = where(y > 1, y, 1)
        stirling = n * apply("log", n) - n + apply("log", n * (2 * math.pi)) * 0.5
        losses = losses + where(y > 1, stirling, 0)
    return reduced(losses, reduction)


def _variances(var: Node | float, x: Node) -> Node:
    if not isinstance(var, Node):
        return constant(var, x.shape, x.dtype)
    if var.shape == x.shape[:-1]:
        return reshape(widen(var), (*var.shape, 1))
    others = [a for a, b in zip(var.shape, x.shape, strict=False) if a != b]
    if var.rank != x.rank or others not in ([], [1]):
        raise ValueError(
            f"variances for shape {list(x.shape)} have that shape, lack its last dimension, or "
            f"have a size of 1 in one; not {list(var.shape)}"
        )
    return widen(var)


def _gaussian_order(
    shape: Shape, input: Strided, target: Strided, var: Any, *_: Any, **settings: Any
) -> Order:
    """PyTorch's formula begins with the variance."""
    is_whole = isinstance(var, Strided) and len(var.shape) == len(shape)
    return elementwise(shape, var if is_whole else input, input, target) if shape else None


@recorded
@ordered(_gaussian_order)
def gaussian_nll_loss(
    input: Node,
    target: Node,
    var: Node | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Node:
    """Variances below `eps` count as `eps`, and keep their gradient."""
    x = widen(operand(input))
    given, error = _variances(var, x), x - widen(operand(target))
    effects.check(given < 0, "a variance is negative; pass it through softplus or exp")
    variance = custom_vjp(apply("maximum", given, eps), [given], lambda g, *_: [g])
    losses = (apply("log", variance) + error * error / variance) * 0.5
    return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)


class PoissonNLLLoss(Loss):
    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        *,
        eps: float = 1e-8,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.log_input, self.full, self.eps = log_input, full, eps

    def forward(self, log_input: Tensor, target: Tensor) -> Tensor:
        return poisson_nll_loss(
            log_input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction
        )


class GaussianNLLLoss(Loss):
    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full, self.eps = full, eps

    def forward(self, input: Tensor, target: Tensor, var: Tensor | float) -> Tensor:
        return gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)
