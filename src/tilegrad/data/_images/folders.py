"""Class folders: each folder is named for a class, and holds its pictures."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError
from tilegrad.data._images import pictures
from tilegrad.data._images.images import Images, ImageShape
from tilegrad.data._samples import positions


def subfolders(folder: Path) -> list[Path]:
    return sorted(x for x in folder.iterdir() if x.is_dir() and not pictures.is_hidden(x.name))


def read(folder: Path, shape: ImageShape | int, classes: Sequence[str] | None = None) -> Images:
    """`shape` is that of the result, or the longest side that it may have."""
    # macOS spells accents as two characters where other systems use one.
    found = [(unicodedata.normalize("NFC", x.name), pictures.find(x)) for x in subfolders(folder)]
    found = [(name, paths) for name, paths in found if paths]
    if not found:
        raise InputError(
            f"{folder} has no IDX files, CIFAR batches or class folders with pictures; "
            f"give each class a folder, as in {folder / 'cats' / '1.jpg'}"
        )
    names = [name for name, _ in found]
    classes = sorted(set(names)) if classes is None else classes
    labels = np.repeat(positions(names, classes, folder), [len(paths) for _, paths in found])
    paths = [path for _, paths in found for path in paths]
    return pictures.labelled(paths, labels, classes, shape, str(folder))
