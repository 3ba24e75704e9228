"""What a run leaves for people to look at: its metrics as CSV, and pictures of them."""

import csv
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from tilegrad._runtime.storage import Array
from tilegrad._training.scores import History
from tilegrad.data._samples import Samples

METRICS, CURVES, CONFUSION = "metrics.csv", "curves.png", "confusion.png"
NAMES = METRICS, CURVES, CONFUSION


@dataclass(frozen=True)
class ClassScore:
    """`recall` is the share of the class's samples that were found, and `precision` the share of
    the guesses for it that were right. Either is None where there is nothing to count.
    """

    label: str
    samples: int
    recall: float | None
    precision: float | None


def by_class(classes: Sequence[str], labels: Array, guesses: Array) -> list[ClassScore]:
    counts = (labels, guesses, labels[labels == guesses])
    rows = zip(
        classes, *(np.bincount(x, minlength=len(classes)).tolist() for x in counts), strict=True
    )
    return [
        ClassScore(name, there, right / there if there else None, right / said if said else None)
        for name, there, said, right in rows
    ]


def _metrics(history: History) -> bytes:
    rows = [
        {
            "epoch": epoch,
            **{f"train_{name}": x for name, x in trained.figures.items()},
            **{f"valid_{name}": x for name, x in held_out.figures.items()},
            "seconds": trained.seconds,
            "samples_per_second": trained.samples / trained.seconds,
        }
        for epoch, (trained, held_out) in enumerate(history.epochs, 1)
    ]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([list(rows[0]), *([f"{x:.7g}" for x in row.values()] for row in rows)])
    return text.getvalue().encode()


def files(history: History, valid: Samples) -> dict[str, bytes]:
    """The contents by name. There are pictures only if matplotlib is installed."""
    found = {METRICS: _metrics(history)}
    if find_spec("matplotlib"):
        from tilegrad._training import plots

        with warnings.catch_warnings(action="ignore"):  # The font may lack a name's characters.
            found[CURVES] = plots.curves(history)
            if valid.classes:
                found[CONFUSION] = plots.confusion(valid.classes, valid.labels, history.guesses)
    return found
