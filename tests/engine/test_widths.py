"""A CPU's rows of any length, in whole vectors and a remainder, for each size of register."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import tilegrad as tg
from tests.engine import harness, table
from tests.engine.table import BF16, F32, slide
from tilegrad import nn
from tilegrad._backends import registry
from tilegrad._compiler.rules import convolution
from tilegrad._graph import ops, reference
from tilegrad._graph.node import reshape
from tilegrad._graph.ops import apply


def rows(width, g):
    x = g.new(9, width)
    return [ops.softmax(x, 1), ops.norm(x, [1], g.new(1, width), g.new(1, width), 0.1)[0]]


def reductions(width, g):
    """Along the innermost axis and across it, alone and with a second axis."""
    x = g.new(3, 70, width) * g.new(1, 70, 1)
    kinds = ("sum", [0]), ("variance", [0, 1]), ("max", [1]), ("argmax", [2]), ("mean", [0, 2])
    return [ops.reduce(kind, x, axes) for kind, axes in kinds]


def concatenation(width, g):
    x = apply("tanh", ops.concat([g.images(2, n, 5, 9) for n in (width, 1, 22)], 1))
    return [x, ops.reduce("sum", x, [0, 2, 3])]


def pooling(width, g):
    x = g.images(2, width, 7, 6)
    return [ops.max_pool(x, slide(x, 3, 2, 1)), ops.pad(x, (0, 0, 1, 2), (2, width, 9, 9))]


def regrouped(width, g):
    x = ops.matmul(g.new(7, 5), g.new(5, 3 * width), F32)
    return reshape(x, (7, 3, width)) * g.new(1, 3, 1)


def dense(precision, width, g):
    y = ops.matmul(g.new(20, width), ops.transposed(g.new(2 * width, width)), precision)
    return [y, ops.reduce("sum", y, [0])]


def groups(size, width, g):
    channels = size * width
    return table.conv((2, channels, 5, 11), (channels, size, 3, 3), {"padding": 1}, F32, g)


def two_vectors_of_groups(width, g):
    """With one row of taps too, no loop lies between the whole vector and the remainder."""
    return table.conv((2, 26, 3, width), (13, 2, 1, 1), {}, F32, g)


BUILDERS = {
    **{build.__name__: build for build in (rows, reductions, concatenation, pooling, regrouped)},
    "two vectors of groups": two_vectors_of_groups,
    "dense": functools.partial(dense, F32),
    "dense in bfloat16": functools.partial(dense, BF16),
    "depthwise": functools.partial(groups, 1),
    "groups of 3": functools.partial(groups, 3),
}
SIZES = [
    (16, 75),
    pytest.param(16, 17, marks=pytest.mark.slow),
    pytest.param(8, 58, marks=pytest.mark.slow),
    pytest.param(4, 523, marks=pytest.mark.slow),
]


@pytest.fixture
def with_lanes(monkeypatch):
    def choose(lanes):
        target = registry.device("cpu").target
        machine = replace(target.machine, lanes=lanes, registers=16 if lanes == 8 else 32)
        if lanes != target.machine.lanes:
            machine = replace(machine, pair_speedup=0)
        monkeypatch.setattr(target, "machine", machine)

    return choose


@pytest.mark.parametrize(("lanes", "width"), SIZES)
@pytest.mark.parametrize("name", BUILDERS)
def test_any_width_matches_the_reference(name, lanes, width, with_lanes):
    with_lanes(lanes)
    harness.check(harness.Graph(functools.partial(BUILDERS[name], width)), "cpu", sharp=False)


def test_a_row_longer_than_a_task_keeps_its_end():
    def build(g):
        x = g.new(2, 40_003)
        return [x * g.new(2, 1), ops.reduce("argmax", x, [1]), ops.softmax(x, 1)]

    harness.check(harness.Graph(build), "cpu", sharp=False)


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [True, False])
def test_winograd_takes_blocks_that_end_in_a_remainder(is_fused, monkeypatch):
    monkeypatch.setattr(convolution, "choose_tile", lambda _, op, __: 4 if op.groups == 1 else None)
    monkeypatch.setattr(convolution, "is_better_fused", lambda *_: is_fused)
    graph = harness.Graph(functools.partial(table.conv, (2, 83, 9, 7), (139, 83, 3, 3), {}, F32))
    expected = reference.evaluate(graph.outputs, graph.given)
    for got, value in zip(harness.run(graph, "cpu", winograd=True), expected, strict=True):
        np.testing.assert_allclose(got, value, rtol=0, atol=2e-5 * np.abs(value).max())


def test_a_loss_over_an_odd_vocabulary_is_one_launch_of_wide_vectors(with_lanes):
    with_lanes(8)
    logits, labels = tg.zeros(64, 50257, requires_grad=True), tg.zeros(64, dtype=tg.int64)

    @tg.compile
    def gradient():
        return tg.autograd.grad(nn.functional.cross_entropy(logits, labels), logits)

    (launch,) = [each for each in gradient.plan().launches if each.bytes > logits.numel()]
    assert "load <32 x float>" in launch.source
