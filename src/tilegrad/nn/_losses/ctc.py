"""Connectionist temporal classification: the likelihood of a target, over all its alignments.

A target of n labels has 2n + 1 states: its labels, with a blank before, between and after. Each
frame stays in its state, goes to the next, or skips a blank between two different labels. The
forward algorithm (alpha) sums over these paths in logarithms, one frame after another. The backward
algorithm (beta) is the same over reversed frames and states, and runs beside it as a second batch.
Together they give each state's probability in each frame, which is the gradient.
"""

import functools
import math
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, custom_vjp, detach, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.factories import tensor
from tilegrad._tensor.functions import stack
from tilegrad._tensor.operations.indexing import checked_indices
from tilegrad._tensor.tensor import Tensor, checked_tensor, record, record_many
from tilegrad.nn._losses.base import Loss, reduced

_LOG_ZERO = -1e30
"""The logarithm of zero. It is finite, so that differences and gradients stay numbers."""
_TARGET_MULTIPLE = 16
"""Targets are padded to a multiple of this, so that those of similar lengths share programs."""

Lengths = Tensor | Sequence[int] | int


def _prepared(
    log_probs: Node, targets: Node, frames: Node, lengths: Node, blank: int
) -> list[Node]:
    """`scores` and `in_input`, then the operands of the first `_step`, for both directions.

    `scores` holds each state's log probability, as [frames, batch, states]. `in_input` says which
    frames lie within their sample's length, as [frames, batch, 1].
    """
    length, count, classes = floats(log_probs, "ctc_loss").shape
    states = 2 * targets.shape[1] + 1
    used = ops.iota(targets.shape, 1) < ops.by_row(lengths, 2)
    labels = checked_indices(where(used, targets, blank), classes)
    labels = ops.pad(labels, (0, 1), (count, states), steps=(1, 2), fill=blank)
    table = reshape(ops.permute(widen(log_probs), (1, 2, 0)), (count * classes, length))
    scores = ops.permute(ops.take(table, ops.iota(labels.shape, 0) * classes + labels), (2, 0, 1))
    scores = ops.clamped(scores, _LOG_ZERO, None)
    in_input = ops.iota((length, count, 1), 0) < reshape(frames, (1, count, 1))
    state, labels = ops.iota(labels.shape, 1), _with_reversed(labels, 1)
    is_start = ops.concat([state < 1, _reversed(apply("eq", state, _last_state(lengths)), 1)], 0)
    return [
        scores,
        in_input,
        where(is_start, ops.constant(0, (), scores.dtype), _LOG_ZERO),
        ops.constant(0, (), DType.int32),
        _with_reversed(detach(scores), 0, 2),
        _with_reversed(in_input, 0),
        apply("ne", labels, _shifted(labels, 2, blank)),
    ]


def _last_state(lengths: Node) -> Node:
    """Each target's last state, as a column."""
    return ops.by_row(lengths, 2) * 2


def _reversed(x: Node, *axes: int) -> Node:
    starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    return ops.strided(x, starts, [-1 if axis in axes else 1 for axis in range(x.rank)], x.shape)


def _with_reversed(x: Node, *axes: int) -> Node:
    """`x`, followed along the batch by its copy reversed along `axes`."""
    return ops.concat([x, _reversed(x, *axes)], x.rank - 2)


def _shifted(x: Node, by: int, fill: float) -> Node:
    return ops.pad(ops.narrow(x, 1, 0, x.shape[1] - by), (0, by), x.shape, fill=fill)


def _logsumexp(terms: Sequence[Node]) -> Node:
    top = functools.reduce(functools.partial(apply, "maximum"), terms)
    first, *others = (apply("exp", each - top) for each in terms)
    return apply("log", sum(others, first)) + top


def _step(log_alpha: Node, frame: Node, scores: Node, in_input: Node, may_skip: Node) -> list[Node]:
    """The next (log_alpha, frame). `frame` is a tensor, so that all frames share one kernel."""
    skipping = where(may_skip, _shifted(log_alpha, 2, _LOG_ZERO), _LOG_ZERO)
    arriving = _logsumexp([log_alpha, _shifted(log_alpha, 1, _LOG_ZERO), skipping])
    after = arriving + ops.take(scores, frame)
    log_alpha = where(ops.take(in_input, frame), apply("maximum", after, _LOG_ZERO), log_alpha)
    return [log_alpha, frame + 1]


def _refuse_second_derivative(*_: Node) -> NoReturn:
    raise NotImplementedError(
        "ctc_loss has no second derivative; leave out create_graph, or use it on another loss"
    )


