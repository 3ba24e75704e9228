"""Layers built from the operations, each with its gradient where a direct one is cheaper."""

import math
from collections.abc import Sequence

from tilegrad._graph import ops, shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Node,
    apply,
    broadcast_shapes,
    cast,
    detach,
    expand,
    reshape,
    where,
    widen,
    with_derivative,
)
from tilegrad._graph.ops import Pair


def slide(
    image: Sequence[int],
    size: Pair,
    stride: Pair,
    before: Pair,
    after: Pair,
    dilation: Pair,
    *,
    ceil_mode: bool = False,
) -> ops.Window:
    """The window of `size` over an `image` padded with `before` and `after`."""
    if min(*size, *stride, *dilation) < 1 or min(*before, *after) < 0:
        raise ValueError(
            f"kernel size {size}, stride {stride} and dilation {dilation} must be positive, "
            f"and padding {before} not negative"
        )
    positions = []
    for axis in range(2):
        reach = dilation[axis] * (size[axis] - 1) + 1
        room = image[axis] + before[axis] + after[axis] - reach
        count = (room + (stride[axis] - 1) * ceil_mode) // stride[axis] + 1
        if ceil_mode and (count - 1) * stride[axis] >= image[axis] + before[axis]:
            count -= 1  # A window may not start in the padding after the image.
        if count < 1:
            raise ValueError(
                f"a {size[0]}x{size[1]} kernel with dilation {dilation} spans {reach} pixels, "
                f"more than the {image[0]}x{image[1]} input with padding {before} has; "
                "use a larger input, more padding or a smaller kernel"
            )
        positions.append(count)
    return ops.Window(size, stride, before, dilation, (positions[0], positions[1]))


def _precision(a: Node, b: Node, precision: DType, what: str) -> DType:
    if not (a.dtype.is_floating_point and b.dtype.is_floating_point):
        raise TypeError(f"{what} needs floats, not {a.dtype} and {b.dtype}; convert with .float()")
    return DType.bfloat16 if a.dtype is b.dtype is DType.bfloat16 else precision


def matmul(a: Node, b: Node, precision: DType) -> Node:
    """NumPy's matmul: vectors count as one row or column, and leading axes broadcast."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(2, b.rank)]:
        raise ValueError(
            f"cannot multiply matrices {list(a.shape)} and {list(b.shape)}: "
            "the columns of the first must be as many as the rows of the second"
        )
    precision = _precision(a, b, precision, "a matrix product")
    if b.rank == 1:
        return reshape(matmul(a, reshape(b, (b.size, 1)), precision), a.shape[:-1])
    if b.rank == 2:
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(shapes.matmul(rows, b, precision, precision), (*a.shape[:-1], b.shape[1]))
    if a.rank == 1:
        return reshape(matmul(reshape(a, (1, a.size)), b, precision), b.shape[:-2] + b.shape[-1:])
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = expand(a, batch + a.shape[-2:]), expand(b, batch + b.shape[-2:])
    return shapes.matmul(a, b, precision, precision)


def conv(x: Node, weight: Node, window: ops.Window, groups: int, precision: DType) -> Node:
    precision = _precision(x, weight, precision, "a convolution")
    shape = (x.shape[0], weight.shape[0], *window.positions)
    return Node(ops.Conv(precision, window, groups), (x, weight), shape, precision)


def conv_transpose(
    x: Node, weight: Node, window: ops.Window, image: Pair, groups: int, precision: DType
) -> Node:
    """The input gradient of the convolution that slides `window` over `image`."""
    precision = _precision(x, weight, precision, "a convolution")
    shape = (x.shape[0], weight.shape[1] * groups, *image)
    return Node(ops.ConvInputGrad(precision, window, groups), (x, weight), shape, precision)


def per_channel(values: Node, rank: int) -> Node:
    """A vector, shaped to broadcast along axis 1."""
    return reshape(values, (1, values.size) + (1,) * (rank - 2))


def add_bias(x: Node, bias: Node) -> Node:
    """The sum in `x`'s type, so that a float32 bias does not widen bfloat16 activations."""
    return cast(widen(x) + widen(bias), x.dtype)


