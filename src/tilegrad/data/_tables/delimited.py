"""Splits CSV and its relatives into cells, with DuckDB."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._errors import InputError, extra
from tilegrad.data._tables.columns import Column, plain_name
from tilegrad.data._tables.header import ROWS_SEARCHED, Grid, check_columns

_DELIMITERS = "\t;,|"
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


def _delimiter(connection: Any, file: Path, lines: Sequence[str], wanted: Sequence[str]) -> str:
    """DuckDB's choice, unless another delimiter brings out more of the `wanted` names.

    A tab or semicolon in every line comes first, since numbers and sentences hold commas too.
    Spaces are the delimiter if there is no other, and every line has as many words.
    """
    if not (present := [mark for mark in _DELIMITERS if any(mark in line for line in lines)]):
        is_one_column = not set(map(plain_name, wanted)).isdisjoint(map(plain_name, lines))
        widths = {len(line.split()) for line in lines if line.strip()}
        return " " if len(widths) == 1 and not is_one_column else ","
    if len(present) == 1:
        return present[0]
    likely = [x for x in "\t;" if all(x in line for line in lines if line.strip())]
    if not likely:
        query = f"SELECT Delimiter FROM sniff_csv(?, {_OPTIONS})"
        likely = [connection.execute(query, [str(file)]).fetchone()[0]]
    wanted = [name for name in wanted if not name.isdecimal()]  # Any row may hold a number.
    candidates = dict.fromkeys(likely + present)
    return max(candidates, key=lambda mark: _names_found(connection, file, mark, wanted))


def _cause(message: str) -> str:
    """The gist of DuckDB's long message, which speaks of its own options."""
    line = re.search(r"CSV Error on Line: (\d+)", message)
    place = f"row {line[1]}" if line else "a row"
    if "Expected Number of Columns" in message:
        return f"{place} has more cells than the rows above it"
    if "Maximum line size" in message:
        return f"{place} is longer than 1.9 MiB"
    return f"{place} has quotes that do not pair up, or more cells than the others"


def split(text: str, path: Path, wanted: Sequence[str]) -> Grid:
    """The cells of `text`, which was read from `path`. The header should have `wanted` names."""
    text = re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "")).replace("'", _APOSTROPHE)
    if not text.strip():
        return Grid([], np.zeros(0, int))
    lines = text.split("\n", 2 * ROWS_SEARCHED)[: 2 * ROWS_SEARCHED]
    check_columns(min(max(map(x.count, _DELIMITERS)) + 1 for x in lines if x.strip()), path)
    with database() as (connection, folder):
        import duckdb

        (file := folder / "table.csv").write_text(text, "utf-8", newline="")
        try:
            delimiter = _delimiter(connection, file, lines, wanted)
            if delimiter == " ":
                file.write_text(re.sub(r"(?m)^ +| +$|(?<= ) +", "", text), "utf-8", newline="")
            reader, parameters = _reader(connection, file, delimiter, -1)
            connection.execute(f"CREATE TABLE cells AS FROM {reader}", parameters)
        except duckdb.Error as error:
            raise InputError(
                f"cannot read {path} as a table: {_cause(str(error))}; put double quotes around "
                "text that holds the delimiter, and double each quote inside"
            ) from error
        names = connection.table("cells").columns
        check_columns(len(names), path)
        columns, lengths = [], 0
        for name in names:
            found = connection.execute(
                f"SELECT replace(trim(coalesce({name}, ''), ?), ?, ?) AS cell, "
                f"{name} IS NOT NULL AS given FROM cells",
                [" \t\n\u00a0", _APOSTROPHE, "'"],
            ).fetchnumpy()
            columns.append(Column.of(found["cell"]))
            lengths = lengths + found["given"].astype(np.int16)
    # DuckDB passes over empty lines, except in a table of one column.
    numbers = [number for number, line in enumerate(lines, 1) if line or len(columns) == 1]
    return Grid(columns, np.asarray(lengths), numbers)
