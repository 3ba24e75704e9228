"""The cases that run on every device. Each makes one program, of values and gradients."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.engine.harness import Graph
from tilegrad._graph import gradients, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, detach, expand, reshape, where
from tilegrad._graph.ops import apply
from tilegrad._graph.precision import BFLOAT16, FLOAT32

F32, BF16 = FLOAT32, BFLOAT16
NAN, INF = math.nan, math.inf
SPECIAL = [NAN, INF, -INF, 0.0, -0.0, 1, -1, 2, -3, 0.5, -0.5, 1e-20, -1e-20, 100, -100]
UNARY = ["neg", "abs", "relu", "floor", "exp", "expm1", "tanh", "sigmoid", "erf", "sin", "cos"]
POSITIVE = ["log", "log1p", "sqrt"]
BINARY = ["add", "sub", "mul", "div", "maximum", "minimum", "lt", "le", "eq", "ne"]


@dataclass(frozen=True)
class Case:
    """`whole` draws small integers. `smooth` says that finite differences apply."""

    build: Callable
    whole: bool = False
    smooth: bool = True
    large: bool = False

    def graph(self):
        return Graph(self.build, whole=self.whole)


CASES = {}


def case(**options):
    def add(build):
        CASES[build.__name__] = Case(build, **options)
        return build

    return add


def slide(x, size, stride=1, padding=0, dilation=1, ceil_mode=False):
    size, stride, padding, dilation = (
        each if isinstance(each, tuple) else (each, each)
        for each in (size, stride, padding, dilation)
    )
    return ops.slide(x.shape[2:], size, stride, padding, padding, dilation, ceil_mode=ceil_mode)


# Elementwise functions


@case()
def unary(g):
    x, positive = g.between(-6, 6, 7, 144), g.variable(np.exp(g.random.uniform(-5, 9, (7, 144))))
    return [apply(name, x) for name in UNARY] + [apply(name, positive) for name in POSITIVE]


@case()
def binary(g):
    a, b, c, base = g.new(5, 1, 7), g.new(3, 7), g.new(), g.between(0.1, 4, 5, 3, 7)
    results = [apply(name, a, b) for name in [*BINARY, "floordiv"]]
    return [*results, apply("pow", base, b), apply("fma", a, b, c), where(a > b, a, b)]


@case(smooth=False)
def unary_of_special_values(g):
    x = g.fixed([*SPECIAL, 88.5, -87, 1e-4, 12345.678, 1e-38 * 2])
    huge = g.fixed([3e38, -3e38, 1e10])
    return [apply(name, each) for name in UNARY + POSITIVE for each in (x, huge)]


@case(smooth=False)
def binary_of_special_values(g):
    a, b = g.fixed(np.reshape(SPECIAL, (-1, 1))), g.fixed(SPECIAL)
    return [apply(name, a, b) for name in [*BINARY, "pow"]]


@case(smooth=False)
def floor_division(g):
    values = [NAN, INF, -INF, 0, 1, -1, 7, -7, 0.1, -0.5]
    return apply("floordiv", g.fixed(np.reshape(values, (-1, 1))), g.fixed(values))


@case(whole=True, smooth=False)
def ties_and_corners(g):
    a, b = g.new(40), g.new(40)
    return [apply("maximum", a, b), apply("minimum", a, b), apply("abs", a), apply("relu", a)]


@case()
def integers(g):
    names = ["add", "sub", "mul", "floordiv", "maximum", "minimum", "and", "or", "xor", "lt", "eq"]
    results = []
    for dtype, low, high in (
        (DType.int64, -(2**40), 2**40),
        (DType.int32, -99, 99),
        (DType.uint8, 0, 256),
    ):
        a, b = (
            g.integers(low, high, 6, 8, dtype=dtype),
            g.fixed([0, 1, -1, 2, -3, 7, 90, -128], dtype),
        )
        results += [apply(name, a, b) for name in names] + [-a, apply("abs", a)]
    return results


@case()
def truth_values(g):
    a, b = g.integers(0, 2, 4, 16, dtype=DType.bool), g.integers(0, 2, 16, dtype=DType.bool)
    names = ["and", "or", "xor", "add", "mul", "maximum", "minimum", "lt", "ne"]
    return [*(apply(name, a, b) for name in names), where(a, b, False), ops.total(a)]


@case(smooth=False)
def casts(g):
    values = g.random.uniform(0, 255, 24) * (np.arange(24) % 5 > 0)
    halfway = g.fixed([1 + 2**-8, 1 + 3 * 2**-8, NAN, INF, -0.0, 3.4e38, -2.7, 2**-120])
    results = [cast(g.fixed(values, a), b) for a, b in itertools.permutations(DType, 2)]
    return [*results, cast(halfway, DType.bfloat16), cast(g.fixed(-values), DType.int64)]


@case(smooth=False)
def bfloat16_chain(g):
    a, b = g.new(9, 16, dtype=DType.bfloat16), g.new(16, dtype=DType.bfloat16)
    return [apply("tanh", a * b + 0.3) - a / 3, where(a > 0, a, 0.1) * b]


# Moving data


@case(whole=True)
def views(g):
    x = g.new(4, 6, 5)
    turned = ops.permute(x, (2, 0, 1))
    return [
        turned,
        reshape(turned, (3, 40)),
        ops.strided(x, (3, 1, 4), (-1, 2, -2), (4, 3, 2)),
        expand(ops.narrow(x, 1, 2, 1), (2, 4, 3, 5)),
        reshape(g.images(2, 8, 3, 3), (2, 72)) + ops.iota((2, 72), 1),
    ]


@case(whole=True)
def pad_and_concat(g):
    x, y = g.images(2, 4, 3, 5), g.images(2, 12, 3, 5)
    return [
        ops.pad(x, (0, 1, 2, 0), (2, 7, 6, 5), fill=-7),
        ops.pad(x, (0, 0, 1, 9), (2, 4, 7, 11), steps=(1, 1, 2, -2)),
        ops.concat([x, y, x], 1),
        ops.concat([x, constant(3, (2, 4, 3, 1)), g.new(2, 4, 3, 0)], 3),
    ]


@case(whole=True)
def take(g):
    return [
        ops.take(g.new(11, 8), g.integers(0, 11, 5, 9)),
        ops.take(g.new(300, 3), g.integers(0, 256, 700, dtype=DType.uint8)),
        ops.take(g.new(4), g.fixed([0, 3, 3, -1, 4, 2**40, -(2**40)], DType.int64)),
    ]


@case(whole=True)
def patches_and_fold(g):
    x = g.images(2, 4, 7, 9)
    window = slide(x, (2, 3), (2, 1), (1, 2), (1, 2))
    return [
        ops.patches(x, window, 5),
        ops.fold(g.new(2, 3, *window.positions, 6), window, (7, 9)),
    ]


@case()
def random_numbers(g):
    state = g.fixed([-123456789, 2**31 - 2], DType.int32)
    uniform = Node(ops.Random(3, "uniform"), (state,), (2, 8, 5, 3), DType.float32)
    normal = Node(ops.Random(0, "normal"), (state,), (1001,), DType.float32)
    return [uniform, normal, where(uniform < 0.3, 0, g.images(2, 8, 5, 3))]


@case()
def random_numbers_for_scores(g):
    state, shapes = g.fixed([-123456789, 2**31 - 2], DType.int32), [(37, 9), (3, 20, 64)]
    return [Node(ops.Random(3, "scores"), (state,), each, DType.float32) for each in shapes]


# Reductions


def _reductions(shape, axes, order, g):
    x = g.variable(g.random.normal(0.5, size=shape), order=order)
    results = [ops.reduce(kind, x, axes) for kind in ("sum", "max", "mean", "variance")]
    return [*results, ops.reduce("argmax", x, axes)] if len(axes) == 1 else results


for name, arguments in {
    "short": ((7, 5, 3), (1,), None),
    "rows": ((13, 517), (1,), None),
    "columns": ((517, 13), (0,), None),
    "split_row": ((2, 100_003), (1,), None),
    "split_columns": ((20_011, 8), (0,), None),
    "channels_last": ((5, 24, 9, 7), (0, 2, 3), (0, 2, 3, 1)),
    "channels_first": ((5, 3, 9, 8), (0, 2, 3), None),
    "everything": ((33, 65), (0, 1), None),
}.items():
    CASES[f"reduce_{name}"] = Case(functools.partial(_reductions, *arguments))


@case(smooth=False)
def largest_with_ties_and_nan(g):
    results = []
    for length, axis in (6, 1), (1000, 1), (1000, 0), (70_001, 1):
        rows = g.random.integers(-2, 3, (4, length)).astype(float)
        rows[1], rows[2, [length // 2, -1]], rows[3, -2:] = -INF, NAN, INF
        x = g.fixed(rows if axis else rows.T)
        results += [ops.reduce(kind, x, [axis]) for kind in ("max", "argmax", "sum", "mean")]
    return results


@case(whole=True, smooth=False)
def largest_shares_its_gradient(g):
    return ops.reduce("max", g.new(5, 90), [1])


@case()
def variance_about_a_large_mean(g):
    inputs = [g.fixed(1e4 + g.random.normal(size=(rows, 8))) for rows in (20, 30_000)]
    return [moment for x in inputs for moment in ops.moments(x, [0])]


@case()
def reduce_integers(g):
    x, small = g.integers(-(2**40), 2**40, 3, 700), g.integers(0, 256, 900, 5, dtype=DType.uint8)
    pairs = itertools.product(("sum", "max", "argmax"), ((x, 1), (small, 0)))
    return [ops.reduce(kind, values, [axis]) for kind, (values, axis) in pairs]


@case()
def softmax(g):
    x = g.variable(g.random.normal(size=(9, 130)) * 3 + 200)
    return [ops.log_softmax(x, 1), ops.softmax(x, 0)]


@case()
def pooling(g):
    x = g.images(2, 8, 9, 11)
    return [
        ops.max_pool(x, slide(x, 2, 2)),
        ops.max_pool(x, slide(x, (3, 2), (2, 1), 1, (1, 2), ceil_mode=True)),
        ops.max_pool(apply("relu", x), slide(x, 3, 2, 1)),
        ops.avg_pool(x, slide(x, 3, 2, 1), 9),
    ]


@case()
def cross_entropy(g):
    rows, pixels = g.new(9, 130), g.images(2, 5, 4, 6)
    return [
        ops.cross_entropy(rows, g.integers(0, 130, 9, 1), 1),
        ops.cross_entropy(pixels, g.integers(0, 5, 2, 1, 4, 6), 1),
    ]


@case()
def largest_with_place(g):
    return ops.largest_with_place(g.new(7, 45), [1])


@case()
def activations(g):
    x, settings = g.between(-7, 7, 5, 48), {"clamp": (-1, 2), "softplus": (2, 9)}
    settings |= {"elu": (0.7,), "leaky_relu": (0.1,)}
    return [ops.activation(name, x, *settings.get(name, ())) for name in ops.FORMULAS]


@case(whole=True)
def embedding(g):
    return ops.embedding(g.new(11, 8), g.integers(0, 11, 5, 9))


@case(whole=True, smooth=False)
def embedding_of_few_rows(g):
    """A GPU cuts so many terms into pieces. The padding is dealt out among the rows."""
    return ops.embedding(g.new(3, 12), g.integers(0, 3, 7, 43), padding=1)


@case()
def layer_norm(g):
    return ops.norm(g.new(3, 7, 40), [2], g.between(0.5, 2, 40), g.new(40), 1e-5)


def _rows(rows, length, g):
    """Row kernels: a norm that is written out, with column sums behind it, and a loss."""
    x, weight = g.new(rows, length) + g.new(length), g.between(0.5, 2, length)
    normed = x / apply("sqrt", ops.reduce("mean", x * x, [1]) + 1e-5) * weight
    logits = g.new(rows, length, dtype=DType.bfloat16) if length > 2000 else normed
    return [normed, ops.cross_entropy(logits, g.integers(0, length, rows, 1), 1)]


for name, sizes in {
    "tiny": (5, 3),
    "odd": (70, 37),
    "many": (2300, 200),
    "long": (3, 9000),
}.items():
    CASES[f"rows_{name}"] = Case(
        functools.partial(_rows, *sizes), smooth=name != "long", large=name == "many"
    )


@case(smooth=False)
def activations_of_bfloat16(g):
    x = g.new(5, 48, dtype=DType.bfloat16) * 3
    return [ops.activation(name, x) for name in ("gelu", "gelu_tanh", "silu")]


@case()
def group_norm(g):
    weight, bias = (ops.per_channel(g.between(0.5, 2, 12), 4) for _ in range(2))
    return ops.norm(g.images(2, 12, 5, 7), [2, 3], weight, bias, 1e-5, group=4)


@case()
def batch_norm_inference(g):
    vectors = (ops.per_channel(g.between(0.5, 2, 12), 4) for _ in range(4))
    return ops.batch_norm_inference(g.images(2, 12, 5, 7), *vectors, 1e-5)


@case()
def attention(g):
    q, k, v = g.new(2, 4, 9, 16), g.new(2, 2, 13, 16), g.new(2, 2, 13, 24)
    keep = g.fixed(2.0 * g.random.integers(0, 2, (2, 4, 9, 13)))
    return [
        ops.scaled_attention(q, k, v, F32, scale=0.25, causal=True),
        ops.scaled_attention(q, k, v, F32, scale=0.25, bias=g.new(4, 9, 13), keep=keep),
    ]


@case()
def attention_within_segments(g):
    bounds = (g.fixed(each, DType.int32) for each in ([0, 4, 4, 5], [4, 0, 1, 6]))
    bias = ops.within_segments(ops.Segments(*bounds), 2, 11)
    return ops.scaled_attention(
        *(g.new(1, 2, 11, 16) for _ in range(3)), F32, scale=0.25, bias=bias
    )


@case()
def second_derivative_of_pooling(g):
    x = g.images(2, 4, 7, 9)
    y = ops.max_pool(x, slide(x, 3, 2, 1))
    return gradients.backward(y, g.images(*y.shape), create_graph=True)[x]


# Segments of rows


def _segments(g):
    """Of 17 rows. One is empty, and there is filler between and after them."""
    return ops.Segments(g.fixed([0, 3, 5, 9], DType.int32), g.fixed([3, 0, 4, 1], DType.int32), 17)


@case(whole=True, smooth=False)
def reduce_segments(g):
    x, sequences = g.new(17, 21), _segments(g)
    gapped, _ = ops.spaced(x, sequences, 3, 2, (1, 1))
    return [ops.segment_sum(x, sequences), ops.segment_max(x, sequences), gapped]


@case(whole=True, smooth=False)
def scan(g):
    operands = g.new(17, 3), g.new(3, 3), g.new(3), g.new(4, 1, 3)
    return ops.recur(ops.RELU_CELL, *operands, _segments(g), reverse=True)


# Matrix products


def matmul(left, right, flips, precision, g):
    a, b = (
        ops.transposed(g.new(*shape[:-2], shape[-1], shape[-2])) if flip else g.new(*shape)
        for shape, flip in ((left, "a" in flips), (right, "b" in flips))
    )
    return ops.matmul(a, b, precision)


PRODUCTS = {
    "odd": ((37, 53), (53, 29), ""),
    "linear": ((200, 256), (256, 136), "b"),
    "both_transposed": ((70, 19), (19, 131), "ab"),
    "one_row": ((1, 300), (300, 70), "b"),
    "one_column": ((300, 70), (70,), ""),
    "outer": ((45, 1), (1, 33), ""),
    "no_depth": ((5, 0), (0, 7), ""),
    "batched": ((3, 1, 17, 9), (2, 9, 21), "b"),
    "deep": ((6, 20_001), (20_001, 10), ""),
}
for name, arguments in PRODUCTS.items():
    CASES[f"matmul_{name}"] = Case(functools.partial(matmul, *arguments, F32), whole=True)
for name in "odd", "linear", "batched":
    build = functools.partial(matmul, *PRODUCTS[name], BF16)
    CASES[f"matmul_{name}_bfloat16"] = Case(build, whole=True, smooth=False)


@case()
def dense_layer_keeps_float32_digits(g):
    y = ops.matmul(g.new(33, 40), ops.transposed(g.new(24, 40)), F32)
    return apply("relu", ops.add_bias(y, g.new(24)))


@case(smooth=False)
def dense_layer_rounds_to_bfloat16(g):
    y = ops.matmul(g.new(64, 64), ops.transposed(g.new(64, 64)), BF16)
    return apply("relu", ops.add_bias(y, g.new(64)))


# Convolutions


def conv(images, filters, geometry, precision, g):
    """The number of groups follows from the two shapes."""
    x, weight = g.images(*images), g.weights(*filters)
    window = slide(x, filters[2:], **geometry)
    return ops.conv(x, weight, window, images[1] // filters[1], precision)


CONVOLUTIONS = {
    "first_layer": ((3, 1, 13, 11), (6, 1, 5, 5), {"padding": 2}),
    "odd": ((2, 5, 9, 7), (7, 5, 3, 3), {}),
    "stride": ((2, 8, 11, 10), (16, 8, 3, 3), {"stride": 2, "padding": 1}),
    "not_square": ((2, 3, 10, 13), (5, 3, 2, 4), {"stride": (3, 2), "padding": (0, 3)}),
    "dilation": ((2, 4, 12, 9), (6, 4, 3, 2), {"stride": (2, 3), "padding": 2, "dilation": 2}),
    "groups": ((2, 12, 6, 7), (9, 4, 3, 3), {"padding": 1}),
    "depthwise_7x7": ((2, 20, 9, 19), (20, 1, 7, 7), {"padding": 3}),
    "depthwise_dilated": ((2, 67, 1, 45), (67, 1, 1, 13), {"dilation": (1, 2), "stride": (1, 3)}),
    "depthwise_doubled": ((2, 6, 7, 11), (12, 1, 2, 3), {"stride": 3}),
    "groups_of_eight": ((5, 24, 13, 10), (24, 8, 3, 3), {"padding": 1, "stride": 2}),
    "depthwise": ((3, 8, 9, 9), (8, 1, 3, 3), {"stride": 2, "padding": 1}),
    "depth_multiplier": ((2, 3, 6, 6), (6, 1, 3, 3), {}),
    "pointwise_stride": ((2, 16, 7, 8), (24, 16, 1, 1), {"stride": 2}),
    "odd_stem": ((2, 2, 14, 17), (5, 2, 5, 6), {"stride": (3, 2), "padding": (1, 4)}),
    "patches": ((2, 8, 6, 9), (10, 8, 2, 3), {"stride": (2, 3)}),
    "one_position": ((5, 6, 3, 4), (10, 6, 3, 4), {}),
}
WIDE_CONVOLUTIONS = {
    "64": ((5, 64, 23, 21), (64, 64, 3, 3), {"padding": 1}),
    "128_stride": ((9, 64, 28, 28), (128, 64, 3, 3), {"stride": 2, "padding": 1}),
    "256": ((32, 128, 8, 8), (256, 128, 3, 3), {"padding": 1}),
    "256_pointwise": ((11, 256, 14, 14), (128, 256, 1, 1), {"stride": 2}),
    "stem": ((4, 3, 48, 48), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    "96_to_200": ((7, 96, 17, 19), (200, 96, 3, 3), {"padding": 1}),
    "72_groups": ((3, 144, 17, 15), (80, 72, 3, 3), {"padding": 2, "dilation": 2}),
}
for name, arguments in (CONVOLUTIONS | WIDE_CONVOLUTIONS).items():
    large = name in WIDE_CONVOLUTIONS
    for precision in F32, BF16:
        if (
            precision is F32
            or large
            or name in ("odd", "stride", "groups", "depthwise", "odd_stem")
        ):
            build = functools.partial(conv, *arguments, precision)
            smooth = precision is F32 and not large
            CASES[f"conv_{name}_{precision.name}"] = Case(build, True, smooth, large)


@case()
def conv_of_plain_layouts_with_bias(g):
    x = g.new(2, 3, 8, 9)
    y = ops.conv(x, g.new(10, 3, 3, 3), slide(x, 3, 1, 1), 1, F32)
    return apply("relu", ops.add_bias(y, ops.per_channel(g.new(10), 4)))


@case(whole=True)
def conv_transpose(g):
    window = ops.slide((10, 9), (3, 3), (2, 2), (1, 1), (1, 1), (1, 1))
    x = g.images(2, 6, *window.positions)
    return ops.conv_transpose(x, g.weights(6, 2, 3, 3), window, (10, 9), 2, F32)


@case(whole=True)
def norm_of_a_concatenation(g):
    x = ops.concat([g.images(3, channels, 5, 4) for channels in (12, 4, 8)], 1)
    weight, bias = (ops.per_channel(g.between(0.5, 1.5, 24), 4) for _ in range(2))
    normed, mean, variance = ops.norm(x, (0, 2, 3), weight, bias, 1e-5)
    return [normed, detach(mean), detach(variance)]


def residual_block(images, precision, g):
    """Convolution, batch norm, a residual sum, ReLU and pooling, with the running statistics."""
    channels = images[1]
    x = g.images(*images, dtype=precision.operands)
    y = ops.conv(x, g.weights(channels, channels, 3, 3), slide(x, 3, 1, 1), 1, precision)
    weight, bias = (ops.per_channel(g.between(0.5, 1.5, channels), 4) for _ in range(2))
    shortcut = g.variable(g.random.normal(size=images), precision.operands, (0, 2, 3, 1))
    normed, mean, variance = ops.norm(y, (0, 2, 3), weight, bias, 1e-5)
    z = apply("relu", normed + shortcut)
    return [ops.max_pool(z, slide(z, 2, 2)), detach(mean), detach(variance)]


def pooled_block(channels, pool, precision, g):
    """With pooling straight after batch norm, the backward sums run over the winners alone."""
    x = g.images(4, 8, 11, 10, dtype=precision.operands)
    y = ops.conv(x, g.weights(channels, 8, 3, 3), slide(x, 3, 1, 1), 1, precision)
    weight, bias = (ops.per_channel(g.between(-2, 2, channels), 4) for _ in range(2))
    noise = g.fixed(g.random.normal(size=y.shape), precision.operands, (0, 2, 3, 1))  # Breaks ties.
    y = y + noise
    z = apply("relu", ops.norm(y, (0, 2, 3), weight, bias, 1e-5)[0])
    return ops.max_pool(z, slide(z, *pool))


CASES["pooled_block"] = Case(functools.partial(pooled_block, 6, (3, 2, 1), F32), whole=True)
CASES["pooled_block_bfloat16"] = Case(
    functools.partial(pooled_block, 64, (2, 2), BF16), True, smooth=False
)
CASES["block"] = Case(functools.partial(residual_block, (3, 6, 7, 6), F32), whole=True)
for images, precision in ((6, 64, 18, 19), F32), ((6, 64, 18, 19), BF16), ((32, 128, 8, 8), BF16):
    build = functools.partial(residual_block, images, precision)
    CASES[f"block_{images[1]}_{precision.name}"] = Case(build, True, smooth=False, large=True)
