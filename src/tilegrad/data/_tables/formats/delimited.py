"""Splits CSV and its relatives into cells, with DuckDB."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._errors import InputError, extra
from tilegrad._graph.dtypes import Array
from tilegrad.data._tables.columns import Column, plain_name
from tilegrad.data._tables.formats.header import MOST_COLUMNS, ROWS_SEARCHED, Grid, check_columns

_DELIMITERS = "\t;,|"
_CELLS_FETCHED = 1_000_000
_APOSTROPHE = "\uffff"
"""Stands in for them, since DuckDB would take all from 'tis to boys' for one quoted cell."""
_OPTIONS = (
    "header = false, comment = '', all_varchar = true, null_padding = true, "
    "nullstr = '\ufffe', parallel = false, hive_partitioning = false"
)
"""Every line is a row of text. Only a cell that a short row lacks is NULL."""


@contextlib.contextmanager
def database() -> Iterator[tuple[Any, Path]]:
    """A DuckDB connection that downloads nothing, and the temporary folder that it may use."""
    duckdb = extra("duckdb", "tables", "reading a table")
    with tempfile.TemporaryDirectory() as folder:
        settings = {"autoinstall_known_extensions": False, "temp_directory": folder}
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection, Path(folder)


def _reader(
    connection: Any, file: Path, delimiter: str, rows_sniffed: int
) -> tuple[str, list[Any]]:
    """The SQL that reads all rows in the quoting that DuckDB finds, and its parameters.

    It takes two steps, since in one DuckDB may skip the rows that are shorter than a later one.
    """
    quote, escape, count = connection.execute(
        "SELECT Quote, Escape, len(Columns) "
        f"FROM sniff_csv(?, delim = ?, sample_size = {rows_sniffed}, {_OPTIONS})",
        [str(file), delimiter],
    ).fetchone()
    quote, escape = ("" if x in ("(empty)", "\0") else x for x in (quote, escape))
    columns = {f"column{number}": "VARCHAR" for number in range(count)}
    return (
        "read_csv(?, auto_detect = false, delim = ?, quote = ?, escape = ?, columns = ?, "
        f"{_OPTIONS})",
        [str(file), delimiter, quote, escape or quote, columns],
    )


def _names_found(connection: Any, file: Path, delimiter: str, wanted: Sequence[str]) -> int:
    """The most `wanted` names that one of the first rows has, with this delimiter."""
    import duckdb

    try:
        reader, parameters = _reader(connection, file, delimiter, 2048)
        rows = connection.execute(f"FROM {reader} LIMIT {ROWS_SEARCHED}", parameters).fetchall()
    except duckdb.Error:
        return 0
    names = set(map(plain_name, wanted))
    cells = ({plain_name(x.replace(_APOSTROPHE, "'")) for x in row if x} for row in rows)
    return max((len(names & row) for row in cells), default=0)


def _candidates(text: str, lines: Sequence[str], wanted: Sequence[str], path: Path) -> list[str]:
    """The delimiters that the first `lines` allow. Spaces are one if there is no other, and every
    line has as many words.
    """
    if not (marks := [mark for mark in _DELIMITERS if any(mark in line for line in lines)]):
        is_one_column = not set(map(plain_name, wanted)).isdisjoint(map(plain_name, lines))
        widths = {len(line.split()) for line in lines}
        if len(widths) != 1 or is_one_column:
            return [","]
        check_columns(widths.pop(), path)
        return [" "]
    most = {mark: _most_cells(text, mark) for mark in marks}
    fitting = [mark for mark in marks if most[mark] <= MOST_COLUMNS]
    if not _in_every_line(fitting, lines):
        check_columns(max(most.values()), path)
    return fitting


def _in_every_line(marks: Sequence[str], lines: Sequence[str]) -> list[str]:
    return [mark for mark in "\t;" if mark in marks and all(mark in line for line in lines)]


def _delimiter(
    connection: Any, file: Path, marks: Sequence[str], lines: Sequence[str], wanted: Sequence[str]
) -> str:
    """DuckDB's choice, unless another of the `marks` brings out more of the `wanted` names.

    A tab or semicolon in every line comes first, since numbers and sentences hold commas too.
    """
    if len(marks) == 1:
        return marks[0]
    if not (likely := _in_every_line(marks, lines)):
        query = f"SELECT Delimiter FROM sniff_csv(?, {_OPTIONS})"
        likely = [connection.execute(query, [str(file)]).fetchone()[0]]
    wanted = [name for name in wanted if not name.isdecimal()]  # Any row may hold a number.
    ranked = dict.fromkeys([*likely, *marks])
    return max(ranked, key=lambda mark: _names_found(connection, file, mark, wanted))


def _cause(message: str) -> str:
    """The gist of DuckDB's long message, which speaks of its own options."""
    line = re.search(r"CSV Error on Line: (\d+)", message)
    place = f"row {line[1]}" if line else "a row"
    if "Expected Number of Columns" in message:
        return f"{place} has more cells than the rows above it"
    if "Maximum line size" in message:
        return f"{place} is longer than 1.9 MiB"
    return f"{place} has quotes that do not pair up, or more cells than the others"


