"""Ragged batches, beside PyTorch working on one sequence at a time."""

import contextlib
import warnings

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.beside_pytorch import assert_matches, eagerly, normal, torch
from tests.engine.harness import dirty_memory
from tilegrad import nn, optim
from tilegrad._backends import registry
from tilegrad._compiler.rules import convolution

LENGTHS = [5, 1, 0, 11, 2, 7, 3]


@pytest.fixture(autouse=True)
def dirty(request):
    with contextlib.ExitStack() as stack:
        if "device" in request.fixturenames:
            stack.enter_context(dirty_memory(registry.device(request.getfixturevalue("device"))))
        yield


def sequences(*features, lengths=LENGTHS):
    return [normal(length, *features, seed=number) for number, length in enumerate(lengths)]


def twins(name, device, *args, **kwargs):
    theirs = getattr(torch.nn, name)(*args, **kwargs)
    ours = getattr(nn, name)(*args, **kwargs)
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    return ours.to(device), theirs.double()


def convolved(layer, item):
    """One item [length, channels, ...], extended with zeros to one window if it is short."""
    reach = layer.dilation[0] * (layer.kernel_size[0] - 1) + 1
    padding = reach - 1 if layer.padding == "same" else 2 * layer.padding[0]
    missing = max(reach - padding - len(item), 1 - len(item), 0)
    item = torch.cat([item, item.new_zeros(missing, *item.shape[1:])])
    return layer(item.transpose(0, 1)).transpose(0, 1)


CONVOLUTIONS = [
    ("Conv1d", (6,), 3, {}),
    ("Conv1d", (6,), 4, {"padding": "same"}),
    ("Conv1d", (6,), 3, {"stride": 2, "padding": 1, "dilation": 2, "groups": 2}),
    ("Conv1d", (6,), 2, {"stride": 3, "padding": 0, "groups": 6}),
    ("Conv1d", (48,), 3, {"padding": 1}),
    ("Conv2d", (2, 5), (3, 2), {"stride": (1, 2), "padding": (1, 1)}),
]


@pytest.mark.oclgrind
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "features", "size", "options"), CONVOLUTIONS)
def test_convolution_and_pooling_follow_each_sequence(device, name, features, size, options):
    ours, theirs = twins(name, device, features[0], 6, size, **options)
    arrays = sequences(*features)
    items = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    expected = [convolved(theirs, item) for item in items]
    pooled = torch.stack([each.max(0).values for each in expected])
    upstream = normal(*pooled.shape)
    (pooled * torch.tensor(upstream)).sum().backward()

    @tg.compile
    def step(leaves):
        y = ours(tg.ragged(leaves))
        (F.max_over_time(y) * upstream).sum().backward()
        return y

    leaves = [tg.tensor(x, device=device, requires_grad=True) for x in arrays]
    y = step(leaves)
    assert y.lengths.tolist() == [len(each) for each in expected]
    assert_matches(tg.tensor(np.concatenate(y.tolist())), torch.cat(expected), "values")
    assert_matches(ours.weight.grad, theirs.weight.grad, "weight")
    assert_matches(ours.bias.grad, theirs.bias.grad, "bias")
    found = np.concatenate([leaf.grad.numpy() for leaf in leaves if len(leaf)])
    assert_matches(tg.tensor(found), torch.cat([item.grad for item in items]), "inputs")


@pytest.mark.oclgrind
@pytest.mark.parametrize("wrap", [tg.compile, eagerly])
def test_a_text_network_has_pytorchs_gradients(device, wrap):
    pairs = [
        twins("Embedding", device, 9, 4),
        twins("Conv1d", device, 4, 5, 3, padding=1),
        twins("GELU", device),
        twins("Conv1d", device, 5, 5, 2, stride=2),
        twins("LayerNorm", device, 5),
        twins("Linear", device, 5, 3),
        twins("LogSoftmax", device, dim=-1),
    ]
    ours = nn.Sequential(*[pair[0] for pair in pairs])
    theirs = torch.nn.Sequential(*[pair[1] for pair in pairs])
    tokens = [np.random.default_rng(n).integers(0, 9, n) for n in LENGTHS]
    upstream = normal(len(tokens), 3)

    def alone(x):
        for layer in theirs:
            x = convolved(layer, x) if isinstance(layer, torch.nn.Conv1d) else layer(x)
        return x.mean(0)

    def step(batch):
        pooled = F.mean_over_time(ours(batch))
        (pooled * upstream).sum().backward()
        return pooled

    expected = torch.stack([alone(torch.tensor(each)) for each in tokens])
    (expected * torch.tensor(upstream)).sum().backward()
    assert_matches(wrap(step)(tg.ragged(tokens, device)), expected, "values")
    for (name, got), wanted in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_matches(got.grad, wanted.grad, name)


def test_unfold_gives_each_sequence_its_windows(device):
    arrays = sequences(2, 4, lengths=[4, 2, 7])
    found = F.unfold(tg.ragged(arrays, device), (2, 3), padding=(0, 1), stride=(2, 1)).tolist()
    for got, array in zip(found, arrays, strict=True):
        image = torch.tensor(array).transpose(0, 1)
        expected = torch.nn.functional.unfold(image, (2, 3), padding=(0, 1), stride=(2, 1))
        np.testing.assert_array_equal(got, expected.T.numpy())


