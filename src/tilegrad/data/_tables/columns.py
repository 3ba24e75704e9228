"""A table in memory: named, dictionary-encoded columns of text."""

import itertools
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad._graph.dtypes import Array

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"})
"""What people write for a missing value, in lower case."""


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
        """The column with new `values`, in the order of the old. Equal ones are merged."""
        if (values := list(values)) == self.values:
            return self
        merged = Column.of(values)
        return Column(merged.values, merged.codes[self.codes])

    def blanked(self, keep: Collection[str] = ()) -> "Column":
        """The column with NA and the like made empty, unless `keep` has them in lower case."""
        markers = MISSING.difference(keep)
        return self.renamed("" if value.lower() in markers else value for value in self.values)

    def cell(self, row: int) -> str:
        return self.values[int(self.codes[row])]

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
    """`numbers` holds each row's number in the file. `decimal_mark` is the one that the file's
    numbers agree on, if any. If the table is `positional`, its columns are called "1", "2", ...

    In `columns`, NA and the like are empty. `with_markers` has the columns that held such
    markers, as they were written.
    """

    columns: Mapping[str, Column]
    numbers: Array
    origin: str
    decimal_mark: str | None = None
    positional: bool = False
    with_markers: Mapping[str, Column] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, name: str) -> Column:
        return self.columns[self.name_of(name)]

    def name_of(self, name: str) -> str:
        """This table's spelling of a column's name."""
        if found := find_name(name, self.columns):
            return found
        if self.positional:
            raise InputError(
                f"{self.origin} has no column {name!r}, since it has no header; "
                f"give a column's number, from 1 to {len(self.columns)}"
            )
        raise InputError(
            f"{self.origin} has no column {name!r}; it has {listed(self.columns, most=30)}"
        )

    def chosen(self, option: str) -> str:
        """The name of the column that a user gave by its name, or by its number from 1."""
        numbered = {str(number): name for number, name in enumerate(self.columns, 1)}
        return find_name(option, self.columns) or numbered.get(option) or self.name_of(option)

    def as_written(self, name: str) -> Column:
        return self.with_markers.get(self.name_of(name), self[name])

    def keeping(self, name: str, values: Iterable[str]) -> "Table":
        """The table in which these `values` of one column count, even if they read NA."""
        if not (markers := MISSING.intersection(map(str.lower, values)) - {""}):
            return self
        column = self.as_written(name).blanked(markers)
        return replace(self, columns={**self.columns, self.name_of(name): column})

    def renamed(self, names: Mapping[str, str]) -> "Table":
        """Only the columns that are keys of `names`, each under its new name."""
        columns, with_markers = (
            {names[name]: column for name, column in each.items() if name in names}
            for each in (self.columns, self.with_markers)
        )
        return replace(self, columns=columns, with_markers=with_markers)

    def subset(self, rows: Array, origin: str | None = None) -> "Table":
        columns, with_markers = (
            {name: column.subset(rows) for name, column in each.items()}
            for each in (self.columns, self.with_markers)
        )
        return replace(
            self,
            columns=columns,
            with_markers=with_markers,
            numbers=self.numbers[rows],
            origin=origin or self.origin,
        )

    def place(self, name: str, value: str) -> str:
        """The file, row and column where a value first occurs, for a message."""
        column = self[name]
        row = self.numbers[np.argmax(column.codes == column.values.index(value))]
        return f"{self.origin}, row {row}, column {name!r}"


def plain_name(name: str) -> str:
    return "_".join(name.casefold().split())


def plain_value(value: str) -> str:
    """A value in lower case without a last full stop. A single letter keeps its case."""
    value = unicodedata.normalize("NFKC", value)
    return value.casefold().removesuffix(".") if len(value) > 1 else value


def find_name(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that equals `name`, or else differs only in case or in spaces for `_`."""
    if name in names:
        return name
    return next((each for each in names if plain_name(each) == plain_name(name)), None)
