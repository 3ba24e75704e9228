"""The ways in which a column of a table becomes numbers for a model."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad.data._tables import numbers
from tilegrad.data._tables.columns import Column, Table, plain_value
from tilegrad.data._text import tokenizer

MOST_CATEGORIES, MOST_WORDS = 256, 1024
_IDENTIFIER = re.compile(r"(?i:id|index|rowid|rownames|unnamed: \d+|.*[ _]id)|.*[a-z]I[dD]")


@dataclass(frozen=True)
class Number:
    """(value - mean) / std, or 0 if it is missing. With `gaps`, a second input says which."""

    name: str
    mean: float
    std: float
    gaps: bool
    kind: Literal["number"] = "number"

    @staticmethod
    def measure(table: Table, name: str) -> "Number":
        values = numbers.read(table, name)
        known = values[~np.isnan(values)]
        spread = float(known.std()) if np.ptp(known) else 1.0
        return Number(name, float(known.mean()), spread, len(known) < len(values))

    @property
    def width(self) -> int:
        return 1 + self.gaps

    def encode(self, table: Table) -> Array:
        values = (numbers.read(table, self.name) - self.mean) / self.std
        return np.stack([np.nan_to_num(values), np.isnan(values)][: self.width], 1)


@dataclass(frozen=True)
class Category:
    """An input for each of `values`, which is 1 for the row's own."""

    name: str
    values: tuple[str, ...]
    kind: Literal["category"] = "category"

    @staticmethod
    def measure(table: Table, name: str) -> "Category":
        column = table[name].renamed(map(plain_value, table[name].values))
        counts = dict(zip(column.values, column.counts(), strict=True))
        return Category(name, tokenizer.commonest(counts, MOST_CATEGORIES, least_count=2))

    @property
    def width(self) -> int:
        return len(self.values)

    def encode(self, table: Table) -> Array:
        column, places = table[self.name], {x: place for place, x in enumerate(self.values)}
        found = np.array([places.get(plain_value(value), -1) for value in column.values])
        hot: Array = found[column.codes, None] == np.arange(self.width)
        return hot


@dataclass(frozen=True)
class Words:
    """An input for each of `values`, which is 1 if the row's text has that word."""

    name: str
    values: tuple[str, ...]
    kind: Literal["words"] = "words"

    @staticmethod
    def measure(table: Table, name: str) -> "Words":
        counts = Counter(word for text in table[name].values for word in set(tokenizer.split(text)))
        return Words(name, tokenizer.commonest(counts, MOST_WORDS, least_count=2))

    @property
    def width(self) -> int:
        return len(self.values)

    def encode(self, table: Table) -> Array:
        column, places = table[self.name], {x: place for place, x in enumerate(self.values)}
        found = np.zeros((len(column.values), self.width), bool)
        for row, text in zip(found, column.values, strict=True):
            row[[places[word] for word in tokenizer.split(text) if word in places]] = True
        return found[column.codes]


Feature = Number | Category | Words
KINDS: dict[str, type[Feature]] = {"number": Number, "category": Category, "words": Words}


def is_text(column: Column) -> bool:
    """Its values have several words, and there are too many of them for categories."""
    some = [value for value in column.values[:1000] if value]
    varied = len(column.values) > min(32, len(column.codes) / 2)
    wordy = sum(len(value.split()) > 1 or len(tokenizer.split(value)) > 9 for value in some)
    return varied and wordy > len(some) / 2 and not numbers.is_numeric(column)


def feature_for(table: Table, name: str) -> Feature | None:
    """None if the column only names the rows, or is empty."""
    column = table[name]
    if _IDENTIFIER.fullmatch(name) and len(column.values) == len(table):
        return None
    kind = Number if numbers.is_numeric(column) else Words if is_text(column) else Category
    feature = kind.measure(table, name)
    return feature if isinstance(feature, Number) or any(feature.values) else None
