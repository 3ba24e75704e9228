"""The CPU's Winograd kernels, whose tiles, slabs and blocks all have ragged edges here."""

from dataclasses import replace

import numpy as np
import pytest

import tilegrad as tg
from tests.engine import harness, table
from tilegrad import nn
from tilegrad._backends import registry
from tilegrad._compiler.rules import convolution
from tilegrad._graph import ops, reference
from tilegrad._graph.node import detach

slow = pytest.mark.slow
LAYERS = [
    pytest.param((3, 16, 11, 14), (12, 16, 3, 3), {"padding": 1}, 4, id="padded"),
    pytest.param((5, 80, 13, 15), (136, 80, 3, 3), {}, 4, id="several blocks"),
    pytest.param((2, 5, 9, 7), (7, 5, 3, 3), {"padding": (0, 3)}, 2, id="odd", marks=slow),
    pytest.param((2, 8, 12, 9), (24, 8, 5, 5), {"padding": 2}, 4, id="five taps", marks=slow),
    pytest.param((1, 16, 2, 3), (16, 16, 3, 3), {"padding": 1}, 4, id="one tile", marks=slow),
    pytest.param((2, 8, 17, 19), (8, 8, 3, 3), {"dilation": (2, 3)}, 4, id="dilated", marks=slow),
    pytest.param((3, 24, 1, 301), (40, 24, 1, 3), {"dilation": (1, 7)}, 2, id="dilated sequence"),
    pytest.param((2, 16, 33, 3), (16, 16, 4, 1), {"padding": 2}, 2, id="columns", marks=slow),
]


@pytest.fixture
def fuse_with(monkeypatch):
    def choose(side):
        monkeypatch.setattr(convolution, "choose_tile", lambda *_: side)
        monkeypatch.setattr(convolution, "is_better_fused", lambda *_: True)

    return choose


@pytest.mark.parametrize("cores", [1, pytest.param(16, marks=slow)])
@pytest.mark.parametrize(("images", "filters", "geometry", "side"), LAYERS)
def test_all_passes_and_their_column_totals_are_good_to_five_digits(
    images, filters, geometry, side, cores, fuse_with, monkeypatch
):
    def build(g):
        y = table.conv(images, filters, geometry, table.F32, g)
        return [y, *map(detach, ops.moments(y + 1, (0, 2, 3)))]

    fuse_with(side)
    target, graph = registry.device("cpu").target, harness.Graph(build)
    monkeypatch.setattr(target, "machine", replace(target.machine, units=cores))
    expected = reference.evaluate(graph.outputs, graph.given)
    for got, value in zip(harness.run(graph, "cpu", winograd=True), expected, strict=True):
        np.testing.assert_allclose(got, value, rtol=0, atol=2e-5 * np.abs(value).max())


def test_a_weight_gradient_gives_its_totals_to_the_epilogue(fuse_with):
    fuse_with(4)
    layer, x = nn.Conv2d(80, 144, 3, bias=False), tg.randn(2, 80, 7, 9)

    def norms(x):
        (gradient,) = tg.autograd.grad(layer(x).square().sum(), layer.weight)
        return gradient.square().sum((1, 2, 3))

    fast, direct = (tg.compile(norms, winograd=each)(x).numpy() for each in (True, False))
    np.testing.assert_allclose(fast, direct, rtol=1e-4)


def test_padded_images_are_made_again_for_the_weight_gradients(fuse_with):
    fuse_with(4)
    blocks = [(nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.SiLU()) for _ in range(6)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    x = tg.randn(4, 16, 128, 128)

    def gradients(x):
        return tg.autograd.grad(model(x).square().mean(), [conv.weight for conv, *_ in blocks])

    fast, direct = (tg.compile(gradients, winograd=each) for each in (True, False))
    assert fast.plan(x).peak_bytes < 0.8 * direct.plan(x).peak_bytes
    for got, expected in zip(fast(x), direct(x), strict=True):
        assert (got - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("dilation", [2, 5])
def test_a_later_nan_changes_no_earlier_output_of_a_dilated_layer(dilation, fuse_with):
    fuse_with(2)
    layer, x = nn.Conv1d(16, 16, 3, dilation=dilation), tg.randn(2, 16, 61)
    causal = tg.compile(lambda x: layer(nn.functional.pad(x, (2 * dilation, 0))))
    with tg.no_grad():
        assert any("winograd" in each.name for each in causal.plan(x).launches)
        expected = causal(x)
        for length in range(60, 45, -1):
            x[..., length:] = float("nan")
            assert tg.equal(causal(x)[..., :length], expected[..., :length])
