"""Predictions as a CSV table: the input's columns, then the result and each class's probability."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tilegrad._training.inference.prediction import Predictions

_FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r"
_SIGNED_NUMBER = re.compile(r"[-+][\d .,%$€£]*(\d[eE][-+]?\d+)?")


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell as a formula."""
    is_formula = cell.startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _input_columns(part: Predictions) -> dict[str, Iterable[str]]:
    if part.table is None:
        return {"input": map(_as_text, part.names)}
    return {
        name: np.array([_as_text(value) for value in column.values], object)[column.codes]
        for name, column in {**part.table.columns, **part.table.with_markers}.items()
    }


def _result_names(classes: Sequence[str], taken: Sequence[str]) -> list[str]:
    """An underscore goes before each name until none is that of an input column."""
    names = ["prediction", *(f"probability_{name}" for name in classes)]
    while not set(names).isdisjoint(taken):
        names = [f"_{name}" for name in names]
    return names


def csv_of(parts: Sequence[Predictions], classes: Sequence[str]) -> bytes:
    """The file's contents, in UTF-8. A column that only some inputs have is empty for the rest."""
    inputs = [_input_columns(part) for part in parts]
    header = list(dict.fromkeys(name for columns in inputs for name in columns))
    writer = csv.writer(text := io.StringIO())
    writer.writerow([*map(_as_text, header), *_result_names(classes, header)])
    labels = [_as_text(name) for name in classes]
    for part, columns in zip(parts, inputs, strict=True):
        cells = [columns.get(name, [""] * len(part.names)) for name in header]
        for outputs, *row in zip(part.outputs, *cells, strict=True):
            if classes:
                row += [labels[outputs.argmax()], *(f"{x:.6g}" for x in outputs.tolist())]
            else:
                row.append(repr(outputs.item()))
            writer.writerow(row)
    return text.getvalue().encode(errors="backslashreplace")
