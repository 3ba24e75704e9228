"""Scores a model on a set of samples, as a whole and class by class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad import nn
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.metrics.meter import Meter, loss_of
from tilegrad._training.metrics.scores import Score
from tilegrad._training.placement import Placement, compile_ahead
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._sampler import batch_sizes, in_order
from tilegrad.data._samples import Samples
from tilegrad.data._tables.encoding import Encoding
from tilegrad.models._catalogue import logits_of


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
