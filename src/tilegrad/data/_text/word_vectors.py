"""Word vectors as text: on each line, a word and then its numbers. GloVe's files are like that, and
word2vec's and fastText's too, after a line with their sizes.

The files run to gigabytes, so they are read line by line, as the UTF-8 that the formats prescribe.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array

MOST_WIDTH = 4096
_ADVICE = "give an unpacked UTF-8 file with a word and its numbers on each line, as GloVe has"


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    if not path.is_file():
        raise InputError(f"there is no file {path}; {_ADVICE}")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(32 * MOST_WIDTH), ""), 1):
            is_sizes = number == 1 and [x.isdecimal() for x in line.split()] == [True, True]
            if not (line.isspace() or is_sizes):
                yield number, line


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def width(path: Path) -> int:
    """The length of the first vector."""
    _, line = next(_lines(path), (0, ""))
    count = len(list(itertools.takewhile(_is_number, reversed(line.split()[1:]))))
    if not 0 < count <= MOST_WIDTH:
        raise InputError(
            f"{path} does not begin with a word and 1 to {MOST_WIDTH:,} numbers; {_ADVICE}"
        )
    return count


def read(path: Path, vocabulary: Sequence[str]) -> dict[int, Array]:
    """The first vector for each word in any case, by the word's place in `vocabulary`."""
    size, found = width(path), {}
    wanted = {word: place for place, word in enumerate(vocabulary)}
    for number, line in _lines(path):
        if (word := line.split(None, 1)[0].lower()) not in wanted:
            continue
        fields = line.split()[1:]
        if len(fields) > size and not _is_number(fields[0]):
            continue  # An entry of several words.
        if len(fields) != size or not all(map(_is_number, fields)):
            raise InputError(
                f"{path}, line {number}: {word!r} needs {size} numbers, like the first word; "
                "correct the line, or fetch the file again"
            )
        found[wanted.pop(word)] = np.array(fields, np.float32)
    if not found:
        raise InputError(f"{path} has none of the data's words; give vectors for its language")
    return found
