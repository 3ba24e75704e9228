"""A labelled table, or labelled lines of text, encoded for a model."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilegrad._graph.ops import Shape
from tilegrad._runtime.storage import Array
from tilegrad.data import _numbers
from tilegrad.data._columns import Column, Table, find_name, plain_value
from tilegrad.data._encoding import Encoding
from tilegrad.data._errors import InputError, listed
from tilegrad.data._features import Number, is_text
from tilegrad.data._samples import Samples, check_several, held_out, positions

LABEL, TEXT = "label", "text"
"""The columns of a table that was read from lines of text."""

MOST_CLASSES, _FEW_VALUES = 10_000, 20


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Samples):
    """`features` is float32, [count, width]. With text, `tokens` holds an array for each row."""

    features: Array
    tokens: Sequence[Array] | None
    labels: Array
    classes: Sequence[str]
    encoding: Encoding
    origin: str

    def __repr__(self) -> str:
        return f"Rows({len(self)} from {self.origin})"

    @property
    def noun(self) -> str:
        return "rows" if self.encoding.label else "texts"

    @property
    def shape(self) -> Shape:
        return self.encoding.shape

    @property
    def label_unit(self) -> float:
        return self.encoding.scale.std if self.encoding.scale else 1.0


def _labelled(table: Table, label: str) -> Table:
    present = table[label].present()
    if _numbers.is_numeric(table[label]):
        present = ~np.isnan(_numbers.read(table, label))
    if len(others := [x for x in table.columns.values() if x is not table[label]]) > 1:
        present &= np.logical_or.reduce([x.present() for x in others])  # Else it is a footnote.
    if not present.any():
        raise InputError(
            f"{table.origin} has no row with a value for {label!r} and another; give other data"
        )
    if present.all():
        return table
    warnings.warn(
        f"{table.origin}: leaving out {(~present).sum():,} of {len(table):,} rows, which have no "
        f"{label!r} or nothing else; the first is row {table.numbers[~present][0]}",
        stacklevel=2,
    )
    return table.subset(present)


def _class_names(table: Table, label: str, classes: Sequence[str] = ()) -> Column:
    """1 and 1.0 are one class. So are Yes and yes, spelled as in `classes` or as most often."""
    column = table[label]
    if not _numbers.is_numeric(column) or set(column.values) <= set(classes):
        ranked = [column.values[code] for code in np.argsort(column.counts(), kind="stable")]
        spellings = {plain_value(name): name for name in (*ranked, *classes)}
        return column.renamed(spellings[plain_value(name)] for name in column.values)
    numbers, codes = np.unique(_numbers.read(table, label), return_inverse=True)
    return Column([f"{number:.15g}" for number in numbers], codes)


def _classes(table: Table, label: str, classify: bool) -> tuple[str, ...]:
    """There are none for numbers, unless there are just two."""
    names = (found := _class_names(table, label)).values
    if not _numbers.is_numeric(table[label]):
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
    if lone := [
        name for name, count in zip(found.values, found.counts(), strict=True) if count == 1
    ]:
        warnings.warn(
            f"{table.origin}: check the classes that occur only once: {listed(lone)}", stacklevel=2
        )
    return tuple(names)


def _labels(table: Table, label: str, classes: Sequence[str]) -> Array:
    if not classes:
        return _numbers.read(table, label)
    names = _class_names(table, label, classes)
    return positions(names.values, classes, table.origin)[names.codes].astype(np.int32)


def encode(table: Table, encoding: Encoding, classes: Sequence[str]) -> Rows:
    table = _labelled(table, label := encoding.label or LABEL)
    labels = _labels(table, label, classes)
    if scale := encoding.scale:
        labels = ((labels - scale.mean) / scale.std).astype(np.float32)
    features, tokens = encoding.vectors(table), encoding.tokens(table)
    return Rows(features, tokens, labels, classes, encoding, table.origin)


@dataclass(frozen=True, kw_only=True)
class RowReading:
    """`label` is the column to predict, and None for lines of text. `classify` takes numbers there
    for classes. An `encoding` is that of trained weights.

    With `sequences`, columns of text become tokens, and without it a bag of words. Left open, they
    become tokens if there is nothing else to learn from, or if they hold more than short names.
    """

    label: str | None = None
    classify: bool = False
    fine_labels: bool = False
    sequences: bool | None = None
    embedding_width: int = Encoding.embedding_width
    encoding: Encoding | None = None


def _measured(table: Table, target: str, reading: RowReading) -> Encoding:
    names = [name for name in table.columns if name != target]
    texts = [name for name in names if reading.label is None or is_text(table[name])]
    if (sequences := reading.sequences) is None or reading.label is None:
        sequences = texts == names or any(_is_prose(table[name]) for name in texts)
    if sequences and not texts:
        texts = [name for name in names if not _numbers.is_numeric(table[name])]
    encoding = Encoding.measure(table, target, names, texts if sequences else ())
    return replace(encoding, embedding_width=reading.embedding_width)


def prepare(table: Table, valid: Table | None, reading: RowReading, seed: int) -> tuple[Rows, Rows]:
    """Training and validation rows, with an encoding that is measured on the first alone."""
    label = reading.label
    table = _labelled(table, label or LABEL)
    target = find_name(label or LABEL, table.columns) or LABEL
    classes = _classes(table, target, reading.classify or label is None)
    if valid is None:
        held, words = held_out(_labels(table, target, classes), seed, table.origin)
        table, valid = table.subset(~held), table.subset(held, words)
    if reading.encoding and find_name(target, reading.encoding.names):
        raise InputError(
            f"the weights read {target!r} as an input, so they cannot learn to predict it; "
            "leave out --weights"
        )
    encoding = replace(
        reading.encoding or _measured(table, target, reading),
        label=label and target,
        scale=None if classes else Number.measure(table, target),
        fine_labels=reading.fine_labels,
    )
    return encode(table, encoding, classes), encode(valid, encoding, classes)


def _is_prose(column: Column) -> bool:
    return bool(np.mean([len(value.split()) for value in column.values[:1000]]) >= 5)
