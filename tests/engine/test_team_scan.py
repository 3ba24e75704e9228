"""Recurrences that are wide enough for a team of multiprocessors, beside the float64 reference."""

import functools

import numpy as np
import pytest

from tests.engine import harness
from tests.engine.test_attention import assert_close
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.precision import BFLOAT16, FLOAT32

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
    rows, width = int(lengths.sum()) + 3, cell.gates * hidden
    segments = ops.Segments(*bounds, rows + count)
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
