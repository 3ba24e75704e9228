"""Class folders: each folder is named for a class, and holds its pictures."""

import re
import string
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad.data._images import pictures
from tilegrad.data._images.images import Images, ImageShape
from tilegrad.data._samples import positions

TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "test", "testing", "t10k")
_CONTAINER = re.compile(
    r"(all|my|raw|sample|example)?[-_ ]?(data|datasets?|images?|imgs?|jpegimages|pictures|"
    r"examples?|samples?|masks?|labels?|annotations?|segmentation(class|object)|thumbnails|"
    r"outputs?|results|unlabell?ed|unsorted)[-_ ]?\d*"
)
"""Names that say what kind of files a folder holds, and not what they show."""


def is_called(path: Path, words: Sequence[str]) -> bool:
    """Whether one of the words of a file's or folder's name is among `words`."""
    parts = re.split(r"[-._ ]|(?<=[a-z])(?=[A-Z])", path.name)
    return any(part.lower().rstrip(string.digits) in words for part in parts)


def subfolders(folder: Path) -> list[Path]:
    return sorted(x for x in folder.iterdir() if x.is_dir() and not pictures.is_hidden(x.name))


def _check_are_classes(folder: Path, found: Mapping[Path, Sequence[Path]]) -> None:
    """Raises if the folders in `found` are plainly no classes, and warns if they may not be.

    `found` has the pictures at any depth in each.
    """
    inner = {
        each: sorted({x.parts[len(each.parts)] for x in paths if x.parent != each})
        for each, paths in found.items()
    }
    nested = [each for each, names in inner.items() if len(names) > 1]
    containers = [each for each in found if _CONTAINER.fullmatch(each.name.lower())]
    splits = [each for each in found if is_called(each, HELD_OUT)]
    deeper = [each for each in nested if each in containers or len(found) == 1]
    if deeper or (containers and len(containers) + len(splits) == len(found)):
        advice = f"give each class a folder, as in {folder / 'cats' / '1.jpg'}"
        if deeper:
            advice = f"give {deeper[0]} as the data, which holds {listed(inner[deeper[0]], 4)}"
        raise InputError(
            f"the folders in {folder} do not seem to be classes: "
            f"{listed(each.name for each in found)}; {advice}"
        )
    if doubtful := [each.name for each in found if each in containers or each in splits]:
        warnings.warn(
            f"{folder}: taking {listed(doubtful)} for classes like the others; "
            "move away any folder that is not one",
            stacklevel=2,
        )
    elif nested:
        warnings.warn(
            f"{folder}: taking {nested[0].name!r} for one class, with the pictures of its folders "
            f"{listed(inner[nested[0]], 4)}; if those are classes, give {nested[0]} as the data",
            stacklevel=2,
        )


def read(
    folder: Path,
    shape: ImageShape | int,
    classes: Sequence[str] | None = None,
    *,
    any_folders: bool = False,
) -> Images:
    """The pictures in class folders. `shape` is that of the result, or its longest side.

    With `any_folders`, those whose names or contents speak against it are classes too.
    """
    found = {each: paths for each in subfolders(folder) if (paths := pictures.find(each))}
    if not found:
        raise InputError(
            f"{folder} has no IDX files, CIFAR batches or class folders with pictures; "
            f"give each class a folder, as in {folder / 'cats' / '1.jpg'}"
        )
    # macOS spells accents as two characters where other systems use one.
    names = [unicodedata.normalize("NFC", each.name) for each in found]
    if classes is None:
        if not any_folders:
            _check_are_classes(folder, found)
        classes = sorted(set(names))
    labels = np.repeat(positions(names, classes, folder), [len(paths) for paths in found.values()])
    paths = [path for paths in found.values() for path in paths]
    return pictures.labelled(paths, labels, classes, shape, str(folder))
