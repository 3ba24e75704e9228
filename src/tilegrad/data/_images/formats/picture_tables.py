"""A table with a column of paths of pictures, and another of their classes."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tilegrad._errors import InputError, listed
from tilegrad.data._images import pictures
from tilegrad.data._images.formats import folders
from tilegrad.data._images.images import Images, ImageShape
from tilegrad.data._tables import numbers
from tilegrad.data._tables.columns import Table, plain_value
from tilegrad.data._tables.labels import classes_of, labelled, labels_of
from tilegrad.data._tables.preparation import Selection

_MOST_NUMBERED_CLASSES = 20
_TRIED = 20


def _exists(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises for a name that is too long)


def _relative(cell: str) -> str:
    return os.fsdecode(cell.replace("\\", "/").encode())  # Names are UTF-8 in any locale.


def _folder(table: Table, name: str) -> Path | None:
    """The folder that a column's paths start from: the table's, the working directory, or one
    beside the table. None if the first pictures are in none of those.
    """
    file = Path(table.origin)
    some = [_relative(cell) for cell in table[name].values[:_TRIED] if cell]

    def holding(places: Iterable[Path]) -> list[Path]:
        counts = {place: sum(_exists(place / cell) for cell in some) for place in places}
        return [place for place, count in counts.items() if 0 < count == max(counts.values())]

    if found := holding([file.parent, Path()]):
        return found[0]
    found = holding(folders.subfolders(file.parent))
    found = [place for place in found if place.name.lower() == file.stem.lower()] or found
    if len(found) > 1:
        raise InputError(
            f"{file} lists pictures that are in each of {listed(map(str, found))}; "
            f"begin the paths in {name!r} with their folder"
        )
    return found[0] if found else None


def _columns_of_pictures(table: Table, names: Iterable[str]) -> list[str]:
    return [name for name in names if numbers.mostly(table[name], pictures.is_picture)]


def _only(table: Table, columns: Sequence[str]) -> str:
    if not columns:
        raise InputError(
            f"{table.origin} holds no images, and the model takes those; give other data, "
            "or add a column with the pictures' paths"
        )
    if len(columns) > 1:
        raise InputError(
            f"{table.origin} has several columns of pictures, {listed(columns)}; "
            "leave one in the file or, to train, give the others to --ignore"
        )
    return columns[0]


def _paths(table: Table, name: str) -> list[Path]:
    column, folder = table[name], _folder(table, name) or Path(table.origin).parent
    paths = [folder / _relative(cell) for cell in column.values]
    for cell, path in zip(column.values, paths, strict=True):
        if not _exists(path):
            raise InputError(
                f"{table.place(name, cell)}: there is no picture {cell[:200]!r} in "
                f"{folder.absolute()}; give its path from the table's folder, or remove the row"
            )
    return [paths[code] for code in column.codes.tolist()]


def paths_in(table: Table) -> list[Path]:
    """Each row's picture."""
    return _paths(table, _only(table, _columns_of_pictures(table, table.columns)))


def for_training(chosen: Selection, shape: ImageShape | int) -> Images | None:
    """The pictures that a table lists, or None if it is to be learned from its own cells."""
    table, label = chosen.table, chosen.label
    columns = _columns_of_pictures(table, (x for x in chosen.inputs if x not in chosen.categorical))
    found = [name for name in columns if len(chosen.inputs) == 1 or _folder(table, name)]
    if not found:
        if columns:
            warnings.warn(
                f"{table.origin}: the pictures in {columns[0]!r} are not there, so the model "
                "learns from the other columns; to use them, give paths from the table's folder",
                stacklevel=2,
            )
        return None
    name, values = _only(table, found), table[label].values
    is_few = len(values) <= _MOST_NUMBERED_CLASSES and all(map(str.isdecimal, values))
    if not (classes := classes_of(table, label, chosen.classify or is_few)):
        raise InputError(
            f"{label!r} holds numbers, and pictures can only be classified; give --classify if "
            f"those stand for classes, or give {name!r} to --ignore to learn from the other columns"
        )
    labels = labels_of(table, label, classes)
    images = pictures.labelled(_paths(table, name), labels, classes, shape, table.origin)
    uses = dict.fromkeys(chosen.inputs, "left out: the model sees only the pictures")
    return replace(images, _column_uses=chosen.uses(classes, uses | {name: "pictures"}))


def _label_column(table: Table, classes: Sequence[str]) -> str:
    known = {"", *map(plain_value, classes)}
    found = [
        name
        for name, column in table.columns.items()
        if any(column.values) and known.issuperset(map(plain_value, column.values))
    ]
    if len(found) != 1:
        raise InputError(
            f"{table.origin} has {'several columns' if found else 'no column'} with only the "
            f"model's classes; say which holds the labels with --label: "
            f"{listed(found or table.columns)}"
        )
    return found[0]


def for_model(table: Table, label: str | None, shape: ImageShape, classes: Sequence[str]) -> Images:
    """The labelled pictures for a model of this shape and these classes.

    Without a `label`, it is the one column that holds nothing but those classes.
    """
    columns = _columns_of_pictures(table, table.columns)
    name = _only(table, [name for name in columns if _folder(table, name)] or columns)
    label = _label_column(table, classes) if label is None else table.chosen(label)
    table = labelled(table.keeping(label, classes), label)
    labels = labels_of(table, label, classes)
    return pictures.labelled(_paths(table, name), labels, classes, shape, table.origin)
