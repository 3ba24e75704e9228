"""RNN, GRU and LSTM beside PyTorch's, on padded and on ragged batches."""

import copy

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import assert_matches, eagerly, normal, torch
from tests.engine.harness import dirty_memory
from tilegrad import nn
from tilegrad._backends import registry
from tilegrad._graph import ops, reference
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, constant
from tilegrad._graph.ops import Input, Segments

LAYERS = {
    "lstm": ("LSTM", 5, 19, {"batch_first": True}),
    "gru": ("GRU", 5, 32, {"bidirectional": True}),
    "relu": ("RNN", 5, 3, {"nonlinearity": "relu", "bias": False}),
    "deep_tanh": ("RNN", 5, 64, {"num_layers": 2}),
    "deep_lstm": ("LSTM", 5, 8, {"num_layers": 2, "bidirectional": True}),
}


def twins(name, device):
    kind, inputs, hidden, options = LAYERS[name]
    theirs = getattr(torch.nn, kind)(inputs, hidden, **options)
    ours = getattr(nn, kind)(inputs, hidden, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    return ours.to(device), theirs.double()


def initial_states(layer, *batch):
    shape = layer.num_layers * (1 + layer.bidirectional), *batch, layer.hidden_size
    return [normal(*shape, seed=n) for n in range(1 + isinstance(layer, nn.LSTM))]


def listed(states):
    return list(states) if isinstance(states, tuple) else [states]


def packed(states):
    return tuple(states) if len(states) > 1 else states[0]


def weighted_sum(outputs, make):
    return sum((x * make(normal(*x.shape, seed=9 + n))).sum() for n, x in enumerate(outputs))


def assert_same(ours, theirs, results, leaves):
    for number, pair in enumerate(results):
        assert_matches(*pair, f"result {number}")
    for number, (got, wanted) in enumerate(leaves):
        assert_matches(got.grad, wanted.grad, f"gradient {number}")
    for (name, got), wanted in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_matches(got.grad, wanted.grad, name)


LONG = pytest.mark.slow, pytest.mark.exhaustive_on("opencl")
MANY = 539  # Enough to fill a large GPU's tiles with several sequences each, but for the last.


def leaves_of(arrays, device):
    ours = [tg.tensor(x, device=device, requires_grad=True) for x in arrays]
    return ours, [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]


@pytest.mark.parametrize(
    ("name", "shape", "wrap"),
    [
        pytest.param("lstm", (7, 4, 5), tg.compile, marks=pytest.mark.oclgrind),
        pytest.param("gru", (3, 15, 5), tg.compile, marks=LONG),
        pytest.param("relu", (6, 5), eagerly, marks=pytest.mark.oclgrind),
        pytest.param("deep_tanh", (1, 2, 5), tg.compile, marks=LONG),
        pytest.param("lstm", (MANY, 3, 5), tg.compile, marks=LONG),
    ],
)
def test_padded_batches_match_pytorch(device, name, shape, wrap):
    ours, theirs = twins(name, device)
    batch = shape[not ours.batch_first :][:1] if len(shape) == 3 else ()
    mine, others = leaves_of([normal(*shape), *initial_states(ours, *batch)], device)

    def run(layer, leaves, make):
        outputs, states = layer(leaves[0], packed(leaves[1:]))
        results = [outputs, *listed(states)]
        weighted_sum(results, make).backward()
        return results

    expected = run(theirs, others, torch.tensor)
    with dirty_memory(registry.device(device)):
        found = wrap(lambda: run(ours, mine, lambda x: x))()
    assert_same(ours, theirs, zip(found, expected, strict=True), zip(mine, others, strict=True))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        pytest.param("gru", 7, marks=pytest.mark.oclgrind),
        pytest.param("deep_lstm", 7, marks=LONG),
        pytest.param("gru", MANY, marks=LONG),
    ],
)
def test_each_ragged_sequence_matches_pytorch_on_it_alone(device, name, count):
    ours, theirs = twins(name, device)
    lengths = np.resize([3, 9, 0, 1, 9, 4, 2], count)
    arrays = [normal(n, 5, seed=number) for number, n in enumerate(lengths)]
    mine, others = leaves_of(initial_states(ours, len(arrays)), device)
    outputs, finals = [], []
    for number, array in enumerate(arrays):
        states = [each[:, number] for each in others]
        mean = torch.zeros(theirs.hidden_size * 2)
        if len(array):
            steps, last = theirs(torch.tensor(array).double(), packed(states))
            mean, states = steps.mean(0), listed(last)
        outputs.append(mean.double())
        finals.append(states)
    expected = [torch.stack(outputs), *(torch.stack(x, 1) for x in zip(*finals, strict=True))]
    weighted_sum(expected, torch.tensor).backward()

    @tg.compile
    def run(batch):
        outputs, states = ours(batch, packed(mine))
        results = [nn.functional.mean_over_time(outputs), *listed(states)]
        weighted_sum(results, lambda x: x).backward()
        return results

    with dirty_memory(registry.device(device)):
        found = run(tg.ragged(arrays))
    assert_same(ours, theirs, zip(found, expected, strict=True), zip(mine, others, strict=True))


def test_the_reference_scan_is_pytorchs_lstm():
    _, theirs = twins("lstm", "cpu")
    x = torch.tensor(normal(2, 3, 5)).double()
    with torch.no_grad():
        shares = (x @ theirs.weight_ih_l0.T + theirs.bias_ih_l0).flatten(0, 1)
        arrays = [each.numpy() for each in (shares, theirs.weight_hh_l0, theirs.bias_hh_l0)]
        expected = theirs(x)[0].flatten(0, 1).numpy()
    given = {Node(Input(), (), each.shape, DType.float32): each for each in arrays}
    initial, runs = constant(0, (2, 2, 19)), Segments.equal(2, 3)
    outputs, _ = ops.recur(ops.LSTM_CELL, *given, initial, runs, reverse=False)
    np.testing.assert_allclose(reference.evaluate([outputs], given)[0], expected, atol=1e-12)


def test_a_longer_sequence_makes_no_more_code():
    layer = copy.deepcopy(nn.LSTM(4, 16))
    step = tg.compile(lambda x: layer(x)[0].sum().backward())
    short, long = (step.plan(tg.zeros(length, 2, 4)).launches for length in (2048, 32768))
    assert len(long) <= len(short) + 2
    assert sum(len(each.source) for each in long) < 1.5 * sum(len(each.source) for each in short)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.GRU(4, 3)(tg.ones(2, 2, 5)), r"takes \[length, batch, 4\]"),
        (lambda: nn.GRU(4, 3)(tg.ones(0, 2, 4)), "not empty"),
        (lambda: nn.GRU(4, 3)(tg.ragged([np.ones((2, 5))])), r"takes \[4\] features"),
        (lambda: nn.LSTM(4, 3)(tg.ones(2, 5, 4), tg.ones(1, 5, 3)), r"pair \(h, c\)"),
        (lambda: nn.RNN(4, 3)(tg.ones(2, 5, 4), tg.ones(1, 2, 3)), r"shape \[1, 5, 3\]"),
        (lambda: nn.RNN(4, 3, nonlinearity="gelu"), "'tanh' or 'relu'"),
        (lambda: nn.LSTM(4, 0), "positive"),
        (lambda: nn.LSTM(4, 3, proj_size=2), "proj_size"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
