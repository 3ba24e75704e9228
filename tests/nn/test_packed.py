"""nn.utils.rnn beside PyTorch's."""

import copy

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import compare, eagerly, normal, table, torch, whole
from tilegrad import nn
from tilegrad.nn.utils import rnn

ARRAYS = {"x": normal(4, 6, 3), "tokens": whole(1, 9, 5, 3), "state": normal(2, 4, 5)}


def named(expression):
    return expression.replace("rnn.", "nn.utils.rnn.")


@pytest.mark.oclgrind
@pytest.mark.slow
@table("""
    *rnn.pack_padded_sequence(x, [2, 5, 1, 3], True, False)
    *rnn.pack_padded_sequence(tokens, T.tensor([4, 4, 1]))[:2]
    *rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, [2, 5, 1, 3], True, False), False, -1, 7)
    *rnn.pad_packed_sequence(rnn.PackedSequence(x[0], T.tensor([3, 2, 1]), T.tensor([2, 0, 1])))
    rnn.pack_sequence([x[0, :2], x[1]], False).data, rnn.pack_sequence([tokens[0], tokens[1]]).data
    rnn.pad_sequence([x[0, :2], x[1], x[2, :0]])
    rnn.pad_sequence([x[0, :2], x[1]], True, 3, 'left')
    rnn.pad_sequence([tokens[0, :1], tokens[1]], False, -1, 'left')
    *rnn.unpack_sequence(rnn.pack_sequence([x[0, :2], x[1]], False))
""")
@pytest.mark.parametrize("wrap", [eagerly, pytest.param(tg.compile, marks=pytest.mark.exhaustive)])
def test_packing_and_padding(expression, wrap, device):
    compare(named(expression), ARRAYS, device, wrap)


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("wrap", [eagerly, pytest.param(tg.compile, marks=pytest.mark.slow)])
def test_a_recurrent_layer_takes_a_packed_batch_whose_data_may_be_changed(wrap, device):
    theirs, ours = (each.nn.GRU(3, 5, bidirectional=True) for each in (torch, tg))
    ours.to(device).load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})

    def run(library, x, state):
        tools = library.nn.utils.rnn
        layer = ours if library is tg else theirs.double()
        outputs, last = layer(tools.pack_padded_sequence(x, [2, 5, 1, 5], True, False), state)
        plain, _ = tools.pad_packed_sequence(outputs)
        doubled = outputs._replace(data=outputs.data * 1)
        doubled.data.mul_(2)
        return plain, last, tools.pad_packed_sequence(doubled, True)[0]

    compare("*run(T, x, state)", ARRAYS, device, wrap, run=run)


def test_other_lengths_need_no_other_program(compilations):
    layer, x = nn.RNN(3, 4), tg.ones(6, 3, 3)
    counts = []
    for lengths in [6, 2, 1], [6, 5, 4], [6, 6, 6]:
        rnn.pad_packed_sequence(layer(rnn.pack_padded_sequence(x, lengths))[0])[0].numpy()
        counts.append(len(compilations))
    assert counts[0] == counts[2]


@pytest.mark.slow
def test_a_packed_batch_goes_into_and_out_of_a_compiled_function():
    layer = nn.RNN(1, 2).requires_grad_(False)
    step = tg.compile(lambda batch: layer(batch)[0])
    for lengths in [3, 1], [3, 1], [2, 2], [3, 2]:
        batch = rnn.pack_padded_sequence(tg.randn(3, 2, 1), lengths)
        expected = layer(copy.deepcopy(batch))[0].data.numpy()
        for _ in range(3):
            np.testing.assert_allclose(step(batch).data.numpy(), expected, atol=1e-6)


def test_data_that_is_first_read_without_gradients_keeps_its_history():
    packed = rnn.pack_padded_sequence(tg.ones(2, 1, requires_grad=True), [2])
    with tg.no_grad():
        assert packed.data.requires_grad


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: rnn.pack_padded_sequence(x, [1, 2]), "enforce_sorted=False"),
        (lambda x: rnn.pack_padded_sequence(x, [2, 0]), "from 1 up"),
        (lambda x: rnn.pack_padded_sequence(x, [4, 1]), "2 lengths of at most 3"),
        (lambda x: rnn.pad_packed_sequence(rnn.pack_sequence([x]), total_length=2), "longest"),
        (lambda x: rnn.PackedSequence(x, tg.tensor([1, 2])), "never grow"),
        (lambda x: rnn.PackedSequence(x, tg.tensor([2, 1]), tg.tensor([0, 2])), "an order"),
        (lambda x: rnn.pad_sequence([x, x.T]), "differ only in length"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(tg.ones(3, 2))
