"""NumPy's .npz archives and CIFAR's binary batches."""

import numpy as np
import pytest

from tilegrad import data
from tilegrad._errors import InputError
from tilegrad.data._images import images

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
PLANES, LABELS = PIXELS.transpose(0, 3, 1, 2), np.array([1, 0, 1, 0])


def saved(folder, **arrays):
    np.savez(path := folder / "set.npz", **arrays)
    return path


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"X": PLANES / 255, "y": LABELS.astype(float)},
        {"images": PLANES.astype(int), "labels": np.eye(2)[LABELS]},
        {"arr_0": PIXELS.astype(np.float32), "arr_1": LABELS[:, None].astype(str)},
    ],
    ids=["bytes", "planes from 0 to 1", "one-hot", "names"],
)
def test_layouts_and_ranges_make_no_difference(tmp_path, arrays):
    train, _ = data.load(path := saved(tmp_path, **arrays), valid=path)
    np.testing.assert_array_equal(train.pixels, PIXELS)
    assert (train.classes, train.labels.tolist()) == (("0", "1"), [1, 0, 1, 0])


@pytest.mark.parametrize(
    "keys", ["x_train y_train x_test y_test", "train_images train_labels val_images val_labels"]
)
def test_parts_match_by_name(tmp_path, keys):
    arrays = PIXELS[..., 0], ["dog", "cat"] * 2, PIXELS[:1, ..., 0].reshape(1, -1), ["dog"]
    train, valid = data.load(saved(tmp_path, **dict(zip(keys.split(), arrays, strict=True))))
    assert (len(train), valid.shape, valid.labels.tolist()) == (4, (1, 32, 32), [1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": PIXELS}, "holds 'pictures'; call its arrays x and y"),
        ({"x": PIXELS - 0.5e3, "y": LABELS}, "before normalising"),
        ({"x": PIXELS * np.nan, "y": LABELS}, "before normalising"),
        ({"x": np.zeros((4, 7)), "y": LABELS}, "has shape 4x7"),
        ({"x": PIXELS, "y": LABELS[:3]}, "each of the 4 images"),
        ({"x": PIXELS, "y": LABELS / 2}, "whole numbers or names"),
        ({"x": PIXELS, "y": np.array([{}] * 4)}, "plain arrays"),
    ],
)
def test_archives_that_cannot_be_used(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        data.load(saved(tmp_path, **arrays))


def test_an_archive_that_is_too_large_or_cut_short(tmp_path, monkeypatch):
    path = saved(tmp_path, x=PIXELS, y=LABELS)
    monkeypatch.setattr(images, "MOST_BYTES", PIXELS.size - 1)
    with pytest.raises(InputError, match=r"an array in .* would take"):
        data.load(path)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(InputError, match="cannot read"):
        data.load(path)


def records(rows, *labels):
    return np.column_stack([*(x[rows] for x in labels), PLANES[rows].reshape(-1, 3072)]).astype(
        "u1"
    )


def test_cifar_10(tmp_path):
    for name, rows in ("data_batch_1", [0, 1]), ("data_batch_2", [2]), ("test_batch", [3]):
        records(rows, LABELS).tofile(tmp_path / f"{name}.bin")
    assert data.load(tmp_path)[0].classes == ("0", "1")
    (tmp_path / "batches.meta.txt").write_text("plane\r\ncar\r\n\r\n")
    train, valid = data.load(tmp_path)
    np.testing.assert_array_equal([*train.pixels, *valid.pixels], PIXELS)
    assert (train.classes, [*train.labels, *valid.labels]) == (("plane", "car"), [1, 0, 1, 0])

    (tmp_path / "data_batch_2.bin").write_bytes(bytes(3000))
    with pytest.raises(InputError, match=r"data_batch_2\.bin is cut short"):
        data.load(tmp_path)


def test_cifar_100_has_its_fine_labels(tmp_path):
    for name in "train", "test":
        records([0, 1, 2, 3], LABELS, np.arange(4)).tofile(tmp_path / f"{name}.bin")
    (tmp_path / "fine_label_names.txt").write_text("a\nb\nc\nd\n")
    train, valid = data.load(tmp_path)
    np.testing.assert_array_equal(valid.pixels, PIXELS)
    assert (train.classes, train.labels.tolist()) == (tuple("abcd"), [0, 1, 2, 3])
