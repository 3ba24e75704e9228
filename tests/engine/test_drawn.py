"""Geometry and small graphs that Hypothesis draws: the same ones on every run."""

import functools
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tilegrad as tg
from tests.engine import harness, table
from tests.engine.table import BF16, F32, slide
from tilegrad._graph import ops
from tilegrad._graph.node import cast, reshape, where, widen
from tilegrad._graph.ops import apply

SOME_OR_MANY = pytest.mark.parametrize(
    "examples",
    [
        pytest.param({"cpu": 8, "other": 3}, id="some"),
        pytest.param({"cpu": 100, "other": 12}, id="many", marks=pytest.mark.exhaustive),
    ],
)


def for_each_drawn(strategy, device, examples, check):
    repeatable = settings(
        max_examples=examples.get(device, examples["other"]),
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )

    @repeatable
    @given(strategy)
    def run(drawn):
        check(drawn)

    run()


def check_drawn(builders, device, examples, *, whole, run=harness.run):
    def check(build):
        harness.check(harness.Graph(build, whole=whole), device, sharp=False, run=run)

    for_each_drawn(builders, device, examples, check)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def windows(draw, *, pooling=False):
    """An image's size, a window's size, and the rest of its geometry."""
    size, stride, dilation = (
        draw(pairs(1, 5)),
        draw(pairs(1, 3)),
        draw(st.just((1, 1)) | pairs(1, 3)),
    )
    padding = tuple(draw(st.integers(0, each // 2 if pooling else 4)) for each in size)
    least = [
        max(1, d * (k - 1) + 1 - 2 * p) for k, d, p in zip(size, dilation, padding, strict=True)
    ]
    image = tuple(each + draw(st.integers(0, 9)) for each in least)
    return image, size, {"stride": stride, "padding": padding, "dilation": dilation}


CHANNELS = st.sampled_from([3, 1, 2, 4, 8, 16, 17, 24, 40, 64])


@st.composite
def convolutions(draw):
    image, size, geometry = draw(windows())
    batch, groups = draw(st.integers(1, 4)), draw(st.sampled_from([1, 1, 2, 3]))
    inputs, outputs, precision = draw(CHANNELS), draw(CHANNELS), draw(st.sampled_from([F32, BF16]))
    images, filters = (batch, groups * inputs, *image), (groups * outputs, inputs, *size)
    return functools.partial(table.conv, images, filters, geometry, precision)


def _pools(images, size, geometry, order, g):
    x = g.new(*images, order=order)
    window = slide(x, size, **geometry)
    return [ops.max_pool(x, window), ops.avg_pool(x, window, 1)]


@st.composite
def pools(draw):
    image, size, geometry = draw(windows(pooling=True))
    images = draw(st.integers(1, 3)), draw(CHANNELS), *image
    geometry["ceil_mode"], order = draw(st.booleans()), draw(st.sampled_from([(0, 2, 3, 1), None]))
    return functools.partial(_pools, images, size, geometry, order)


def _like(x, other, g):
    """`other` if it broadcasts to `x`, so that values have several consumers."""
    fits = all(theirs in (1, ours) for ours, theirs in zip(x.shape, other.shape, strict=True))
    return other if fits else g.new(*(size if axis % 2 else 1 for axis, size in enumerate(x.shape)))


def _normalised(x, other, axis, g):
    _, shape = ops.reduced_shape(x, axes := [each for each in range(4) if each != axis])
    return ops.norm(x, axes, g.new(*shape), g.new(*shape), 0.1)[0]


def _sliced(x, other, axis, g):
    starts, steps, shape = [0] * 4, [1] * 4, list(x.shape)
    starts[axis], steps[axis], shape[axis] = shape[axis] - 1, -2, (shape[axis] + 1) // 2
    return ops.strided(x, starts, steps, shape)


def _padded(x, other, axis, g):
    starts = [int(each == axis) for each in range(4)]
    return ops.pad(x, starts, [size + 3 * at for size, at in zip(x.shape, starts, strict=True)])


def _merged(x, other, axis, g):
    return reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]), *[1] * (3 - axis)))


