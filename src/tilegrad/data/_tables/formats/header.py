"""From a grid of cells to a table: finds the header, if there is one, and the rows of data."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad.data._images import pictures
from tilegrad.data._tables import dates, numbers
from tilegrad.data._tables.columns import Column, Table, plain_name

MOST_COLUMNS = 4096
ROWS_SEARCHED = 50
"""The header is among this many first rows."""

_SENTENCE_WORDS = 5
_QUOTING = "put quotes around text that holds the delimiter"
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|totale|合计|合計):?")


@dataclass(frozen=True)
class Grid:
    """All cells of a file, titles and header included.

    `lengths` counts the cells that each row has in the file. `first_numbers` are the numbers of
    the first rows, if the file has empty lines that are not in the grid.
    """

    columns: Sequence[Column]
    lengths: Array
    first_numbers: Sequence[int] = ()

    def cells(self, row: int) -> list[str]:
        return [column.cell(row) for column in self.columns]

    def filled(self) -> Array:
        """How many cells of each row are not empty."""
        return sum((column.present() for column in self.columns), np.zeros(len(self.lengths), int))

    def numbers(self, first: int) -> Array:
        """Each row's number for messages, counting on from that of the row `first`."""
        number = self.first_numbers[first] if first < len(self.first_numbers) else first + 1
        return np.arange(len(self.lengths)) + (number - first)


def check_columns(count: int, path: Path) -> None:
    if count > MOST_COLUMNS:
        raise InputError(f"{path} has more than the {MOST_COLUMNS:,} columns that a table may have")


