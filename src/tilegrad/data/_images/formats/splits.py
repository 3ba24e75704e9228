"""Finds out which images a path holds, and which of them are for training and which held out."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegrad._errors import InputError, listed
from tilegrad.data._images.formats import cifar, darknet, fashion, folders, idx, npz
from tilegrad.data._images.formats.folders import HELD_OUT, TRAINING, is_called
from tilegrad.data._images.images import Images, ImageShape

Reader = Callable[[ImageShape | int, Sequence[str] | None], Images]
"""Reads images, given their shape or longest side, and the classes of a trained model if any."""


@dataclass(frozen=True)
class Splits:
    train: Reader
    held_out: Reader | None = None


def holds_images(path: Path) -> bool:
    suffixes = npz.SUFFIX, cifar.SUFFIX, darknet.SUFFIX
    return path.is_dir() or path.suffix.lower() in suffixes or idx.is_images(path)


def fashion_mnist(*, whole: bool) -> Splits:
    title = ("Fashion-MNIST" if whole else "the Fashion-MNIST sample") + " (Zalando Research)"

    def reader(path: Path) -> Reader:
        return lambda _, classes: replace(idx.read(path, classes, fashion.CLASSES), origin=title)

    return _splits(reader, *_idx_files(fashion.folder() if whole else fashion.SAMPLE))


def locate(path: Path, *, format_1: bool = False) -> Splits:
    """With `format_1`, the images are those that a checkpoint of that format began with."""
    if path.is_dir():
        return _in_folder(path, format_1)
    match path.suffix.lower():
        case darknet.SUFFIX:
            listing = darknet.describe(path, may_guess=format_1)
            return _splits(
                lambda file: lambda shape, classes: darknet.read(file, listing, shape, classes),
                listing.train,
                listing.valid,
            )
        case npz.SUFFIX:
            return _splits(
                lambda keys: lambda _, classes: npz.read(path, keys, classes),
                npz.find(path, [*TRAINING, ""]),
                npz.find(path, HELD_OUT),
            )
        case cifar.SUFFIX:
            return Splits(_cifar_reader([path], format_1))
    return Splits(_idx_reader(path))


def _splits(reader: Callable[..., Reader], train: object, held_out: object = None) -> Splits:
    return Splits(reader(train), reader(held_out) if held_out else None)


def _idx_reader(path: Path) -> Reader:
    return lambda _, classes: idx.read(path, classes, None)


def _cifar_reader(paths: Sequence[Path], format_1: bool) -> Reader:
    return lambda _, classes: cifar.read(paths, classes, may_guess=format_1)


def _folder_reader(folder: Path, format_1: bool) -> Reader:
    return lambda shape, classes: folders.read(folder, shape, classes, any_folders=format_1)


def _is_called_in_format_1(path: Path, words: Sequence[str]) -> bool:
    """Unlike in `is_called`, neither a capital nor a digit ends a word."""
    return not set(re.split(r"[-._ ]", path.name.lower())).isdisjoint(words)


def _in_folder(path: Path, format_1: bool) -> Splits:
    has_word = _is_called_in_format_1 if format_1 else is_called
    if idx.image_files(path):
        return _splits(_idx_reader, *_idx_files(path, has_word))
    if (batches := cifar.batches(path))[0]:
        return _splits(lambda paths: _cifar_reader(paths, format_1), *batches)
    by_name = {folder.name.lower(): folder for folder in folders.subfolders(path)}

    def first(names: Sequence[str]) -> Path | None:
        """The first folder with one of these names that has class folders in it."""
        found = (by_name[name] for name in names if name in by_name)
        return next((folder for folder in found if folders.subfolders(folder)), None)

    if train := first(TRAINING):
        return _splits(lambda folder: _folder_reader(folder, format_1), train, first(HELD_OUT))
    trains = [x.name for x in by_name.values() if has_word(x, TRAINING)]
    others = [x.name for x in by_name.values() if has_word(x, HELD_OUT)]
    if trains and others and len(by_name) <= len(trains) + len(others) + 1:  # One to predict.
        raise InputError(
            f"{path} holds {listed(trains + others)}, which seem to be parts of the data and not "
            "classes; give each part a folder for each class, and call the parts train and val"
        )
    return Splits(_folder_reader(path, format_1))


def _idx_files(
    folder: Path, has_word: Callable[[Path, Sequence[str]], bool] = is_called
) -> list[Path]:
    """The file for training and, if there is one, that for validation."""

    def having(words: Sequence[str]) -> list[Path]:
        return [x for x in files if has_word(x, words)]

    if len(files := idx.image_files(folder)) == 1:
        return files
    train = having(TRAINING)
    held_out = next((found for word in HELD_OUT if (found := having([word]))), [])
    if len(train) != 1 or len(held_out) != 1:
        raise InputError(
            f"{folder} has several sets of images: {listed(x.name for x in files)}; "
            "give one file as the data and another as the validation data"
        )
    return train + held_out
