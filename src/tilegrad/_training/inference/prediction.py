"""Applies a trained run to picture files, tables or sentences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilegrad.nn.functional as F
from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.placement import Placement
from tilegrad._training.storage.saved_run import Run
from tilegrad.data import _unlabelled
from tilegrad.data._feed import feed_for
from tilegrad.data._sampler import batch_sizes, in_order
from tilegrad.data._samples import Samples
from tilegrad.data._tables.columns import Table
from tilegrad.models._catalogue import logits_of

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Predictions:
    """`outputs` has a row for each of the `names`: the classes' probabilities, or one value in
    the label's units. `table` holds the inputs, unless they are picture files.
    """

    names: Sequence[str]
    table: Table | None
    outputs: Array

    def records(self, classes: Sequence[str]) -> Iterator[dict[str, Any]]:
        """The `input`, and its `label` and `probability` or its `value`, for each sample."""
        for name, row in zip(self.names, self.outputs, strict=True):
            if classes:
                yield {
                    "input": name,
                    "label": classes[row.argmax()],
                    "probability": row.max().item(),
                }
            else:
                yield {"input": name, "value": row.item()}


def predict(
    run: Run, inputs: Sequence[str], placement: Placement, text_encoding: str | None = None
) -> Iterator[Predictions]:
    """The predictions for each table, and for the pictures or sentences."""
    run.model.to(placement.device.name).eval()
    for names, table, samples in _unlabelled.read(inputs, run.preprocessing, text_encoding):
        outputs = np.concatenate(list(_outputs(run, samples, placement))).reshape(len(names), -1)
        if not (finite := np.isfinite(outputs).all(1)).all():
            raise InputError(
                f"the model's output for {names[int(finite.argmin())]} is not finite; check that "
                "its values are like those in training"
            )
        if scale := run.preprocessing.scale:
            outputs = outputs.astype(np.float64) * scale.std + scale.mean
        yield Predictions(names, table, outputs)


def _outputs(run: Run, samples: Samples, placement: Placement) -> Iterator[Array]:
    feed = feed_for(samples, run.preprocessing, placement.device)

    @placement.compile
    def step(*arguments: Any) -> Tensor:
        with no_grad():
            outputs = logits_of(run.model, *feed.unpack(*arguments)[0]).float()
            return F.softmax(outputs, 1) if run.classes else outputs

    for arguments in feed.serve(in_order(batch_sizes(len(samples), _BATCH_SIZE))):
        yield step(*arguments).numpy().copy()