def max_pool(x: Node, window: ops.Window) -> Node:
    """Padding never wins, NaN always does, and the first of equals takes the gradient."""
    if x.op == ops.Elementwise("relu") and x.data is None:
        return apply("relu", max_pool(x.inputs[0], window))  # The same, on fewer elements.
    lowest = -math.inf if x.dtype.is_floating_point else _lowest_integer(x.dtype)
    seen = shapes.patches(detach(x), window, lowest)
    largest = shapes.reduce("max", seen, [4])
    winner = shapes.reduce("argmax", seen, [4])
    if any(window.padding):  # Among values of -inf, padding comes first but may not win.
        inside = shapes.patches(cast(shapes.iota((1, 1, *x.shape[2:]), 0) + 1, DType.int32), window)
        winner = apply("maximum", winner, shapes.reduce("argmax", inside, [4]))
    winner = cast(winner, DType.uint8 if window.taps <= 256 else DType.int32)

    def gradient(g: Node) -> list[Node]:
        chosen = apply("eq", shapes.iota(seen.shape, 4, winner.dtype), winner)
        return [shapes.fold(where(chosen, reshape(g, winner.shape), 0), window, x.shape[2:])]

    return with_derivative(reshape(largest, largest.shape[:4]), [x], gradient)


def _lowest_integer(dtype: DType) -> int:
    return -(1 << (8 * dtype.itemsize - 1)) if dtype.itemsize > 1 else 0


def sum_pool(x: Node, window: ops.Window) -> Node:
    """The float32 sum of each window."""
    sums = shapes.reduce("sum", shapes.patches(x, window), [4])
    return reshape(sums, sums.shape[:4])


def moments(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """The mean and the biased variance, without gradients."""
    variance = shapes.reduce("variance", widen(detach(x)), axes)
    if not isinstance(variance.op, ops.Reduce):
        return shapes.reduce("mean", detach(x), axes), variance
    by_product = ops.Reduce("mean", variance.op.axes)  # It comes from the variance's own sums.
    return Node(by_product, variance.inputs, variance.shape, variance.dtype), variance


def normalise(
    x: Node, mean: Node, variance: Node, weight: Node, bias: Node, epsilon: float
) -> Node:
    """(x - mean) / deviation * weight + bias, where `mean` and `variance` are `x`'s own moments.

    `weight` and `bias` have the moments' shape. The gradient then needs just two sums over `x`.
    """
    axes = [axis for axis in range(x.rank) if mean.shape[axis] != x.shape[axis]]
    count = math.prod(x.shape[axis] for axis in axes)
    inverse_deviation = 1 / apply("sqrt", variance + epsilon)
    scale = inverse_deviation * widen(weight)
    centred = widen(x) - mean

    def gradient(g: Node) -> list[Node]:
        g = widen(g)
        bias_gradient = shapes.reduce("sum", g, axes)
        weight_gradient = shapes.reduce("sum", g * centred, axes) * inverse_deviation
        slope = weight_gradient * inverse_deviation * scale * (-1 / count)
        shift = bias_gradient * scale * (-1 / count)
        x_gradient = apply("fma", g, scale, apply("fma", centred, slope, shift))
        return [x_gradient, weight_gradient, bias_gradient]

    y = cast(apply("fma", centred, scale, widen(bias)), x.dtype)
    return with_derivative(y, [x, weight, bias], gradient)


def _shifted(x: Node, axis: int) -> Node:
    values = widen(detach(x))
    return values - shapes.reduce("max", values, [axis]) if x.size else values


def log_softmax(x: Node, axis: int) -> Node:
    """Always float32."""
    shifted = _shifted(x, axis)
    y = shifted - apply("log", shapes.reduce("sum", apply("exp", shifted), [axis]))
    return with_derivative(
        y, [x], lambda g: [g - apply("exp", y) * shapes.reduce("sum", g, [axis])]
    )


def softmax(x: Node, axis: int) -> Node:
    """Always float32."""
    powers = apply("exp", _shifted(x, axis))
    y = powers / shapes.reduce("sum", powers, [axis])
    return with_derivative(y, [x], lambda g: [y * (g - shapes.reduce("sum", g * y, [axis]))])
