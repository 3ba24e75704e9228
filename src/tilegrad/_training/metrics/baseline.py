"""The score of a model that has learned nothing from its inputs."""

from dataclasses import dataclass

import numpy as np

from tilegrad._training.metrics.scores import Score
from tilegrad.data._samples import Samples


@dataclass(frozen=True)
class CommonestClass:
    """The held-out `accuracy` of always predicting `label`, the commonest class in training."""

    label: str
    accuracy: float

    def is_beaten_by(self, score: Score) -> bool:
        return score.accuracy is not None and score.accuracy > self.accuracy


@dataclass(frozen=True)
class Mean:
    """The held-out `rmse` of always predicting the mean of the training labels."""

    rmse: float

    def is_beaten_by(self, score: Score) -> bool:
        return score.rmse is not None and score.rmse < self.rmse


def baseline(train: Samples, valid: Samples) -> CommonestClass | Mean:
    if train.classes:
        commonest = int(np.bincount(train.labels).argmax())
        right = int(np.count_nonzero(valid.labels == commonest))
        return CommonestClass(train.classes[commonest], right / len(valid))
    errors = valid.labels.astype(np.float64) - train.labels.mean(dtype=np.float64)
    return Mean(float(np.sqrt(np.mean(errors**2))) * valid._label_unit)
