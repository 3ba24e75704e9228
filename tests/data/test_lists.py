"""Darknet's .data files, lists of pictures and lists of labels."""

from pathlib import Path

import pytest

import tilegrad as tg
from tests.data.made_up import write_classes, write_listing
from tilegrad.data._images.formats.darknet import _labelled
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._sources import load_held_out


@pytest.fixture
def listing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_listing(write_classes(Path("my pictures"), 2), ["red", "blue", "green"])


@pytest.mark.parametrize(
    ("labels", "paths", "expected"),
    [
        ("cat dog", "classification/train/dog/dog_001.jpg", "dog"),
        ("cat dog", "cat/dog_1.jpg cat/2_cat.jpg", "dog cat"),
        ("cat dog", "cat/dog_1.jpg dog/cat_and_dog.jpg", "cat dog"),
        ("cat dog", "dogs/location.jpg x/mycat1.jpg dog/2020/1.jpg", "dog cat dog"),
        ("cat dog", r"C:\cat\train\dog\1.jpg", "dog"),
        ("dog hot_dog", "a/hot_dog_1.jpg a/dog_1.jpg", "hot_dog dog"),
        ("1 2 10", "10/2.png 2/10.png x/311_1.png", "10 2 1"),
        ("n01 n011", "x/n011_5.jpg x/n01_1.jpg", "n011 n01"),
    ],
)
def test_the_label_in_a_path(labels, paths, expected):
    found = _labelled(Path("list"), list(enumerate(paths.split())), labels.split())
    assert [labels.split()[each] for each in found] == expected.split()


@pytest.mark.parametrize(
    ("path", "message"), [("location/bird.jpg", "none of"), ("a/cat_dog.jpg", "the labels")]
)
def test_a_path_needs_one_label(path, message):
    with pytest.raises(ValueError, match=f"list, line 7: .* holds {message} 'cat', 'dog'"):
        _labelled(Path("list"), [(7, path)], ["cat", "dog"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_are_read_from_another_folder(listing, encoding, monkeypatch):
    for path in map(Path, (listing, "train.list", "labels.txt")):
        text = path.read_text().replace("/", "\\").replace("\n", " \r\n\r\n")
        path.write_bytes(text.encode(encoding))
    monkeypatch.chdir("my pictures")
    train, valid = tg.data.load(".." / listing)
    assert train.classes == valid.classes == ("red", "blue", "green")
    assert train.labels.tolist() == [1, 1, 2, 2, 0, 0]
    assert train.pixels.mean((1, 2)).argmax(1).tolist() == [2, 2, 1, 1, 0, 0]


def test_names_are_shown_and_classes_match_a_runs_by_name(listing):
    Path("names.txt").write_text("NA\n007\n[b]bleu")
    listing.write_text(listing.read_text() + "names = names.txt\n")
    assert tg.data.load(listing)[1].classes == ("NA", "007", "[b]bleu")
    assert load_held_out(listing, Preprocessing.plain((3, 4, 4)), ["blue", "green", "red"]).labels[
        ::2
    ].tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "set.data",
            "classes = 3",
            "classes = 4",
            "line 1: classes is '4', but labels.txt lists 3",
        ),
        ("set.data", "train =", "train:", "line 2: write"),
        ("set.data", "train =", "# train =", "needs the line train"),
        ("set.data", "labels.txt", "gone.txt", "line 4: there is no file 'gone.txt'"),
        ("labels.txt", "blue", "red", "lists 'red' twice"),
        ("train.list", "blue/1", "blue/9", "train.list, line 2: there is no file"),
    ],
)
def test_mistakes(listing, file, old, new, message):
    Path(file).write_text(Path(file).read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        tg.data.load(listing)
