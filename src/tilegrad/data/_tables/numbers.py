"""Numbers as spreadsheets write them, with either decimal mark."""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad.data._tables.columns import MISSING, Column, Table

_OTHER_MARK = {".": ",", ",": "."}
_SPACERS = " '\u2019\u00a0\u202f"
_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+|\d*)([{mark}]\d*)?"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in _OTHER_MARK.items()
}
_TO_PYTHON = {x: str.maketrans(x, ".", other + _SPACERS) for x, other in _OTHER_MARK.items()}
_WITHOUT_UNITS = str.maketrans("\u2212\uff0d\uff0e", "--.", "$€£¥%")
_BLANKS = MISSING | {"-", "--", "\u2013", "\u2014", ".", "none"}
_NOT_PLAIN, _LARGEST = re.compile(r"[^-+.0-9eE]"), np.finfo(np.float32).max.item()
_UNIT = re.compile(r"\d\s?((?:°|[^\W\d_])(?:[^\W\d_]|[/.²³])*)$")
_MOST_LEVELS = 10
"""So few different values, like "36 months" and "60 months", serve better as categories."""
_LEAST_SHARE = 0.9
"""The share of a column's different values that decides its type. The others are mistakes."""


@functools.lru_cache(1 << 12)
def _parse(text: str, mark: str) -> float | None:
    """The number with this decimal `mark`: NaN if it is missing, and None if it is no number."""
    if (text := text.translate(_WITHOUT_UNITS).strip()).lower() in _BLANKS:
        return math.nan
    return float(text.translate(_TO_PYTHON[mark])) if _PATTERNS[mark].fullmatch(text) else None


def is_blank(text: str) -> bool:
    """Whether a cell among numbers or dates is missing."""
    return text.lower() in _BLANKS


def is_number(text: str) -> bool:
    if text.replace(".", "", 1).isdecimal():
        return True
    return not is_blank(text) and any(_parse(text, mark) is not None for mark in _OTHER_MARK)


def mostly(column: Column, test: Callable[[str], bool]) -> bool:
    """Whether nearly all of a column's first different values pass the test."""
    values = [value for value in column.values[:1000] if not is_blank(value)]
    return bool(values) and sum(map(test, values)) >= _LEAST_SHARE * len(values)


def _marks_shown(values: Iterable[str]) -> set[str]:
    """The decimal marks that values prove: a comma by 1,5, a point by 1,234.5, none by 1,234."""
    marks: set[str] = set()
    for value in values:
        if "." in value or "," in value:
            fitting = [mark for mark in _OTHER_MARK if _parse(value, mark) is not None]
            marks.update(fitting if len(fitting) == 1 else ())
    return marks


def decimal_mark(columns: Iterable[Column]) -> str | None:
    """The mark that the first values of all columns of numbers agree on, if there is one."""
    marks = {x for each in columns if is_numeric(each) for x in _marks_shown(each.values[:1000])}
    return marks.pop() if len(marks) == 1 else None


def is_numeric(column: Column) -> bool:
    return mostly(column, is_number)


def unit_of(column: Column) -> str:
    """The unit, such as "kg" or "km/h", that follows nearly all of many numbers. Otherwise ""."""
    units = Counter(match[1] for x in column.values[:1000] if (match := _UNIT.search(x[-24:])))
    if len(column.values) <= _MOST_LEVELS or not units:
        return ""
    [(unit, _)] = units.most_common(1)

    def has_unit(value: str) -> bool:
        return value.endswith(unit) and is_number(value.removesuffix(unit).rstrip())

    return unit if mostly(column, has_unit) else ""


def read(table: Table, name: str, unit: str = "") -> Array:
    """A column as float64, with NaN for what is missing. Its numbers may end in `unit`."""
    column = table[name]
    if unit:
        column = column.renamed(value.removesuffix(unit).rstrip() for value in column.values)
        table = replace(table, columns={table.name_of(name): column})
    if table.decimal_mark != "," and not _NOT_PLAIN.search("".join(column.values)):
        with contextlib.suppress(ValueError):  # The slow way below finds the culprit.
            plain = np.array([value or "nan" for value in column.values], float)
            if not (abs(plain) > _LARGEST).any():
                return plain[column.codes]
    shown = _marks_shown(column.values)
    mark = min(shown, key=".,".index) if shown else table.decimal_mark
    numbers = []
    for value in column.values:
        number = _parse(value, mark or ".")
        if number is None or abs(number) > _LARGEST:
            raise InputError(
                f"{table.place(name, value)}: {value[:60]!r} is not a number like the others; "
                "correct it, leave it empty, or train with the column as --categorical"
            )
        if mark is None and "," in value:
            raise InputError(
                f"{table.place(name, value)}: the comma in {value!r} may mark thousands or "
                "decimals; write the column without separators, or with decimal points"
            )
        numbers.append(number)
    return np.array(numbers, float)[column.codes]
