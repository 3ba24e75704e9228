"""What a worker changes in a data set stays with it, as with PyTorch's forked workers."""

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import torch
from tilegrad.utils.data import DataLoader, IterableDataset, _isolation, _workers

HOLDERS = {
    "array": lambda T, rows: rows,
    "tensor": lambda T, rows: T.tensor(rows),
    "shared_tensor": lambda T, rows: T.from_numpy(rows),
    "arrays": lambda T, rows: list(rows),
    "tensors": lambda T, rows: list(T.tensor(rows)),
    "dict": lambda T, rows: dict(enumerate(rows)),
}


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(_workers, "MOST_COPIED_BYTES", 0)
        monkeypatch.setattr(_isolation, "MOST_ITEMS_AT_ONCE", 2)


def halving(library, rows):
    class Halving(library.utils.data.Dataset):
        def __init__(self):
            self.parts = {"train": (rows,)}

        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            row = self.parts["train"][0][index]
            row /= 2
            return row * 1

    return Halving()


def epochs(library, holder, **options):
    rows = holder(library, np.arange(8, dtype=np.float32).reshape(4, 2))
    data = library.utils.data
    dataset = data.Subset(halving(library, rows), [0, 1, 1, 2, 3, 1])
    loader = data.DataLoader(dataset, 2, num_workers=2, **options)
    return [[x.tolist() for x in loader] for _ in range(2)], [rows[n].tolist() for n in range(4)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("name", HOLDERS)
def test_changes_in_place_are_a_workers_own(name, persistent, size):
    ours = epochs(tg, HOLDERS[name], persistent_workers=persistent)
    assert ours == epochs(torch, HOLDERS[name], persistent_workers=persistent)
    assert ours[1] == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_large_data_that_is_only_read_is_not_copied(monkeypatch):
    monkeypatch.setattr(_workers, "MOST_COPIED_BYTES", 0)
    array, tensor = np.ones((2, 3)), tg.ones(2, 3)
    for rows in array, tensor:
        loader = DataLoader(rows, num_workers=1, collate_fn=lambda batch: batch[0])
        assert [np.shares_memory(row, rows) for row in loader] == [True, True]


def test_a_sample_that_outlives_its_loader_does_not_write_to_the_data_set(size):
    rows = tg.ones(2, 3)
    for row in list(DataLoader(rows, num_workers=1, collate_fn=lambda batch: batch[0])):
        row.sum().item()
        row.zero_()
    assert rows.sum().item() == 6


def test_writes_to_a_mapped_file_last(tmp_path, size):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(2, 1))
    rows[:] = 8
    for each in rows, np.asarray(rows):
        list(DataLoader(halving(tg, each), num_workers=2))
    assert rows.tolist() == [[2], [2]]


class Negating(IterableDataset):
    def __init__(self, first):
        self.rows, self.first = np.ones((2, 1)), first

    def __iter__(self):
        for number, row in enumerate(self.rows):
            if number >= self.first:
                row *= -1
            yield row


def test_a_stream_that_writes_starts_afresh_each_epoch(size):
    loader = DataLoader(Negating(0), num_workers=2)
    assert [x.item() for _ in range(2) for x in loader] == [-1] * 8


def test_a_stream_that_first_writes_to_a_large_array_midway_is_refused(monkeypatch):
    monkeypatch.setattr(_workers, "MOST_COPIED_BYTES", 0)
    with pytest.raises(RuntimeError, match="copy each sample"):
        list(DataLoader(Negating(1), num_workers=1))
