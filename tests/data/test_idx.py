"""IDX files, and the three sources of Fashion-MNIST."""

import gzip
import hashlib
import struct

import numpy as np
import pytest

from tests.data.made_up import idx_bytes, write_idx
from tilegrad import data
from tilegrad._errors import InputError
from tilegrad.data._images.formats import fashion
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._sources import load_held_out

PIXELS = np.arange(6 * 3 * 5, dtype=np.uint8).reshape(6, 3, 5)
LABELS = [1, 10, 2, 1, 2, 10]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("held_out", ["t10k", "test"])
def test_a_folder_of_four_files(tmp_path, packed, held_out):
    write_idx(tmp_path, "train", PIXELS, LABELS, packed=packed)
    write_idx(tmp_path, held_out, PIXELS[:2] + 100, [10, 2], packed=packed)
    train, valid = data.load(tmp_path)
    assert train.shape == (1, 3, 5)
    assert train.classes == valid.classes == ("1", "2", "10")
    np.testing.assert_array_equal(train.pixels[..., 0], PIXELS)
    np.testing.assert_array_equal(valid.pixels[..., 0], PIXELS[:2] + 100)
    assert (train.labels.tolist(), valid.labels.tolist()) == ([0, 2, 1, 0, 1, 2], [2, 1])


def test_files_as_unpacking_leaves_them(tmp_path):
    for packed in False, True:
        write_idx(tmp_path, "train", PIXELS, LABELS, packed=packed)
    write_idx(tmp_path, "t10k", PIXELS, LABELS, packed=True)
    for path in list(tmp_path.glob("t10k*")):
        path.rename(tmp_path / path.stem.replace("-idx", ".idx"))
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"macOS")
    assert [len(part) for part in data.load(tmp_path)] == [6, 6]


def test_several_sets_must_be_named(tmp_path):
    for prefix in "digits-train", "letters-train":
        write_idx(tmp_path, prefix, PIXELS, LABELS)
    with pytest.raises(InputError, match=r"several sets.*digits-train"):
        data.load(tmp_path)
    train, valid = data.load(tmp_path / "digits-train-images-idx3-ubyte")
    assert (len(train), len(valid)) == (3, 3)


GOOD = idx_bytes(PIXELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short"),
        (GOOD[:9], "cut short.*sizes"),
        (GOOD[:-1], "89 of the 90 bytes"),
        (GOOD + b"\0", "more than the 6x3x5"),
        (b"<html>Not found</html>", "not an IDX file"),
        (struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "at most 1,907.3 MiB"),
        (struct.pack(">4I", 0x803, 0, 3, 5), "empty"),
        (struct.pack(">4I", 0xD03, 1, 1, 1) + bytes(4), "type 0x0d"),
        (idx_bytes(PIXELS[0]), "in 2 dimensions"),
        (idx_bytes(PIXELS[:5]), "5 images but .* 6 labels"),
        (idx_bytes(PIXELS.reshape(6, 1, 3, 5)), "1 or 3 channels last"),
        (gzip.compress(GOOD, mtime=0)[:-12], "damaged"),
        (gzip.compress(GOOD, mtime=0)[:-8] + bytes(8), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, content, message):
    write_idx(tmp_path, "train", PIXELS, LABELS)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        data.load(tmp_path)
    assert "train-images-idx3-ubyte" in str(caught.value)


def test_missing_labels(tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(GOOD)
    with pytest.raises(InputError, match="put train-labels-idx1-ubyte"):
        data.load(tmp_path)


def test_validation_data_must_fit_the_training_data(tmp_path):
    write_idx(tmp_path, "train", PIXELS, LABELS)
    write_idx(tmp_path, "test", PIXELS[:1], [0])
    with pytest.raises(InputError, match="training data lacks: '0'"):
        data.load(tmp_path)
    write_idx(tmp_path, "test", PIXELS[:1, :2], [1])
    with pytest.raises(InputError, match="are 1x2x5, and the model is trained on 1x3x5"):
        data.load(tmp_path)


def test_labels_are_positions_among_named_classes(tmp_path):
    write_idx(tmp_path, "test", PIXELS[:2], [2, 0])
    assert load_held_out(
        tmp_path, Preprocessing.plain((1, 3, 5)), ["a", "b", "c"]
    ).labels.tolist() == [2, 0]
    with pytest.raises(InputError, match=r"label 2 .* out of range"):
        load_held_out(tmp_path, Preprocessing.plain((1, 3, 5)), ["a", "b"])


def test_fashion_mnist_matches_a_models_classes_by_name():
    plain = load_held_out(None, Preprocessing.plain((1, 28, 28)), fashion.CLASSES)
    backwards = load_held_out(None, Preprocessing.plain((1, 28, 28)), fashion.CLASSES[::-1])
    np.testing.assert_array_equal(backwards.labels, 9 - plain.labels)


def test_the_sample_is_the_beginning_of_debians_copy():
    if not fashion.INSTALLED.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    for name, checksum in fashion.CHECKSUMS.items():
        assert fashion._matches((fashion.INSTALLED / f"{name}.gz").read_bytes(), checksum)
    for part, whole, count in zip(
        data.load(), data.load("fashion-mnist"), (5000, 1000), strict=True
    ):
        np.testing.assert_array_equal(part.pixels, whole.pixels[:count])
        np.testing.assert_array_equal(part.labels, whole.labels[:count])
        assert part.classes[9] == whole.classes[9] == "Ankle boot"


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """A folder that stands in for the download's address, on a machine without Debian's copy."""
    folder = tmp_path / "upstream"
    for prefix in "train", "t10k":
        write_idx(folder, prefix, PIXELS, range(6), packed=True)
    sums = {
        path.stem: hashlib.sha256(gzip.decompress(path.read_bytes())).hexdigest()
        for path in sorted(folder.iterdir())
    }
    monkeypatch.setattr(fashion, "ADDRESS", folder.as_uri())
    monkeypatch.setattr(fashion, "CHECKSUMS", sums)
    monkeypatch.setattr(fashion, "INSTALLED", tmp_path / "absent")
    monkeypatch.setenv("TILEGRAD_CACHE", str(tmp_path / "cache"))
    return folder


def test_only_missing_or_damaged_files_are_downloaded(upstream):
    kept = fashion.folder()
    (kept / "train-images-idx3-ubyte.gz").write_bytes(b"damaged")
    (upstream / "t10k-images-idx3-ubyte.gz").unlink()
    for part in data.load("fashion-mnist"):
        np.testing.assert_array_equal(part.pixels[..., 0], PIXELS)
        assert part.classes == fashion.CLASSES


def test_a_failed_download_leaves_nothing(upstream, tmp_path):
    path = upstream / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(gzip.compress(idx_bytes(PIXELS + 1)))
    with pytest.raises(InputError, match="wrong checksum"):
        data.load("fashion-mnist")
    path.unlink()
    with pytest.raises(InputError, match=r"cannot download .*dataset-fashion-mnist"):
        data.load("fashion-mnist")
    assert list((tmp_path / "cache" / "fashion-mnist").iterdir()) == []