def _convolved(x, other, axis, g):
    size = 1 + axis // 2 * 2
    window = slide(x, size, 1 + axis % 2, size // 2)
    return ops.conv(x, g.weights(8, x.shape[1], size, size), window, 1, F32)


def _reduced(kind, x, other, axis, g):
    return ops.reduce(kind, x, [axis] if kind == "max" else {axis, 2, 3})


# Each takes a value, an earlier one, an axis and the graph. All values have four axes.
STEPS = {
    "add": lambda x, other, axis, g: x + _like(x, other, g),
    "mul": lambda x, other, axis, g: x * _like(x, other, g),
    "where": lambda x, other, axis, g: where(_like(x, other, g) > 0.25, x, -0.5),
    "relu": lambda x, other, axis, g: apply("relu", x),
    "tanh": lambda x, other, axis, g: apply("tanh", x),
    "round": lambda x, other, axis, g: widen(cast(x, BF16.operands)),
    "permute": lambda x, other, axis, g: ops.permute(x, [(a + axis + 1) % 4 for a in range(4)]),
    "concat": lambda x, other, axis, g: ops.concat(
        [x, other if other.shape == x.shape else -x], axis
    ),
    "take": lambda x, other, axis, g: ops.take(x, g.integers(0, x.shape[0], axis + 1)),
    "softmax": lambda x, other, axis, g: ops.softmax(x, axis),
    "matmul": lambda x, other, axis, g: ops.matmul(x, g.new(x.shape[3], 1 + 5 * axis), F32),
    "gram": lambda x, other, axis, g: (
        ops.matmul(x, ops.transposed(x), F32) if x.shape[2] < 50 else x
    ),
    "pool": lambda x, other, axis, g: ops.max_pool(x, slide(x, 2 + axis % 2, 2, 1)),
    "centre": lambda x, other, axis, g: x - ops.reduce("mean", x, [axis]),
    **{kind: functools.partial(_reduced, kind) for kind in ("sum", "max", "variance")},
    **{f.__name__[1:]: f for f in (_normalised, _sliced, _padded, _merged, _convolved)},
}


def _chain(shape, order, steps, g):
    values, results = [g.new(*shape, order=order)], []
    for name, earlier, axis, kept in steps:
        values.append(STEPS[name](values[-1], values[earlier % len(values)], axis, g))
        results += values[-1:] * (kept == 0)
    return [values[-1], *results[:2]]


SIZES = st.sampled_from([3, 1, 2, 4, 5, 8])
GRAPHS = st.builds(
    functools.partial,
    st.just(_chain),
    st.tuples(SIZES, st.sampled_from([4, 1, 3, 16, 40]), SIZES, st.sampled_from([5, 1, 8, 36])),
    st.permutations(range(4)).map(tuple),
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 7), *[st.integers(0, 3)] * 2),
        min_size=3,
        max_size=7,
    ),
)


@SOME_OR_MANY
@pytest.mark.exhaustive_on("opencl")
def test_convolutions_of_any_geometry_are_exact(device, examples):
    check_drawn(convolutions(), device, examples, whole=True)


@SOME_OR_MANY
@pytest.mark.oclgrind
def test_pooling_of_any_geometry_is_exact(device, examples):
    check_drawn(pools(), device, examples, whole=True)


@SOME_OR_MANY
@pytest.mark.oclgrind
@pytest.mark.parametrize("run", [harness.run, harness.run_unfused], ids=["fused", "unfused"])
def test_small_graphs_match_the_reference(device, examples, run):
    check_drawn(GRAPHS, device, examples, whole=False, run=run)


def _small(x):
    return x * (abs(x) < 40)


# Each means the same to NumPy and to tilegrad, and keeps a square matrix's shape.
UPDATES = {
    "copy": lambda a, b: a,
    "add": lambda a, b: a + b,
    "turn": lambda a, b: a.T - b,
    "product": lambda a, b: _small(a @ b),
    "row sums": lambda a, b: _small(b - a.sum(1)[:, None]),
    "column sums": lambda a, b: _small(b + a.sum(0)),
    "corner": lambda a, b: b + a[0, 0],
    "first row": lambda a, b: b * 0 + a[0],
}


@SOME_OR_MANY
@pytest.mark.oclgrind
def test_cells_are_overwritten_only_after_their_last_reader(device, examples):
    def check(drawn):
        size, program = drawn
        arrays = list(np.random.default_rng(0).integers(-2, 3, (3, size, size)).astype(np.float32))
        cells = [tg.nn.Parameter(tg.tensor(each, device=device), False) for each in arrays]

        def run(state, store):
            for name, target, a, b in program:
                store(state[target], UPDATES[name](state[a], state[b]))
            return state[0] + 0

        step = tg.compile(run)
        for _ in range(2):
            got, expected = step(cells, tg.Tensor.copy_), run(arrays, np.copyto)
            np.testing.assert_array_equal([x.numpy() for x in (got, *cells)], [expected, *arrays])

    update = st.tuples(st.sampled_from(list(UPDATES)), *[st.integers(0, 2)] * 3)
    programs = st.tuples(st.sampled_from([70, 4]), st.lists(update, min_size=2, max_size=6))
    for_each_drawn(programs, device, examples, check)
