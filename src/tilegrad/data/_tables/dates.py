"""Dates and times as people and spreadsheets write them, read as days since 1970.

A time is the one on the clock where it was written: its zone is dropped.
"""

import contextlib
import functools
import math
import re
from datetime import date, datetime
from typing import Literal

import numpy as np

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad.data._tables import numbers
from tilegrad.data._tables.columns import Column, Table

Order = Literal["dmy", "mdy", "ymd"]
ORDERS: tuple[Order, ...] = "dmy", "mdy", "ymd"
"""The ways to read a date like 01-02-03."""

SECONDS_A_DAY = 86_400
_EPOCH, _LONGEST = date(1970, 1, 1).toordinal(), 64
_SERIALS, _SERIAL_OF_EPOCH = (10_000, 80_000), 25_569  # A spreadsheet's day numbers.
_UNIX_TIMES = 3e8, 4e9
_NAME = re.compile(r"(?i)(.*[\W_])?(date|datetime|timestamp|datum|fecha)([\W_].*)?")
_TIME = re.compile(
    r"(?i)(?:^|T|,? +)(\d\d?)(?::(\d\d)(?::(\d\d(?:[.,]\d+)?))?|(?<=T\d\d)(\d\d)(\d\d))"
    r" ?(?:([ap])\.?m\.?)? ?(?:[A-Z]{1,4})? ?(?:[-+]\d\d(?::?\d\d)?)?$"
)
_DECORATION = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th)\b")
_SEPARATORS = re.compile(r"[-/.,\s年月日]+")
_COMPACT = re.compile(r"(19|20)\d{6}")
_AMBIGUOUS = re.compile(r"\d\d?([-/.]) ?\d\d?\1 ?(\d\d|\d{4})")
_YEAR_FIRST = re.compile(r"\d{4}([-/.年] ?\d\d?[-/.月] ?\d\d?[.日]?|[-/年]\d\d月?)")
_WITH_MONTH_NAMES = [
    form.replace("%b", month)
    for form in ("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%Y %b %d", "%b %Y")
    for month in ("%b", "%B")
]


def _formats(text: str, order: Order) -> list[str]:
    """The formats that a date may have, once its separators are spaces."""
    if _COMPACT.fullmatch(text):
        return ["%Y%m%d"]
    if _YEAR_FIRST.fullmatch(text):
        return ["%Y %m %d", "%Y %m"]
    if not (match := _AMBIGUOUS.fullmatch(text)):
        return _WITH_MONTH_NAMES if re.search(r"(?i)[a-z]{3}", text) else []
    separator, year = match[1], "%y" if len(match[2]) == 2 else "%Y"
    if separator == ".":  # These begin with the day everywhere, and 1.2.10 is a version.
        return [f"%d %m {year}"] if year == "%Y" or len(text) == len("01.02.03") else []
    if order == "ymd":
        return ["%y %m %d"] if (separator, year) == ("-", "%y") else []
    return [f"%d %m {year}" if order == "dmy" else f"%m %d {year}"]


@functools.lru_cache(1 << 16)
def _day(text: str, order: Order) -> int | None:
    text = _DECORATION.sub("", text)
    spaced = _SEPARATORS.sub(" ", text).strip()
    for form in _formats(text, order):
        with contextlib.suppress(ValueError):
            return datetime.strptime(spaced, form).toordinal() - _EPOCH
    return None


def _parse(text: str, order: Order) -> float | None:
    """Days since 1970, or None if the text is no date. A time alone falls on day 0."""
    if len(text) > _LONGEST:
        return None
    if not (time := _TIME.search(text)):
        return _day(text, order)
    hour, minute = int(time[1]), int(time[2] or time[4])
    second = float((time[3] or time[5] or "0").replace(",", "."))
    if time[6]:
        hour = hour % 12 + (12 if time[6].lower() == "p" else 0)
    day = _day(text[: time.start()], order) if time.start() else 0
    if day is None or hour > 24 or minute > 59 or second > 60:
        return None
    return day + (3600 * hour + 60 * minute + second) / SECONDS_A_DAY


def _from_number(text: str) -> float | None:
    """The date that a spreadsheet's day number, or Unix time in s or ms, stands for."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    if _SERIALS[0] <= number <= _SERIALS[1]:
        return number - _SERIAL_OF_EPOCH
    for seconds in number, number / 1000:
        if _UNIX_TIMES[0] <= seconds <= _UNIX_TIMES[1]:
            return seconds / SECONDS_A_DAY
    return None


def is_date(text: str) -> bool:
    return any(_parse(text, order) is not None for order in ORDERS)


def holds_dates(column: Column, name: str) -> bool:
    """Whether it is a column of dates. Numbers are if all read like 20240131, or by its name."""
    if not numbers.is_numeric(column):
        return numbers.mostly(column, is_date)
    values = [value for value in column.values if not numbers.is_blank(value)]
    if _NAME.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)):
        return all(is_date(value) or _from_number(value) is not None for value in values)
    return len(values) >= 10 and all(map(is_date, values))


def order_of(table: Table, name: str, usual: Order | None = None) -> Order | None:
    """The order of day, month and year that fits a column. None if the order does not matter.

    If several fit, it is the `usual` one, and without that an error.
    """
    written = (_TIME.sub("", x) for x in table[name].values if len(x) <= _LONGEST)
    days = {text: [_day(text, order) for order in ORDERS] for text in dict.fromkeys(written)}
    if not (days := {text: found for text, found in days.items() if len(set(found)) > 1}):
        return usual
    readings: dict[Order, tuple[int | None, ...]]
    readings = dict(zip(ORDERS, zip(*days.values(), strict=True), strict=True))
    fewest = min(reading.count(None) for reading in readings.values())
    fitting = [order for order, reading in readings.items() if reading.count(None) == fewest]
    if usual in fitting:
        return usual
    for text, *found in zip(days, *(readings[order] for order in fitting), strict=True):
        if len(set(found)) > 1:
            value = next(x for x in table[name].values if x.startswith(text))
            raise InputError(
                f"{table.place(name, value)}: no date shows which part of {value!r} is the day "
                "and which the month; write dates like 2024-01-31, or train with --ignore for "
                "the column"
            )
    return fitting[0]


def read(table: Table, name: str, usual: Order | None) -> Array:
    """A column as float64 days, with NaN for what is missing. See `order_of` for `usual`."""
    column, order, days = table[name], order_of(table, name, usual) or ORDERS[0], []
    for value in column.values:
        day = math.nan if numbers.is_blank(value) else _parse(value, order)
        if day is None and (day := _from_number(value)) is None:
            raise InputError(
                f"{table.place(name, value)}: {value[:60]!r} is not a date like the others; "
                "correct it, or leave it empty"
            )
        days.append(day)
    return np.array(days, float)[column.codes]
