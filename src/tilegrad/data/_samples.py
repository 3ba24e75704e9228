"""What all kinds of labelled data have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad._graph.dtypes import Array
from tilegrad._graph.ops import Shape

HELD_OUT_PERCENT = 10


class Samples(ABC):
    """`labels` index `classes`. Without classes, they are values to regress on."""

    labels: Array
    classes: Sequence[str]
    origin: str
    _column_uses: Mapping[str, str]
    """If the samples come from a table, what became of each of its columns, in words."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of one sample, from which a model gets its sizes."""

    @property
    @abstractmethod
    def _noun(self) -> str:
        """What the samples are called in messages."""

    @property
    def outputs(self) -> int:
        """How many numbers a model must give for each sample."""
        return len(self.classes) or 1

    @property
    def _label_unit(self) -> float:
        """What a difference of 1 between two labels comes to, in the user's units."""
        return 1.0


def positions(names: Sequence[str], classes: Sequence[str], origin: Path | str) -> Array:
    """Where each name stands among the classes that a model is trained on."""
    known = {name: position for position, name in enumerate(classes)}
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"{origin} has classes that the training data lacks: {listed(unknown)}. "
            f"Remove them, or name them as in training: {listed(classes)}"
        )
    return np.array([known[name] for name in names])


def check_several(classes: Sequence[str], origin: str) -> None:
    if len(classes) == 1:
        raise InputError(f"{origin} has only the class {classes[0]!r}; give data with at least two")


def held_out(labels: Array, seed: int, origin: str) -> tuple[Array, str]:
    """A mask of the samples to hold out for validation, and a description of them.

    Every class gives the same share, except that a class of one sample is only trained on. For
    regression, one sample is drawn from each ten in order of value.
    """
    random, held = np.random.default_rng(seed), np.zeros(len(labels), bool)
    ranked, classified = np.argsort(labels, kind="stable"), labels.dtype.kind != "f"
    if classified:
        strata = np.split(ranked, np.flatnonzero(np.diff(labels[ranked])) + 1)
    else:
        strata = np.array_split(ranked, max(1, len(labels) * HELD_OUT_PERCENT // 100))
    for members in strata:
        if len(members) > 1:
            count = max(1, round(len(members) * HELD_OUT_PERCENT / 100))
            held[random.choice(members, count, replace=False)] = True
    if not held.any():
        raise InputError(
            f"{origin} has one sample to a label, so none can be held out; "
            "add more, or give validation data"
        )
    share = f"{HELD_OUT_PERCENT}% of each class" if classified else f"{HELD_OUT_PERCENT}%"
    return held, f"{origin}: {share}, held out with seed {seed}"
