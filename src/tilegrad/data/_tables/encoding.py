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
from tilegrad.data._images.images import check_size
from tilegrad.data._tables.columns import Table
from tilegrad.data._tables.features import KINDS, Feature, Number, feature_for
from tilegrad.data._text import tokenizer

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


@dataclass(frozen=True)
class Encoding:
    """`features` stand side by side in one vector. The columns in `texts` are joined, and become
    a sequence of tokens.

    `label` is the column to predict, and None for lines of text. A model that regresses gives
    (value - mean) / std, with those of `scale`.
    """

    label: str | None
    features: tuple[Feature, ...]
    texts: tuple[str, ...] = ()
    vocabulary: tuple[str, ...] = ()
    embedding_width: int = 128
    scale: Number | None = None
    fine_labels: bool = False

    @staticmethod
    def measure(
        table: Table, label: str | None, names: Sequence[str], texts: Sequence[str]
    ) -> "Encoding":
        """For the columns with these `names`, of which `texts` are read as sequences."""
        found = {name: feature_for(table, name) for name in names if name not in texts}
        features = tuple(filter(None, found.values()))
        if not (features or texts):
            raise InputError(
                f"{table.origin} has nothing to learn {label!r} from; "
                "add columns of numbers, of categories that recur, or of text"
            )
        if unused := [name for name, feature in found.items() if not feature]:
            warnings.warn(
                f"{table.origin}: leaving out the columns that are empty or only tell the rows "
                f"apart: {listed(unused)}",
                stacklevel=2,
            )
        counts = Counter(
            x for name in texts for text in table[name].values for x in tokenizer.split(text)
        )
        return Encoding(label, features, tuple(texts), tokenizer.commonest(counts, MOST_VOCABULARY))

    @staticmethod
    def described(given: Mapping[str, Any]) -> "Encoding":
        """The inverse of `dataclasses.asdict`."""

        def feature(fields: Mapping[str, Any]) -> Any:
            name = _text(fields["name"])
            if "values" in fields:
                kind: Any = KINDS[fields["kind"]]
                return kind(name, tuple(map(_text, fields["values"])))
            mean, std = float(fields["mean"]), float(fields["std"])
            if not (math.isfinite(mean) and 0 < std < math.inf):
                raise ValueError(f"{name!r} must have a mean and a positive std")
            return Number(name, mean, std, bool(fields["gaps"]))

        return Encoding(
            None if given["label"] is None else _text(given["label"]),
            tuple(map(feature, given["features"])),
            tuple(map(_text, given["texts"])),
            tuple(map(_text, given["vocabulary"])),
            int(given["embedding_width"]),
            given["scale"] and feature(given["scale"]),
            bool(given["fine_labels"]),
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

    def vectors(self, table: Table) -> Array:
        check_size((len(table), self.width, 4), table.origin, "rows or columns")
        result, start = np.empty((len(table), self.width), np.float32), 0
        for feature in self.features:
            result[:, start : (start := start + feature.width)] = feature.encode(table)
        return result

    def tokens(self, table: Table) -> list[Array] | None:
        """An empty text is one unknown word."""
        if not self.texts:
            return None
        known = {word: token for token, word in enumerate(self.vocabulary, 1)}
        columns = [table[name] for name in self.texts]
        texts = (" ".join(x.values[x.codes[row]] for x in columns) for row in range(len(table)))
        found = ([known.get(word, UNKNOWN) for word in tokenizer.split(text)] for text in texts)
        return [np.array(tokens or [UNKNOWN], np.int32) for tokens in found]

    def apply(self, vectors: Node) -> Node:
        """Nothing is left for the device to do."""
        return vectors
