"""Loss and accuracy, added up on the device and read only now and then."""

import time
from dataclasses import dataclass

import numpy as np

import tilegrad.nn.functional as F
from tilegrad import nn, no_grad
from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import DType
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._tensor.tensor import Tensor
from tilegrad.data._feed import Feed
from tilegrad.data._images import Images
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.models._catalogue import logits_of
from tilegrad.training._placement import Placement, compile_ahead


@dataclass(frozen=True)
class Score:
    """The means over a pass through the data, or its beginning, and how long that took."""

    loss: float
    accuracy: float
    samples: int
    seconds: float


class Meter:
    def __init__(self, device: Device) -> None:
        self._loss, self._correct = Cell(device, (), DType.float32), Cell(device, (), DType.int32)
        self._began = 0.0

    def restart(self) -> None:
        for cell in self._loss, self._correct:
            cell.load(np.zeros(()))
        self._began = time.perf_counter()

    def add(self, mean_loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        loss, correct = mean_loss * labels.shape[0], (logits.argmax(1) == labels).sum()
        parts = {self._loss: loss, self._correct: correct}
        effects.write({cell: effects.read(cell) + part._read() for cell, part in parts.items()})

    def read(self, samples: int) -> Score:
        """Waits for the device."""
        loss, correct = (Tensor._holding(cell).item() for cell in (self._loss, self._correct))
        return Score(loss / samples, correct / samples, samples, time.perf_counter() - self._began)


def batch_sizes(samples: int, size: int) -> list[int]:
    """A last sample joins the batch before it, since batch norm cannot train on one alone."""
    whole, rest = divmod(samples, size)
    if whole and rest == 1:
        return [size] * (whole - 1) + [size + 1]
    return [size] * whole + [rest] * bool(rest)


class Evaluator:
    """Scores a model on a set of images that stays on the device."""

    def __init__(
        self,
        model: nn.Module,
        images: Images,
        preprocessing: Preprocessing,
        placement: Placement,
        batch_size: int,
    ) -> None:
        self._model, self._sizes = model, batch_sizes(len(images), batch_size)
        self._feed = feed = Feed(images, preprocessing, placement.device)
        self._meter = meter = Meter(placement.device)

        def step(size: int) -> None:
            with no_grad():
                inputs, labels = feed.next(size)
                logits = logits_of(model, inputs)
                meter.add(F.cross_entropy(logits, labels), logits, labels)

        self._step = placement.compile(step)
        model.eval()
        compile_ahead(self._step, self._sizes)

    def run(self) -> Score:
        self._model.eval()
        self._feed.restart()
        self._meter.restart()
        for size in self._sizes:
            self._step(size)
        return self._meter.read(sum(self._sizes))
