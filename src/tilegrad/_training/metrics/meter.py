"""Loss and accuracy, added up on the device and read only now and then."""

import math
import time
from typing import Any

import numpy as np

import tilegrad.nn.functional as F
from tilegrad._backends.interface import Device
from tilegrad._errors import InputError
from tilegrad._graph.dtypes import DType
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor, new_state
from tilegrad._training.data_parallel import Sharding, all_gather
from tilegrad._training.metrics.scores import Score
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._samples import Samples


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
    """Sums loss and accuracy. With `sharding` it sums over ranks, which must read it together."""

    def __init__(self, device: Device, samples: Samples, sharding: Sharding | None = None) -> None:
        self._sharding, self._loss = sharding, new_state(device, (), DType.float32)
        self._correct, self._finite = (new_state(device, (), DType.int32) for _ in range(2))
        self._classified = bool(samples.classes) and not isinstance(samples, BoxedPictures)
        self._unit = None if samples.classes else samples._label_unit
        self._began = 0.0

    def restart(self, loss: float = 0, correct: int = 0, seconds: float = 0) -> None:
        """Set the sums to zero, or to what `totals` returned."""
        if self._sharding and self._sharding.rank:
            loss = correct = 0
        for total, value in (self._loss, loss), (self._correct, correct), (self._finite, 0):
            total._load(np.array(value))
        self._began = time.perf_counter() - seconds

    def totals(self) -> dict[str, Any]:
        loss, correct = (x.item() for x in (self._loss, self._correct))
        if self._sharding:
            loss, correct = self._sharding.total(loss, correct)
        return {"loss": loss, "correct": int(correct), "seconds": time.perf_counter() - self._began}

    def finite_passes(self) -> int:
        """The number of passes since the restart for which the summed loss was still finite."""
        own = self._finite.item()
        return int(min(all_gather(own)) if self._sharding else own)

    def add(self, mean_loss: Tensor, logits: Tensor | None, labels: Tensor) -> None:
        with no_grad():
            parts = [(self._loss, mean_loss * labels.shape[0])]
            if self._classified and logits is not None:
                parts.append((self._correct, (logits.argmax(1) == labels).sum()))
            for total, part in parts:
                total.add_(self._sharding.counted(part) if self._sharding else part)
            self._finite.add_(self._loss.abs() < math.inf)

    def read(self, samples: int) -> Score:
        """The means over `samples` samples. This waits for the device."""
        loss, accuracy = (x.item() / samples for x in (self._loss, self._correct))
        seconds = time.perf_counter() - self._began
        if sharding := self._sharding:
            loss, accuracy, seconds = sharding.total(loss, accuracy, seconds / sharding.size)
        if self._classified:
            return Score(loss, accuracy, None, samples, seconds)
        rmse = None if self._unit is None else math.sqrt(loss) * self._unit
        return Score(loss, None, rmse, samples, seconds)
