"""Decides what each column of a table holds, from its values and its name."""

import re
from enum import Enum

import numpy as np

from tilegrad.data._tables import dates, numbers
from tilegrad.data._tables.columns import Column, Table
from tilegrad.data._text import tokenizer


class ColumnType(Enum):
    NUMBER = "numbers"
    CATEGORY = "categories"
    DATE = "dates"
    TEXT = "text"
    IDENTIFIER = "an identifier"
    EMPTY = "empty"


# These match a name in lower case, with one space between its words.
_IDENTIFIER = re.compile(
    r"(.* )?(id|uuid|guid)( (no|nr|number|code))?|id .*|(row|user|item|movie|customer|passenger)id"
)
_ROW_NUMBER = re.compile(
    r"|index|idx|key|rownames|unnamed \d+|index level \d+|level 0|(s|sl|sr)? ?(no|nr)"
    r"|(row|obs|observation|record|sample|case|instance|serial|customer|client|patient|subject|user"
    r"|employee|student|member|participant|respondent)( code)?( (no|nr|num|number))?"
    r"|(account|order|invoice|ticket|policy|loan|roll|phone|reference|ref) (no|nr|num|number)"
)
_POSTCODE = re.compile(r"(.* )?(zip( ?code)?\d?|post(al)? ?code|plz|cep|pin ?code|fips( code)?)")
_ZERO_PADDED = re.compile(r"0\d{3,}")
_CLOCK = re.compile(r".*(time|hour|hhmm).*")
_YES_OR_NO = {"YES", "NO", "TRUE", "FALSE"}


def _words(name: str) -> str:
    """PassengerId and passenger_id both give "passenger id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_text(column: Column) -> bool:
    """Whether its values have several words, and are too varied for categories."""
    some = [value for value in column.values[:1000] if value]
    varied = len(column.values) > min(32, len(column.codes) / 2)
    wordy = sum(len(value.split()) > 1 or len(tokenizer.split(value)) > 9 for value in some)
    return varied and wordy > len(some) / 2 and not numbers.is_numeric(column)


def _is_whole(column: Column) -> bool:
    return numbers.mostly(column, lambda value: value.removesuffix(".0").isdecimal())


def counts_rows(column: Column) -> bool:
    """Whether a column of many rows holds whole numbers that nearly always go up by one."""
    if len(column.codes) < 20 or not all(x.isdecimal() and len(x) < 16 for x in column.values):
        return False
    values = np.array([int(value) for value in column.values])[column.codes]
    return bool(np.mean(np.diff(values) == 1) >= 0.8)


def infer(table: Table, name: str) -> ColumnType:
    column, words = table[name], _words(name)
    if not any(column.values):
        return ColumnType.EMPTY
    distinct = len(column.values) / len(table)
    is_numeric = numbers.is_numeric(column)
    if _IDENTIFIER.fullmatch(words):
        if distinct == 1 or (distinct >= 0.5 and len(column.values) > 10):
            return ColumnType.IDENTIFIER
        if _is_whole(column) or not is_numeric:
            return ColumnType.CATEGORY
    if _ROW_NUMBER.fullmatch(words) and distinct >= 0.9 and _is_whole(column):
        return ColumnType.IDENTIFIER
    is_first = table.positional and name == "1" and len(table.columns) > 2
    if is_first and column.cell(0) in ("0", "1") and counts_rows(column):
        return ColumnType.IDENTIFIER
    if _POSTCODE.fullmatch(words):
        return ColumnType.CATEGORY
    if dates.holds_dates(column, name):
        return ColumnType.DATE
    if not is_numeric:
        if numbers.unit_of(column):
            return ColumnType.NUMBER
        return ColumnType.TEXT if is_text(column) else ColumnType.CATEGORY
    is_code = any(map(_ZERO_PADDED.fullmatch, column.values)) and not _CLOCK.fullmatch(words)
    return ColumnType.CATEGORY if is_code else ColumnType.NUMBER


def false_missing_markers(table: Table, name: str) -> list[str]:
    """The values of a column that read like missing ones, but are not.

    They are NA among other codes in capitals, such as EU and AS, and the words Na and Nan.
    """
    written = table.as_written(name).values
    if written is table[name].values or numbers.is_numeric(table[name]):
        return []
    others = [value for value in table[name].values if value]
    are_codes = all(re.fullmatch(r"[A-Z]{2,5}", value) for value in others)
    if "NA" in written and len(others) > 1 and are_codes and _YES_OR_NO.isdisjoint(others):
        return ["NA"]
    return [value for value in ("Na", "Nan") if value in written]
