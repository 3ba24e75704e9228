"""A labelled table, or labelled lines of text, encoded for a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._graph.ops import Shape
from tilegrad.data._samples import Samples
from tilegrad.data._tables.columns import Table
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.labels import labelled, labels_of
from tilegrad.data._tables.matrix import LazyMatrix

LABEL, TEXT = "label", "text"
"""The columns of a table that was read from lines of text."""


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Samples):
    """Inputs and labels. With text, `tokens` holds an array for each row."""

    _matrix: Array | LazyMatrix
    tokens: Sequence[Array] | None
    labels: Array
    classes: Sequence[str]
    _encoding: Encoding
    origin: str
    _column_uses: Mapping[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Rows({len(self)} from {self.origin})"

    @property
    def features(self) -> Array:
        """The inputs other than text, as float32 [count, width]."""
        return np.asarray(self._matrix)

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
    """The rows that have a label, for a model with this encoding and these classes."""
    label = encoding.label or LABEL
    table = labelled(table.keeping(label, classes), label)
    labels = labels_of(table, label, classes)
    if scale := encoding.scale:
        labels = ((labels - scale.mean) / scale.std).astype(np.float32)
    features, tokens = encoding.vectors(table), encoding.tokens(table)
    return Rows(features, tokens, labels, classes, encoding, table.origin)


def unlabelled(table: Table, encoding: Encoding) -> Rows:
    """All rows, to predict from. Their labels are zeros. A warning names unseen categories."""
    features, tokens = encoding.vectors(table), encoding.tokens(table)
    encoding.warn_of_unseen(table)
    return Rows(features, tokens, np.zeros(len(table), np.int32), (), encoding, table.origin)
