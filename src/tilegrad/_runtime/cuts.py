"""Finds where to cut tapes that keep differing, so that their pieces can share programs.

If they begin alike, they are cut where they part. A loss over a varying number of boxes, say, would
otherwise make a new program of the whole network at every step. If they are the same operations in
ever new orders, as in random augmentation or a network shaped like each sample's tree, those run
one at a time for a while.
"""

from collections import deque
from collections.abc import Sequence

from tilegrad._runtime.entries import Entry, first_slot
from tilegrad._runtime.operations import Operation

VARIANTS = 6
"""A beginning is cut off once so many different tapes have had it."""
SHORTEST, MOST_CUTS = 12, 256
FIRST_PATIENCE, FIRST_SPELL, RUNS_FOR_A_COMPILATION = 32, 1000, 100
"""After so many new orders, so many operations run singly. Each further spell is twice as long."""

places: dict[int, set[tuple[Entry, ...]]] = {}
"""The beginnings that run by themselves, by their length."""
_recent: deque[tuple[Entry, ...]] = deque(maxlen=4 * VARIANTS)


def is_here(entries: Sequence[Entry]) -> bool:
    """Whether a tape with these entries is to be cut after the last."""
    return tuple(entries) in places.get(len(entries), ())


def _shared(first: Sequence[Entry], second: Sequence[Entry]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


def _ends_an_operation(entries: Sequence[Entry], length: int) -> bool:
    head = entries[first_slot(entries, length - 1)][0]
    return isinstance(head, Operation) and head.is_users


def note_new(entries: tuple[Entry, ...]) -> None:
    """Take note of a tape for which there was no program."""
    if len(entries) <= SHORTEST or entries in _recent:
        return
    lengths = sorted((_shared(entries, other) for other in _recent), reverse=True)
    _recent.append(entries)
    length = lengths[VARIANTS - 2] if len(lengths) >= VARIANTS - 1 else 0
    while length and not _ends_an_operation(entries, length):
        length -= 1  # These inputs and views belong to the operation that differs.
    if SHORTEST <= length < len(entries):
        if sum(map(len, places.values())) >= MOST_CUTS:
            places.clear()
        places.setdefault(length, set()).add(entries[:length])


class Churn:
    """Notices work that keeps recompiling the same operations in new orders, and pauses fusion.

    `singles` is how many more operations are to run one at a time.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.singles = self._debt = self._streak = 0
        self._patience, self._spell = FIRST_PATIENCE, FIRST_SPELL

    def note(self, entries: Sequence[Entry], *, is_new: bool) -> None:
        """Take note of a tape, which `is_new` if there was no program for it."""
        if not is_new:
            if self._debt and not self.singles and len(entries) > SHORTEST:
                self._debt, self._streak = self._debt - len(entries), self._streak + 1
                if self._debt <= 0 or self._streak >= FIRST_PATIENCE:
                    self.restart()
            return
        operations = {entry[0] for entry in entries if isinstance(entry[0], Operation)}
        is_old_work = sum(each.was_compiled for each in operations) >= 0.75 * len(operations)
        for each in operations:
            each.was_compiled = True
        if is_old_work and not self.singles and len(entries) > SHORTEST:
            self._debt, self._streak = self._debt + RUNS_FOR_A_COMPILATION * len(entries), 0
            self._patience -= 1
            if not self._patience:
                self.singles, self._spell, self._patience = self._spell, 2 * self._spell, 2


training, inference, other_work = Churn(), Churn(), Churn()


def forget() -> None:
    places.clear()
    _recent.clear()
    for churn in training, inference, other_work:
        churn.restart()
