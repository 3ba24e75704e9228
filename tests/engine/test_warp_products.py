"""The kernels on `mma.sync` for each generation of card: simulated, and on any GPU at hand."""

import functools
from unittest import mock

import pytest

from tests.engine import harness, table, test_attention, test_wide_scans
from tilegrad._diagnostics.choices import main_loop
from tilegrad._graph import ops
from tilegrad._graph.node import detach
from tilegrad._graph.precision import BFLOAT16, FLOAT16, TF32

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
from tests.engine.simulator import Simulator

CARDS = {"ampere": (80, 3, 166912), "turing": (75, 3, 65536)}
THIN = {
    "whole_tiles": ((5, 16, 16, 32), (32, 16, 3, 3), {"padding": 1}),
    "odd_runs": ((3, 24, 21, 13), (12, 24, 3, 3), {"padding": 1}),
    "picture": ((4, 3, 30, 27), (24, 3, 3, 3), {"padding": 1, "stride": 2}),
    "gathered": ((3, 5, 19, 14), (7, 5, 2, 3), {"stride": (3, 1)}),
    "pointwise": ((37, 36, 5, 6), (60, 36, 1, 1), {}),
    "groups": ((3, 60, 11, 13), (36, 20, 3, 3), {"padding": 1}),
    "long_window": ((2, 24, 13, 12), (8, 24, 7, 5), {"padding": 2}),
    "dilated": ((3, 40, 1, 300), (8, 40, 1, 3), {"dilation": (1, 9), "padding": (0, 9)}),
}


def with_moments(name, precision, g):
    y = table.conv(*THIN[name], precision, g)
    return [y, *map(detach, ops.moments(y, (0, 2, 3)))]


def check_on(device, graph, loop, number):
    """Every product runs on `loop`, and each on another of its plans."""
    chosen = []

    def choose(product):
        plans = device.target.plans(product)
        plans = [plan for plan in plans if main_loop(plan) == loop] or plans
        chosen.append(plans[(number + len(chosen)) % len(plans)])
        return chosen[-1]

    with mock.patch.object(device.target, "plan_product", choose):
        harness.check(graph, device)
    assert sum(main_loop(plan) == loop for plan in chosen) >= 2


@pytest.mark.slow
@pytest.mark.spread(5)
@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("name", THIN)
def test_simulated_thin_layers_are_exact(name, number):
    card, precision = ("turing", FLOAT16) if number == 2 else ("ampere", BFLOAT16)
    graph = harness.Graph(functools.partial(with_moments, name, precision), whole=True)
    check_on(Simulator(*CARDS[card]), graph, "halo", 2 * number)


@pytest.mark.parametrize("number", range(2))
@pytest.mark.parametrize("name", THIN)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_thin_layers_are_exact(name, number, device):
    graph = harness.Graph(functools.partial(with_moments, name, FLOAT16), whole=True)
    check_on(harness.registry.device(device), graph, "halo", 2 * number)


@pytest.mark.slow
@pytest.mark.spread(4)
@pytest.mark.parametrize("name", ["odd_runs", "gathered", "pointwise"])
@pytest.mark.parametrize(
    ("card", "precision"), [("ampere", BFLOAT16), ("ampere", TF32), ("turing", FLOAT16)], ids=str
)
def test_simulated_tiles_are_exact(card, precision, name):
    graph = harness.Graph(functools.partial(with_moments, name, precision), whole=True)
    check_on(Simulator(*CARDS[card]), graph, "mma", 7 * len(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "precision"), [("ampere", FLOAT16), ("ampere", TF32), ("turing", FLOAT16)], ids=str
)
def test_simulated_attention_is_within_two_roundings(card, precision):
    graph = harness.Graph(functools.partial(test_attention.SMALL["causal"].build, precision))
    test_attention.assert_close(graph, Simulator(*CARDS[card]), 2**-9)


@pytest.mark.slow
def test_a_simulated_recurrence_is_within_a_few_roundings(monkeypatch):
    test_wide_scans.check_stepwise("gru", BFLOAT16, 2**-5, Simulator(*CARDS["ampere"]), monkeypatch)
