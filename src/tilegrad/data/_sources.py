"""Reads training and validation data of any kind."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegrad._errors import InputError, format_shape, listed
from tilegrad.data._images import pictures
from tilegrad.data._images.formats import darknet, fashion, picture_tables, splits
from tilegrad.data._images.images import Images, ImageShape
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._samples import check_several, held_out
from tilegrad.data._tables import preparation, rows
from tilegrad.data._tables.columns import Table
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.formats import table_files
from tilegrad.data._tables.preparation import TableOptions
from tilegrad.data._tables.rows import Rows
from tilegrad.data._text import labelled_lines

Source = str | os.PathLike[str]

_UNREAD = {".7z", ".gz", ".json", ".jsonl", ".npy", ".tar", ".tgz", ".zip", *pictures.SUFFIXES}
_TABBED = ".tsv", ".tab"


@dataclass(frozen=True, kw_only=True)
class ReadOptions(TableOptions):
    """`shape` is the one that all images are brought to, or the longest side of pictures.
    `text_encoding` is that of the files of text, if the user has named it.
    """

    shape: ImageShape | int = 224
    seed: int = 0
    text_encoding: str | None = None


def _locate(
    source: Source | None, label: str | None = None, *, format_1: bool = False
) -> splits.Splits | Path:
    """Images, or else the file of a table or of text."""
    if source is None or source == fashion.NAME:
        return splits.fashion_mnist(whole=source is not None)
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist; give a folder or file of data, or {fashion.NAME}")
    if label is not None and path.suffix.lower() == darknet.SUFFIX and path.is_file():
        return path  # Many public tables are named like iris.data.
    if splits.holds_images(path):
        return splits.locate(path, format_1=format_1)
    if path.suffix.lower() in _UNREAD:
        raise InputError(
            f"{path} is not data that tilegrad reads; give a folder of class folders, IDX files "
            "named like train-images-idx3-ubyte.gz, an .npz, CIFAR's batches, a .data file, a CSV, "
            "Parquet or Excel table, or lines of labelled text. Unpack archives first"
        )
    return path


def _images(
    source: Source | None,
    shape: ImageShape,
    classes: Sequence[str],
    reading: ReadOptions,
    *,
    rescale: bool,
) -> Images:
    """The validation part. Pictures are always brought to `shape`, and arrays with `rescale`."""
    if isinstance(found := _locate(source, format_1=reading.format_1), Path):
        if reading.label is None and found.suffix.lower() not in table_files.SUFFIXES:
            raise InputError(
                f"{source} holds no images, and the model takes those; give other data"
            )
        wanted = [] if reading.label is None else [reading.label]
        table = table_files.read(found, wanted, reading.text_encoding)
        return picture_tables.for_model(table, reading.label, shape, classes)
    images = (found.held_out or found.train)(shape, classes)
    if images.shape != shape and not rescale:
        raise InputError(
            f"the images in {images.origin} are {format_shape(images.shape)}, and the model is "
            f"trained on {format_shape(shape)}; give data of the same kind"
        )
    return pictures.rescaled(images, shape)


def _file(source: Source | None, label: str | None) -> Path:
    if not isinstance(path := _locate(source, label), Path):
        raise InputError(f"{source} holds images, and the model takes none; give other data")
    return path


def _labelled_lines(path: Path, reading: ReadOptions) -> Table:
    """A file of labelled lines as a table. Raises if it is a table, which needs --label."""
    suffix, text_encoding = path.suffix.lower(), reading.text_encoding
    if suffix in _TABBED or suffix not in table_files.SUFFIXES:
        text = labelled_lines.text_of(path, text_encoding, may_guess=reading.format_1)
        is_like_lines = suffix not in _TABBED or labelled_lines.is_label_and_text(text)
        if reading.format_1 or (is_like_lines and not labelled_lines.is_table(text)):
            return labelled_lines.parse(text, path, fine_labels=reading.fine_labels)
    table = table_files.read(path, [], text_encoding)
    if table.positional:
        raise InputError(
            f"{path} is a table without a header; say which column to predict with --label and "
            f"its number, from 1 to {len(table.columns)}"
        )
    raise InputError(
        f"{path} is a table; say which column to predict with --label: "
        + listed(table.columns, most=30)
    )


def read_table(path: Path, encoding: Encoding, text_encoding: str | None = None) -> Table:
    """A table for a trained model, with its columns called as in training."""
    positional = encoding.column_count is not None
    wanted = [] if positional else [encoding.label or rows.LABEL, *encoding.names]
    return encoding.aligned(table_files.read(path, wanted, text_encoding, positional=positional))


def _training_table(path: Path, label: str, reading: ReadOptions) -> Table:
    if reading.format_1:
        return table_files.read_format_1(path, label, reading.text_encoding)
    return table_files.read(path, [label], reading.text_encoding)


def _validation_table(source: Source, like: Table, label: str, reading: ReadOptions) -> Table:
    path = _file(source, label)
    if reading.format_1:
        return _training_table(path, label, reading)
    wanted = [] if like.positional else list(like.columns)
    table = table_files.read(path, wanted, reading.text_encoding, positional=like.positional)
    if like.positional and len(table.columns) != len(like.columns):
        raise InputError(
            f"{path} has {len(table.columns)} columns, and {like.origin} has {len(like.columns)}; "
            "without a header, both must have the same ones"
        )
    return table


def _hold_out(images: Images, seed: int) -> tuple[Images, Images]:
    held, words = held_out(images.labels, seed, images.origin)
    return images._subset(~held), replace(images._subset(held), origin=words)


def _from_table(
    path: Path, valid: Source | None, label: str, reading: ReadOptions
) -> tuple[Images, Images] | tuple[Rows, Rows]:
    table = _training_table(path, label, reading)
    chosen = preparation.select(table, reading)
    if not (reading.encoding or reading.format_1) and (
        images := picture_tables.for_training(chosen, reading.shape)
    ):
        if valid is None:
            return _hold_out(images, reading.seed)
        reading = replace(reading, label=chosen.label)
        return images, _images(valid, images.shape, images.classes, reading, rescale=True)
    other = None if valid is None else _validation_table(valid, table, label, reading)
    return preparation.prepare(chosen, other, reading, reading.seed)


def read(
    source: Source | None, valid: Source | None, reading: ReadOptions
) -> tuple[Images, Images] | tuple[Rows, Rows]:
    """Training and validation samples. Without `valid`, some of `source` are held out."""
    shape, label = reading.shape, reading.label
    found = _locate(source, label, format_1=reading.format_1)
    if reading.fine_labels and (label is not None or not isinstance(found, Path)):
        raise InputError("--fine-labels is for lines of text, like COARSE:fine text; leave it out")
    if valid is not None:
        _locate(valid, label, format_1=reading.format_1)  # A wrong path shows before the long wait.
    if isinstance(found, Path) and label is not None:
        return _from_table(found, valid, label, reading)
    if label is not None:
        raise InputError("--label names a column of a table, and the data is images; leave it out")
    if reading.ignore or reading.categorical:
        raise InputError(
            "--ignore and --categorical are for a table; give --label, or leave them out"
        )
    if isinstance(found, Path):
        lines = preparation.select(_labelled_lines(found, reading), reading)
        other = None if valid is None else _labelled_lines(_file(valid, None), reading)
        return preparation.prepare(lines, other, reading, reading.seed)
    if reading.text_encoding is not None:
        raise InputError("--encoding is for a table or text, and the data is images; leave it out")
    train = found.train(shape, None)
    if rescale := not isinstance(shape, int):
        train = pictures.rescaled(train, shape)
    check_several(train.classes, train.origin)
    if valid is None and not found.held_out:
        return _hold_out(train, reading.seed)
    return train, _images(valid or source, train.shape, train.classes, reading, rescale=rescale)


def load(
    source: Source | None = None,
    *,
    valid: Source | None = None,
    label: str | int | None = None,
    classify: bool = False,
    ignore: str | Sequence[str | int] = (),
    categorical: str | Sequence[str | int] = (),
    encoding: str | None = None,
    side: int = 224,
    seed: int = 0,
) -> tuple[Images, Images] | tuple[Rows, Rows]:
    """Read training and validation data, from anything that `tilegrad train --data` takes.

    `label` is the column of a table to predict, by its name or its number from 1, and `classify`
    takes numbers there for classes. The columns in `ignore` are left out, and those in
    `categorical` are read as categories. `encoding` is that of a file of text, such as "cp932".
    Pictures larger than `side` are scaled down. Without `valid` or a validation part in `source`,
    `seed` picks a tenth of each class.
    """
    if side < 1:
        raise InputError(f"side must be at least 1 pixel, not {side}")
    reading = ReadOptions(
        shape=side,
        seed=seed,
        label=None if label is None else str(label),
        classify=classify,
        ignore=_names(ignore),
        categorical=_names(categorical),
        text_encoding=encoding,
    )
    return read(source, valid, reading)


def _names(columns: str | Sequence[str | int]) -> list[str]:
    return [columns] if isinstance(columns, str) else [str(each) for each in columns]


def load_held_out(
    source: Source | None,
    preprocessing: Preprocessing | Encoding,
    classes: Sequence[str],
    text_encoding: str | None = None,
    label: str | None = None,
) -> Images | Rows:
    """The validation part of `source`, or all of it if it has no parts, as a model expects it.

    `label` is for a table of pictures, in which it is otherwise the column that holds `classes`.
    """
    if isinstance(preprocessing, Preprocessing):
        reading = ReadOptions(label=label, text_encoding=text_encoding)
        return _images(source, preprocessing.shape, classes, reading, rescale=True)
    if label is not None:
        raise InputError("the run knows which column it predicts; leave out --label")
    path = _file(source, preprocessing.label)
    if preprocessing.label is None:
        reading = ReadOptions(fine_labels=preprocessing.fine_labels, text_encoding=text_encoding)
        table = _labelled_lines(path, reading)
    else:
        table = read_table(path, preprocessing, text_encoding)
    encoded = rows.encode(table, preprocessing, classes)
    preprocessing.warn_of_unseen(table)
    return encoded
