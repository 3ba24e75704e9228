"""Finds a table's rows as tilegrad 0.1 did, so that a checkpoint of format 1 resumes on them.

Such a table always has a header, the header alone decides the delimiter, and a row of totals is a
sample. These rules must not follow changes to the other readers.
"""

import contextlib
import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tilegrad._errors import InputError
from tilegrad.data._tables.columns import Table, plain_name
from tilegrad.data._tables.formats import delimited, header

_CHARACTERS_SEARCHED, _ROWS_SEARCHED, _DELIMITERS = 1 << 20, 50, "\t;,|"


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    filled: int


def _rows_naming(label: str, text: str, delimiter: str) -> Iterator[_Header]:
    reader, above = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 0
    with contextlib.suppress(csv.Error):  # A cell is very long.
        for cells in islice(reader, _ROWS_SEARCHED):
            if plain_name(label) in map(plain_name, cells):
                yield _Header(above, delimiter, sum(bool(cell.strip()) for cell in cells))
            above = reader.line_num


def _header(text: str, label: str) -> _Header | None:
    """Of the rows that name the label, the first that is more than half as full as any."""
    start = text[:_CHARACTERS_SEARCHED]
    rows = [row for mark in _DELIMITERS for row in _rows_naming(label, start, mark)]
    most = max((row.filled for row in rows), default=0)
    wide = (row for row in rows if row.filled > most // 2)
    return min(wide, key=lambda row: (row.lines_above, -row.filled), default=None)


def table(text: str, path: Path, label: str) -> Table:
    """The table in `text`, which was read from `path`, below the row that names `label`."""
    text = delimited.with_plain_lines(text)
    if not (found := _header(text, label)):
        raise InputError(f"{path} has no column {label!r}; give the table that the run began with")
    text = text.split("\n", found.lines_above)[-1]
    columns, lengths = delimited.split_at(text, path, found.delimiter)
    return header.below_first_row(header.Grid(columns, lengths, [found.lines_above + 1]), str(path))
