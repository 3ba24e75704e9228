"""Applies a trained run to picture files, tables or sentences."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilegrad.nn.functional as F
from tilegrad import no_grad
from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.placement import Placement
from tilegrad._training.storage.saved_run import Run
from tilegrad.data._feed import feed_for
from tilegrad.data._images import pictures
from tilegrad.data._images.images import Images
from tilegrad.data._sampler import batch_sizes, in_order
from tilegrad.data._samples import Samples
from tilegrad.data._tables import table_files
from tilegrad.data._tables.columns import Table
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.rows import Rows
from tilegrad.data._text import labelled_lines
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


def _tables_of(inputs: Sequence[str], encoding: Encoding) -> Iterator[tuple[list[str], Table]]:
    """A model that reads one column of text also takes sentences, and files of them."""

    def is_table(given: str) -> bool:
        one_text = len(encoding.texts) == len(encoding.names) == 1
        return not one_text or given.lower().endswith(table_files.SUFFIXES)

    for are_tables, group in itertools.groupby(inputs, is_table):
        if not are_tables:
            yield labelled_lines.unlabelled(list(group), encoding.texts[0])
            continue
        for given in group:
            table = table_files.read(Path(given).expanduser(), encoding.names)
            yield [f"{given}:{number}" for number in table.numbers], table


def _unlabelled(
    run: Run, inputs: Sequence[str]
) -> Iterator[tuple[Sequence[str], Table | None, Samples]]:
    """For each group of inputs: their names, their table if any, and samples with dummy labels."""
    if not isinstance(encoding := run.preprocessing, Encoding):
        paths = pictures.named([Path(each).expanduser() for each in inputs])
        pixels = pictures.stream(paths, encoding.shape)
        yield pixels.keys.tolist(), None, Images(pixels, np.zeros(len(paths), int), run.classes)
        return
    for names, table in _tables_of(inputs, encoding):
        features, tokens = encoding.vectors(table), encoding.tokens(table)
        yield (
            names,
            table,
            Rows(features, tokens, np.zeros(len(table), np.int32), (), encoding, table.origin),
        )


def predict(run: Run, inputs: Sequence[str], placement: Placement) -> Iterator[Predictions]:
    """The predictions for each table, and for the pictures or sentences."""
    run.model.to(placement.device.name).eval()
    for names, table, samples in _unlabelled(run, inputs):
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
