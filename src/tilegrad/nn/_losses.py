"""Losses. They are computed and returned in float32, whatever their inputs are."""

import warnings

from tilegrad._graph import layers, shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Node,
    Operand,
    apply,
    constant,
    detach,
    expand,
    reshape,
    where,
    widen,
    with_derivative,
)
from tilegrad._runtime import effects
from tilegrad._tensor.arithmetic import clamped
from tilegrad._tensor.core import device_of, read, result
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._activations import smooth_relu
from tilegrad.nn._module import Layer


def _reduced(losses: Node, reduction: str, count: Operand | None = None) -> Node:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "none":
        return losses
    total = shapes.total(losses)
    return total if reduction == "sum" else total / (losses.size if count is None else count)


class _Classes:
    """Scores of shape [classes] or [batch, classes, ...], and the weight of each class."""

    def __init__(self, input: Tensor, weight: Tensor | None) -> None:
        self.scores = x = read(input)
        if not x.rank or not x.dtype.is_floating_point:
            raise ValueError(
                f"scores must be floats [batch, classes], not {list(x.shape)} {x.dtype}"
            )
        self.input, self.axis = input, min(x.rank - 1, 1)
        self.count = x.shape[self.axis]
        self.samples = x.shape[: self.axis] + x.shape[self.axis + 1 :]
        if weight is not None and weight.shape != (self.count,):
            raise ValueError(f"{self.count} classes need as many weights, not {list(weight.shape)}")
        vector = constant(1, [self.count]) if weight is None else widen(read(weight))
        self.weighted = weight is not None
        self.weights = reshape(vector, (self.count,) + (1,) * (x.rank - 1 - self.axis))

    def summed(self, values: Node) -> Node:
        return reshape(shapes.reduce("sum", values, [self.axis]), self.samples)

    def labels(self, target: Tensor, ignore_index: int) -> Node:
        """The labels, checked, and shaped to broadcast against the scores."""
        labels, shape = read(target), self.scores.shape
        if labels.dtype.is_floating_point or labels.dtype is DType.bool:
            raise TypeError(
                f"labels of shape {list(labels.shape)} for scores {list(shape)} must be integers, "
                f"not {labels.dtype}; convert with .long()"
            )
        if labels.shape != self.samples:
            raise ValueError(
                f"scores of shape {list(shape)} need labels of shape {list(self.samples)}, one "
                f"class number for each sample, not {list(labels.shape)}"
            )
        effects.check(
            ((labels < 0) | (labels >= self.count)) & apply("ne", labels, ignore_index),
            f"a label is out of range: {self.count} classes take labels 0 to {self.count - 1}; "
            "number the classes from 0, or give the last layer more outputs",
            device_of(self.input, target),
        )
        return reshape(labels, (*shape[: self.axis], 1, *shape[self.axis + 1 :]))

    def loss(
        self, logs: Node, target: Tensor, ignore_index: int, reduction: str, smoothing: float = 0
    ) -> Node:
        """The negative log likelihood of class numbers."""
        labels = self.labels(target, ignore_index)
        counted = apply("ne", labels, ignore_index)
        chosen = apply("eq", shapes.iota(logs.shape, self.axis), labels) & counted
        terms = logs * self.weights
        picked = where(chosen, terms, 0)
        if smoothing:
            picked = picked * (1 - smoothing) + where(counted, terms, 0) * (smoothing / self.count)
        shares = where(chosen, self.weights, 0) if self.weighted else widen(counted)
        return _reduced(-self.summed(picked), reduction, shapes.total(shares))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`input` holds unnormalised scores, and `target` class numbers or probabilities."""
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing lies between 0 and 1, unlike {label_smoothing}")
    classes, given = _Classes(input, weight), read(target)
    logs = layers.log_softmax(classes.scores, classes.axis)
    if given.shape != logs.shape or not given.dtype.is_floating_point:
        loss = classes.loss(logs, target, ignore_index, reduction, label_smoothing)
        return result(loss, input, target)
    if ignore_index >= 0:
        raise ValueError("ignore_index needs class numbers as the target, not probabilities")
    wanted = widen(given) * (1 - label_smoothing) + label_smoothing / classes.count
    losses = -classes.summed(logs * wanted * classes.weights)
    return result(_reduced(losses, reduction), input, target)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`input` holds log probabilities, and `target` class numbers."""
    classes = _Classes(input, weight)
    return result(
        classes.loss(widen(classes.scores), target, ignore_index, reduction), input, target
    )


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
    return result(_reduced(difference * difference, reduction), input, target)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return result(_reduced(apply("abs", _difference(input, target)), reduction), input, target)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    if beta < 0:
        raise ValueError(f"beta cannot be negative, as {beta} is")
    gap = apply("abs", _difference(input, target))
    losses = where(gap < beta, gap * gap * (0.5 / beta), gap - 0.5 * beta) if beta else gap
    return result(_reduced(losses, reduction), input, target)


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
    p, t = detach(x), detach(y)
    yes, no = clamped(apply("log", p), -100, None), clamped(apply("log1p", -p), -100, None)
    losses = with_derivative(
        (t - 1) * no - t * yes,
        [x, y],
        lambda g: [g * (p - t) / apply("maximum", p * (1 - p), 1e-12), g * (no - yes)],
    )
    return result(_reduced(_weighted(losses, weight), reduction), input, target)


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
    return result(_reduced(_weighted(losses, weight), reduction), input, target)


class _Loss(Layer):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class _WeightedLoss(_Loss):
    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class NLLLoss(_WeightedLoss):
    def __init__(
        self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_WeightedLoss):
    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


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


class BCELoss(_WeightedLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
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
