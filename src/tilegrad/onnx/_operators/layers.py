"""Matrix products, normalisations and dropout."""

import math
from collections.abc import Callable
from typing import Any, Literal

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Node,
    broadcast_shapes,
    cast,
    constant,
    expand,
    reshape,
    where,
    widen,
)
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import axis_of
from tilegrad._tensor.operations.reductions import vector_norm
from tilegrad.nn._layers.normalization import channel_values
from tilegrad.onnx._scope import Scope, Statistic


def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    a, b = (ops.transposed(x) if flip else x for x, flip in ((a, transA), (b, transB)))
    y = ops.matmul(a, b, effects.precision()) * alpha
    return ops.add_bias(y, expand(c * beta, y.shape)) if c and beta else y


def batch_normalization(
    scope: Scope,
    x: Node,
    scale: Node,
    bias: Node,
    running_mean: Statistic,
    running_variance: Statistic,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Node]:
    """ONNX's running variance, unlike PyTorch's, follows the biased one.

    Statistics that the file holds as constants stay as they are. Before opset 14, training is asked
    for by taking more outputs, of which the last two are the batch's own statistics.
    """
    if not spatial:
        raise ValueError("spatial=0 is not supported; export with a newer opset")
    training_mode = training_mode or scope.output_count > 3
    running = running_mean, running_variance
    statistics = list[Node](running)
    vectors = scale, bias, *running
    scale, bias, mean, variance = (channel_values(each, 0, x) for each in vectors)
    if not (training_mode if scope.training is None else scope.training):
        y = ops.batch_norm_inference(x, scale, bias, mean, variance, epsilon)
        return [y, *statistics, *statistics]
    if x.size < 2 * x.shape[1]:
        raise ValueError(
            f"in training, batch norm needs more than one value per channel, unlike in "
            f"{list(x.shape)}; use a larger batch, drop the last one, or call .eval()"
        )
    y, *latest = ops.norm(x, [0, *range(2, x.rank)], scale, bias, epsilon)
    pairs = zip(statistics, latest, strict=True)
    statistics = [old * momentum + reshape(new, old.shape) * (1 - momentum) for old, new in pairs]
    if scope.training:
        scope.updates.update(zip(running, statistics, strict=True))
    return [y, *statistics, *(reshape(each, [each.size]) for each in latest)]


def layer_normalization(
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    axes = range(axis_of(axis, x.shape), x.rank)
    shape = broadcast_shapes(scale.shape, bias.shape if bias else ())
    y, mean, variance = ops.norm(
        x, axes, expand(scale, shape), bias and expand(bias, shape), epsilon
    )
    return [y, mean, 1 / apply("sqrt", variance + epsilon)]


def group_normalization(
    scope: Scope,
    x: Node,
    scale: Node,
    bias: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    scale, bias = (channel_values(each, 0, x) for each in (scale, bias))
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups={num_groups} must divide the {x.shape[1]} channels")
    return ops.norm(x, range(2, x.rank), scale, bias, epsilon, group=x.shape[1] // num_groups)[0]


def instance_normalization(
    scope: Scope, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5
) -> Node:
    return group_normalization(scope, x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def lp_normalization(x: Node, *, axis: int = -1, p: Literal[1, 2] = 2) -> Node:
    norm = vector_norm(x, p, [axis_of(axis, x.shape)])
    return x / where(apply("eq", norm, 0), 1, norm)


def local_response_normalization(
    x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Node:
    """The window slides over channels, which stand in for an image's rows."""
    squares = reshape(widen(x) * x, (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    margins = ((size - 1) // 2, 0), (size // 2, 0)
    window = ops.slide(squares.shape[2:], (size, 1), (1, 1), *margins, (1, 1))
    sums = reshape(ops.avg_pool(squares, window, 1), x.shape)
    return cast(x * apply("pow", sums * (alpha / size) + bias, -beta), x.dtype)


def dropout(
    scope: Scope, x: Node, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0
) -> list[Node]:
    """Masks come from `tg.manual_seed`: ONNX leaves open what its `seed` would draw."""
    if not (training_mode if scope.training is None else scope.training) or ratio == 0:
        return [x, constant(True, x.shape, DType.bool)]
    kept = effects.draw(x.shape) >= ratio
    return [cast(where(kept, widen(x) * (1 / (1 - ratio)), 0), x.dtype), kept]


OPERATORS: dict[str, Callable[..., Any]] = {
    "BatchNormalization": batch_normalization,
    "Dropout": dropout,
    "Gemm": gemm,
    "GroupNormalization": group_normalization,
    "InstanceNormalization": instance_normalization,
    "LRN": local_response_normalization,
    "LayerNormalization": layer_normalization,
    "LpNormalization": lp_normalization,
    "MatMul": lambda a, b: ops.matmul(a, b, effects.precision()),
}
