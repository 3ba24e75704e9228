"""Class folders, and pictures as cameras and people leave them."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.data.made_up import COLOURS, write_classes
from tilegrad import data
from tilegrad._errors import InputError
from tilegrad.data._images import pictures, stream


def names(images):
    return [images.classes[label] for label in images.labels]


@pytest.mark.parametrize("held_out", ["val", "Test", "validation"])
def test_classes_match_by_name(tmp_path, held_out):
    write_classes(tmp_path / "train", 2)
    write_classes(tmp_path / held_out, 1, {"red": COLOURS["red"]})
    train, valid = data.load(tmp_path)
    assert names(train) == ["blue", "blue", "green", "green", "red", "red"]
    assert train.pixels.mean((1, 2)).argmax(1).tolist() == [2, 2, 1, 1, 0, 0]
    assert names(valid) == ["red"]


def test_parts_are_not_taken_for_classes(tmp_path):
    write_classes(tmp_path / "training_set", 2)
    write_classes(tmp_path / "test_set", 2)
    with pytest.raises(InputError, match="'training_set', 'test_set', which seem to be parts"):
        data.load(tmp_path)
    vehicles = write_classes(tmp_path / "vehicles", 2, {"car": (0, 0, 0), "train": (9, 9, 9)})
    assert data.load(vehicles)[0].classes == ("car", "train")


def write_pictures(root, folders):
    for folder in folders.split():
        (root / folder).mkdir(parents=True)
        for name in "1.png", "2.png":
            Image.new("L", (2, 2)).save(root / folder / name)
    return root


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("images/train images/val", "give .*images as the data, which holds 'train', 'val'"),
        ("images/train images/val masks/train masks/val", "not seem to be classes"),
        ("Dataset/cat Dataset/dog Examples", "give .*Dataset as the data"),
        ("Dataset Examples", "not seem to be classes: 'Dataset', 'Examples'"),
        ("pets/cat pets/dog", "give .*pets as the data"),
        ("train val", "parts of the data"),
        ("train2017 val2017", "parts of the data"),
        ("TrainSet/a TrainSet/b TestSet/a", "parts of the data"),
    ],
)
def test_folders_that_are_no_classes(tmp_path, folders, message):
    with pytest.raises(InputError, match=message):
        data.load(write_pictures(tmp_path, folders))


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("cat dog examples test", "taking 'examples', 'test' for classes"),
        ("pets/cat pets/dog shown", "taking 'pets' for one class.* 'cat', 'dog'"),
    ],
)
def test_folders_that_may_be_no_classes(tmp_path, folders, message):
    with pytest.warns(UserWarning, match=message):
        data.load(write_pictures(tmp_path, folders))


@pytest.mark.filterwarnings("error")
def test_a_class_may_keep_its_pictures_in_a_folder(tmp_path):
    assert data.load(write_pictures(tmp_path, "cat/images dog/images"))[0].classes == ("cat", "dog")


def test_a_run_among_the_classes_is_passed_over(tmp_path):
    write_classes(tmp_path, 2)
    write_classes(tmp_path / "runs", 2, {"1": (0, 0, 0)})
    for name in "run.json", "model.safetensors":
        (tmp_path / "runs" / "1" / name).touch()
    assert data.load(tmp_path)[0].classes == tuple(COLOURS)


def test_the_label_is_the_folder_and_no_other_part_of_the_path(tmp_path):
    root = tmp_path / "classification"
    write_classes(root / "train", 2, {"cat": COLOURS["red"], "dog": COLOURS["blue"]})
    (root / "val" / "dog" / "with cat").mkdir(parents=True)
    Image.new("RGB", (6, 6)).save(root / "val" / "dog" / "with cat" / "dog_001.jpg")
    assert names(data.load(root)[1]) == ["dog"]


def test_accents_match_however_they_are_spelled(tmp_path):
    write_classes(tmp_path / "a", 1, {"cafe\u0301": COLOURS["red"], "tea": COLOURS["blue"]})
    write_classes(tmp_path / "b", 1, {"caf\u00e9": COLOURS["red"]})
    assert names(data.load(tmp_path / "a", valid=tmp_path / "b")[1]) == ["caf\u00e9"]


def test_a_seeded_share_of_each_class_is_held_out(tmp_path):
    for name, count in ("blue", 40), ("green", 2), ("red", 1):
        write_classes(tmp_path / "train", count, {name: COLOURS[name]})
    (tmp_path / "test").mkdir()
    Image.new("RGB", (6, 6)).save(tmp_path / "test" / "unlabelled.png")
    train, valid = data.load(tmp_path, seed=1)
    assert names(valid) == ["blue"] * 4 + ["green"]
    assert len({each.tobytes() for each in [*train.pixels, *valid.pixels]}) == 43
    assert "held out with seed 1" in valid.origin
    assert np.array_equal(data.load(tmp_path, seed=1)[1].pixels, valid.pixels)
    assert not np.array_equal(data.load(tmp_path, seed=2)[1].pixels, valid.pixels)


def test_stray_files_are_passed_over(tmp_path):
    write_classes(tmp_path, 2)
    (tmp_path / "red" / "0.png").rename(tmp_path / "red" / "0.PNG")
    for name in "red/Thumbs.db", "red/._1.png", "__MACOSX/1.png", ".trash/1.png", "notes/a.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not a picture")
    train, valid = data.load(tmp_path)
    assert names(train) == names(valid) == ["blue", "green", "red"]


@pytest.mark.parametrize(
    ("sizes", "mode", "shape"),
    [
        ([(9, 5), (9, 5)], "RGB", (3, 5, 9)),
        ([(9, 5), (9, 5)], "L", (1, 5, 9)),
        ([(9, 5), (9, 5)], "P", (3, 5, 9)),
        ([(9, 5), (7, 30), (8, 8)], "RGB", (3, 7, 7)),
        ([(90, 50), (90, 50)], "LA", (1, 16, 16)),
    ],
)
def test_the_shape_follows_the_pictures(tmp_path, sizes, mode, shape):
    for name in "ab":
        (tmp_path / name).mkdir()
        for number, size in enumerate(sizes):
            Image.new(mode, size).save(tmp_path / name / f"{number}.png")
    assert [part.shape for part in data.load(tmp_path, side=16)] == [shape, shape]


@pytest.mark.parametrize(
    ("picture", "suffix", "expected"),
    [
        (Image.new("L", (4, 4), 90), "png", (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "bmp", (255, 255, 255)),
        (Image.new("I;16", (4, 4), 90 * 257), "png", (90, 90, 90)),
        (Image.new("F", (4, 4), 90 / 255), "tif", (90, 90, 90)),
        (Image.new("RGB", (4, 4), (51, 102, 204)).convert("P"), "gif", (51, 102, 204)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "png", (127, 127, 127)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "jpg", (255, 0, 0)),
        (Image.new("RGB", (900, 700), (10, 200, 90)), "jpg", (10, 200, 90)),
    ],
    ids=["grey", "one bit", "16 bits", "floats", "palette", "clear", "half clear", "CMYK", "large"],
)
def test_colours_survive(tmp_path, picture, suffix, expected):
    picture.save(path := tmp_path / f"picture.{suffix}")
    pixels = pictures.decode(path, (3, 4, 4)).astype(int)
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (4, 4, 3)), atol=2)


def test_a_turned_camera_is_undone(tmp_path):
    upright = np.arange(24, dtype=np.uint8).reshape(6, 4)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(path := tmp_path / "turned.png", exif=exif)
    assert pictures.common_shape([path], 64) == (1, 6, 4)
    np.testing.assert_array_equal(pictures.decode(path, (1, 6, 4))[..., 0], upright)


def test_a_wide_picture_is_cropped_at_the_centre(tmp_path):
    wide = np.zeros((8, 40), np.uint8)
    wide[:, 12:28] = 200
    Image.fromarray(wide).save(path := tmp_path / "wide.png")
    assert (pictures.decode(path, (1, 4, 4)) == 200).all()


@pytest.mark.parametrize("kept_bytes", [0, 20, 60])
def test_an_unreadable_picture_is_named(tmp_path, kept_bytes):
    path = write_classes(tmp_path, 2) / "green" / "1.png"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=r"cannot read .*green.1\.png"):
        data.load(tmp_path)


def test_a_large_folder_is_decoded_only_as_it_is_needed(tmp_path, monkeypatch):
    kept, _ = data.load(write_classes(tmp_path, 12))
    monkeypatch.setattr(stream, "MOST_BYTES_KEPT", 36 * 108 - 1)
    decoded, decode = [], pictures.decode
    monkeypatch.setattr(pictures, "decode", lambda *args: decoded.append(args) or decode(*args))
    streamed, _ = data.load(tmp_path)
    assert not decoded
    batches = streamed.pixels.batches(np.arange(33).reshape(11, 3))
    first = next(batches)
    assert len(decoded) <= 9
    np.testing.assert_array_equal(np.concatenate([first, *batches]), kept.pixels)

    Path(streamed.pixels.keys[20]).write_text("no longer a picture")
    with pytest.raises(InputError, match=r"cannot read .*green.*\.png"):
        np.asarray(streamed.pixels)


def test_a_huge_picture_is_refused_before_decoding(tmp_path, monkeypatch):
    write_classes(tmp_path, 2)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(InputError, match=r"0\.png is too large"):
        data.load(tmp_path)


def test_folders_that_cannot_be_trained_on(tmp_path):
    with pytest.raises(InputError, match="give each class a folder"):
        data.load(tmp_path)
    write_classes(tmp_path / "a", 1, {"red": COLOURS["red"]})
    with pytest.raises(InputError, match="only the class 'red'"):
        data.load(tmp_path / "a")
    write_classes(tmp_path / "a", 1, {"blue": COLOURS["blue"]})
    with pytest.raises(InputError, match="none can be held out"):
        data.load(tmp_path / "a")
    with pytest.raises(InputError, match="lacks: 'green'"):
        data.load(tmp_path / "a", valid=write_classes(tmp_path / "b", 1))
    with pytest.raises(InputError, match="not data that tilegrad reads"):
        data.load(tmp_path / "a" / "red" / "0.png")


@pytest.mark.parametrize(
    ("pixels", "labels", "message"),
    [
        (np.zeros((2, 4, 4, 1)), [0, 1], "must be uint8"),
        (np.zeros((2, 4, 4), np.uint8), [0, 1], "count, height, width, channels"),
        (np.zeros((2, 4, 4, 1), np.uint8), [0], "2 integers"),
        (np.zeros((2, 4, 4, 1), np.uint8), [0, -1], "label -1 .* out of range"),
    ],
)
def test_arrays_are_checked(pixels, labels, message):
    with pytest.raises(InputError, match=message):
        data.Images(pixels, labels, ["a", "b"])


def test_real_photographs():
    folder = Path(os.environ.get("TILEGRAD_TEST_DATA", ""), "data", "ants-bees")
    if not folder.is_dir():
        pytest.skip("needs TILEGRAD_TEST_DATA")
    train, valid = data.load(folder, side=64)
    assert (len(train), len(valid), train.shape) == (245, 153, (3, 64, 64))
    assert train.classes == ("ants", "bees")
