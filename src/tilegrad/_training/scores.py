"""Loss and accuracy, added up on the device and read only now and then."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilegrad.nn.functional as F
from tilegrad import nn, no_grad
from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import DType
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.storage import Array
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.placement import Placement, compile_ahead
from tilegrad._training.sharing import Sharing, of_each_rank
from tilegrad.data._encoding import Encoding
from tilegrad.data._errors import InputError
from tilegrad.data._order import batch_sizes, in_order
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.data._samples import Samples
from tilegrad.models._catalogue import logits_of


@dataclass(frozen=True)
class Score:
    """The means over a pass through the data, or its beginning, and how long that took.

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
    """Each epoch's scores in training and on held-out data, and the last guesses for that."""

    epochs: Sequence[tuple[Score, Score]]
    guesses: Array

    def table(self) -> Array:
        """[epochs, 2, fields of a score], with NaN for None."""
        return np.array([[[*vars(x).values()] for x in pair] for pair in self.epochs], np.float64)

    @staticmethod
    def from_table(table: Array, guesses: Array) -> "History":
        def score(loss: float, accuracy: float, rmse: float, count: float, seconds: float) -> Score:
            if math.isnan(rmse):
                return Score(loss, accuracy, None, int(count), seconds)
            return Score(loss, None, rmse, int(count), seconds)

        return History([(score(*a), score(*b)) for a, b in table.tolist()], guesses)

    @property
    def held_out(self) -> Score:
        return self.epochs[-1][1]

    @property
    def samples_per_second(self) -> float:
        return sum(x.samples for x, _ in self.epochs) / sum(x.seconds for x, _ in self.epochs)


def loss_of(outputs: Tensor, labels: Tensor, samples: Samples, smoothing: float = 0.0) -> Tensor:
    """Cross-entropy for classes, and the mean squared error for values."""
    needed = labels.shape[0], samples.outputs
    shape = getattr(outputs, "shape", None)
    if not samples.classes and shape in (needed, labels.shape):
        return F.mse_loss(outputs.reshape(-1), labels)
    if shape != needed:
        given = f"shape {list(shape)}" if shape else f"a {type(outputs).__name__}"
        each = "class" if samples.classes else "sample"
        raise InputError(
            f"the model gives {given}, and the data needs {list(needed)}; "
            f"end the model in a layer with one output for each {each}"
        )
    return F.cross_entropy(outputs, labels, label_smoothing=smoothing)


class Meter:
    """With `sharing`, it adds up over all ranks, which must then read it together."""

    def __init__(self, device: Device, samples: Samples, sharing: Sharing | None = None) -> None:
        self._sharing, self._loss = sharing, Cell(device, (), DType.float32)
        self._correct, self._sound = (Cell(device, (), DType.int32) for _ in range(2))
        self._classified, self._unit = bool(samples.classes), samples.label_unit
        self._began = 0.0

    def restart(self, loss: float = 0, correct: int = 0, seconds: float = 0) -> None:
        """From nothing, or from what `totals` gave."""
        if self._sharing and self._sharing.rank:
            loss = correct = 0
        for cell, value in (self._loss, loss), (self._correct, correct), (self._sound, 0):
            cell.load(np.array(value))
        self._began = time.perf_counter() - seconds

    def totals(self) -> dict[str, Any]:
        loss, correct = (Tensor._holding(x).item() for x in (self._loss, self._correct))
        if self._sharing:
            loss, correct = self._sharing.total(loss, correct)
        return {"loss": loss, "correct": int(correct), "seconds": time.perf_counter() - self._began}

    def sound_passes(self) -> int:
        """How many were added since the restart, before the loss stopped being finite."""
        own = Tensor._holding(self._sound).item()
        return int(min(of_each_rank(own)) if self._sharing else own)

    def add(self, mean_loss: Tensor, logits: Tensor, labels: Tensor) -> None:
        parts = {self._loss: mean_loss * labels.shape[0]}
        if self._classified:
            parts[self._correct] = (logits.argmax(1) == labels).sum()
        if self._sharing:
            parts = {cell: self._sharing.counted(part) for cell, part in parts.items()}
        parts[self._sound] = (Tensor._holding(self._loss) + parts[self._loss]).abs() < math.inf
        effects.write({cell: effects.read(cell) + part._read() for cell, part in parts.items()})

    def read(self, samples: int) -> Score:
        """Waits for the device."""
        loss, accuracy = (Tensor._holding(x).item() / samples for x in (self._loss, self._correct))
        seconds = time.perf_counter() - self._began
        if sharing := self._sharing:
            loss, accuracy, seconds = sharing.total(loss, accuracy, seconds / sharing.size)
        if self._classified:
            return Score(loss, accuracy, None, samples, seconds)
        return Score(loss, None, math.sqrt(loss) * self._unit, samples, seconds)


class Evaluator:
    """Scores a model on one set of samples."""

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        preprocessing: Preprocessing | Encoding,
        placement: Placement,
        batch_size: int,
    ) -> None:
        self._model, self._batches = model, in_order(batch_sizes(len(samples), batch_size))
        self._feed = feed = placement.feed(samples, preprocessing)
        self._meter = meter = Meter(placement.device, samples)
        self._guesses: list[Tensor] = []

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
        self._guesses = [self._step(*each) for each in self._feed.serve(self._batches)]
        return self._meter.read(sum(map(len, self._batches)))

    def guesses(self) -> Array:
        """What the last run took each sample's label to be."""
        return np.concatenate([each.numpy() for each in self._guesses])
