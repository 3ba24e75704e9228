"""Every case of the table, on every device."""

import functools
from unittest import mock

import numpy as np
import pytest

from tests.engine import harness, table
from tests.engine.table import CASES
from tilegrad._backends import registry
from tilegrad._compiler.passes import lowering, recompute
from tilegrad._compiler.rules import convolution
from tilegrad._graph import ops, reference
from tilegrad._graph.ops import apply
from tilegrad._kernels.winograd import InputTransform

# PoCL compiles slowly, so Oclgrind takes the cases that are small enough for it.
QUICK_ON_OPENCL = {"unary", "reduce_rows", "matmul_odd", "conv_stride_float32"}
TOO_LONG_FOR_OCLGRIND = "matmul", "dense", "conv", "block", "pooled", "reduce_split", "largest_with"


def _parameter(name):
    marks = [pytest.mark.slow] if CASES[name].large else []
    if marks:
        marks.append(pytest.mark.exhaustive_on("opencl"))
    elif name not in QUICK_ON_OPENCL:
        is_long = name.startswith(TOO_LONG_FOR_OCLGRIND)
        marks.append(pytest.mark.slow_on("opencl") if is_long else pytest.mark.oclgrind)
    return pytest.param(name, marks=marks)


@pytest.mark.spread(6)
@pytest.mark.parametrize("name", [_parameter(name) for name in CASES])
def test_values_and_gradients_match_the_reference(name, device):
    harness.check(CASES[name].graph(), device)


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    ("name", "count"),
    [("bfloat16_chain", 3), ("pooling", 6), ("conv_of_plain_layouts_with_bias", 1)],
)
def test_fusion_changes_no_bits(name, count, device):
    """Of the first `count` outputs: the others hold long sums, whose order follows the tiles."""
    graph = CASES[name].graph()
    graph.outputs = graph.outputs[:count]
    fused, unfused = harness.run(graph, device), harness.run_unfused(graph, device)
    assert [each.tobytes() for each in fused] == [each.tobytes() for each in unfused]


def test_all_devices_draw_the_same_uniform_numbers(device):
    graph = CASES["random_numbers"].graph()
    assert harness.run(graph, device)[0].tobytes() == harness.run(graph, "cpu")[0].tobytes()


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize(
    ("taps", "side", "padding"),
    [
        *[((3, 3), 2, (0, 3)), ((3, 3), 4, 1), ((5, 5), 2, 2), ((5, 5), 4, (1, 0))],
        *[((1, 3), 2, (0, 1)), ((4, 1), 2, 2), ((1, 4), 2, 0), ((5, 1), 2, (3, 0))],
    ],
)
def test_winograd_is_good_to_five_digits(taps, side, padding, device, monkeypatch):
    def choose(node, op, machine):
        return side if op.window.size == taps else None

    monkeypatch.setattr(convolution, "choose_tile", choose)
    monkeypatch.setattr(convolution, "is_better_fused", lambda *_: False)
    sizes = (3, 16, 11, 14), (12, 16, *taps)
    graph = harness.Graph(functools.partial(table.conv, *sizes, {"padding": padding}, table.F32))
    fast, direct = (harness.run(graph, device, winograd=each) for each in (True, False))
    for got, other, value in zip(
        fast, direct, reference.evaluate(graph.outputs, graph.given), strict=True
    ):
        np.testing.assert_allclose(got, value, rtol=0, atol=2e-5 * np.abs(value).max())
        assert not np.array_equal(got, other)


@pytest.mark.parametrize("channels", [16, 20], ids=["whole lines", "parts of lines"])
def test_tiles_that_pass_the_caches_by_have_the_same_bits(channels, monkeypatch):
    monkeypatch.setattr(convolution, "choose_tile", lambda node, op, _: op.window.taps == 9 and 4)
    monkeypatch.setattr(convolution, "is_better_fused", lambda *_: False)
    sizes = (3, channels, 11, 14), (32, channels, 3, 3)
    graph = harness.Graph(functools.partial(table.conv, *sizes, {"padding": 1}, table.F32))
    cached = harness.run(graph, "cpu", winograd=True)
    monkeypatch.setattr(
        lowering, "is_streamed", lambda node, machine: isinstance(node.op, InputTransform)
    )
    for got, value in zip(harness.run(graph, "cpu", winograd=True), cached, strict=True):
        np.testing.assert_array_equal(got, value)


@pytest.mark.slow_on("opencl")
@pytest.mark.spread(2)
@pytest.mark.parametrize("precision", [table.F32, table.BF16], ids=lambda each: each.name)
def test_activations_made_again_for_the_backward_pass_are_the_same(precision, device, monkeypatch):
    def two_layers(g):
        y = table.conv((4, 8, 9, 10), (64, 8, 3, 3), {}, precision, g)
        weight, bias = (ops.per_channel(g.between(0.5, 1.5, 64), 4) for _ in range(2))
        x = apply("relu", ops.norm(y, (0, 2, 3), weight, bias, 1e-5)[0])
        return ops.conv(x, g.weights(16, 64, 3, 3), table.slide(x, 3, 1, 1), 1, precision)

    monkeypatch.setattr(recompute, "WORTH_BYTES", 0)
    monkeypatch.setattr(recompute, "toposort", made := mock.Mock(wraps=recompute.toposort))
    harness.check(harness.Graph(two_layers, whole=True), device)
    assert made.called == registry.device(device).target.machine.gpu


def test_variance_does_not_depend_on_where_an_outlier_stands(device):
    values = np.random.default_rng(0).normal(0, 0.01, 100_000).astype(np.float32)
    values[0] = 100
    graph = harness.Graph(lambda g: ops.reduce("variance", g.fixed(values), [0]))
    expected = pytest.approx(values.var(dtype=float), rel=values.size**0.5 * 2**-22)
    assert harness.run(graph, device)[0].item() == expected
