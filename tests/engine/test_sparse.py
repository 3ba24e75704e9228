"""Gradients that are mostly zeros: those behind a maximum, and those of an embedding."""

import functools
import re
from unittest import mock

import numpy as np
import pytest

from tests.engine import harness, table
from tests.engine.table import BF16, F32, Case
from tilegrad._backends import registry
from tilegrad._backends.cpu import jit
from tilegrad._backends.cpu.device import CpuTarget
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.ops import apply

# Convolutions behind a maximum. Small integers make the sums exact, and many of the maxima tied.


def pooled(images, filters, geometry, pool, g, *, relu=True, precision=F32):
    y = table.conv(images, filters, geometry, precision, g)
    y = ops.add_bias(y, ops.per_channel(g.new(filters[0]), 4))
    y = apply("relu", y) if relu else y
    return ops.max_pool(y, table.slide(y, *pool))


def largest(images, filters, geometry, g, *, relu=False):
    y = table.conv(images, filters, geometry, F32, g)
    return ops.reduce("max", apply("relu", y) if relu else y, (2, 3))


def tied_everywhere(g, length=18):
    """The gradient has no zeros at all, so the lists of terms are as long as they can be."""
    x = g.variable(np.ones((2, 48, 1, length)), order=(0, 2, 3, 1))
    y = ops.conv(x, g.weights(8, 48, 1, 3), table.slide(x, (1, 3)), 1, F32)
    return ops.reduce("max", y, (2, 3))


def _case(build, *arguments, **options):
    return Case(functools.partial(build, *arguments, **options), whole=True)


IMAGES, FILTERS = (3, 16, 11, 10), (12, 16, 3, 3)
SEQUENCES, PHRASES = (3, 48, 1, 23), (7, 48, 1, 3)
SPARSE = {
    "relu_pool": _case(pooled, IMAGES, FILTERS, {"padding": 1}, (2, 2)),
    "pool": _case(pooled, IMAGES, FILTERS, {}, (2, 2), relu=False),
    "overlapping_pool": _case(pooled, IMAGES, FILTERS, {"padding": 1}, (3, 2, 1)),
    "pool_with_gaps": _case(pooled, IMAGES, FILTERS, {"padding": 1}, (2, 3, 0, 1, True)),
    "stride": _case(pooled, (2, 16, 14, 18), FILTERS, {"stride": 2, "padding": 1}, (2, 2)),
    "not_square": _case(
        pooled, (2, 18, 15, 13), (5, 18, 2, 4), {"stride": (3, 2), "padding": (0, 3)}, (2, 2)
    ),
    "padding_past_the_window": _case(pooled, (1, 16, 4, 5), FILTERS, {"padding": 4}, (2, 2)),
    "many_outputs": _case(pooled, (2, 8, 9, 9), (256, 8, 5, 5), {}, (2, 2)),
    "sequence_pool": _case(pooled, SEQUENCES, PHRASES, {"padding": (0, 1)}, ((1, 4), (1, 4))),
    "bfloat16": _case(pooled, IMAGES, FILTERS, {"padding": 1}, (2, 2), precision=BF16),
    "largest": _case(largest, IMAGES, FILTERS, {"padding": 1}),
    "largest_over_time": _case(largest, SEQUENCES, PHRASES, {}, relu=True),
    "long_rows": _case(largest, (2, 296, 1, 20), (1, 296, 1, 5), {"stride": (1, 2)}),
    "one_tall_image": _case(largest, (1, 47, 61, 1), (20, 47, 3, 1), {"stride": (2, 1)}),
    "rows_narrower_than_a_vector": _case(largest, (2, 7, 45, 2), (32, 7, 19, 1), {}),
    "tied_everywhere": _case(tied_everywhere),
}
DENSE = {
    "pool_at_every_pixel": _case(pooled, IMAGES, FILTERS, {}, (3, 1)),
    "dilation": _case(pooled, IMAGES, FILTERS, {"dilation": 2}, (2, 2)),
    "groups": _case(pooled, (3, 32, 11, 10), FILTERS, {}, (2, 2)),
    "short_rows": _case(pooled, (3, 5, 11, 10), (12, 5, 3, 3), {}, (2, 2)),
}