def _losses(
    history: Node,
    scores: Node,
    log_probs: Node,
    in_input: Node,
    lengths: Node,
    reduction: str,
    zero_infinity: bool,
) -> Node:
    """The reduced loss, from every frame's `log_alpha` in `history` [frames, 2 * batch, states]."""
    length, count, states = scores.shape
    alpha, beta = ops.narrow(history, 1, 0, count), ops.narrow(history, 1, count, count)
    final = reshape(ops.narrow(alpha, 0, length - 1, 1), (count, states))
    ends = ops.iota(final.shape, 1) - _last_state(lengths)
    last = [ops.reduce("max", where(apply("eq", ends, n), final, _LOG_ZERO), [1]) for n in (0, -1)]
    losses = -reshape(_logsumexp(last), lengths.shape)

    def gradients(
        g: Node, losses: Node, scores: Node, log_probs: Node, alpha_beta: Node, in_input: Node
    ) -> list[Node | None]:
        """PyTorch adds each class's probability, which a log softmax before it takes out again."""
        g, losses = (reshape(each, (1, count, 1)) for each in (g, losses))
        has_gradient = in_input & (losses < -_LOG_ZERO / 2)
        of_states = where(has_gradient, -g * apply("exp", alpha_beta - scores + losses), 0)
        of_states = custom_vjp(of_states, [scores], _refuse_second_derivative)
        return [of_states, where(has_gradient, g * apply("exp", widen(log_probs)), 0), None, None]

    alpha_beta = alpha + _reversed(beta, 0, 2)
    losses = custom_vjp(losses, [scores, log_probs, alpha_beta, in_input], gradients)
    losses = where(losses > -_LOG_ZERO / 2, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        losses = losses / apply("maximum", lengths, 1)
    return reduced(losses, reduction)


def _lengths(given: Lengths, count: int, most: int, name: str) -> Array:
    values = np.array(given._values() if isinstance(given, Tensor) else given).reshape(-1)
    is_whole = values.dtype.kind in "iu" and values.size == count
    if not is_whole or not ((values >= 0) & (values <= most)).all():
        raise ValueError(f"{name} must be {count} integers from 0 to {most}, not {values.tolist()}")
    return values.astype(np.int32)


def _padded_targets(targets: Tensor, lengths: Array) -> Array:
    """[batch, width] from targets that are either padded or concatenated."""
    given = targets._values()
    width = math.ceil(lengths.max(initial=1) / _TARGET_MULTIPLE) * _TARGET_MULTIPLE
    if given.ndim == 2 and len(given) == len(lengths):
        given = given[np.arange(given.shape[1]) < lengths[:, None]]
    if given.shape != (lengths.sum(),):
        raise ValueError(
            f"the targets are [{len(lengths)}, longest], or their {lengths.sum()} labels one "
            f"after another; not shape {list(targets.shape)}"
        )
    padded = np.zeros((len(lengths), width), np.int64)
    padded[np.arange(width) < lengths[:, None]] = given
    return padded


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`log_probs` is [frames, batch, classes] or [frames, classes].

    The targets and the lengths are read on the host.
    """
    shape = checked_tensor(log_probs).shape
    if len(shape) not in (2, 3) or 0 in shape or not 0 <= blank < shape[-1]:
        raise ValueError(
            f"ctc_loss takes [frames, batch, classes], of which blank={blank} is one; "
            f"not shape {list(shape)}"
        )
    if len(shape) == 2:
        batch = log_probs.unsqueeze(1), targets.reshape(1, -1), input_lengths, target_lengths
        return ctc_loss(*batch, blank, reduction, zero_infinity).reshape(())
    frames = _lengths(input_lengths, shape[1], shape[0], "input_lengths")
    sizes = _lengths(target_lengths, shape[1], checked_tensor(targets).size(-1), "target_lengths")
    given = _padded_targets(targets, sizes), frames, sizes
    padded, valid_frames, lengths = (tensor(each, device=log_probs.device) for each in given)
    prepared = record_many(_prepared, log_probs, padded, valid_frames, lengths, blank)
    scores, in_input, log_alpha, frame, *others = prepared
    history = []
    for _ in range(shape[0]):
        log_alpha, frame = record_many(_step, log_alpha, frame, *others)
        history.append(log_alpha)
    found = stack(history), scores, log_probs, in_input, lengths
    return record(_losses, *found, reduction, bool(zero_infinity))


class CTCLoss(Loss):
    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank, self.zero_infinity = blank, zero_infinity

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths
    ) -> Tensor:
        settings = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)
