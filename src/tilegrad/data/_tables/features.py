"""The ways in which a column of a table becomes a model's inputs.

Each feature is measured on the training rows. Its `encode` takes a table, and gives a function from
row numbers to those rows' inputs, [rows, width]. So one-hot inputs take memory only for a batch.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad.data._tables import dates, numbers
from tilegrad.data._tables.columns import Column, Table, plain_value
from tilegrad.data._text import tokenizer

MOST_CATEGORIES, MOST_WORDS = 256, 1024
RowEncoder = Callable[[Array], Array]


def _one_hot(places: Array, width: int) -> RowEncoder:
    """One-hot rows of `width` inputs, with a 1 at each place. A place of -1 sets none."""
    places = places.astype(np.int16)
    return lambda rows: places[rows, None] == np.arange(width, dtype=np.int16)


@dataclass(frozen=True)
class Number:
    """(value - mean) / std, or 0 if it is missing. With `gaps`, a second input says which.

    The cells may end in `unit`.
    """

    name: str
    mean: float
    std: float
    gaps: bool
    unit: str = ""
    kind: Literal["number"] = "number"

    @staticmethod
    def measure(table: Table, name: str, unit: str = "") -> "Number":
        return replace(Number.of(name, numbers.read(table, name, unit)), unit=unit)

    @staticmethod
    def of(name: str, values: Array) -> "Number":
        known = values[~np.isnan(values)]
        spread = float(known.std()) if np.ptp(known) else 1.0
        return Number(name, float(known.mean()), spread, len(known) < len(values))

    @property
    def width(self) -> int:
        return 2 if self.gaps else 1

    def encode(self, table: Table) -> RowEncoder:
        return self.standardised(numbers.read(table, self.name, self.unit))

    def standardised(self, values: Array) -> RowEncoder:
        values = (values - self.mean) / self.std
        inputs = [np.nan_to_num(values), *([np.isnan(values)] if self.gaps else [])]
        return np.stack(inputs, 1).astype(np.float32).__getitem__


def _as_number(value: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(value)
    return None


@dataclass(frozen=True)
class Category:
    """An input for each of `values`, which is 1 for the row's own. "" stands for missing."""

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

    def _places(self, table: Table) -> tuple[Column, Array]:
        """The column, and the input for each of its values, or -1.

        A code also matches by its number, since spreadsheets turn 02130 into 2130.
        """
        column = table.keeping(self.name, self.values)[self.name]
        places = {value: place for place, value in enumerate(self.values)}
        numbered = {_as_number(x): place for x, place in places.items() if numbers.is_number(x)}
        numbered.pop(None, None)
        found = [places.get(plain_value(value), -1) for value in column.values]
        if numbered:
            pairs = zip(column.values, found, strict=True)
            found = [place if place >= 0 else numbered.get(_as_number(x), -1) for x, place in pairs]
        return column, np.array(found)

    def encode(self, table: Table) -> RowEncoder:
        column, places = self._places(table)
        return _one_hot(places[column.codes], self.width)

    def unseen(self, table: Table) -> dict[str, int]:
        """The values that have no input, and how many rows have each. Missing ones do not count."""
        column, places = self._places(table)
        counts = column.counts()
        found = {
            column.values[code]: int(counts[code]) for code in np.flatnonzero(places < 0).tolist()
        }
        return {value: count for value, count in found.items() if value}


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

    def encode(self, table: Table) -> RowEncoder:
        column, places = table[self.name], {x: place for place, x in enumerate(self.values)}
        size = (self.width + 7) // 8
        bits = b"".join(
            sum(1 << places[x] for x in places.keys() & tokenizer.split(text)).to_bytes(
                size, "little"
            )
            for text in column.values
        )
        packed, codes = np.frombuffer(bits, np.uint8).reshape(-1, size), column.codes
        return lambda rows: np.unpackbits(packed[codes[rows]], 1, self.width, "little")


CYCLES = {"hour": range(24), "weekday": range(1, 8), "month": range(1, 13)}
"""The parts of a date that recur, and their values. Monday is weekday 1."""
_DAYS_TO_RECUR = {"hour": 0, "weekday": 7, "month": 366}


def _position(days: Array, cycle: str) -> Array:
    """Each date's place in one of the `CYCLES`, from 0, or -1 if it is missing."""
    seconds = np.rint(np.nan_to_num(days) * dates.SECONDS_A_DAY).astype(np.int64)
    if cycle == "month":
        counted = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
    elif cycle == "weekday":
        counted = seconds // dates.SECONDS_A_DAY + 3  # 1970 began on a Thursday.
    else:
        counted = seconds // 3600
    return np.where(np.isnan(days), -1, counted % len(CYCLES[cycle]))


def _shows(days: Array, cycle: str) -> bool:
    """Whether dates vary within a cycle and go round it. Monthly dates say nothing of weekdays."""
    if np.ptp(days) < _DAYS_TO_RECUR[cycle] or not np.ptp(_position(days, cycle)):
        return False
    return cycle != "weekday" or bool(np.diff(np.unique(days)).min() < 28)


@dataclass(frozen=True)
class Date:
    """The `days` since 1970 as a number, and then one-hot inputs for each of `cycles`.

    `order` is how the training dates wrote day, month and year, if that mattered.
    """

    name: str
    days: Number
    cycles: tuple[str, ...]
    order: dates.Order | None
    kind: Literal["date"] = "date"

    @staticmethod
    def measure(table: Table, name: str, order: dates.Order | None) -> "Date":
        days = dates.read(table, name, order)
        known = days[~np.isnan(days)]
        cycles = tuple(cycle for cycle in CYCLES if _shows(known, cycle))
        return Date(name, Number.of(f"{name}:days", days), cycles, order)

    @property
    def parts(self) -> list[Number | Category]:
        """The same inputs, as plain features of columns that are derived from the date."""
        cycles = [Category(f"{self.name}:{x}", tuple(map(str, CYCLES[x]))) for x in self.cycles]
        return [self.days, *cycles]

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    def encode(self, table: Table) -> RowEncoder:
        days = dates.read(table, self.name, self.order)
        parts = [self.days.standardised(days)]
        parts += [_one_hot(_position(days, cycle), len(CYCLES[cycle])) for cycle in self.cycles]
        return lambda rows: np.hstack([part(rows) for part in parts])


Feature = Number | Category | Words | Date
