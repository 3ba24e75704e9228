"""Reads Excel and OpenDocument workbooks, with calamine."""

import unicodedata
import warnings
import zipfile
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._errors import InputError, extra, in_mib, listed
from tilegrad.data._tables.columns import Column
from tilegrad.data._tables.formats import header
from tilegrad.data._tables.formats.header import Grid

SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
MOST_UNPACKED_BYTES = 2048 << 20


def _text(cell: object) -> str:
    """A cell as a CSV file would have it. A duration is a number of days, as in Excel."""
    if isinstance(cell, timedelta):
        cell = cell / timedelta(days=1)
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return unicodedata.normalize("NFC", str(cell)).strip()


def _grid(sheet: Any, path: Path, most_rows: int | None = None) -> Grid:
    header.check_columns(sheet.width, path)
    rows = sheet.to_python(nrows=most_rows)
    columns = [Column.of(map(_text, cells)) for cells in zip(*rows, strict=True)]
    first = sheet.start[0] + 1 if rows else 1
    return Grid(columns, np.full(len(rows), len(columns)), range(first, first + len(rows)))


def _best_sheet(calamine: Any, path: Path, wanted: Sequence[str]) -> Grid:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as packed:
            if sum(each.file_size for each in packed.infolist()) > MOST_UNPACKED_BYTES:
                raise InputError(
                    f"{path} unpacks to more than the {in_mib(MOST_UNPACKED_BYTES)} that a "
                    "workbook may have; save the sheet as CSV"
                )
    with path.open("rb") as file:
        book = calamine.CalamineWorkbook.from_filelike(file)
    shown = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
    found = {}
    for name in (x.name for x in book.sheets_metadata if (x.typ, x.visible) == shown):
        top = _grid(book.get_sheet_by_name(name), path, header.ROWS_SEARCHED)
        if top.filled().any():
            found[name] = header.first_row(top, wanted)[1]
    if not found:
        return Grid([], np.zeros(0, int))
    best, *others = (name for name, count in found.items() if count == max(found.values()))
    if others:
        warnings.warn(f"{path}: reading the sheet {best!r}, and not {listed(others)}", stacklevel=2)
    return _grid(book.get_sheet_by_name(best), path)


def read(path: Path, wanted: Sequence[str]) -> Grid:
    """The cells of the first visible sheet that has most of the `wanted` column names."""
    calamine = extra("python_calamine", "tables", "reading a workbook")
    try:
        return _best_sheet(calamine, path, wanted)
    except (calamine.CalamineError, zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise InputError(
            f"cannot read {path} as a workbook ({error}); save it again, without a password"
        ) from error
