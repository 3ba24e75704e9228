"""Reads a table from a file of any supported format."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilegrad.data._tables.columns import Table
from tilegrad.data._tables.formats import delimited, format_1, header, parquet, spreadsheets
from tilegrad.data._text import text_files

SUFFIXES = (".csv", ".tsv", ".tab", *parquet.SUFFIXES, *spreadsheets.SUFFIXES)
MOST_BYTES = 256 << 20


def read(
    path: Path, wanted: Sequence[str], text_encoding: str | None = None, *, positional: bool = False
) -> Table:
    """`wanted` are names that the header should have. With `positional`, columns are called by
    their numbers whether or not there is a header.
    """
    text_files.check_file(path, "a table", MOST_BYTES)
    if path.suffix.lower() in parquet.SUFFIXES:
        table = parquet.read(path)
        if positional:
            numbered = {name: str(number) for number, name in enumerate(table.columns, 1)}
            table = replace(table.renamed(numbered), positional=True)
    elif path.suffix.lower() in spreadsheets.SUFFIXES:
        grid = spreadsheets.read(path, wanted)
        table = header.to_table(grid, wanted, str(path), positional=positional)
    else:
        text = text_files.read_data(path, "a table", MOST_BYTES, text_encoding)
        grid = delimited.split(text, path, wanted)
        return header.to_table(grid, wanted, str(path), positional=positional)
    # Stored numbers have come out with a point, whatever mark the cells of text have.
    return replace(table, decimal_mark=None) if table.decimal_mark == "," else table


def read_format_1(path: Path, label: str, text_encoding: str | None) -> Table:
    """The table that a checkpoint of format 1 began with."""
    text = text_files.read_data(path, "a table", MOST_BYTES, text_encoding, may_guess=True)
    return format_1.table(text, path, label)
