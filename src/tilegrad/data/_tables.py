"""Reads CSV and its relatives. DuckDB finds the delimiter and the quoting."""

import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tilegrad.data import _numbers, _text
from tilegrad.data._columns import MISSING, Column, Table, plain_name
from tilegrad.data._errors import InputError, extra

SUFFIXES = ".csv", ".tsv", ".tab"
MOST_BYTES, MOST_COLUMNS = 256_000_000, 4096
_LINES_BEFORE_HEADER, _DELIMITERS = 50, ",;\t|"
_QUOTING = "name every column, and put quotes around text that holds the delimiter"
_APOSTROPHE = "\uffff"
"""Stands in for them, since DuckDB would take all from 'tis to boys' for one quoted cell."""


def _fault(text: str, above: int) -> str:
    header, *lines = text.split("\n")
    mark = max(_DELIMITERS, key=header.count)
    for number, line in enumerate(lines, above + 2):
        if '"' not in line and line.count(mark) > header.count(mark):
            return f"row {number} has more cells than the header has names"
    return "its quotes do not pair up, or a row has too many cells"


def _cells(text: str, path: Path, above: int) -> Iterator[Column]:
    """Each column, with its name in the first row. Empty lines are no rows."""
    duckdb = extra("duckdb", "tables", "reading a table")
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        header, copy = Path(folder, "header.csv"), Path(folder, "table.csv")
        header.write_text(text.partition("\n")[0], "utf-8")
        copy.write_text(text.replace("'", _APOSTROPHE), "utf-8", newline="")
        try:
            database.execute("SET enable_progress_bar = false")
            # In the rows, decimal commas and missing cells could mislead it about the delimiter.
            delimiter = database.execute(
                "SELECT Delimiter FROM sniff_csv(?)", [str(header)]
            ).fetchone()
            database.execute(
                "CREATE TABLE cells AS FROM read_csv(?, delim = ?, header = false, skip = 0, "
                "comment = '', all_varchar = true, null_padding = true, parallel = false, "
                "sample_size = -1)",
                [str(copy), *delimiter],
            )
        except duckdb.Error as error:
            raise InputError(
                f"cannot read {path} as a table: {_fault(text, above)}; {_QUOTING}"
            ) from error
        for name in database.table("cells").columns:
            cells = f"SELECT replace(trim(coalesce({name}, ''), ?), ?, ?) AS x FROM cells"
            found = database.execute(cells, [" \t\n\u00a0", _APOSTROPHE, "'"]).fetchnumpy()
            yield Column.of(found["x"])


def _header_line(text: str, wanted: Sequence[str]) -> int:
    """Of the lines with most of the `wanted` names, the first that is too wide for a title."""
    lines = text[: 1 << 20].split("\n")[:_LINES_BEFORE_HEADER]
    cells = [
        [plain_name(x.strip("\"' ")) for x in re.split(f"[{_DELIMITERS}]", line)] for line in lines
    ]
    found = [len(set(map(plain_name, wanted)).intersection(row)) for row in cells]
    widths = [sum(map(bool, row)) * (x == max(found)) for row, x in zip(cells, found, strict=True)]
    least = max(widths) // 2 + 1 if any(found) else 2
    return next((number for number, width in enumerate(widths) if width >= least), 0)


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
    text = unicodedata.normalize("NFC", _text.read(path, "a table", MOST_BYTES))
    text = re.sub(r"\r+\n?", "\n", text.replace("\ufeff", ""))
    text = text.split("\n", above := _header_line(text, wanted))[-1]
    if max(map(text.partition("\n")[0].count, _DELIMITERS)) >= MOST_COLUMNS:
        raise InputError(f"{path} has more than the {MOST_COLUMNS:,} columns that a table may have")
    columns = [x for x in _cells(text, path, above) if any(x.values)] if text.strip() else []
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
    return Table(found, above + 1 + rows, str(path), _numbers.decimal_mark(found.values()))
