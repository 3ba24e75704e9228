"""Finds out what a path holds, and which part of it is for training and which is held out."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegrad.data import _fashion, _folders, _idx, _lists, _pictures
from tilegrad.data._errors import InputError, listed
from tilegrad.data._images import Images, ImageShape, hold_out, spelled

Source = str | os.PathLike[str]

_TRAINING = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing", "t10k")


@dataclass(frozen=True)
class _Parts:
    """Each part is a folder of class folders, an IDX file of images, or a list of pictures."""

    train: Path
    held_out: Path | None = None
    classes: Sequence[str] | None = None
    title: str | None = None
    listing: _lists.Listing | None = None

    def read(
        self, part: Path, shape: ImageShape | int, classes: Sequence[str] | None, rescale: bool
    ) -> Images:
        """Pictures are always brought to `shape`, and IDX images only with `rescale`."""
        if self.listing:
            return _lists.read(part, self.listing, shape, classes)
        if part.is_dir():
            return _folders.read(part, shape, classes)
        images = _idx.read(part, classes, self.classes)
        images = replace(images, origin=self.title or images.origin)
        if isinstance(shape, int) or images.shape == shape:
            return images
        if not rescale:
            raise InputError(
                f"the images in {part} are {spelled(images.shape)}, and the model is trained on "
                f"{spelled(shape)}; give data of the same kind"
            )
        return _pictures.rescaled(images, shape)


def _locate(source: Source | None) -> _Parts:
    if source is None:
        title = "the Fashion-MNIST sample (Zalando Research)"
        return replace(_locate(_fashion.SAMPLE), classes=_fashion.CLASSES, title=title)
    if source == _fashion.NAME:
        title = "Fashion-MNIST (Zalando Research)"
        return replace(_locate(_fashion.folder()), classes=_fashion.CLASSES, title=title)
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist; give a folder of data, or {_fashion.NAME}")
    if not path.is_dir() and path.suffix.lower() == _lists.SUFFIX:
        listing = _lists.describe(path)
        return _Parts(listing.train, listing.valid, listing=listing)
    if not path.is_dir():
        return _Parts(path)
    if files := _idx.image_files(path):
        return _idx_parts(path, files)
    folders = {folder.name.lower(): folder for folder in _folders.subfolders(path)}

    def first(names: Sequence[str]) -> Path | None:
        """A folder called test that holds only pictures has no labels to learn or to check."""
        found = (folders[name] for name in names if name in folders)
        return next((folder for folder in found if _folders.subfolders(folder)), None)

    train, held_out = first(_TRAINING), first(_HELD_OUT)
    return _Parts(train, held_out) if train else _Parts(path)


def _idx_parts(folder: Path, files: list[Path]) -> _Parts:
    def having(words: Sequence[str]) -> list[Path]:
        return [x for x in files if set(re.split(r"[-._]", x.name.lower())) & set(words)]

    if len(files) == 1:
        return _Parts(files[0])
    train = having(_TRAINING)
    held_out = next((found for word in _HELD_OUT if (found := having([word]))), [])
    if len(train) != 1 or len(held_out) != 1:
        raise InputError(
            f"{folder} has several sets of images: {listed(x.name for x in files)}; "
            "give one file as the data and another as the validation data"
        )
    return _Parts(train[0], held_out[0])


def load(
    source: Source | None = None, *, valid: Source | None = None, side: int = 224, seed: int = 0
) -> tuple[Images, Images]:
    """Read training and validation images into memory.

    `source` is a folder of class folders, a folder of IDX files, an IDX file, a Darknet .data
    file, "fashion-mnist", or None for the sample of Fashion-MNIST in the package. Pictures larger
    than `side` are scaled down. Without `valid` or a validation part in `source`, `seed` picks a
    tenth of each class.
    """
    return load_as(side, source, valid, seed)


def load_as(
    shape: ImageShape | int, source: Source | None, valid: Source | None, seed: int
) -> tuple[Images, Images]:
    """`shape` is the one that all images are brought to, or the longest side of pictures."""
    parts, rescale = _locate(source), not isinstance(shape, int)
    other = None if valid is None else _locate(valid)
    train = parts.read(parts.train, shape, None, rescale)
    if len(train.classes) < 2:
        raise InputError(
            f"{train.origin} has only the class {train.classes[0]!r}; give data with at least two"
        )
    if other:
        return train, other.read(other.held_out or other.train, train.shape, train.classes, rescale)
    if parts.held_out:
        return train, parts.read(parts.held_out, train.shape, train.classes, rescale)
    return hold_out(train, seed)


def load_held_out(
    source: Source | None, shape: ImageShape, classes: Sequence[str], *, rescale: bool = False
) -> Images:
    """The validation part of `source`, or all of it if it has no parts, as a model expects it."""
    parts = _locate(source)
    return parts.read(parts.held_out or parts.train, shape, classes, rescale)
