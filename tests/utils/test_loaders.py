"""Data sets and loaders give PyTorch's batches."""

from collections import namedtuple

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import normal, torch
from tilegrad._runtime.executable import shared_executable
from tilegrad.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split

Point = namedtuple("Point", "x y")


def plain(thing):
    if isinstance(thing, dict):
        return {key: plain(each) for key, each in thing.items()}
    if isinstance(thing, list | tuple):
        return type(thing).__name__, [plain(each) for each in thing]
    return thing if isinstance(thing, str) else thing.tolist()


@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True}, {"sampler": [4, 0, 0]}, {"collate_fn": lambda x: x[-1:]}]
)
def test_batches_are_pytorchs(options):
    def batches(library, **more):
        data, rows = library.utils.data, library.tensor(normal(5, 2))
        nested = [{"a": (rows[n], str(n)), "b": Point(rows[n] * 2, rows[n, 0])} for n in range(5)]
        tensors = data.TensorDataset(rows, library.arange(5))
        datasets = nested, tensors, data.Subset(tensors, [4, 3, 2, 1, 0]), tensors + tensors
        loaders = [data.DataLoader(each, 2, **options, **more) for each in datasets]
        return [(len(loader), plain(list(loader))) for loader in loaders]

    assert batches(tg) == batches(tg, num_workers=2) == batches(torch)


def test_numbers_and_arrays_become_tensors():
    (batch,) = DataLoader([(n, n / 2, n > 0, np.full(2, n, np.uint8)) for n in range(2)], 2)
    assert [x.dtype for x in batch] == [tg.int64, tg.float64, tg.bool, tg.uint8]
    assert [x.tolist() for x in batch] == [[0, 1], [0, 0.5], [False, True], [[0, 0], [1, 1]]]


def test_shuffles_differ_between_epochs_and_follow_their_seed():
    def epochs(**options):
        loader = DataLoader(range(20), 20, shuffle=True, **options)
        return [batch.tolist() for _ in range(2) for batch in loader]

    tg.manual_seed(3)
    first, second = epochs()
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    tg.manual_seed(3)
    assert epochs(generator=tg.Generator()) == epochs(generator=tg.Generator())
    assert epochs() == [first, second]


def test_a_split_uses_each_sample_once():
    for lengths, sizes in ([0.5, 0.3, 0.2], [6, 3, 2]), ([10, 1], [10, 1]):
        parts = random_split(range(11), lengths)
        assert [len(part) for part in parts] == sizes
        assert sorted(sample for part in parts for sample in part) == list(range(11))


def test_rows_come_without_compiling_a_kernel_for_each(device):
    array = normal(9, 3)
    rows, before = tg.tensor(array, device=device), shared_executable.cache_info().misses
    assert [row.tolist() for row in rows] == array.tolist()
    assert rows[2:5, None].tolist() == array[2:5, None].tolist()
    assert shared_executable.cache_info().misses == before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: list(DataLoader([np.zeros(2), np.zeros(3)], 2)), r"\[2\] and \[3\]"),
        (lambda: list(DataLoader([np.zeros(2), 1.0], 2)), r"\[2\] and \[\]"),
        (lambda: list(DataLoader([None], num_workers=1)), "NoneType cannot be batched"),
        (lambda: DataLoader(iter([1])), "__getitem__ and __len__"),
        (lambda: DataLoader([1], 0), "start at 1"),
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), "either shuffle or a sampler"),
        (lambda: DataLoader([1], worker_init_fn=print), "worker_init_fn"),
        (lambda: TensorDataset(tg.ones(2), tg.ones(3)), r"\[2, 3\]"),
        (lambda: random_split(Subset([1, 2], [0, 1]), [1, 2]), "add up to 2"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_a_loader_follows_a_data_set_that_grows():
    samples = [0]
    loader = DataLoader(samples, 2)
    samples += [1, 2]
    assert (len(loader), [batch.tolist() for batch in loader]) == (2, [[0, 1], [2]])


def test_random_augmentation_compiles_for_samples_and_not_for_batches(compilations):
    class Flipped(Dataset):
        rows, dice = tg.arange(128.0).view(64, 2), np.random.default_rng(0)

        def __len__(self):
            return 64

        def __getitem__(self, index):
            return (self.rows[index].flip(0) if self.dice.random() < 0.5 else self.rows[index]) * 2

    batches = [batch.numpy().sum(1) for batch in DataLoader(Flipped(), 8)]
    assert np.concatenate(batches).tolist() == list(range(2, 512, 8))
    assert len(compilations) == 2