def _fetch(connection: Any, path: Path) -> tuple[list[Column], Array]:
    """The columns of the table `cells`, trimmed, and the number of cells in each row."""
    names = connection.table("cells").columns
    check_columns(len(names), path)
    [(count,)] = connection.execute("SELECT count(*) FROM cells").fetchall()
    columns, lengths, step = [], np.zeros(count, np.int16), _CELLS_FETCHED // (count + 1) + 1
    for start in range(0, len(names), step):
        query = f"SELECT {', '.join(names[start : start + step])} FROM cells"
        for cells in connection.execute(query).fetchnumpy().values():
            lengths += ~np.ma.getmaskarray(cells)
            column = Column.of(np.ma.filled(cells, "").tolist())
            trimmed = (x.strip(" \t\n\u00a0").replace(_APOSTROPHE, "'") for x in column.values)
            columns.append(column.renamed(trimmed))
    return columns, lengths


def _most_cells(text: str, delimiter: str) -> int:
    """The most cells in any very long line. DuckDB would take minutes to count so many."""
    lines = (x[0] for x in re.finditer(rf"(?m)^.{{{MOST_COLUMNS},}}", text))
    return max((re.sub(r'"[^"]*"', "", x).count(delimiter) + 1 for x in lines), default=0)


def with_plain_lines(text: str) -> str:
    """The text without byte order marks, and with a bare newline at the end of each line."""
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", ""))


@contextlib.contextmanager
def _copied(text: str, path: Path) -> Iterator[tuple[Any, Path]]:
    """A connection, and a file of `text` for it to read. Its errors are put in terms of `path`."""
    with database() as (connection, folder):
        import duckdb

        (file := folder / "table.csv").write_text(text, "utf-8", newline="")
        try:
            yield connection, file
        except duckdb.Error as error:
            raise InputError(
                f"cannot read {path} as a table: {_cause(str(error))}; put double quotes around "
                "text that holds the delimiter, and double each quote inside"
            ) from error


def split_at(text: str, path: Path, delimiter: str) -> tuple[list[Column], Array]:
    """The columns of a text that begins with its widest row, and the length of each row."""
    with _copied(text.replace("'", _APOSTROPHE), path) as (connection, file):
        reader = f"read_csv(?, delim = ?, skip = 0, sample_size = -1, {_OPTIONS})"
        connection.execute(f"CREATE TABLE cells AS FROM {reader}", [str(file), delimiter])
        return _fetch(connection, path)


def split(text: str, path: Path, wanted: Sequence[str]) -> Grid:
    """The cells of `text`, which was read from `path`. The header should have `wanted` names."""
    text = with_plain_lines(text).replace("'", _APOSTROPHE)
    if not text.strip():
        return Grid([], np.zeros(0, int))
    above = len(text) - len(text := text.lstrip("\n"))
    lines = text.split("\n", 2 * ROWS_SEARCHED)[: 2 * ROWS_SEARCHED]
    filled = [line for line in lines if line.strip()]
    marks = _candidates(text, filled, wanted, path)
    with _copied(text, path) as (connection, file):
        delimiter = _delimiter(connection, file, marks, filled, wanted)
        if delimiter == " ":
            file.write_text(re.sub(r"(?m)^ +| +$|(?<= ) +", "", text), "utf-8", newline="")
        reader, parameters = _reader(connection, file, delimiter, -1)
        connection.execute(f"CREATE TABLE cells AS FROM {reader}", parameters)
        columns, lengths = _fetch(connection, path)
    # DuckDB passes over empty lines, except in a table of one column.
    numbers = [number for number, line in enumerate(lines, above + 1) if line or len(columns) == 1]
    return Grid(columns, lengths, numbers)
