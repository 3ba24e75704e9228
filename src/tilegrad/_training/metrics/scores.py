"""How well a model did: in one pass through the data, and in each epoch of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilegrad._graph.dtypes import Array


@dataclass(frozen=True)
class Score:
    """The means over `samples` samples, and the time that they took.

    There is an `accuracy` for classes and an `rmse`, in the user's units, for values.
    """

    loss: float
    accuracy: float | None
    rmse: float | None
    samples: int
    seconds: float

    @property
    def figures(self) -> dict[str, float]:
        found = {"accuracy": self.accuracy, "rmse": self.rmse, "loss": self.loss}
        return {name: x for name, x in found.items() if x is not None}


@dataclass(frozen=True)
class History:
    """Each epoch's scores in training and on held-out data.

    `kept_epoch`, counted from 1, is the one whose weights training ends with, and `predictions`
    are its labels for the held-out data.
    """

    epochs: Sequence[tuple[Score, Score]]
    kept_epoch: int
    predictions: Array

    def table(self) -> Array:
        """[epochs, 2, fields of a score], with NaN for None."""
        return np.array([[[*vars(x).values()] for x in pair] for pair in self.epochs], np.float64)

    @staticmethod
    def from_table(table: Array, kept_epoch: int, predictions: Array) -> "History":
        def score(loss: float, accuracy: float, rmse: float, count: float, seconds: float) -> Score:
            if math.isnan(rmse):
                return Score(loss, accuracy, None, int(count), seconds)
            return Score(loss, None, rmse, int(count), seconds)

        return History([(score(*a), score(*b)) for a, b in table.tolist()], kept_epoch, predictions)

    @property
    def held_out(self) -> Score:
        """The kept epoch's score."""
        return self.epochs[self.kept_epoch - 1][1]

    @property
    def samples_per_second(self) -> float:
        return sum(x.samples for x, _ in self.epochs) / sum(x.seconds for x, _ in self.epochs)
