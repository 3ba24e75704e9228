"""A labelled table, or labelled lines of text, encoded for a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._graph.ops import Shape
from tilegrad.data._samples import Samples, held_out
from tilegrad.data._tables import numbers
from tilegrad.data._tables.columns import Column, Table, find_name
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.features import Number, is_text
from tilegrad.data._tables.labels import classes_of, labelled, labels_of

LABEL, TEXT = "label", "text"
"""The columns of a table that was read from lines of text."""


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Samples):
    """`features` is float32, [count, width]. With text, `tokens` holds an array for each row."""

    features: Array
    tokens: Sequence[Array] | None
    labels: Array
    classes: Sequence[str]
    _encoding: Encoding
    origin: str

    def __repr__(self) -> str:
        return f"Rows({len(self)} from {self.origin})"

    @property
    def _noun(self) -> str:
        return "rows" if self._encoding.label else "texts"

    @property
    def shape(self) -> Shape:
        return self._encoding.shape

    @property
    def _label_unit(self) -> float:
        return self._encoding.scale.std if self._encoding.scale else 1.0


def encode(table: Table, encoding: Encoding, classes: Sequence[str]) -> Rows:
    table = labelled(table, label := encoding.label or LABEL)
    labels = labels_of(table, label, classes)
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


def _is_prose(column: Column) -> bool:
    return bool(np.mean([len(value.split()) for value in column.values[:1000]]) >= 5)


def _measured(table: Table, target: str, reading: RowReading) -> Encoding:
    names = [name for name in table.columns if name != target]
    texts = [name for name in names if reading.label is None or is_text(table[name])]
    if (sequences := reading.sequences) is None or reading.label is None:
        sequences = texts == names or any(_is_prose(table[name]) for name in texts)
    if sequences and not texts:
        texts = [name for name in names if not numbers.is_numeric(table[name])]
    encoding = Encoding.measure(table, target, names, texts if sequences else ())
    return replace(encoding, embedding_width=reading.embedding_width)


def prepare(table: Table, valid: Table | None, reading: RowReading, seed: int) -> tuple[Rows, Rows]:
    """Training and validation rows, with an encoding that is measured on the first alone."""
    label = reading.label
    table = labelled(table, label or LABEL)
    target = find_name(label or LABEL, table.columns) or LABEL
    classes = classes_of(table, target, reading.classify or label is None)
    if valid is None:
        held, words = held_out(labels_of(table, target, classes), seed, table.origin)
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
