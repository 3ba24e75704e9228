"""Finds where to cut tapes that begin alike and then keep differing.

A loss over a varying number of boxes, say, would make a new program of the whole network at every
step. With a cut before it, only the loss is compiled again.
"""

from collections import deque
from collections.abc import Sequence

from tilegrad._runtime.entries import FURTHER, Entry
from tilegrad._runtime.operations import Operation

VARIANTS = 6
"""A beginning is cut off once so many different tapes have had it."""
SHORTEST, MOST_CUTS = 12, 256

places: dict[int, set[tuple[Entry, ...]]] = {}
"""The beginnings that run by themselves, by their length."""
_recent: deque[tuple[Entry, ...]] = deque(maxlen=4 * VARIANTS)


def is_here(entries: Sequence[Entry]) -> bool:
    return tuple(entries) in places.get(len(entries), ())


def _shared(first: Sequence[Entry], second: Sequence[Entry]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


def note_new(entries: tuple[Entry, ...]) -> None:
    """Take note of a tape for which there was no program."""
    if len(entries) <= SHORTEST or entries in _recent:
        return
    lengths = sorted((_shared(entries, other) for other in _recent), reverse=True)
    _recent.append(entries)
    length = lengths[VARIANTS - 2] if len(lengths) >= VARIANTS - 1 else 0
    while length and not (
        entries[length - 1][0] is FURTHER or isinstance(entries[length - 1][0], Operation)
    ):
        length -= 1  # These inputs belong to the operation that differs.
    if SHORTEST <= length < len(entries):
        if sum(map(len, places.values())) >= MOST_CUTS:
            places.clear()
        places.setdefault(length, set()).add(entries[:length])


def forget() -> None:
    places.clear()
    _recent.clear()
