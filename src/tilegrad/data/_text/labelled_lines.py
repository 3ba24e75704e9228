"""Lines of labelled text: `LABEL text`, or fastText's `__label__LABEL text`."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad.data._tables.columns import Column, Table
from tilegrad.data._tables.rows import LABEL, TEXT
from tilegrad.data._text import text_files

MOST_BYTES = 256_000_000
_MARKED = re.compile(r"(?<!\S)__label__(\S+)")
_TEXT_FILE = re.compile(r"\S{1,200}\.txt")
_TWO_LEVELS = re.compile(r"[^:]+:[^:]+")


def _parted(line: str, place: str, *, marked: bool) -> tuple[str, str]:
    if not marked:
        label, *rest = line.split("\t" if "\t" in line else None, 1)
        return label.strip(), "".join(rest)
    if len(labels := _MARKED.findall(line)) != 1:
        found = f"the labels {listed(labels)}" if labels else "no __label__"
        raise InputError(f"{place} has {found}; give each line one label")
    return labels[0], _MARKED.sub("", line)


def read(path: Path, *, fine_labels: bool) -> Table:
    """If all labels are like TREC's `COARSE:fine`, they are cut short unless `fine_labels`."""
    text = unicodedata.normalize(
        "NFC", text_files.read(path, "a file of labelled text", MOST_BYTES)
    )
    if not (lines := text_files.lines(text)):
        raise InputError(f"{path} is empty; write a label and a text on each line")
    marked = bool(_MARKED.search(text))
    parted = [_parted(line, f"{path}, line {number}", marked=marked) for number, line in lines]
    labels, texts = (Column.of(each) for each in zip(*parted, strict=True))
    if not any(texts.values):
        raise InputError(
            f"{path} has one word to a line; write a label, a space and a text on each. "
            "For a table, give --label"
        )
    if not fine_labels and all(map(_TWO_LEVELS.fullmatch, labels.values)):
        labels = labels.renamed(label.partition(":")[0] for label in labels.values)
    return Table({LABEL: labels, TEXT: texts}, np.array([number for number, _ in lines]), str(path))


def unlabelled(inputs: Sequence[str], column: str) -> tuple[list[str], Table]:
    """The texts, each given itself or as a line of a file, and a table of them."""
    texts: list[str] = []
    for given in inputs:
        # Path.is_file would raise for a text that is too long to be a name.
        if os.path.isfile(given) or _TEXT_FILE.fullmatch(given):  # noqa: PTH113
            lines = text_files.lines(text_files.read(Path(given), "a file of text", MOST_BYTES))
            if not lines:
                raise InputError(f"{given} is empty; write one text on each line")
            texts += (line for _, line in lines)
        else:
            texts.append(given)
    return texts, Table({column: Column.of(texts)}, np.arange(1, len(texts) + 1), "the input")
