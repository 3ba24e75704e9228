"""Samplers and iterable data sets give PyTorch's batches."""

import itertools
from collections import Counter

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import torch
from tests.utils.test_loaders import plain
from tilegrad.utils import data


def stream(library, count, *, divided=True):
    class Stream(library.utils.data.IterableDataset):
        def __iter__(self):
            info = library.utils.data.get_worker_info()
            numbers = range(count)
            if info and divided:
                numbers = numbers[:2] if info.id == 0 else numbers[2:]
            return ((n, np.full(2, n)) for n in numbers)

    return Stream()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", [{"batch_size": 2}, {"batch_size": 3, "drop_last": True}])
@pytest.mark.filterwarnings("ignore")
def test_streams_are_batched_as_in_pytorch(workers, options):
    def batches(T):
        datasets = stream(T, 9), stream(T, 3, divided=False), stream(T, 3) + stream(T, 4)
        loaders = [T.utils.data.DataLoader(x, num_workers=workers, **options) for x in datasets]
        return [plain([*iter(loader)]) for loader in loaders]

    assert batches(tg) == batches(torch)


def test_an_endless_stream_can_be_left():
    loader = data.DataLoader(stream(tg, 2**60), 2, num_workers=2)
    firsts = [batch[0].tolist() for batch in itertools.islice(loader, 3)]
    assert (firsts, data.get_worker_info()) == ([[0, 1], [2, 3], [4, 5]], None)


def test_batch_samplers_and_single_samples_are_pytorchs():
    def batches(T):
        data, samples = T.utils.data, [(np.full(2, n), str(n)) for n in range(5)]
        pairs = data.BatchSampler(data.SequentialSampler(samples), 2, drop_last=False)
        loaders = [
            data.DataLoader(samples, batch_sampler=[[4], [0, 2]]),
            data.DataLoader(samples, batch_sampler=pairs),
            data.DataLoader(samples, None),
            data.DataLoader(data.TensorDataset(T.arange(5)), None, sampler=pairs),
        ]
        return [(len(x), x.batch_size, [plain(list(batch)) for batch in x]) for x in loaders]

    assert batches(tg) == batches(torch)


def test_random_samplers_draw_what_they_should():
    tg.manual_seed(0)
    assert sorted(Counter(data.RandomSampler("abc", num_samples=7)).values()) == [2, 2, 3]
    assert len(set(data.RandomSampler(range(100), replacement=True))) < 80
    assert sorted(data.SubsetRandomSampler([9, 4, 7])) == [4, 7, 9]
    counts = Counter(data.WeightedRandomSampler(tg.tensor([1.0, 0, 3]), 10000))
    assert counts.keys() == {0, 2} and abs(counts[2] - 7500) < 200
    assert sorted(data.WeightedRandomSampler([1, 0, 99], 2, replacement=False)) == [0, 2]
    own = [list(data.WeightedRandomSampler([1, 1], 30, True, tg.Generator())) for _ in range(2)]
    assert own[0] == own[1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: data.DataLoader(stream(tg, 1), shuffle=True), "its own order"),
        (lambda: data.DataLoader([1], 2, batch_sampler=[[0]]), "drop batch_size"),
        (lambda: data.DataLoader([1], None, drop_last=True), "needs a batch_size"),
        (lambda: next(iter(data.DataLoader(data.ChainDataset([[1]]), num_workers=1))), "Concat"),
        (lambda: data.WeightedRandomSampler([1, -1], 1), "from 0 up"),
        (lambda: data.WeightedRandomSampler([1, 0], 2, False), "need replacement"),
        (lambda: list(data.RandomSampler([], num_samples=1)), "empty"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_what_a_worker_opens_on_first_use_is_its_own():
    class Lazy(data.Dataset):
        opener = None

        def __len__(self):
            return 4

        def __getitem__(self, index):
            if self.opener is None:
                self.opener = data.get_worker_info().id
            return self.opener

    lazy = Lazy()
    loader = data.DataLoader(data.Subset(lazy + lazy, range(8)), 2, num_workers=2)
    assert ([x.tolist() for x in loader], lazy.opener) == ([[0, 0], [1, 1]] * 2, None)
