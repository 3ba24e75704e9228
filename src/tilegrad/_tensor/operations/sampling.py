"""Random values. `drawn` are the numbers that a generator has drawn, or None to draw them here."""

import math

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, Shape, cast, detach, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.operations.arithmetic import overwritten
from tilegrad._tensor.operations.ordering import topk
from tilegrad._tensor.operations.reductions import argmax_or_argmin


def numbers(drawn: Node | None, shape: Shape, *, normal: bool = False) -> Node:
    return effects.draw(shape, "normal" if normal else "uniform") if drawn is None else drawn


def checked(holds: Node, message: str) -> Node:
    """Unless all of `holds` is true, stop all updates, and raise `message` at the next read."""
    failed = apply("eq", holds, False)
    effects.check(failed, message)
    return failed


def _standard_exponential(drawn: Node | None, shape: Shape) -> Node:
    """Exponential with mean 1, and never 0 or infinite."""
    return -apply("log", numbers(drawn, shape) * (1 - 2**-23) + 2**-24)


def uniform(x: Node, drawn: Node | None, low: Operand, width: Operand) -> Node:
    return overwritten(x, numbers(drawn, x.shape) * width + low)


def normal(x: Node, drawn: Node | None, mean: Operand, deviation: Operand) -> Node:
    return overwritten(x, numbers(drawn, x.shape, normal=True) * deviation + mean)


def exponential(x: Node, drawn: Node | None, rate: Operand) -> Node:
    return overwritten(x, _standard_exponential(drawn, x.shape) / rate)


def bernoulli(x: Node, drawn: Node | None, chance: Node) -> Node:
    """Ones and zeros in the shape and type of `x`."""
    chance = widen(detach(chance))
    checked((chance >= 0) & (chance <= 1), "bernoulli needs probabilities from 0 to 1")
    return overwritten(x, cast(numbers(drawn, x.shape) < chance, DType.uint8))


def multinomial_noise_shape(shape: Shape, count: int, replacement: bool) -> Shape:
    """The shape of the random numbers that `multinomial` takes."""
    if len(shape) not in (1, 2) or count < 1:
        raise ValueError(
            f"multinomial draws one or more samples from a vector or the rows of a matrix, "
            f"not {count} from {list(shape)}"
        )
    return (*shape[:-1], count if replacement else 1, shape[-1])


def multinomial(weights: Node, drawn: Node | None, count: int, replacement: bool) -> Node:
    """The indices of the largest weights, after each is divided by exponential noise."""
    rates = widen(detach(weights))
    shape = multinomial_noise_shape(weights.shape, count, replacement)
    total = ops.reduce("sum", where(rates >= 0, rates, math.nan), [rates.rank - 1])
    is_sum = (total > 0) & (total < math.inf)
    checked(is_sum, "multinomial needs finite weights from 0 up, with a positive sum")
    scores = reshape(rates, (*shape[:-2], 1, shape[-1])) / _standard_exponential(drawn, shape)
    if replacement or count == 1:
        return argmax_or_argmin(scores, -1, False, False)
    return topk(reshape(scores, rates.shape), count, -1, True)[1]
