"""Pooling over the whole length of each sequence."""

import math
from collections.abc import Callable

from tilegrad._graph import runs
from tilegrad._graph.node import Node, apply, cast, reshape, widen
from tilegrad._graph.runs import Runs
from tilegrad._tensor.core import floats, read, result
from tilegrad._tensor.ragged import Ragged
from tilegrad._tensor.tensor import Tensor


def _pooled(input: Ragged, pool: Callable[[Node, Runs], Node]) -> Tensor:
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
    return _pooled(input, runs.largest)


def mean_over_time(input: Ragged) -> Tensor:
    """[batch, features]. An empty sequence gives zeros."""

    def mean(values: Node, each: Runs) -> Node:
        return runs.total(values, each) / runs.by_row(widen(apply("maximum", each.lengths, 1)), 2)

    return _pooled(input, mean)
