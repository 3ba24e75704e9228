"""Reads training and validation data of any kind."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegrad._errors import InputError, listed
from tilegrad.data._images import fashion, pictures, splits
from tilegrad.data._images.images import Images, ImageShape, spelled
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._samples import check_several, held_out
from tilegrad.data._tables import rows, table_files
from tilegrad.data._tables.columns import Table
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.rows import RowReading, Rows
from tilegrad.data._text import labelled_lines

Source = str | os.PathLike[str]

_UNREAD = {".7z", ".gz", ".json", ".jsonl", ".npy", ".ods", ".parquet", ".tar", ".tgz", ".xls"}
_UNREAD |= {".xlsx", ".zip", *pictures.SUFFIXES}


@dataclass(frozen=True, kw_only=True)
class Reading(RowReading):
    """`shape` is the one that all images are brought to, or the longest side of pictures."""

    shape: ImageShape | int = 224
    seed: int = 0


def _locate(source: Source | None) -> splits.Splits | Path:
    """Images, or else the file of a table or of text."""
    if source is None or source == fashion.NAME:
        return splits.fashion_mnist(whole=source is not None)
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist; give a folder or file of data, or {fashion.NAME}")
    if splits.holds_images(path):
        return splits.locate(path)
    if path.suffix.lower() in _UNREAD:
        raise InputError(
            f"{path} is not data that tilegrad reads; give a folder of class folders, IDX files "
            "named like train-images-idx3-ubyte.gz, an .npz, CIFAR's batches, a .data file, a CSV "
            "table, or lines of labelled text. Unpack archives first"
        )
    return path


def _images(
    source: Source | None, shape: ImageShape, classes: Sequence[str], *, rescale: bool
) -> Images:
    """The validation part. Pictures are always brought to `shape`, and arrays with `rescale`."""
    if isinstance(parts := _locate(source), Path):
        raise InputError(f"{source} holds no images, and the model takes those; give other data")
    images = (parts.held_out or parts.train)(shape, classes)
    if images.shape != shape and not rescale:
        raise InputError(
            f"the images in {images.origin} are {spelled(images.shape)}, and the model is trained "
            f"on {spelled(shape)}; give data of the same kind"
        )
    return pictures.rescaled(images, shape)


def _table(source: Source | None, label: str | None, fine_labels: bool) -> Table:
    if not isinstance(path := _locate(source), Path):
        raise InputError(f"{source} holds images, and the model takes none; give other data")
    if label is not None:
        return table_files.read(path, [label])
    if path.suffix.lower() in table_files.SUFFIXES:
        raise InputError(
            f"{path} is a table; say which column to predict with --label: "
            + listed(table_files.read(path, []).columns, most=30)
        )
    return labelled_lines.read(path, fine_labels=fine_labels)


def read(
    source: Source | None, valid: Source | None, reading: Reading
) -> tuple[Images, Images] | tuple[Rows, Rows]:
    parts, shape, label = _locate(source), reading.shape, reading.label
    if reading.fine_labels and (label is not None or not isinstance(parts, Path)):
        raise InputError("--fine-labels is for lines of text, like COARSE:fine text; leave it out")
    if isinstance(parts, Path):
        table = _table(source, label, reading.fine_labels)
        other = None if valid is None else _table(valid, label, reading.fine_labels)
        return rows.prepare(table, other, reading, reading.seed)
    if label is not None:
        raise InputError("--label names a column of a table, and the data is images; leave it out")
    if valid is not None:
        _locate(valid)  # A wrong path shows before the long wait.
    train = parts.train(shape, None)
    if rescale := not isinstance(shape, int):
        train = pictures.rescaled(train, shape)
    check_several(train.classes, train.origin)
    if valid is not None or parts.held_out:
        return train, _images(valid or source, train.shape, train.classes, rescale=rescale)
    held, words = held_out(train.labels, reading.seed, train.origin)
    return train._subset(~held), replace(train._subset(held), origin=words)


def load(
    source: Source | None = None,
    *,
    valid: Source | None = None,
    label: str | None = None,
    classify: bool = False,
    side: int = 224,
    seed: int = 0,
) -> tuple[Images, Images] | tuple[Rows, Rows]:
    """Read training and validation data, from anything that `tilegrad train --data` takes.

    `label` is the column of a table to predict, and `classify` takes numbers there for classes.
    Pictures larger than `side` are scaled down. Without `valid` or a validation part in `source`,
    `seed` picks a tenth of each class.
    """
    if side < 1:
        raise InputError(f"side must be at least 1 pixel, not {side}")
    return read(source, valid, Reading(shape=side, seed=seed, label=label, classify=classify))


def load_held_out(
    source: Source | None, preprocessing: Preprocessing | Encoding, classes: Sequence[str]
) -> Images | Rows:
    """The validation part of `source`, or all of it if it has no parts, as a model expects it."""
    if isinstance(preprocessing, Preprocessing):
        return _images(source, preprocessing.shape, classes, rescale=True)
    table = _table(source, preprocessing.label, preprocessing.fine_labels)
    return rows.encode(table, preprocessing, classes)
