"""Scores a model on a set of samples, as a whole and class by class."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from tilegrad import nn
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.inference.detector import Detector, NotFinite
from tilegrad._training.metrics import average_precision
from tilegrad._training.metrics.meter import Meter, loss_of
from tilegrad._training.metrics.scores import Score
from tilegrad._training.placement import Placement, compile_ahead
from tilegrad.darknet._detection import Frame
from tilegrad.darknet._network import Network
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._sampler import batch_sizes, in_order
from tilegrad.data._samples import Samples
from tilegrad.data._tables.encoding import Encoding
from tilegrad.models._catalogue import logits_of

DETECTOR_BATCH_SIZE = 8


class Scorer(Protocol):
    def run(self) -> Score: ...

    def predictions(self) -> Array:
        """What a `History` keeps of the last `run`."""


class Evaluator:
    """Scores a model on `samples`, or on those of them at the positions `rows`."""

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        preprocessing: Preprocessing | Encoding,
        placement: Placement,
        batch_size: int,
        rows: Array | None = None,
    ) -> None:
        rows = np.arange(len(samples)) if rows is None else rows
        self._model, self._batches = model, in_order(batch_sizes(len(rows), batch_size))
        for batch in self._batches:
            batch[:, 0] = rows[batch[:, 0]]
        self._feed = feed = placement.feed(samples, preprocessing)
        self._meter = meter = Meter(placement.device, samples)
        self._predictions: list[Tensor] = []

        def step(*arguments: Any) -> Tensor:
            with no_grad():
                inputs, labels = feed.unpack(*arguments)
                outputs = logits_of(model, *inputs)
                meter.add(loss_of(outputs, labels, samples), outputs, labels)
                return outputs.argmax(1) if samples.classes else outputs.float().reshape(-1)

        self._step = placement.compile(step)
        model.eval()
        compile_ahead(self._step, feed, self._batches)

    def run(self) -> Score:
        self._model.eval()
        self._meter.restart()
        self._predictions = [self._step(*each) for each in self._feed.serve(self._batches)]
        return self._meter.read(sum(map(len, self._batches)))

    def predictions(self) -> Array:
        """The label that the last `run` predicted for each sample."""
        return np.concatenate([each.numpy() for each in self._predictions])


class DetectorEvaluator:
    """Scores a detector that is being trained as `tilegrad eval` would, and so in float32."""

    def __init__(
        self, network: Network, samples: BoxedPictures, placement: Placement, pass_size: int
    ) -> None:
        self._data, self._size = samples.annotations, min(pass_size, DETECTOR_BATCH_SIZE)
        placement = replace(placement, precision="float32")
        self._detector = Detector(network, placement, Frame.of(network))
        self._table = np.empty(0)

    def run(self) -> Score:
        start, count = time.perf_counter(), len(self._data.paths)
        found = self._detector.find(self._data.paths, average_precision.LEAST_SCORE, self._size)
        try:
            score = average_precision.score(self._data, found)
        except NotFinite:
            return Score(math.nan, None, None, count, 0)
        self._table = score.table()
        return Score(0, None, None, count, time.perf_counter() - start, score.map50, score.map)

    def predictions(self) -> Array:
        return self._table


@dataclass(frozen=True)
class ClassScore:
    """`recall` is the share of the class's samples that were found, and `precision` the share of
    the predictions of it that were right. Either is None where there is nothing to count.
    """

    label: str
    samples: int
    recall: float | None
    precision: float | None


def by_class(classes: Sequence[str], labels: Array, predictions: Array) -> list[ClassScore]:
    counts = (labels, predictions, labels[labels == predictions])
    rows = zip(
        classes, *(np.bincount(x, minlength=len(classes)).tolist() for x in counts), strict=True
    )
    return [
        ClassScore(name, there, right / there if there else None, right / said if said else None)
        for name, there, said, right in rows
    ]
