"""The fused attention kernels, on each kind of tile product, beside the float64 reference."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pytest

from tests.engine import harness
from tilegrad._backends import registry
from tilegrad._backends.cpu.tiles import CpuTilePlan
from tilegrad._compiler.rules import attention
from tilegrad._graph import ops, reference
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape, where
from tilegrad._graph.precision import BFLOAT16, FLOAT32


@dataclass(frozen=True)
class Case:
    queries: int
    keys: int
    size: int = 16
    value_size: int = 0
    batch: int = 1
    heads: int = 2
    key_heads: int = 2
    causal: bool = False
    bias: str = ""
    dropout: bool = False
    scale: float = 0

    def build(self, precision, g):
        shapes = (
            (self.heads, self.queries, self.size),
            (self.key_heads, self.keys, self.size),
            (self.key_heads, self.keys, self.value_size or self.size),
        )
        q, k, v = (g.new(self.batch, *shape, dtype=precision.operands) for shape in shapes)
        scores, keep = (self.batch, self.heads, self.queries, self.keys), None
        if self.dropout:
            draws = Node(
                ops.Random(0, "scores"), [g.fixed([5, 7], DType.int32)], scores, DType.float32
            )
            keep = where(draws >= 0.25, 1 / 0.75, 0.0)
        scale, bias = self.scale or self.size**-0.5, self._bias(g)
        out = ops.scaled_attention(
            q, k, v, precision, scale=scale, causal=self.causal, bias=bias, keep=keep
        )
        if self.bias == "segments":  # The last rows are filler, which means nothing.
            return ops.narrow(out, 2, 0, 3 + sum(self.keys // n for n in (2, 5, 9, 17)))
        return out

    def _bias(self, g):
        if self.bias == "learned":
            return g.new(self.heads, self.queries, self.keys)
        if self.bias == "padding":
            lengths = g.random.integers(1, self.keys, (self.batch, 1, 1, 1))
            return where(g.fixed(np.arange(self.keys) < lengths, DType.bool), 0.0, -math.inf)
        if self.bias == "segments":
            lengths = g.random.permutation([0, 1, 2, *[self.keys // n for n in (2, 5, 9, 17)]])
            starts = np.cumsum(lengths) - lengths
            segments = ops.Segments(*(g.fixed(x, DType.int32) for x in (starts, lengths)))
            return ops.within_segments(segments, self.heads, self.keys)
        if self.bias == "blind rows":
            mask = g.random.random((self.queries, self.keys)) < 0.3
            mask[::3], mask[1::3, : self.keys // 2] = False, False
            return where(g.fixed(mask, DType.bool), 0.0, -math.inf)
        return None


SMALL = {
    "plain": Case(70, 70),
    "causal": Case(75, 75, causal=True),
    "grouped_with_dropout": Case(37, 41, 24, 8, heads=4, causal=True, dropout=True),
    "blind_rows": Case(21, 67, 12, bias="blind rows", key_heads=1),
    "learned_bias": Case(19, 33, bias="learned", scale=-0.3),
    "ragged": Case(110, 110, bias="segments", key_heads=1),
    "one_query": Case(1, 50, 32, batch=2, bias="padding"),
}
LARGE = {
    "whole_tiles": Case(512, 512, 64, batch=2, causal=True),
    "pictures": Case(196, 196, 64, batch=3, heads=3, key_heads=3),
    "more_keys": Case(130, 777, 64, causal=True, heads=6),
    "more_queries": Case(700, 150, 32, causal=True, heads=8, key_heads=1),
    "size_80": Case(300, 300, 80, batch=2, bias="padding"),
    "size_96_and_40": Case(257, 129, 96, 40, dropout=True),
    "size_128": Case(600, 600, 128, causal=True),
    "size_256": Case(200, 330, 256, causal=True),
    "long_ragged": Case(900, 900, 64, bias="segments"),
    "causal_ragged": Case(700, 700, 32, bias="segments", causal=True, key_heads=1),
    "one_key": Case(40, 1, 16, causal=True),
}
CASES = [
    *(pytest.param(x, id=name, marks=pytest.mark.oclgrind) for name, x in SMALL.items()),
    *(
        pytest.param(x, id=name, marks=[pytest.mark.slow, pytest.mark.exhaustive_on("opencl")])
        for name, x in LARGE.items()
    ),
]


def assert_close(graph, device, tolerance):
    """`tolerance` bounds each output's largest error, as a share of its largest value or of 1."""
    expected = reference.evaluate(graph.outputs, graph.given)
    for number, (got, value) in enumerate(zip(harness.run(graph, device), expected, strict=True)):
        error = np.abs(got.astype(float) - value).max() / max(np.abs(value).max(), 1)
        assert error <= tolerance, f"output {number} is off by {error:.2g}"


