"""Recurrences that are too wide for one multiprocessor, beside the float64 reference."""

import functools

import numpy as np
import pytest

from tests.engine import harness
from tests.engine.test_attention import assert_close
from tilegrad._backends import registry
from tilegrad._backends.interface import Target
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.precision import BFLOAT16, FLOAT32, TF32
from tilegrad._kernels.scan import stepwise

CASES = {
    "odd_lstm": (ops.LSTM_CELL, 72, 5, 9),
    "gru": (ops.GRU_CELL, 160, 37, 6),
    "wide_tanh": (ops.TANH_CELL, 1024, 18, 4),
    "more_tiles_than_teams": (ops.LSTM_CELL, 256, 300, 2),
}


def both_ways(cell, hidden, count, longest, precision, g):
    """Two scans that may run side by side. Some sequences are empty, and there is filler."""
    lengths = g.random.integers(0, longest + 1, count)
    bounds = (g.fixed(each, DType.int32) for each in (np.cumsum(lengths) - lengths, lengths))
    rows = int(lengths.sum()) + 3
    return _both_ways(cell, hidden, rows, ops.Segments(*bounds, rows + count), precision, g)


def equally_long(cell, hidden, count, length, precision, g):
    return _both_ways(cell, hidden, count * length, ops.Segments.equal(count, length), precision, g)


def _both_ways(cell, hidden, rows, segments, precision, g):
    width, count = cell.gates * hidden, segments.count
    x, weight, bias = g.new(rows, width), g.new(width, hidden) * hidden**-0.5, g.new(width)
    operands = cell, x, weight, bias, g.new(count, cell.states, hidden), segments
    results = (ops.recur(*operands, reverse=way, precision=precision) for way in (False, True))
    return [node for pair in results for node in pair]


@pytest.mark.parametrize(("precision", "tolerance"), [(FLOAT32, 1e-5), (BFLOAT16, 2**-5)])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_team_gives_the_references_values_and_gradients(name, precision, tolerance, device):
    graph = harness.Graph(functools.partial(both_ways, *CASES[name], precision))
    assert_close(graph, device, tolerance)


PADDED = {
    "odd_lstm": (ops.LSTM_CELL, 187, 5, 4),
    "gru": (ops.GRU_CELL, 224, 37, 3),
    "one_step": (ops.TANH_CELL, 370, 3, 1),
    "many_sequences": (ops.LSTM_CELL, 256, 1100, 2),
}


def check_stepwise(name, precision, tolerance, device, monkeypatch):
    """Both directions run, forwards and backwards, as launches that are counted."""
    counts, kernels = [], stepwise.StepwisePlan.kernels

    def counted(plan, scanner):
        counts.append(len(made := kernels(plan, scanner)))
        return made

    monkeypatch.setattr(stepwise.StepwisePlan, "kernels", counted)
    monkeypatch.setattr(
        device.target, "scan_plan", functools.partial(Target.scan_plan, device.target)
    )
    graph = harness.Graph(functools.partial(equally_long, *PADDED[name], precision))
    assert_close(graph, device, tolerance)
    assert len(counts) >= 4
    assert set(counts) == {1 + PADDED[name][3]}


@pytest.mark.slow
@pytest.mark.spread(3)
@pytest.mark.parametrize("name", [*PADDED][:3])
@pytest.mark.parametrize("device", ["opencl"], indirect=True)
def test_a_launch_for_each_step_gives_the_references_values(name, device, monkeypatch):
    check_stepwise(name, FLOAT32, 1e-5, registry.device(device), monkeypatch)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [(FLOAT32, 1e-5), (TF32, 2**-8), (BFLOAT16, 2**-5)], ids=str
)
@pytest.mark.parametrize("name", PADDED)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_steps_run_on_every_kind_of_main_loop(name, precision, tolerance, device, monkeypatch):
    check_stepwise(name, precision, tolerance, registry.device(device), monkeypatch)
