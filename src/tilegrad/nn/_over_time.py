"""Pooling over the whole length of each sequence."""

import math
from collections.abc import Callable

from tilegrad._graph import ops
from tilegrad._graph.node import Node, cast, reshape, widen
from tilegrad._graph.ops import Segments, apply
from tilegrad._tensor.core import floats, read, result
from tilegrad._tensor.ragged import Ragged
from tilegrad._tensor.tensor import Tensor


def _pooled(input: Ragged, pool: Callable[[Node, Segments], Node]) -> Tensor:
    if not isinstance(input, Ragged):
        raise TypeError(
            f"pooling over time takes a tg.ragged batch, not a {type(input).__name__}; "
            "for a padded tensor, use .amax(dim) or .mean(dim)"
        )
    values = floats(read(input._values), "pooling over time")
    rows, *features = values.shape
    pooled = pool(reshape(values, (rows, math.prod(features))), input._runs)
    return result(reshape(cast(pooled, values.dtype), (len(input), *features)), input._values)


def max_over_time(input: Ragged) -> Tensor:
    """[batch, features]. The first of equals takes the gradient; an empty sequence gives zeros."""
    return _pooled(input, ops.segment_max)


def mean_over_time(input: Ragged) -> Tensor:
    """[batch, features]. An empty sequence gives zeros."""

    def mean(values: Node, each: Segments) -> Node:
        return ops.segment_sum(values, each) / ops.by_row(
            widen(apply("maximum", each.lengths, 1)), 2
        )

    return _pooled(input, mean)
