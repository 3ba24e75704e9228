"""Pooling over the whole length of each sequence."""

import math
from collections.abc import Callable

from tilegrad._graph import ops
from tilegrad._graph.node import Node, cast, reshape, widen
from tilegrad._graph.ops import Segments, apply
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.ragged import Ragged, RaggedNodes, record_on_batch
from tilegrad._tensor.tensor import Tensor


def _pooled(input: RaggedNodes, pool: Callable[[Node, Segments], Node]) -> Node:
    values = floats(input.values, "pooling over time")
    rows, *features = values.shape
    pooled = pool(reshape(values, (rows, math.prod(features))), input.segments)
    return reshape(cast(pooled, values.dtype), (input.segments.count, *features))


def _over_time(input: Ragged, pool: Callable[[Node, Segments], Node]) -> Tensor:
    if not isinstance(input, Ragged):
        raise TypeError(
            f"pooling over time takes a tg.ragged batch, not a {type(input).__name__}; "
            "for a padded tensor, use .amax(dim) or .mean(dim)"
        )
    pooled: Tensor = record_on_batch(_pooled, input, pool)
    return pooled


def max_over_time(input: Ragged) -> Tensor:
    """[batch, features]. The first maximum gets the gradient. An empty sequence gives zeros."""
    return _over_time(input, ops.segment_max)


def _mean(values: Node, segments: Segments) -> Node:
    counts = widen(apply("maximum", segments.lengths, 1))
    return ops.segment_sum(values, segments) / ops.by_row(counts, 2)


def mean_over_time(input: Ragged) -> Tensor:
    """[batch, features]. An empty sequence gives zeros."""
    return _over_time(input, _mean)
