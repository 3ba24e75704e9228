"""Padding changes no result, and lengths that keep changing share a few programs."""

import contextlib
import functools
import math
import random

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.beside_pytorch import eagerly, torch
from tests.engine import harness
from tests.engine.table import CASES
from tilegrad._backends import registry
from tilegrad._compiler.frozen import freeze
from tilegrad._graph import dtypes, reference
from tilegrad._graph.node import toposort
from tilegrad._runtime import programs
from tilegrad._runtime.buckets import families, padding
from tilegrad._runtime.buckets.rules import CannotPad
from tilegrad._runtime.effects import Table
from tilegrad._runtime.executable import compute
from tilegrad._runtime.storage import Storage, layout_of

both_ways = pytest.mark.parametrize("wrap", [eagerly, tg.compile], ids=["plain", "compiled"])
SMALL = [name for name, case in CASES.items() if not case.large]


def padded(graph, device, seed):
    """Its outputs, with a random choice of sizes and settings left to run time."""
    frozen, inputs = freeze(harness._on_device(graph, device), [], lambda data: data.order)
    outline, draw = padding.Outline(frozen, ()), random.Random(seed)
    sizes, share = sorted({outline.numbers[n] for n in outline.sizes} - {0, 1}), 1 - seed / 4
    settings = [n for _, places in outline.places for n in places if draw.random() < share]

    def attempt(rooms):
        room = {n: rooms[outline.numbers[n]] for n in outline.sizes if outline.numbers[n] in rooms}
        names = {n: outline.numbers[n] for n in room} | {n: (n,) for n in settings}
        with contextlib.suppress(CannotPad):
            return padding.Padder(outline, names, room, inputs).run()

    rooms = {}
    for size in draw.sample(sizes, math.ceil(share * len(sizes))):
        more = rooms | {size: size + draw.randrange(5)}
        rooms = more if attempt(more) else rooms
    return attempt(rooms)


def run_padded(graph, name, *, seed, compiles):
    device = registry.device(name)
    if (found := padded(graph, device, seed)) is None:  # Only a graph with an empty tensor.
        return harness.run(graph, device)
    leaves = [node for node in toposort(found.outputs) if node.data is not None]
    with harness.dirty_memory(device):
        for node in leaves:
            if isinstance(data := node.data, padding.Grown):
                node.data = data.data.grown(layout_of(device, data.shape, data.dtype, (0,), False))
            elif isinstance(data, Table):
                node.data = Storage.of(data.array, device)
        if compiles:
            arrays = [each.download() for each in compute(found.outputs, device)]
        else:
            arrays = reference.evaluate(found.outputs, {x: x.data.download() for x in leaves})
    return [
        array.ravel()[: node.size].reshape(node.shape).astype(dtypes.to_numpy(node.dtype))
        for array, node in zip(arrays, graph.outputs, strict=True)
    ]


@pytest.fixture
def nan_as_padding(monkeypatch):
    """Inputs are not cleaned, so a mask that is missing shows."""
    monkeypatch.setattr(padding, "masked", lambda x, *_: x)


@pytest.mark.slow
@pytest.mark.spread(8)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SMALL)
def test_a_padded_graph_has_the_same_values(name, nan_as_padding):
    for seed in range(3):
        run = functools.partial(run_padded, seed=seed, compiles=False)
        harness.check(CASES[name].graph(), "cpu", sharp=False, run=run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SMALL[::4])
def test_a_padded_program_has_the_same_values(name, device, nan_as_padding):
    run = functools.partial(run_padded, seed=1, compiles=True)
    harness.check(CASES[name].graph(), device, sharp=False, run=run)


@pytest.mark.slow
@both_ways
def test_two_hundred_lengths_take_few_programs_and_then_none(wrap, compilations):
    total = wrap(lambda x: (x * 2).mean(1).sum())
    for _ in range(2):
        before = len(compilations)
        found = [total(tg.tensor([[float(n)] * n] * 3)).item() for n in range(1, 201)]
        assert found == pytest.approx(range(6, 1206, 6))
    assert len(compilations) == before <= 20


