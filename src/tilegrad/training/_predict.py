"""Classifies picture files with a trained run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tilegrad.nn.functional as F
from tilegrad import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad.data import _pictures
from tilegrad.models._catalogue import logits_of
from tilegrad.training._placement import Placement
from tilegrad.training._runs import Run

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Prediction:
    input: str
    label: str
    probability: float


def predict(run: Run, inputs: Sequence[Path], placement: Placement) -> Iterator[Prediction]:
    """One prediction for each file, and for each picture in a folder."""
    model = run.model.to(placement.device.name).eval()

    @placement.compile
    def probabilities(pixels: Tensor) -> Tensor:
        with no_grad():
            images = Tensor._result(run.preprocessing.apply(pixels._read()), placement.device)
            return F.softmax(logits_of(model, images).float(), 1)

    paths = _pictures.named(inputs)
    for start in range(0, len(paths), _BATCH_SIZE):
        batch = paths[start : start + _BATCH_SIZE]
        rows = probabilities(_pictures.decode_all(batch, run.preprocessing.shape)).numpy()
        for path, row in zip(batch, rows, strict=True):
            yield Prediction(str(path), run.classes[row.argmax()], float(row.max()))