@pytest.mark.slow_on("opencl")
@pytest.mark.parametrize("size", [(3, 1), (4, 1), (5, 1), (3, 3)])
@pytest.mark.parametrize("fused", [True, False])
def test_winograd_keeps_a_nan_within_its_sequence(size, fused, monkeypatch):
    monkeypatch.setattr(convolution, "is_better_fused", lambda *_: fused)
    monkeypatch.setattr(
        convolution,
        "choose_tile",
        lambda node, op, _: op.window.taps > 1 and (2 if op.sequence else 4),
    )
    ours, theirs = twins("Conv2d", "cpu", 4, 8, size, padding=1)
    items = sequences(4, 3, lengths=[5, 6, 7, 8, 0, 9, 1, 3, 4, 2, 13])
    for item in items[1::2]:
        item[:] = np.nan
    with tg.no_grad():
        results = tg.compile(ours)(tg.ragged(items)).tolist()
    for item, result in zip(items[::2], results[::2], strict=True):
        expected = convolved(theirs, torch.tensor(item).double()).detach()
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-5)


def test_padding_never_wins_a_maximum(device):
    weight = tg.ones(1, 1, 2, device=device)
    for others in [], [np.full((9, 1), 5.0)]:
        batch = tg.ragged([[[-1.0], [-1.0]], *others], device)
        assert F.max_over_time(F.conv1d(batch, weight)).tolist()[0] == [-2]


def test_an_empty_sequence_pools_to_zeros_and_leaves_the_others_alone(device):
    batch = tg.ragged([[[-1.0], [-3.0]], [], [[np.nan], [2.0]], [[-np.inf]]], device)
    np.testing.assert_array_equal(F.max_over_time(batch).numpy().T, [[-1, 0, np.nan, -np.inf]])
    np.testing.assert_array_equal(F.mean_over_time(batch).numpy().T, [[-2, 0, np.nan, -np.inf]])


def test_the_first_of_equal_maxima_takes_the_gradient(device):
    x = tg.tensor([0.0, 4.0, 4.0], device=device, requires_grad=True)
    F.max_over_time(tg.ragged([x, x[:0]])).sum().backward()
    assert x.grad.tolist() == [0, 1, 0]


@pytest.mark.slow_on("opencl")
def test_pooling_reads_every_row_of_a_sequence_of_any_length(device):
    arrays = [normal(n, 12, seed=n).round() for n in range(1, 41)]  # Rounded, for many ties.
    items = [tg.tensor(each, device=device, requires_grad=True) for each in arrays]

    @tg.compile
    def pooled():
        batch = tg.ragged(items)
        largest = F.max_over_time(batch)
        largest.sum().backward()
        return largest, F.mean_over_time(batch)

    largest, means = pooled()
    np.testing.assert_array_equal(largest.numpy(), [each.max(0) for each in arrays])
    np.testing.assert_allclose(means.numpy(), [each.mean(0) for each in arrays], atol=1e-6)
    for item, array in zip(items, arrays, strict=True):
        np.testing.assert_array_equal(item.grad.numpy(), np.eye(len(array))[:, array.argmax(0)])


@pytest.mark.slow_on("opencl")
def test_a_window_may_be_larger_than_a_work_group(device):
    batch = tg.ragged([np.ones((6, 300)), np.ones((3, 300))], device)
    y = F.conv1d(batch, tg.ones(2, 300, 4, device=device))
    assert [each.tolist() for each in y.tolist()] == [[[1200] * 2] * 3, [[900] * 2]]


def test_thousands_of_sequences_find_their_places():
    lengths = np.random.default_rng(0).integers(0, 4, 4200)
    batch = tg.ragged([np.full((n, 1), number, np.float32) for number, n in enumerate(lengths)])
    y = tg.compile(lambda x: F.max_over_time(F.conv1d(x, tg.ones(1, 1, 3))))(batch)
    np.testing.assert_array_equal(y.numpy()[:, 0], lengths * np.arange(4200))


def test_new_lengths_reuse_a_few_programs(python_runs):
    embed = nn.Embedding(5, 2)
    optimizer = optim.SGD(embed.parameters(), lr=0.1)

    @tg.compile
    def step(batch):
        optimizer.zero_grad()
        F.mean_over_time(F.dropout(embed(batch), 0.1)).sum().backward()
        optimizer.step()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for length in range(64, 127):
            step(tg.ragged([[1] * length, [2]]))
    assert len(python_runs) == 4


def test_a_batch_gives_back_what_it_was_made_of():
    batch = tg.ragged([[3, 1], [], np.array([4])])
    assert (len(batch), batch.dtype, batch.lengths.tolist()) == (3, tg.int64, [2, 0, 1])
    assert [each.tolist() for each in batch.tolist()] == [[3, 1], [], [4]]
    assert tg.relu(tg.ragged([[-1.0, 2.0]])).tolist()[0].tolist() == [0, 2]
    assert nn.Embedding(3, 2)(tg.ragged([[], []])).tolist()[1].shape == (0, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tg.ragged([]), "at least one"),
        (lambda: tg.ragged([1, 2]), "differ only in length"),
        (lambda: tg.ragged([np.ones((2, 3)), np.ones((2, 4))]), r"\[2, 3\], \[2, 4\]"),
        (lambda: nn.Linear(32, 2)(tg.ragged([[1.0]])), r"takes \[32\] features"),
        (lambda: nn.Conv1d(3, 2, 2)(tg.ragged([np.ones((4, 5))])), "takes 3 channels"),
        (lambda: nn.Conv2d(3, 2, 2)(tg.ragged([np.ones((4, 3))])), "length, channels, height"),
        (lambda: F.softmax(tg.ragged([np.ones((4, 3))]), 1), "not one of its features"),
        (lambda: F.max_over_time(tg.ones(2, 3)), "takes a tg.ragged batch"),
        (lambda: nn.BatchNorm1d(3)(tg.ragged([np.ones((4, 3))])), "pool it over time"),
        (lambda: nn.Embedding(3, 2)(tg.ragged([[3]])).tolist(), "outside the embedding"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        mistake()