def test_a_padded_size_that_stays_is_compiled_after_all(monkeypatch, compilations):
    monkeypatch.setattr(programs, "RUNS_WHILE_PADDED", 3)
    monkeypatch.setattr(families, "EXACT_MEMBERS", 2)
    doubled, exact = tg.compile(lambda x: x * 2), tg.compile(lambda x: x * 2, dynamic=False)
    for size in 20, 21, 22, 23, 24, 25, 25, 25:
        assert doubled(tg.ones(size)).tolist() == [2] * size
    assert len(compilations) == 3
    assert doubled(tg.ones(25)).tolist() == [2] * 25 and len(compilations) == 4
    assert exact(tg.ones(24)).tolist() == [2] * 24 and len(compilations) == 5


def attend_with_dropout(x):
    return (F.scaled_dot_product_attention(x * 0, x, x, dropout_p=0.5) * x.shape[1]).round()


@pytest.mark.slow
@pytest.mark.parametrize("function", [F.dropout, attend_with_dropout])
def test_padding_changes_no_random_number(function, monkeypatch):
    monkeypatch.setattr(families, "EXACT_MEMBERS", 2)

    def drawn(dynamic):
        tg.manual_seed(0)
        dropped = tg.compile(function, dynamic=dynamic)
        return [dropped(tg.ones(3, size, 2)).tolist() for size in range(2, 6)]

    assert drawn(True) == drawn(False)


def network(library, kind):
    layers, functional = library.nn, library.nn.functional

    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = layers.Embedding(11, 8), layers.Linear(8, 11)
            self.body = {
                "transformer": lambda: layers.TransformerEncoderLayer(
                    8, 2, 16, 0, batch_first=True
                ),
                "lstm": lambda: layers.LSTM(8, 4, batch_first=True, bidirectional=True),
                "convolution": lambda: layers.Sequential(
                    layers.Conv1d(8, 8, 3, padding=1),
                    layers.BatchNorm1d(8),
                    layers.ReLU(),
                    layers.MaxPool1d(3, 1, 1),
                ),
            }[kind]()

        def forward(self, tokens):
            x = self.embedding(tokens[:, :-1])
            if kind == "transformer":
                x = self.body(x, src_key_padding_mask=tokens[:, :-1] == 0)
            else:
                x = self.body(x)[0] if kind == "lstm" else self.body(x.mT).mT
            return functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())

    return Model()


def trained(library, kind, lengths, device, wrap):
    draw, model = np.random.default_rng(0), network(library, kind).to(device)
    for each in model.parameters():
        each.data.copy_(library.tensor(draw.normal(0, 0.3, tuple(each.shape)), device=device))
    optimizer = library.optim.SGD(model.parameters(), 0.05, momentum=0.5)

    @wrap
    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = [np.insert(draw.integers(0, 11, (10 + n % 6, n)), 0, 1, axis=1) for n in lengths]
    losses = [step(library.tensor(each, device=device)).item() for each in batches]
    return [losses, *(each.cpu().numpy() for each in model.state_dict().values())]


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@pytest.mark.spread(3)
@pytest.mark.parametrize("kind", ["convolution", "transformer", "lstm"])
def test_training_on_changing_lengths_follows_pytorch(kind, device, monkeypatch, compilations):
    monkeypatch.setattr(families, "EXACT_MEMBERS", 2)
    lengths = [27, 34, 47, 37, 41, 43, 38, 42, 55, 47]
    ours = trained(tg, kind, lengths, device, eagerly)
    for pair in zip(ours, trained(torch, kind, lengths, "cpu", eagerly), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)
    assert sum(any(x.kernel.operations for x in each.steps) for each in compilations) <= 5


@pytest.mark.slow
def test_a_growing_cache_of_keys_shares_programs(compilations):
    def decoded(library):
        keys, outputs = library.ones(2, 2, 1, 4), []
        for step in range(40):
            query = library.tensor([math.sin(step), 1, step / 9, -1]).expand(2, 2, 1, 4).clone()
            keys = library.cat([keys, query], 2)
            outputs.append(library.nn.functional.scaled_dot_product_attention(query, keys, keys))
            outputs[-1] = outputs[-1].tolist()
        return outputs

    np.testing.assert_allclose(decoded(tg), decoded(torch), rtol=1e-5, atol=1e-6)
    assert len(compilations) <= 12