def sparse_launches(case, device="cpu"):
    """Checks the case, and returns the kinds of sparse kernel that computed it."""
    device = registry.device(device)
    with mock.patch.object(device, "record", wraps=device.record) as record:
        harness.check(case.graph(), device)
    steps = [step for call in record.call_args_list for step in call.args[0]]
    text = " ".join(x.kernel.name + x.source for x in steps)  # A bundle's source names its parts.
    return sorted(set(re.findall(r"(?:sparse|rare)_(input|weight)_grad", text)))


@pytest.mark.parametrize(
    "cores", [None, pytest.param(3, marks=pytest.mark.slow)], ids=["host", "avx2"]
)
@pytest.mark.parametrize("name", SPARSE)
def test_backward_passes_that_skip_zeros_match_the_reference(name, cores, monkeypatch):
    if cores:
        monkeypatch.setattr(registry.device("cpu"), "target", CpuTarget(jit.AVX2, cores))
    assert sparse_launches(SPARSE[name]) == ["input", "weight"]


RARE = {
    "over_time": _case(largest, (3, 48, 1, 70), PHRASES, {"padding": (0, 2)}, relu=True),
    "in_pieces": _case(largest, (5, 33, 23, 22), (9, 33, 2, 3), {"padding": 1}),
    "stride": _case(largest, (2, 34, 25, 19), (5, 34, 3, 2), {"stride": (2, 3), "padding": 1}),
    "long_rows": _case(largest, (2, 296, 1, 120), (1, 296, 1, 5), {"stride": (1, 2)}),
    "many_outputs": _case(largest, (1, 32, 1, 60), (270, 32, 1, 5), {}),
    "many_pixels": _case(largest, (2, 32, 97, 96), (2, 32, 2, 2), {}),
    "tied_everywhere": _case(tied_everywhere, length=66),
}


@pytest.mark.slow
@pytest.mark.spread(4)
@pytest.mark.parametrize("name", RARE)
def test_every_device_skips_zeros_if_terms_are_rare(name, device):
    assert sparse_launches(RARE[name], device) == ["input", "weight"]


@pytest.mark.parametrize("name", DENSE)
def test_other_convolutions_behind_a_maximum_stay_dense(name):
    assert sparse_launches(DENSE[name]) == []


# Embeddings: the table's shape, and its tokens as drawn by a generator.

LOOKUPS = {
    "more_rows_than_a_group": ((2500, 8), lambda r: r.integers(0, 2500, (30, 41))),
    "rows_that_fill_their_groups": ((1024, 4), lambda r: np.arange(2048)[::-1] % 1024),
    "one_token_repeated": ((600, 16), lambda r: np.full(5000, 299)),
    "one_token_among_others": (
        (600, 5),
        lambda r: np.where(r.random(6001) < 0.8, 599, r.integers(0, 600, 6001)),
    ),
    "odd_width": ((37, 67), lambda r: r.integers(0, 37, (3, 5, 7))),
    "width_of_one": ((300, 1), lambda r: r.integers(0, 300, 999)),
    "one_row": ((1, 12), lambda r: np.zeros(777)),
    "one_token": ((9, 3), lambda r: [4]),
}


@pytest.mark.spread(4)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.slow_on("opencl")] * (name != "one_token_among_others")
        )
        for name in LOOKUPS
    ],
)
def test_an_embedding_gradient_sums_every_use_of_each_row(name, device):
    shape, tokens = LOOKUPS[name]

    def look_up(g):
        return ops.take(g.new(*shape), g.fixed(tokens(g.random), DType.int64))

    harness.check(harness.Graph(look_up, whole=True), device)
