"""Losses over a score for each class."""

import math

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, constant, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.tensor import Tensor, recorded
from tilegrad.nn._losses.base import WeightedLoss, reduced


class _ClassScores:
    """Scores of shape [classes] or [batch, classes, ...], and the weight of each class."""

    def __init__(self, input: Node, weight: Node | None) -> None:
        self.scores = x = operand(input)
        if not x.rank or not x.dtype.is_floating_point:
            raise ValueError(
                f"scores must be floats [batch, classes], not {list(x.shape)} {x.dtype}"
            )
        self.axis = min(x.rank - 1, 1)
        self.count = x.shape[self.axis]
        self.samples = x.shape[: self.axis] + x.shape[self.axis + 1 :]
        if weight is not None and operand(weight).shape != (self.count,):
            raise ValueError(f"{self.count} classes need as many weights, not {list(weight.shape)}")
        vector = constant(1, [self.count]) if weight is None else widen(operand(weight))
        self.weighted = weight is not None
        self.weights = reshape(vector, (self.count,) + (1,) * (x.rank - 1 - self.axis))

    def summed(self, values: Node) -> Node:
        return reshape(ops.reduce("sum", values, [self.axis]), self.samples)

    def labels(self, target: Node, ignore_index: int) -> Node:
        """The labels, checked, and shaped to broadcast against the scores."""
        labels, shape = operand(target), self.scores.shape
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
        )
        return reshape(labels, (*shape[: self.axis], 1, *shape[self.axis + 1 :]))

    def nll(
        self, log_probs: Node, target: Node, ignore_index: int, reduction: str, smoothing: float = 0
    ) -> Node:
        """The negative log likelihood of class numbers."""
        labels = self.labels(target, ignore_index)
        counted = apply("ne", labels, ignore_index)
        chosen = apply("eq", ops.iota(log_probs.shape, self.axis), labels) & counted
        terms = log_probs * self.weights
        picked = where(chosen, terms, 0)
        if smoothing:
            picked = picked * (1 - smoothing) + where(counted, terms, 0) * (smoothing / self.count)
        sample_weights = where(chosen, self.weights, 0) if self.weighted else widen(counted)
        return reduced(-self.summed(picked), reduction, ops.total(sample_weights))

    def cross_entropy(self, target: Node, ignore_index: int, reduction: str) -> Node:
        """`nll` of the scores' log softmax, without smoothing, as one operation."""
        labels = self.labels(target, ignore_index)
        counted = apply("ne", labels, ignore_index)
        losses = where(counted, ops.cross_entropy(self.scores, labels, self.axis), 0)
        sample_weights = widen(counted)
        if self.weighted:
            sample_weights = where(
                counted, ops.take(reshape(self.weights, [self.count]), labels), 0
            )
            losses = losses * sample_weights
        return reduced(reshape(losses, self.samples), reduction, ops.total(sample_weights))


@recorded
def cross_entropy(
    input: Node,
    target: Node,
    weight: Node | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Node:
    """`input` holds unnormalised scores, and `target` class numbers or probabilities."""
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing lies between 0 and 1, unlike {label_smoothing}")
    classes, given = _ClassScores(input, weight), operand(target)
    log_probs = ops.log_softmax(classes.scores, classes.axis)
    if given.shape != log_probs.shape or not given.dtype.is_floating_point:
        if label_smoothing:
            return classes.nll(log_probs, target, ignore_index, reduction, label_smoothing)
        return classes.cross_entropy(target, ignore_index, reduction)
    if ignore_index >= 0:
        raise ValueError("ignore_index needs class numbers as the target, not probabilities")
    smoothed = widen(given) * (1 - label_smoothing) + label_smoothing / classes.count
    # A class that is ruled out adds nothing if its target is 0.
    ruled_out = apply("eq", smoothed, 0) & apply("eq", log_probs, -math.inf)
    losses = -classes.summed(where(ruled_out, 0, log_probs) * smoothed * classes.weights)
    return reduced(losses, reduction)


@recorded
def nll_loss(
    input: Node,
    target: Node,
    weight: Node | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Node:
    """`input` holds log probabilities, and `target` class numbers."""
    classes = _ClassScores(input, weight)
    return classes.nll(widen(classes.scores), target, ignore_index, reduction)


class NLLLoss(WeightedLoss):
    def __init__(
        self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(WeightedLoss):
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
