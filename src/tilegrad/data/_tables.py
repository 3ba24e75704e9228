"""Reads CSV and its relatives. DuckDB finds the delimiter and the quoting."""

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
_ROWS_BEFORE_HEADER = 50


def _cells(text: str, path: Path) -> Iterator[Column]:
    """Every row of every column, titles and header included."""
    duckdb = extra("duckdb", "tables", "reading a table")
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        (copy := Path(folder, "table.csv")).write_text(text, "utf-8", newline="")
        try:
            database.execute("SET enable_progress_bar = false")
            database.execute(
                "CREATE TABLE cells AS FROM read_csv(?, header = false, skip = 0, comment = '', "
                "all_varchar = true, null_padding = true, parallel = false, sample_size = -1)",
                [str(copy)],
            )
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(str(copy), str(path))
            raise InputError(
                f"cannot read {path} as a table ({cause}); save it again as CSV"
            ) from error
        for name in database.table("cells").columns:
            found = database.execute(f"SELECT coalesce({name}, '') AS x FROM cells").fetchnumpy()
            column = Column.of(found["x"])
            yield column.renamed(unicodedata.normalize("NFC", x).strip() for x in column.values)


def _header(columns: Sequence[Column], wanted: Sequence[str]) -> int:
    """The first row that has the most of the `wanted` names and, of those, is half full."""
    sought = set(map(plain_name, wanted))

    def merit(row: int) -> tuple[bool, int]:
        cells = [plain_name(x.values[x.codes[row]]) for x in columns]
        return 2 * sum(map(bool, cells)) > len(cells), len(sought.intersection(cells))

    return max(range(min(len(columns[0].codes), _ROWS_BEFORE_HEADER)), key=merit)


def read(path: Path, wanted: Sequence[str]) -> Table:
    """`wanted` are names that the header should have. What stands above it is passed over."""
    text = _text.read(path, "a table", MOST_BYTES).replace("\ufeff", "")
    if max(text[: 1 << 20].partition("\n")[0].count(mark) for mark in ",;\t|") >= MOST_COLUMNS:
        raise InputError(f"{path} has more than the {MOST_COLUMNS:,} columns that a table may have")
    columns = [x for x in _cells(text, path) if any(x.values)] if text.strip() else []
    if not columns:
        raise InputError(f"{path} is empty; give a table with a header, and a row for each sample")
    header = _header(columns, wanted)
    names = [column.values[column.codes[header]] for column in columns]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(
            f"{path}, row {header + 1}: two columns are called {repeated[0]!r}; "
            "begin the table with a header that gives each column its own name"
        )
    filled = np.logical_or.reduce([column.present() for column in columns])
    is_header = np.logical_and.reduce([x.codes == x.codes[header] for x in columns])
    rows = header + np.flatnonzero((filled & ~is_header)[header:])
    if not len(rows):
        raise InputError(f"{path} has a header but no rows; add a row for each sample")
    found = {}
    for name, whole in zip(names, columns, strict=True):
        column = whole.subset(rows)
        found[name] = column.renamed("" if x.lower() in MISSING else x for x in column.values)
    return Table(found, rows + 1, str(path), _numbers.decimal_mark(found.values()))
