"""Connectionist temporal classification: the likelihood of a text, over all its alignments.

A text of n letters has 2n + 1 states: its letters, with a blank before, between and after. Each
frame stays in its state, goes to the next, or skips a blank between two different letters. The
forward algorithm sums over these paths in logarithms, one frame after another. The backward
algorithm is the same over reversed frames and states, and runs beside it as a second batch.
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
from tilegrad.nn._losses.elementwise import Loss, reduced

_NEVER = -1e30
"""The logarithm of zero. It is finite, so that differences and gradients stay numbers."""
_LETTERS = 16
"""Texts are padded to a multiple of this, so that those of about one length share programs."""

Lengths = Tensor | Sequence[int] | int


def _prepared(logs: Node, texts: Node, frames: Node, letters: Node, blank: int) -> list[Node]:
    """Each state's score in each frame. Then for both directions, the operands of `_advanced`."""
    length, count, classes = floats(logs, "ctc_loss").shape
    states = 2 * texts.shape[1] + 1
    used = ops.iota(texts.shape, 1) < ops.by_row(letters, 2)
    labels = checked_indices(where(used, texts, blank), classes)
    labels = ops.pad(labels, (0, 1), (count, states), steps=(1, 2), fill=blank)
    table = reshape(ops.permute(widen(logs), (1, 2, 0)), (count * classes, length))
    scores = ops.permute(ops.take(table, ops.iota(labels.shape, 0) * classes + labels), (2, 0, 1))
    scores = ops.clamped(scores, _NEVER, None)
    is_heard = ops.iota((length, count, 1), 0) < reshape(frames, (1, count, 1))
    state, labels = ops.iota(labels.shape, 1), _both_ways(labels, 1)
    is_start = ops.concat([state < 1, _reversed(apply("eq", state, _last(letters)), 1)], 0)
    return [
        scores,
        is_heard,
        where(is_start, ops.constant(0, (), scores.dtype), _NEVER),
        ops.constant(0, (), DType.int32),
        _both_ways(detach(scores), 0, 2),
        _both_ways(is_heard, 0),
        apply("ne", labels, _shifted(labels, 2, blank)),
    ]


def _last(letters: Node) -> Node:
    """Each text's last state, as a column."""
    return ops.by_row(letters, 2) * 2


def _reversed(x: Node, *axes: int) -> Node:
    starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    return ops.strided(x, starts, [-1 if axis in axes else 1 for axis in range(x.rank)], x.shape)


def _both_ways(x: Node, *axes: int) -> Node:
    return ops.concat([x, _reversed(x, *axes)], x.rank - 2)


def _shifted(x: Node, by: int, fill: float) -> Node:
    return ops.pad(ops.narrow(x, 1, 0, x.shape[1] - by), (0, by), x.shape, fill=fill)


def _log_sum(terms: Sequence[Node]) -> Node:
    top = functools.reduce(functools.partial(apply, "maximum"), terms)
    first, *others = (apply("exp", each - top) for each in terms)
    return apply("log", sum(others, first)) + top


def _advanced(paths: Node, frame: Node, scores: Node, is_heard: Node, may_skip: Node) -> list[Node]:
    """The frame's number is a value, so that all frames share one kernel."""
    skipping = where(may_skip, _shifted(paths, 2, _NEVER), _NEVER)
    after = _log_sum([paths, _shifted(paths, 1, _NEVER), skipping]) + ops.take(scores, frame)
    return [where(ops.take(is_heard, frame), apply("maximum", after, _NEVER), paths), frame + 1]


def _refuse_second_derivative(*_: Node) -> NoReturn:
    raise NotImplementedError(
        "ctc_loss has no second derivative; leave out create_graph, or use it on another loss"
    )


def _finished(
    paths: Node,
    scores: Node,
    logs: Node,
    is_heard: Node,
    letters: Node,
    reduction: str,
    zero_infinity: bool,
) -> Node:
    """`paths` is [frames, 2 * batch, states]."""
    length, count, states = scores.shape
    before, after = ops.narrow(paths, 1, 0, count), ops.narrow(paths, 1, count, count)
    final = reshape(ops.narrow(before, 0, length - 1, 1), (count, states))
    ends = ops.iota(final.shape, 1) - _last(letters)
    last = [ops.reduce("max", where(apply("eq", ends, n), final, _NEVER), [1]) for n in (0, -1)]
    losses = -reshape(_log_sum(last), letters.shape)

    def gradients(
        g: Node, losses: Node, scores: Node, logs: Node, both: Node, is_heard: Node
    ) -> list[Node | None]:
        """PyTorch adds each class's probability, which a log softmax before it takes out again."""
        g, losses = (reshape(each, (1, count, 1)) for each in (g, losses))
        counts = is_heard & (losses < -_NEVER / 2)
        of_states = where(counts, -g * apply("exp", both - scores + losses), 0)
        of_states = custom_vjp(of_states, [scores], _refuse_second_derivative)
        return [of_states, where(counts, g * apply("exp", widen(logs)), 0), None, None]

    both = before + _reversed(after, 0, 2)
    losses = custom_vjp(losses, [scores, logs, both, is_heard], gradients)
    losses = where(losses > -_NEVER / 2, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        losses = losses / apply("maximum", letters, 1)
    return reduced(losses, reduction)


def _lengths(given: Lengths, count: int, most: int, name: str) -> Array:
    values = np.array(given._values() if isinstance(given, Tensor) else given).reshape(-1)
    is_whole = values.dtype.kind in "iu" and values.size == count
    if not is_whole or not ((values >= 0) & (values <= most)).all():
        raise ValueError(f"{name} must be {count} integers from 0 to {most}, not {values.tolist()}")
    return values.astype(np.int32)


def _padded_texts(targets: Tensor, letters: Array) -> Array:
    """Whether they were padded or followed each other."""
    given, width = targets._values(), -(-int(letters.max(initial=1)) // _LETTERS) * _LETTERS
    if given.ndim == 2 and len(given) == len(letters):
        given = given[np.arange(given.shape[1]) < letters[:, None]]
    if given.shape != (letters.sum(),):
        raise ValueError(
            f"the targets are [{len(letters)}, longest], or their {letters.sum()} letters one "
            f"after another; not shape {list(targets.shape)}"
        )
    texts = np.zeros((len(letters), width), np.int64)
    texts[np.arange(width) < letters[:, None]] = given
    return texts


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`log_probs` is [frames, batch, classes] or [frames, classes]. It reads the other tensors."""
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
    given = _padded_texts(targets, sizes), frames, sizes
    texts, heard, letters = (tensor(each, device=log_probs.device) for each in given)
    prepared = record_many(_prepared, log_probs, texts, heard, letters, blank)
    scores, is_heard, paths, frame, *others = prepared
    history = []
    for _ in range(shape[0]):
        paths, frame = record_many(_advanced, paths, frame, *others)
        history.append(paths)
    found = stack(history), scores, log_probs, is_heard, letters
    return record(_finished, *found, reduction, bool(zero_infinity))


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