def first_row(grid: Grid, wanted: Sequence[str]) -> tuple[int, int]:
    """The first row below any titles, and how many of the `wanted` names it has.

    Of the rows with most of those names, it is the first that is more than half as full as any.
    """
    names, filled = set(map(plain_name, wanted)), grid.filled()[:ROWS_SEARCHED]
    if not len(filled):
        return 0, 0
    found = [len(names.intersection(map(plain_name, grid.cells(x)))) for x in range(len(filled))]
    filled = np.where(np.array(found) == max(found), filled, -1)
    return int(np.argmax(filled > filled.max() // 2)), max(found)


def _is_value(cell: str) -> bool:
    """Whether a cell is a number, a date or a picture's path, which a column's name rarely is."""
    return numbers.is_number(cell) or dates.is_date(cell) or pictures.is_picture(cell)


def _is_header(grid: Grid, row: int) -> bool | None:
    """Whether a row's cells differ in kind from those below. None if nothing shows it."""
    below = np.arange(row + 1, min(row + 2001, len(grid.lengths)))
    # The row's cells above columns of values, by whether they are values themselves.
    names: list[str] = []
    values: list[str] = []
    is_like_data = heads_categories = False
    for cell, whole in zip(grid.cells(row), grid.columns, strict=True):
        if numbers.is_blank(cell) or not len(below):
            continue
        column = whole.subset(below)
        if numbers.mostly(column, _is_value):
            (values if _is_value(cell) else names).append(cell)
        elif cell in column.values or len(cell.split()) >= _SENTENCE_WORDS:
            is_like_data = True
        else:
            heads_categories |= len(column.values) <= len(below) / 2
    if len(names) > len(values) or (names and not is_like_data and _are_rising(values)):
        return True
    if values or is_like_data:
        return False
    return heads_categories or None


def _are_rising(cells: Sequence[str]) -> bool:
    """Whether there are several numbers of one length, each above the last, as years are."""
    return len(cells) > 1 and all(len(a) == len(b) and a < b for a, b in pairwise(cells))


def _numbers_columns(cells: Sequence[str], label: str) -> bool:
    """Whether a row of numbers is a header, like pandas' 0,1,2 or like name,2019,2020."""
    values = [cell for cell in cells if numbers.is_number(cell)]
    if not all(value.isdecimal() for value in values):
        return False
    steps = {int(b) - int(a) for a, b in pairwise(values)}
    if label in cells and not 1 <= int(label) <= len(cells):
        return min(steps, default=1) > 0
    return len(values) >= 3 and steps == {1} and (int(values[0]) <= 1 or len(values[0]) == 4)


def _locate(grid: Grid, wanted: Sequence[str], origin: str, positional: bool) -> tuple[int, bool]:
    """The first row below any titles, and whether it is a header.

    A row with a `wanted` name is one. If the cells show nothing, there is a header unless columns
    are asked for by number.
    """
    number = wanted[0] if len(wanted) == 1 and re.fullmatch(r"[0-9]{1,9}", wanted[0]) else None
    row, found = first_row(grid, [] if number else wanted)
    if not found:
        is_header, cells = _is_header(grid, row), grid.cells(row)
        if is_header is None:
            is_header = not (number or positional)
        is_header = is_header or (number is not None and _numbers_columns(cells, number))
        if is_header and any(map(_is_value, cells)):
            warnings.warn(
                f"{origin}: taking the numbers in row {grid.numbers(row)[row]} for the columns' "
                "names; if they are data, put a header above them",
                stacklevel=2,
            )
        return row, is_header
    if len(wanted) > 1 or _is_header(grid, row) is not False:
        return row, True
    # The name may be a class in a table without a header, as in --label setosa.
    column = grid.columns[[*map(plain_name, grid.cells(row))].index(plain_name(wanted[0]))]
    same = column.codes == column.codes[row]
    if (same & ~_repeats(grid, row)).any() and _reads_as_data(grid, row):
        return first_row(grid, [])[0], False
    return row, True


def _reads_as_data(grid: Grid, row: int) -> bool:
    return any(_is_value(x) or len(x.split()) >= _SENTENCE_WORDS for x in grid.cells(row))


def _repeats(grid: Grid, row: int) -> Array:
    """Which rows equal this one."""
    same: Array = np.logical_and.reduce([x.codes == x.codes[row] for x in grid.columns])
    return same


def _named_columns(grid: Grid, header: int, rows: Array, origin: str) -> dict[str, Column]:
    """The columns by the header's names. Empty columns without a name are dropped."""
    row_numbers = grid.numbers(header)
    columns = [(column.cell(header), column.subset(rows)) for column in grid.columns]
    columns = [(name, column) for name, column in columns if name or any(column.values)]
    if not columns[-1][0]:
        number = row_numbers[rows[columns[-1][1].present().argmax()]]
        raise InputError(
            f"{origin}, row {number} has more cells than the header has names; "
            f"name every column, and {_QUOTING}"
        )
    counts = Counter(name for name, _ in columns if name)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(
            f"{origin}, row {row_numbers[header]}: two columns are called {repeated[0]!r}; "
            "begin the table with a header that gives each column its own name"
        )
    return {name or f"Unnamed: {place}": column for place, (name, column) in enumerate(columns)}


def _numbered_columns(grid: Grid, rows: Array, origin: str) -> dict[str, Column]:
    """The columns by number. Raises for a row of another length, whose cells would shift."""
    columns, lengths = [column.subset(rows) for column in grid.columns], grid.lengths[rows]
    while not any(columns[-1].values):
        columns.pop()
    lengths = np.minimum(lengths, len(columns))
    if (wrong := lengths != (usual := np.bincount(lengths).argmax())).any():
        raise InputError(
            f"{origin}, row {grid.numbers(rows[0])[rows][wrong][0]} has {lengths[wrong][0]} cells "
            f"where most rows have {usual}; give each row the same columns, and {_QUOTING}"
        )
    return {str(number): column for number, column in enumerate(columns, 1)}


def _ends_in_total(grid: Grid, rows: Array) -> bool:
    """Whether the last row has a word like Total, which no other has, and otherwise numbers."""
    last = rows[-1]
    words = [x for x in grid.columns if not (numbers.is_blank(c := x.cell(last)) or _is_value(c))]
    if len(rows) < 3 or len(words) != 1 or not _TOTAL.fullmatch(words[0].cell(last)):
        return False
    return int(np.count_nonzero(words[0].codes == words[0].codes[last])) == 1


def table_of(
    columns: Mapping[str, Column], row_numbers: Array, origin: str, *, positional: bool = False
) -> Table:
    """A table of columns as they were written."""
    if not len(row_numbers):
        raise InputError(f"{origin} has a header but no rows; add a row for each sample")
    blanked = {name: column.blanked() for name, column in columns.items()}
    with_markers = {name: column for name, column in columns.items() if column is not blanked[name]}
    mark = numbers.decimal_mark(blanked.values())
    return Table(blanked, row_numbers, origin, mark, positional, with_markers)


def below_first_row(grid: Grid, origin: str) -> Table:
    """The table whose header is the first row. Only empty rows and its repeats are left out."""
    rows = np.flatnonzero((grid.filled() > 0) & ~_repeats(grid, 0))
    return table_of(_named_columns(grid, 0, rows, origin), grid.numbers(0)[rows], origin)


def to_table(grid: Grid, wanted: Sequence[str], origin: str, *, positional: bool) -> Table:
    """The table below the row that has the `wanted` names.

    Columns are called by their numbers if there is no header, or if `positional` asks for it.
    Titles, empty rows, repeats of the header and a last row of totals are left out.
    """
    filled = grid.filled()
    if not filled.any():
        raise InputError(f"{origin} is empty; give a table with a row for each sample")
    first, has_header = _locate(grid, [] if positional else wanted, origin, positional)
    places = np.arange(len(filled))
    if has_header:
        is_data = (places > first) & ~_repeats(grid, first)
    else:  # A row above `first` is data with gaps, unless it is short or holds a single text.
        titles = [
            row
            for row in range(first)
            if grid.lengths[row] < filled[first]
            or (filled[row] == 1 and not any(map(_is_value, grid.cells(row))))
        ]
        is_data = ~np.isin(places, titles)
    if not len(rows := np.flatnonzero(is_data & (filled > 0))):
        raise InputError(f"{origin} has a header but no rows; add a row for each sample")
    row_numbers = grid.numbers(first if has_header else rows[0])
    if _ends_in_total(grid, rows):
        warnings.warn(
            f"{origin}: leaving out the totals in row {row_numbers[rows[-1]]}", stacklevel=2
        )
        rows = rows[:-1]
    if has_header and not positional:
        return table_of(_named_columns(grid, first, rows, origin), row_numbers[rows], origin)
    columns = _numbered_columns(grid, rows, origin)
    return table_of(columns, row_numbers[rows], origin, positional=True)
