"""Scaled dot-product attention.

    scores = q k' * scale + bias        weights = softmax(scores)        out = (weights * keep) v

q is [batch, heads, queries, size]. k and v are [batch, key heads, keys, size], and neighbouring
heads share one key head. `bias` and `keep` are [batch, heads, queries, keys]: a mask is a bias of
-inf, and dropout is a `keep` of zeros and 1 / (1 - p). Both are usually expressions that never take
memory of that size. A query that may attend to no key gives zeros.

The backward pass computes the weights again, from each row's largest score and sum of exponentials.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph.composite import Composite
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import (
    Gradients,
    Node,
    Op,
    cast,
    constant,
    detach,
    expand,
    is_constant,
    reshape,
    sum_over,
    where,
    widen,
)
from tilegrad._graph.ops.elementwise import apply
from tilegrad._graph.ops.gather import take
from tilegrad._graph.ops.movement import iota, transposed
from tilegrad._graph.ops.products import bmm
from tilegrad._graph.ops.reductions import reduce
from tilegrad._graph.ops.segments import Segments, by_row
from tilegrad._graph.outputs import MultiOutput, Types, outputs_of
from tilegrad._graph.precision import Precision, for_operands
from tilegrad._graph.reference import held_as


@dataclass(frozen=True)
class AttentionPass(Composite, MultiOutput):
    """If it is `causal`, query i sees keys 0 to i."""

    precision: Precision
    scale: float
    causal: bool

    def _product(self, a: Node, b: Node) -> Node:
        """Of [batch, heads, m, k] and [batch, key heads, k, n]."""
        stacked = _by_key_head(a, b.shape[1])
        product = bmm(stacked, b, self.precision, self.precision.accumulator)
        return reshape(product, (*a.shape[:3], b.shape[3]))

    def _scores(self, q: Node, k: Node, bias: Node) -> Node:
        scores = self._product(q, transposed(k)) * self.scale
        scores = scores if is_constant(bias, 0) else scores + bias
        if not self.causal:
            return scores
        return where(iota(scores.shape, 3) <= iota(scores.shape, 2), scores, -math.inf)


def _by_key_head(x: Node, key_heads: int) -> Node:
    """The rows of all heads that share a key head, as one matrix."""
    batch, heads, rows, columns = x.shape
    return reshape(x, (batch, key_heads, heads // key_heads * rows, columns))


@dataclass(frozen=True)
class Attention(AttentionPass):
    """(q, k, v, bias, keep) to (out, each row's largest score, its sum of exponentials).

    The largest score is only a shift, with no gradient. A row with no key has 0 and 1 there.
    """

    def types(self, *inputs: Node) -> Types:
        q, _, v, _, _ = inputs
        statistic = (*q.shape[:3], 1), self.precision.accumulator
        return ((*q.shape[:3], v.shape[3]), self.precision.operands), statistic, statistic

    def decompose(self, node: Node) -> list[Node]:
        q, k, v, bias, keep = node.inputs
        scores = self._scores(q, k, bias)
        largest = reduce("max" if scores.size else "sum", detach(scores), [3])
        largest = where(apply("eq", largest, -math.inf), 0, largest)
        powers = apply("exp", scores - largest)
        total = sum_over(powers, [3])
        total = where(apply("eq", total, 0), 1, total)
        out = self._product(powers * keep, v) / total
        return [cast(out, self.precision.operands), largest, total]

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        (out, largest, total), (g, _, of_total) = outputs_of(node), given
        g = g or constant(0, out.shape, out.dtype)
        delta = sum_over(widen(g) * widen(out), [3])
        if of_total is not None:
            delta = delta - of_total * total
        backward = AttentionBackward(self.precision, self.scale, self.causal)
        inputs = *node.inputs, g, detach(largest), total, delta
        bias = node.inputs[3]
        of_bias = bias.over(inputs, AttentionBiasGrad(backward)) if bias.tracked else None
        return [*backward(*inputs), of_bias, None]

    def reference(self, node: Node, *inputs: Array) -> Any:
        q, k, v = (held_as(each, self.precision.operands) for each in inputs[:3])
        k, v = (np.repeat(each, q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = q @ k.mT * self.scale + inputs[3]
        if self.causal:
            scores = np.where(np.tri(*scores.shape[2:]) > 0, scores, -np.inf)
        largest = scores.max(3, keepdims=True, initial=-np.inf)
        blind = largest == -np.inf
        largest = np.where(blind, 0, largest)
        powers = np.exp(scores - largest)
        total = np.where(blind, 1, powers.sum(3, keepdims=True))
        return held_as(powers * inputs[4], self.precision.operands) @ v / total, largest, total


@dataclass(frozen=True)
class AttentionBackward(AttentionPass):
    """(q, k, v, bias, keep, gradient, largest, total, delta) to the gradients of q, k and v.

    `delta` is each row's sum of gradient * out.
    """

    def types(self, *inputs: Node) -> Types:
        return [(x.shape, x.dtype) for x in inputs[:3]]

    def weights_and_slopes(self, node: Node) -> tuple[Node, Node]:
        """The weights after dropout, and the gradient of the scores."""
        q, k, v, bias, keep, g, largest, total, delta = node.inputs
        weights = apply("exp", self._scores(q, k, bias) - largest) * (1 / total)
        return weights * keep, weights * (self._product(g, transposed(v)) * keep - delta)

    def decompose(self, node: Node) -> list[Node]:
        (q, k, v, _, _, g, *_), (weights, slopes) = node.inputs, self.weights_and_slopes(node)

        def by_key(a: Node, b: Node) -> Node:
            a, b = (_by_key_head(each, k.shape[1]) for each in (a, b))
            return bmm(transposed(a), b, self.precision, self.precision.accumulator)

        dv, dq, dk = by_key(weights, g), self._product(slopes, k), by_key(slopes, q)
        return [cast(dq * self.scale, q.dtype), cast(dk * self.scale, k.dtype), cast(dv, v.dtype)]


@dataclass(frozen=True)
class AttentionBiasGrad(Composite):
    """The inputs of `backward` to the gradient of the bias, which is that of the scores."""

    backward: AttentionBackward

    def decompose(self, node: Node) -> Node:
        return self.backward.weights_and_slopes(node)[1]


@dataclass(frozen=True)
class BlockDiagonal(Op):
    """(bias, starts, ends) to the bias, with the promise that it is -inf outside some blocks.

    Row i's block runs from `starts[i]` to `ends[i]`, along both axes. Kernels skip all else.
    """

    def reference(self, node: Node, *inputs: Array) -> Array:
        return inputs[0]


def within_segments(segments: Segments, heads: int, rows: int) -> Node:
    """The bias that keeps each row's attention to its own segment. Filler goes with the last."""
    segment, _, _ = segments.locate(rows)
    starts = take(segments.starts, segment)
    ends, shape = starts + take(segments.lengths, segment), (1, heads, rows, rows)
    key = iota(shape, 3)
    bias = where((by_row(starts, 2) <= key) & (key < by_row(ends, 2)), 0.0, -math.inf)
    return bias.over([bias, starts, ends], BlockDiagonal())


def scaled_attention(
    q: Node,
    k: Node,
    v: Node,
    precision: Precision,
    *,
    scale: float,
    causal: bool = False,
    bias: Node | None = None,
    keep: Node | None = None,
) -> Node:
    """`bias` and `keep` broadcast to the scores."""
    precision = for_operands(precision, "attention", q.dtype, k.dtype, v.dtype)
    shape, wide = (*q.shape[:3], k.shape[2]), precision.accumulator
    bias, keep = (
        constant(default, shape, wide) if each is None else expand(cast(each, wide), shape)
        for each, default in ((bias, 0), (keep, 1))
    )
    return Attention(precision, scale, causal)(q, k, v, bias, keep)[0]
