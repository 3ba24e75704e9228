"""Reads Parquet files, with DuckDB."""

import glob
import unicodedata
import warnings
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad.data._tables.columns import Column, Table
from tilegrad.data._tables.formats import delimited, header

SUFFIXES = ".parquet", ".pq"
MOST_CELLS = 100_000_000
_NOT_SCALAR = {"array", "blob", "list", "map", "struct", "union"}


def read(path: Path) -> Table:
    """The file as a table of text, like a CSV file's. Times with a zone are given in UTC."""
    with delimited.database() as (connection, _):
        import duckdb

        columns, unread = {}, []
        try:
            connection.execute("SET TimeZone = 'UTC'")
            file = connection.read_parquet(
                glob.escape(str(path.absolute())), hive_partitioning=False
            )
            header.check_columns(len(file.columns), path)
            [(count,)] = file.count("*").fetchall()
            if count * len(file.columns) > MOST_CELLS:
                raise InputError(
                    f"{path} has more than the {MOST_CELLS:,} cells that a table may have; "
                    "use fewer rows or columns"
                )
            for number, (name, kind) in enumerate(zip(file.columns, file.types, strict=True), 1):
                if kind.id in _NOT_SCALAR:
                    unread.append(name)
                    continue
                cells = file.project(f"nfc_normalize(trim(coalesce(#{number}::VARCHAR, ''))) AS x")
                columns[unicodedata.normalize("NFC", name).strip()] = Column.of(
                    cells.fetchnumpy()["x"]
                )
        except (duckdb.Error, RuntimeError, UnicodeError) as error:  # The last two: bad UTF-8.
            cause = str(error).partition("\n")[0]
            raise InputError(f"cannot read {path} as Parquet ({cause}); write it again") from error
    if unread:
        warnings.warn(
            f"{path}: leaving out the columns of lists, records or bytes: {listed(unread)}",
            stacklevel=2,
        )
    return header.table_of(columns, np.arange(1, count + 1), str(path))
