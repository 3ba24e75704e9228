"""Finds out which images a path holds, and which of them are for training and which held out."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegrad._errors import InputError, listed
from tilegrad.data import _cifar, _darknet, _fashion, _folders, _idx, _npz
from tilegrad.data._images import Images, ImageShape

Reader = Callable[[ImageShape | int, Sequence[str] | None], Images]
"""Takes the shape that pictures are brought to, or their longest side, and a model's classes."""

_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing", "t10k")


@dataclass(frozen=True)
class Parts:
    train: Reader
    held_out: Reader | None = None


def holds_images(path: Path) -> bool:
    suffixes = _npz.SUFFIX, _cifar.SUFFIX, _darknet.SUFFIX
    return path.is_dir() or path.suffix.lower() in suffixes or _idx.is_images(path)


def fashion(*, whole: bool) -> Parts:
    title = ("Fashion-MNIST" if whole else "the Fashion-MNIST sample") + " (Zalando Research)"

    def reader(path: Path) -> Reader:
        return lambda _, classes: replace(_idx.read(path, classes, _fashion.CLASSES), origin=title)

    return _parts(reader, *_idx_files(_fashion.folder() if whole else _fashion.SAMPLE))


def locate(path: Path) -> Parts:
    if path.is_dir():
        return _in_folder(path)
    match path.suffix.lower():
        case _darknet.SUFFIX:
            listing = _darknet.describe(path)
            return _parts(
                lambda file: lambda shape, classes: _darknet.read(file, listing, shape, classes),
                listing.train,
                listing.valid,
            )
        case _npz.SUFFIX:
            return _parts(
                lambda keys: lambda _, classes: _npz.read(path, keys, classes),
                _npz.find(path, [*_TRAINING, ""]),
                _npz.find(path, _HELD_OUT),
            )
        case _cifar.SUFFIX:
            return Parts(_cifar_reader([path]))
    return Parts(_idx_reader(path))


def _parts(reader: Callable[..., Reader], train: object, held_out: object = None) -> Parts:
    return Parts(reader(train), reader(held_out) if held_out else None)


def _idx_reader(path: Path) -> Reader:
    return lambda _, classes: _idx.read(path, classes, None)


def _cifar_reader(paths: Sequence[Path]) -> Reader:
    return lambda _, classes: _cifar.read(paths, classes)


def _folder_reader(folder: Path) -> Reader:
    return lambda shape, classes: _folders.read(folder, shape, classes)


def _in_folder(path: Path) -> Parts:
    if _idx.image_files(path):
        return _parts(_idx_reader, *_idx_files(path))
    if (batches := _cifar.batches(path))[0]:
        return _parts(_cifar_reader, *batches)
    folders = {folder.name.lower(): folder for folder in _folders.subfolders(path)}

    def first(names: Sequence[str]) -> Path | None:
        """A folder called test that holds only pictures has no labels to learn or to check."""
        found = (folders[name] for name in names if name in folders)
        return next((folder for folder in found if _folders.subfolders(folder)), None)

    if train := first(_TRAINING):
        return _parts(_folder_reader, train, first(_HELD_OUT))
    trains = [x.name for x in folders.values() if _is_called(x, _TRAINING)]
    others = [x.name for x in folders.values() if _is_called(x, _HELD_OUT)]
    if trains and others and len(folders) <= len(trains) + len(others) + 1:  # One to predict.
        raise InputError(
            f"{path} holds {listed(trains + others)}, which seem to be parts of the data and not "
            "classes; give each part a folder for each class, and call the parts train and val"
        )
    return Parts(_folder_reader(path))


def _is_called(path: Path, words: Sequence[str]) -> bool:
    return not set(re.split(r"[-._ ]", path.name.lower())).isdisjoint(words)


def _idx_files(folder: Path) -> list[Path]:
    """The file for training and, if there is one, that for validation."""

    def having(words: Sequence[str]) -> list[Path]:
        return [x for x in files if _is_called(x, words)]

    if len(files := _idx.image_files(folder)) == 1:
        return files
    train = having(_TRAINING)
    held_out = next((found for word in _HELD_OUT if (found := having([word]))), [])
    if len(train) != 1 or len(held_out) != 1:
        raise InputError(
            f"{folder} has several sets of images: {listed(x.name for x in files)}; "
            "give one file as the data and another as the validation data"
        )
    return train + held_out
