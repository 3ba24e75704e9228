"""How a table's rows, or lines of text, become a model's input."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Shape
from tilegrad.data._tables import dates
from tilegrad.data._tables.columns import Table
from tilegrad.data._tables.features import CYCLES, Category, Date, Feature, Number, Words
from tilegrad.data._tables.matrix import LazyMatrix
from tilegrad.data._text import tokenizer, word_vectors

MOST_VOCABULARY = 50_000
UNKNOWN = 0
"""The token of every word that the vocabulary lacks. Its first word has token 1."""


class TextShape(NamedTuple):
    """The number of different tokens, the width of their embeddings, and that of other features."""

    tokens: int
    width: int
    features: int


def _text(given: object) -> str:
    if not isinstance(given, str):
        raise TypeError(f"{given!r} stands in the place of a name")
    return given


def _number(fields: Mapping[str, Any]) -> Number:
    name, mean, std = _text(fields["name"]), float(fields["mean"]), float(fields["std"])
    if not (math.isfinite(mean) and 0 < std < math.inf):
        raise ValueError(f"{name!r} must have a mean and a positive std")
    return Number(name, mean, std, bool(fields["gaps"]), _text(fields.get("unit", "")))


def _feature(fields: Mapping[str, Any]) -> Feature:
    name = _text(fields["name"])
    match fields["kind"]:
        case "number":
            return _number(fields)
        case "category":
            return Category(name, tuple(map(_text, fields["values"])))
        case "words" if fields["values"]:
            return Words(name, tuple(map(_text, fields["values"])))
        case "date":
            cycles, order = tuple(fields["cycles"]), fields["order"]
            if set(cycles) <= set(CYCLES) and order in (None, *dates.ORDERS):
                return Date(name, _number(fields["days"]), cycles, order)
    raise ValueError(f"{name!r} is no feature that this tilegrad knows")


def vocabulary_of(table: Table, names: Sequence[str]) -> tuple[str, ...]:
    """The commonest words in these columns."""
    texts = (text for name in names for text in table[name].values)
    counts = Counter(word for text in texts for word in tokenizer.split(text))
    return tokenizer.commonest(counts, MOST_VOCABULARY)


@dataclass(frozen=True)
class Encoding:
    """`features` stand side by side in one vector. The columns in `texts` are joined, and become
    a sequence of tokens.

    `label` is the column to predict, and None for lines of text. A model that regresses gives
    (value - mean) / std, with those of `scale`. `column_count` is set for a table without a header,
    whose columns are called by their numbers.
    """

    label: str | None
    features: tuple[Feature, ...]
    texts: tuple[str, ...] = ()
    vocabulary: tuple[str, ...] = ()
    embedding_width: int = 128
    scale: Number | None = None
    fine_labels: bool = False
    column_count: int | None = None

    @staticmethod
    def from_dict(given: Mapping[str, Any]) -> "Encoding":
        """The inverse of `dataclasses.asdict`."""
        label, count = given["label"], given.get("column_count")
        if count is not None and not 1 <= int(label) <= int(count):
            raise ValueError("the label must be the number of a column")
        if not 0 < int(given["embedding_width"]) <= word_vectors.MOST_WIDTH:
            raise ValueError(f"embedding_width must be from 1 to {word_vectors.MOST_WIDTH:,}")
        return Encoding(
            None if label is None else _text(label),
            tuple(map(_feature, given["features"])),
            tuple(map(_text, given["texts"])),
            tuple(map(_text, given["vocabulary"])),
            int(given["embedding_width"]),
            None if given["scale"] is None else _number(given["scale"]),
            bool(given["fine_labels"]),
            None if count is None else int(count),
        )

    @property
    def names(self) -> list[str]:
        """The columns that a model reads."""
        return [*(feature.name for feature in self.features), *self.texts]

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    @property
    def shape(self) -> Shape:
        if self.texts:
            return TextShape(len(self.vocabulary) + 1, self.embedding_width, self.width)
        return (self.width,)

    @property
    def plain_features(self) -> list[Number | Category | Words]:
        """The features, with each date in its parts."""
        parts = (x.parts if isinstance(x, Date) else [x] for x in self.features)
        return [part for each in parts for part in each]

    def aligned(self, table: Table) -> Table:
        """A table without a header, numbered as in training. It may lack the label's column."""
        count, label = self.column_count, int(self.label or 0) if self.column_count else 0
        if count is None or len(table.columns) == count:
            return table
        if len(table.columns) != count - 1:
            raise InputError(
                f"{table.origin} has {len(table.columns)} columns; give the {count} that the "
                f"training data had, or all of those but the label in column {label}"
            )
        inputs = [str(number) for number in range(1, count + 1) if number != label]
        return table.renamed(dict(zip(table.columns, inputs, strict=True)))

    def warn_of_unseen(self, table: Table) -> None:
        """Warn of each column with categories that the model has no input for."""
        for feature in self.features:
            if isinstance(feature, Category) and (unseen := feature.unseen(table)):
                warnings.warn(
                    f"{table.origin}: in {sum(unseen.values()):,} of {len(table):,} rows, "
                    f"{feature.name!r} has a value that was unseen or rare in training, and so "
                    f"tells the model nothing: {listed(unseen, most=5)}",
                    stacklevel=2,
                )

    def vectors(self, table: Table) -> Array | LazyMatrix:
        """The features of each row, as float32 [rows, width]."""
        blocks = [feature.encode(table) for feature in self.features]
        return LazyMatrix(blocks, (len(table), self.width)).kept_if_small()

    def tokens(self, table: Table) -> list[Array] | None:
        """Each row's tokens, or None without texts. An empty text is one unknown word."""
        if not self.texts:
            return None
        known = {word: token for token, word in enumerate(self.vocabulary, 1)}
        columns = [table[name] for name in self.texts]
        texts = (" ".join(x.cell(row) for x in columns) for row in range(len(table)))
        found = ([known.get(word, UNKNOWN) for word in tokenizer.split(text)] for text in texts)
        return [np.array(tokens or [UNKNOWN], np.int32) for tokens in found]

    def apply(self, vectors: Node) -> Node:
        """The vectors unchanged: unlike pixels, they are already standardised on the host."""
        return vectors