@pytest.mark.spread(3)
@pytest.mark.parametrize("case", CASES)
def test_float32_is_good_to_five_digits(case, device):
    assert_close(harness.Graph(functools.partial(case.build, FLOAT32)), device, 1e-5)


@pytest.fixture(params=[True, False], ids=["whole heads", "two kernels"])
def either_backward_pass(request, monkeypatch):
    monkeypatch.setattr(CpuTilePlan, "suits_whole_heads", lambda *_: request.param)


@pytest.mark.slow
@pytest.mark.usefixtures("either_backward_pass")
@pytest.mark.parametrize("case", [*SMALL.values(), *LARGE.values()], ids=[*SMALL, *LARGE])
def test_a_cpu_is_right_however_its_cores_share_the_heads(case):
    assert_close(harness.Graph(functools.partial(case.build, FLOAT32)), "cpu", 1e-5)


@pytest.mark.usefixtures("either_backward_pass")
def test_very_negative_scores_keep_the_gradients_finite():
    """Beside them, a tile's empty rows would have infinite weights."""

    def build(g):
        q, k = (g.between(low, low + 0.1, 1, 2, 21, 16) for low in (3, -3))
        return ops.scaled_attention(q, k, g.new(1, 2, 21, 16), FLOAT32, scale=1)

    assert_close(harness.Graph(build), "cpu", 1e-3)


@pytest.mark.parametrize("loop", ["own", "mma"])
@pytest.mark.parametrize("case", [*SMALL.values(), *LARGE.values()], ids=[*SMALL, *LARGE])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_tensor_cores_are_within_two_roundings(case, loop, device, monkeypatch):
    if loop == "mma":
        monkeypatch.setattr(registry.device(device).target, "warpgroups", False)
    assert_close(harness.Graph(functools.partial(case.build, BFLOAT16)), device, 2**-6)


@pytest.mark.parametrize("splits", [1, 2, 3, 6])
@pytest.mark.slow
def test_shared_keys_get_the_same_gradients_in_any_number_of_parts(splits, device, monkeypatch):
    monkeypatch.setattr(attention, "_splits", lambda *_: splits)
    case = Case(45, 45, batch=2, heads=12, causal=True, dropout=True)
    assert_close(harness.Graph(functools.partial(case.build, FLOAT32)), device, 1e-5)


def _from_one_projection(way, precision, g):
    x = cast(g.new(2, 40, 3 * 32), precision.operands)
    if way == "split":
        parts = (reshape(ops.narrow(x, 2, 32 * n, 32), (2, 40, 2, 16)) for n in range(3))
        heads = [ops.permute(part, (0, 2, 1, 3)) for part in parts]
    else:
        stacked = ops.permute(reshape(x, (2, 40, 3, 2, 16)), (2, 0, 3, 1, 4))
        heads = [reshape(ops.narrow(stacked, 0, n, 1), (2, 2, 40, 16)) for n in range(3)]
    return ops.scaled_attention(*heads, precision, scale=0.25, causal=True)


@pytest.mark.slow_on("opencl")
@pytest.mark.parametrize(("way", "precision"), [("split", BFLOAT16), ("unbind", FLOAT32)])
def test_heads_are_read_from_one_projection(way, precision, device):
    graph = harness.Graph(functools.partial(_from_one_projection, way, precision))
    assert_close(graph, device, 2**-6 if precision.is_mixed else 1e-5)


@pytest.mark.oclgrind
def test_a_row_that_sees_no_key_gives_zeros(device):
    out, dq, dk, dv = _in_order(SMALL["blind_rows"], device)
    assert not out[:, :, ::3].any() and not dq[:, :, ::3].any()
    assert all(np.isfinite(each).all() and each.any() for each in (out, dq, dk, dv))


def _in_order(case, device):
    graph = harness.Graph(functools.partial(case.build, FLOAT32))
    (found,) = graph.gradients.values()
    graph.outputs = [*graph.results, *(found[x] for x in sorted(found, key=lambda x: x.serial))]
    return harness.run(graph, device)


def test_a_mask_of_large_numbers_keeps_the_gradient_right(device):
    """Beside -1e9 the scores vanish, so that all keys count alike: in both passes."""

    def build(g):
        q, k, v = (g.new(1, 1, 8, 16) for _ in range(3))
        return ops.scaled_attention(q, k, v, FLOAT32, scale=1, bias=g.fixed(np.full(8, -1e9)))

    graph = harness.Graph(build)
    graph.outputs = [graph.gradients[graph.results[0]][list(graph.given)[2]]]
    mean = graph.given[graph.upstream[graph.results[0]]].mean(2, keepdims=True)
    np.testing.assert_allclose(harness.run(graph, device)[0], np.repeat(mean, 8, 2), atol=1e-6)
