"""The column of a table that is to be predicted, as classes or as values."""

import warnings
from collections.abc import Sequence

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad._graph.dtypes import Array
from tilegrad.data._samples import check_several, positions
from tilegrad.data._tables import numbers
from tilegrad.data._tables.columns import MISSING, Column, Table, plain_value

MOST_CLASSES, _FEW_VALUES = 10_000, 20


def _is_numeric(labels: Column) -> bool:
    """Lines of text may have labels like NA or ?, which count as names and not as gaps."""
    named = ("name" if value and value.lower() in MISSING else value for value in labels.values)
    return numbers.is_numeric(Column(list(named), labels.codes))


def labelled(table: Table, label: str) -> Table:
    """The rows that have a label and some other value. A warning counts the rest."""
    present = table[label].present()
    if _is_numeric(table[label]):
        present = ~np.isnan(numbers.read(table, label))
    name = table.name_of(label)
    if len(others := [column for other, column in table.columns.items() if other != name]) > 1:
        present &= np.logical_or.reduce([x.present() for x in others])  # Else it is a footnote.
    if not present.any():
        raise InputError(
            f"{table.origin} has no row with a value for {label!r} and another; give other data"
        )
    if present.all():
        return table
    markers = [x for x in table.as_written(label).subset(~present).values if x.lower() in MISSING]
    advice = ""
    if any(markers) and not _is_numeric(table[label]):
        advice = f". If {max(markers)!r} is a class, train with the label as --categorical"
    warnings.warn(
        f"{table.origin}: leaving out {(~present).sum():,} of {len(table):,} rows, which have no "
        f"{label!r} or nothing else; the first is row {table.numbers[~present][0]}{advice}",
        stacklevel=2,
    )
    return table.subset(present)


def _class_names(table: Table, label: str, classes: Sequence[str] = ()) -> Column:
    """The label column with one spelling for each class, such as 1 for 1.0 and Yes for YES.

    That is the spelling in `classes`, or else the commonest.
    """
    column = table[label]
    if not _is_numeric(column) or set(column.values) <= set(classes):
        ranked = [column.values[code] for code in np.argsort(column.counts(), kind="stable")]
        spellings = {plain_value(name): name for name in (*ranked, *classes)}
        return column.renamed(spellings[plain_value(name)] for name in column.values)
    values, codes = np.unique(numbers.read(table, label), return_inverse=True)
    return Column([f"{number:.15g}" for number in values], codes)


def classes_of(table: Table, label: str, classify: bool) -> tuple[str, ...]:
    """The class names, sorted. Numbers give none, unless there are two or `classify` is set."""
    names = (found := _class_names(table, label)).values
    if not _is_numeric(table[label]):
        names = sorted(names)
    elif len(names) > 2 and not classify:
        if len(names) <= _FEW_VALUES and all(name.isdecimal() for name in names):
            warnings.warn(
                f"{label!r} holds numbers, so the model will estimate a value; "
                f"if they stand for {len(names)} classes, give --classify",
                stacklevel=2,
            )
        return ()
    check_several(names, table.origin)
    if len(names) > MOST_CLASSES:
        raise InputError(
            f"{table.origin} has {len(names):,} different labels, and there may be "
            f"{MOST_CLASSES:,} classes; check that {label!r} holds the labels"
        )
    counts = zip(found.values, found.counts(), strict=True)
    if lone := [name for name, count in counts if count == 1]:
        warnings.warn(
            f"{table.origin}: check the classes that occur only once: {listed(lone)}", stacklevel=2
        )
    return tuple(names)


def labels_of(table: Table, label: str, classes: Sequence[str]) -> Array:
    """Each row's place among the `classes` or, without those, its value."""
    if not classes:
        return numbers.read(table, label)
    names = _class_names(table, label, classes)
    return positions(names.values, classes, table.origin)[names.codes].astype(np.int32)
