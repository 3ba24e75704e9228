"""A table as it was written: named columns of text."""

import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad._graph.dtypes import Array

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"})


@dataclass(frozen=True, eq=False)
class Column:
    """Row n holds `values[codes[n]]`. A missing value is the empty string."""

    values: Sequence[str]
    codes: Array

    @staticmethod
    def of(cells: Iterable[str]) -> "Column":
        first_rows: dict[str, int] = {}
        found = np.fromiter(map(first_rows.setdefault, cells, itertools.count()), np.int32)
        codes = np.cumsum(found == np.arange(len(found)), dtype=np.int32) - 1
        return Column(list(first_rows), codes[found])

    def renamed(self, values: Iterable[str]) -> "Column":
        """With a new spelling for each value. Those that become the same are merged."""
        if (values := list(values)) == self.values:
            return self
        merged = Column.of(values)
        return Column(merged.values, merged.codes[self.codes])

    def subset(self, rows: Array) -> "Column":
        used, codes = np.unique(self.codes[rows], return_inverse=True)
        return Column([self.values[code] for code in used.tolist()], codes.astype(np.int32))

    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.values))

    def present(self) -> Array:
        """Which rows have a value."""
        return np.array([bool(value) for value in self.values], bool)[self.codes]


@dataclass(frozen=True, eq=False)
class Table:
    """`numbers` are what the rows are called in messages. `decimal_mark` is what the file has
    shown of its way to write numbers, if anything.
    """

    columns: Mapping[str, Column]
    numbers: Array
    origin: str
    decimal_mark: str | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, name: str) -> Column:
        if found := find_name(name, self.columns):
            return self.columns[found]
        raise InputError(
            f"{self.origin} has no column {name!r}; it has {listed(self.columns, most=30)}"
        )

    def subset(self, rows: Array, origin: str | None = None) -> "Table":
        columns = {name: column.subset(rows) for name, column in self.columns.items()}
        return replace(
            self, columns=columns, numbers=self.numbers[rows], origin=origin or self.origin
        )

    def place(self, name: str, value: str) -> str:
        """Where a value first stands, for a message."""
        column = self[name]
        row = self.numbers[np.argmax(column.codes == column.values.index(value))]
        return f"{self.origin}, row {row}, column {name!r}"


def plain_name(name: str) -> str:
    return "_".join(name.casefold().split())


def plain_value(value: str) -> str:
    """What Yes, YES and yes. have in common. A single letter keeps its case."""
    value = unicodedata.normalize("NFKC", value)
    return value.casefold().removesuffix(".") if len(value) > 1 else value


def find_name(name: str, names: Iterable[str]) -> str | None:
    """The name as it is written or, failing that, in another case or with spaces for `_`."""
    if name in names:
        return name
    return next((each for each in names if plain_name(each) == plain_name(name)), None)
