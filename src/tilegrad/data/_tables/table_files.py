"""Reads CSV and its relatives. The header shows the delimiter, and DuckDB finds the quoting."""

import contextlib
import csv
import io
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilegrad._errors import InputError, extra
from tilegrad.data._tables import numbers
from tilegrad.data._tables.columns import MISSING, Column, Table, plain_name
from tilegrad.data._text import text_files

SUFFIXES = ".csv", ".tsv", ".tab"
MOST_BYTES, MOST_COLUMNS = 256_000_000, 4096
_ROWS_BEFORE_HEADER, _DELIMITERS = 50, "\t;,|"
_QUOTING = "name every column, and put quotes around text that holds the delimiter"
_APOSTROPHE = "\uffff"
"""Stands in for them, since DuckDB would take all from 'tis to boys' for one quoted cell."""


class _Row(NamedTuple):
    lines_above: int
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    reader, above = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 0
    with contextlib.suppress(csv.Error):  # A cell is very long.
        for cells in reader:
            yield _Row(above, delimiter, cells)
            above = reader.line_num


def _header(text: str, wanted: Sequence[str]) -> _Row:
    """Of the rows with most of the `wanted` names, the first that is too wide for a title.

    Each delimiter is tried, since a name like "Weight, kg" may hold another.
    """
    start, names = text[: 1 << 20], set(map(plain_name, wanted))
    rows = [x for mark in _DELIMITERS for x in islice(_rows(start, mark), _ROWS_BEFORE_HEADER)]
    found = [len(names.intersection(map(plain_name, row.cells))) for row in rows]
    most = max(found, default=0)
    rows = [row for row, count in zip(rows, found, strict=True) if count == most]
    least = max(row.filled for row in rows) // 2 + 1 if most else 2
    wide = (row for row in rows if row.filled >= least)
    return min(wide, key=lambda row: (row.lines_above, -row.filled), default=_Row(0, "\t", []))


def _fault(text: str, header: _Row) -> str:
    for row in _rows(text, header.delimiter):
        if len(row.cells) > len(header.cells):
            number = header.lines_above + row.lines_above + 1
            return f"row {number} has more cells than the header has names"
    return "its quotes do not pair up"


def _cells(text: str, path: Path, header: _Row) -> Iterator[Column]:
    """Each column, with its name in the first row. Empty lines are no rows."""
    duckdb = extra("duckdb", "tables", "reading a table")
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        copy = Path(folder, "table.csv")
        copy.write_text(text.replace("'", _APOSTROPHE), "utf-8", newline="")
        try:
            database.execute("SET enable_progress_bar = false")
            database.execute(
                "CREATE TABLE cells AS FROM read_csv(?, delim = ?, header = false, skip = 0, "
                "comment = '', all_varchar = true, null_padding = true, parallel = false, "
                "sample_size = -1)",
                [str(copy), header.delimiter],
            )
        except duckdb.Error as error:
            raise InputError(
                f"cannot read {path} as a table: {_fault(text, header)}; {_QUOTING}"
            ) from error
        for name in database.table("cells").columns:
            cells = f"SELECT replace(trim(coalesce({name}, ''), ?), ?, ?) AS x FROM cells"
            found = database.execute(cells, [" \t\n\u00a0", _APOSTROPHE, "'"]).fetchnumpy()
            yield Column.of(found["x"])


def _names(columns: Sequence[Column], place: str) -> list[str]:
    names = [column.values[column.codes[0]] for column in columns]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(
            f"{place}: two columns are called {repeated[0]!r}; "
            "begin the table with a header that gives each column its own name"
        )
    return [name or f"Unnamed: {number}" for number, name in enumerate(names)]


def read(path: Path, wanted: Sequence[str]) -> Table:
    """`wanted` are names that the header should have. What stands above it is passed over."""
    text = unicodedata.normalize("NFC", text_files.read(path, "a table", MOST_BYTES))
    text = re.sub(r"\r+\n?", "\n", text.replace("\ufeff", ""))
    header = _header(text, wanted)
    text = text.split("\n", above := header.lines_above)[-1]
    if len(header.cells) > MOST_COLUMNS:
        raise InputError(f"{path} has more than the {MOST_COLUMNS:,} columns that a table may have")
    columns = [x for x in _cells(text, path, header) if any(x.values)] if text.strip() else []
    if not columns:
        raise InputError(f"{path} is empty; give a table with a header, and a row for each sample")
    if not (last := columns[-1]).values[last.codes[0]]:
        raise InputError(
            f"{path}, row {above + 1 + last.present().argmax()} has more cells than the header has "
            f"names; {_QUOTING}"
        )
    filled = np.logical_or.reduce([column.present() for column in columns])
    is_header = np.logical_and.reduce([x.codes == x.codes[0] for x in columns])
    if not len(rows := np.flatnonzero(filled & ~is_header)):
        raise InputError(f"{path} has a header but no rows; add a row for each sample")
    found = {}
    for name, whole in zip(_names(columns, f"{path}, row {above + 1}"), columns, strict=True):
        column = whole.subset(rows)
        found[name] = column.renamed("" if x.lower() in MISSING else x for x in column.values)
    return Table(found, above + 1 + rows, str(path), numbers.decimal_mark(found.values()))
