"""float16 and tf32, on the instructions of each generation of tensor cores."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from tests.engine import harness, table, test_attention, test_wide_scans
from tests.engine.test_attention import assert_close
from tilegrad._backends import registry
from tilegrad._graph import ops, reference
from tilegrad._graph.precision import FLOAT16, TF32

GENERATIONS = {"own": None, "ampere": 80, "turing": 75}
HALVES = [(FLOAT16, generation) for generation in GENERATIONS]
BOTH = [*HALVES, (TF32, "own"), (TF32, "ampere")]
PRODUCTS = {
    **{x: functools.partial(table.matmul, *table.PRODUCTS[x]) for x in ("odd", "batched")},
    "tall": functools.partial(table.matmul, (1100, 136), (136, 200), ""),
    **{x: functools.partial(table.conv, *table.CONVOLUTIONS[x]) for x in ("odd", "groups")},
    **{
        x: functools.partial(table.conv, *table.WIDE_CONVOLUTIONS[x])
        for x in ("128_stride", "256", "stem")
    },
}

on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture
def held(device, precision, generation, monkeypatch):
    """The device, held to the generation's instructions."""
    opened, older = registry.device(device), GENERATIONS[generation]
    machine, capability = opened.target.machine, opened.target.capability
    target = type(opened.target)(capability, machine.units, machine.local_bytes, older=older)
    if target.turing:
        target.machine = replace(machine, local_bytes=64 << 10)
    if precision not in target.tensor_cores:
        pytest.skip(f"the card has no tensor cores for {precision}")
    monkeypatch.setattr(opened, "target", target)
    return opened


@pytest.mark.parametrize(("precision", "generation"), BOTH, ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
@on_cuda
def test_products_of_small_integers_are_exact(name, precision, held):
    harness.check(harness.Graph(functools.partial(PRODUCTS[name], precision), whole=True), held)


@pytest.mark.parametrize(("precision", "generation"), BOTH[3:], ids=str)
@on_cuda
def test_tf32_rounds_to_the_nearest_and_keeps_float32s_range(precision, held):
    def build(g):
        large, small = g.between(1e20, 2e20, 1100, 256), g.between(1e-20, 2e-20, 256, 136)
        return ops.matmul(large, small, precision)

    graph = harness.Graph(build)
    (exact, *_), (got, *_) = (
        reference.evaluate(graph.outputs, graph.given),
        harness.run(graph, held),
    )
    errors = got / exact - 1
    assert 2**-20 < np.abs(errors).max() < 2**-11
    assert abs(errors.mean()) < 2**-15  # Cutting the digits off would give 2^-11.


def test_tf32_is_float32_where_there_are_no_tensor_cores():
    graph = harness.Graph(functools.partial(table.conv, *table.CONVOLUTIONS["stride"], TF32))
    harness.check(graph, "cpu")


@pytest.mark.parametrize(("precision", "generation"), BOTH, ids=str)
@pytest.mark.parametrize("name", ["whole_tiles", "pictures", "size_96_and_40"])
@on_cuda
def test_attention_is_within_two_roundings(name, precision, held):
    build = functools.partial(test_attention.LARGE[name].build, precision)
    assert_close(harness.Graph(build), held, 2**-9)


@pytest.mark.parametrize(("precision", "generation"), HALVES[::2], ids=str)
@on_cuda
def test_a_recurrence_is_within_a_few_roundings(precision, held):
    build = functools.partial(test_wide_scans.both_ways, *test_wide_scans.CASES["gru"], precision)
    assert_close(harness.Graph(build), held, 2**-8)
