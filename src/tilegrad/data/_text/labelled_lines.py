"""Lines of labelled text: `LABEL text`, or fastText's `__label__LABEL text`."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad.data._tables import numbers
from tilegrad.data._tables.columns import Column, Table
from tilegrad.data._tables.rows import LABEL, TEXT
from tilegrad.data._text import text_files

MOST_BYTES = 256 << 20
_SURVEYED = 1 << 20
_MARKED = re.compile(r"(?<!\S)__label__(\S+)")
_TEXT_FILE = re.compile(r"\S{1,200}\.txt")
_TWO_LEVELS = re.compile(r"[^:]+:[^:]+")


def _split_label(line: str, place: str, *, marked: bool) -> tuple[str, str]:
    if not marked:
        label, *rest = line.split("\t" if "\t" in line else None, 1)
        return label.strip(), "".join(rest)
    if len(labels := _MARKED.findall(line)) != 1:
        found = f"the labels {listed(labels)}" if labels else "no __label__"
        raise InputError(f"{place} has {found}; give each line one label")
    return labels[0], _MARKED.sub("", line)


def _is_delimited(lines: Sequence[str], mark: str) -> bool:
    """Whether `mark` parts cells: it is in nearly every line, and in the first word of the first
    or before a last cell that looks like a label.
    """
    if sum(mark in line for line in lines) < 0.9 * len(lines):
        return False
    if mark in lines[0].split()[0]:
        return True
    last = [line.rpartition(mark)[2] for line in lines]
    return len(set(last)) <= len(last) / 4 and not any(" " in cell for cell in last)


def _is_tabbed_table(rows: Sequence[Sequence[str]]) -> bool:
    """Whether lines with tabs are something other than a label, a tab and a text."""
    labels = Counter(row[0] for row in rows)
    if len(labels) > len(rows) / 2:
        return sum(len(label.split()) > 3 for label in labels) > len(labels) / 2
    has_header = labels[rows[0][0]] == 1 and len(" ".join(rows[0][1:]).split()) <= len(rows[0])
    return has_header or all(len(row) > 2 and numbers.is_number(row[1]) for row in rows[1:])


def is_table(text: str) -> bool:
    """Whether text is a table with columns, rather than labelled lines."""
    lines = [line for _, line in text_files.lines(text[:_SURVEYED])][:200]
    if not lines or _MARKED.search(lines[0]):
        return False
    if all("\t" in line for line in lines):
        if _is_tabbed_table([line.split("\t") for line in lines]):
            return True
    elif any(_is_delimited(lines, mark) for mark in ",;|"):
        return True
    words = [line.split() for line in lines[1:]]
    cells = [cell for each in words for cell in each[1:-1] or each[1:]]
    is_grid = len(set(map(len, words))) == 1 and all(map(numbers.is_number, cells))
    return is_grid and not all(map(str.isdecimal, cells))


def is_label_and_text(text: str) -> bool:
    """Whether a TSV file has no header or quoting, but on each line a label, a tab and words."""
    rows = [line.split("\t") for _, line in text_files.lines(text)]
    labels = Counter(row[0] for row in rows)
    if any(row[0].startswith('"') or (len(row) == 1 and labels[row[0]] == 1) for row in rows):
        return False
    pairs = sum(len(row) == 2 and not numbers.is_number(row[1]) for row in rows)
    return pairs > 0.9 * len(rows) and labels[rows[0][0]] > 1


def text_of(path: Path, text_encoding: str | None, *, may_guess: bool = False) -> str:
    kind = "a file of text"
    return text_files.read_data(path, kind, MOST_BYTES, text_encoding, may_guess=may_guess)


def parse(text: str, path: Path, *, fine_labels: bool) -> Table:
    """A table of labels and texts. Labels like TREC's `COARSE:fine` lose their second part, unless
    `fine_labels` is set.
    """
    if not (lines := text_files.lines(text)):
        raise InputError(f"{path} is empty; write a label and a text on each line")
    marked = bool(_MARKED.search(text))
    pairs = [_split_label(line, f"{path}, line {number}", marked=marked) for number, line in lines]
    labels, texts = (Column.of(each) for each in zip(*pairs, strict=True))
    if not any(texts.values):
        raise InputError(
            f"{path} has one word to a line; write a label, a space and a text on each. "
            "For a table, give --label"
        )
    if not fine_labels and all(map(_TWO_LEVELS.fullmatch, labels.values)):
        labels = labels.renamed(label.partition(":")[0] for label in labels.values)
    return Table({LABEL: labels, TEXT: texts}, np.array([number for number, _ in lines]), str(path))


def unlabelled(
    inputs: Sequence[str], column: str, text_encoding: str | None
) -> tuple[list[str], Table]:
    """The texts to predict from, and a table of them. An input is a text, or a file of them."""
    texts: list[str] = []
    for given in inputs:
        # Path.is_file would raise for a text that is too long to be a name.
        if os.path.isfile(given) or _TEXT_FILE.fullmatch(given):  # noqa: PTH113
            lines = text_files.lines(text_of(Path(given), text_encoding))
            if not lines:
                raise InputError(f"{given} is empty; write one text on each line")
            texts += (line for _, line in lines)
        else:
            texts.append(given)
    return texts, Table({column: Column.of(texts)}, np.arange(1, len(texts) + 1), "the input")
