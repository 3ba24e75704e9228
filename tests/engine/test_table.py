"""Every case of the table, on every device."""

import pytest

from engine import harness
from engine.table import CASES

# PoCL compiles slowly, so most of OpenCL's share waits for the slow tests.
QUICK_ON_OPENCL = {"unary", "take", "reduce_rows", "matmul_odd", "conv_stride_float32", "block"}


def _parameter(name):
    marks = [pytest.mark.slow] if CASES[name].large else []
    marks += [] if name in QUICK_ON_OPENCL else [pytest.mark.slow_on("opencl")]
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [_parameter(name) for name in CASES])
def test_values_and_gradients_match_the_reference(name, device):
    harness.check(CASES[name].graph(), device)


@pytest.mark.slow_on("opencl")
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
