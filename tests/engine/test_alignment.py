"""Products of odd sizes that run padded, together with the work between them."""

import functools

import pytest
from hypothesis import strategies as st

from tests.engine import harness, table, test_drawn
from tests.engine.table import BF16, F32
from tilegrad._compiler.passes import alignment
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import cast, expand, reshape, where, widen
from tilegrad._graph.ops import apply


@pytest.fixture
def padded(monkeypatch):
    """The products that are padded. Small ones are too, on every device."""
    found, pad = [], alignment._Padder._product

    def is_worth_aligning(node, _):
        return isinstance(node.op, ops.MatMul) and min(alignment._sizes(node)) > 1

    monkeypatch.setattr(alignment, "_is_worth_aligning", is_worth_aligning)
    monkeypatch.setattr(alignment._Padder, "_product", lambda *x: found.append(x[1]) or pad(*x))
    return found


def linear(x, width, g, precision=F32):
    y = ops.matmul(x, ops.transposed(g.new(width, x.shape[-1])), precision)
    return ops.add_bias(y, g.new(width))


def language_model(g):
    """Its logits are shifted by a step before the loss."""
    logits = linear(apply("relu", linear(g.new(3, 7, 10), 13, g)), 43, g)
    shifted = reshape(ops.narrow(logits, 1, 0, 6), (18, 43))
    return ops.cross_entropy(shifted, g.integers(0, 43, 18, 1), 1)


def reductions(g):
    """All the real values are negative, so that zeros in the padding would win."""
    y = -apply("exp", linear(g.new(9, 5), 11, g) / 4)
    along = [ops.reduce(kind, y, [1]) for kind in ("max", "argmax", "sum", "variance")]
    return [*along, ops.reduce("variance", y, [0]), ops.reduce("sum", y, [0, 1])]


def nan_in_the_padding(g):
    y = ops.matmul(g.between(1, 2, 6, 5), g.between(1, 2, 5, 11), F32)
    return linear(y / y + apply("log", y), 3, g)


def attention_by_hand(g):
    q, k, v = (g.new(2, 13, 6) for _ in range(3))
    scores = ops.matmul(q, ops.transposed(k), F32)
    scores = where(g.integers(0, 4, 13, 13) > 0, scores, -30)
    return ops.matmul(ops.softmax(scores, 2), v, F32)


def broadcast_operands(g):
    rows, weights = expand(g.new(2, 7, 1), (2, 7, 5)), g.new(1, 5, 11)
    return ops.reduce("sum", ops.matmul(rows, weights, F32), [0, 1, 2])


def residual(g):
    x = g.new(12, 10)
    return ops.norm(x + linear(x, 10, g), [1], g.new(1, 10), g.new(1, 10), 0.1)[0]


def dropout(g):
    y = linear(g.new(9, 5), 11, g)
    drawn = y.over([g.fixed([3, 4], DType.int32)], ops.Random(0, "uniform"))
    return where(drawn < 0.5, y, 0)


def rounded(g):
    hidden = apply("relu", linear(g.new(40, 19), 27, g, BF16))
    return widen(cast(linear(hidden, 35, g, BF16), BF16.operands))


BUILDERS = (
    language_model,
    reductions,
    nan_in_the_padding,
    attention_by_hand,
    broadcast_operands,
    residual,
    dropout,
    rounded,
)


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("build", BUILDERS, ids=lambda each: each.__name__)
def test_padding_never_reaches_a_result(build, device, padded):
    harness.check(harness.Graph(build), device, sharp=False)
    assert padded


@test_drawn.SOME_OR_MANY
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_small_graphs_that_begin_with_a_padded_product_match_the_reference(
    device, examples, padded
):
    def after_a_product(graph, axis):
        chain, (shape, order, steps) = graph.func, graph.args
        return functools.partial(chain, shape, order, [("matmul", 0, axis, 1), *steps])

    graphs = st.builds(after_a_product, test_drawn.GRAPHS, st.integers(1, 2))
    test_drawn.check_drawn(graphs, device, examples, whole=False)
    assert padded


@pytest.mark.parametrize("flips", ["", "b", "ab"])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_large_product_of_odd_sizes_is_exact(flips, device):
    build = functools.partial(table.matmul, (1101, 650), (650, 1027), flips, BF16)
    harness.check(harness.Graph(build, whole=True), device)
