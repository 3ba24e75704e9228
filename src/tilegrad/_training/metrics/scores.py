"""How well a model did: in one pass through the data, and in each epoch of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilegrad._graph.dtypes import Array


@dataclass(frozen=True)
class Score:
    """The means over `samples` samples, and the time that they took.

    There is an `accuracy` for classes and an `rmse`, in the user's units, for values. A detector
    has only a `loss` in training, and only `map50` and `map` on held-out data.
    """

    loss: float
    accuracy: float | None
    rmse: float | None
    samples: int
    seconds: float
    map50: float | None = None
    map: float | None = None

    @property
    def figures(self) -> dict[str, float]:
        if self.map50 is not None and self.map is not None:
            return {"map50": self.map50, "map": self.map}
        found = {"accuracy": self.accuracy, "rmse": self.rmse, "loss": self.loss}
        return {name: x for name, x in found.items() if x is not None and self.samples}

    @property
    def error(self) -> float:
        """The figure that decides the best epoch: the lowest wins."""
        if self.map50 is None or self.map is None:
            return self.loss
        return 1 - (self.map50 + self.map) / 2


UNSCORED = Score(0, None, None, 0, 0)
"""The held-out score of an epoch that got none."""


@dataclass(frozen=True)
class History:
    """Each epoch's scores in training and on held-out data.

    `kept_epoch`, counted from 1, is the one whose weights training ends with, and `predictions`
    are its labels for the held-out data or, for a detector, the table of its `DetectionScore`.
    """

    epochs: Sequence[tuple[Score, Score]]
    kept_epoch: int
    predictions: Array

    def table(self) -> Array:
        """[epochs, 2, fields of a score], with NaN for None."""
        return np.array([[[*vars(x).values()] for x in pair] for pair in self.epochs], np.float64)

    @staticmethod
    def from_table(table: Array, kept_epoch: int, predictions: Array) -> "History":
        def score(*fields: float) -> Score:
            loss, _, _, count, seconds, *_ = fields
            accuracy, rmse, *maps = (None if math.isnan(x) else x for x in fields[1:3] + fields[5:])
            return Score(loss, accuracy, rmse, int(count), seconds, *maps)

        return History([(score(*a), score(*b)) for a, b in table.tolist()], kept_epoch, predictions)

    @property
    def held_out(self) -> Score:
        """The kept epoch's score."""
        return self.epochs[self.kept_epoch - 1][1]

    @property
    def samples_per_second(self) -> float:
        return sum(x.samples for x, _ in self.epochs) / sum(x.seconds for x, _ in self.epochs)
