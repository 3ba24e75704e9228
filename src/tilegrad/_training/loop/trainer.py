"""The base class of trainers: the loop over one epoch, and the state for a checkpoint."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilegrad import nn, optim
from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._runtime.context import Context
from tilegrad._trace.compiled import Compiled
from tilegrad._training.config import TrainingConfig
from tilegrad._training.data_parallel import Sharding
from tilegrad._training.jobs.freezing import frozen_norms
from tilegrad._training.metrics.evaluation import Evaluator, Scorer
from tilegrad._training.metrics.meter import Meter
from tilegrad._training.metrics.scores import Score
from tilegrad._training.placement import Placement, compile_ahead
from tilegrad.data._feed import Arguments, Feed
from tilegrad.data._sampler import shuffled
from tilegrad.data._samples import Samples
from tilegrad.distributed import broadcast_state

SECONDS_BETWEEN_READS = 0.25


class Trainer(ABC):
    """Makes an epoch's updates, and tracks their loss and accuracy.

    `steps` counts all updates so far, and `position` those of the unfinished epoch.
    """

    step: Compiled
    _optimizer: optim.Optimizer

    def __init__(
        self, model: nn.Module, samples: Samples, feed: Feed, placement: Placement, lr: float
    ) -> None:
        self._model, self._count, self.feed, self._lr = model, len(samples), feed, lr
        self._frozen_norms = frozen_norms(model)  # Before a cfg's `stopbackward` freezes others.
        self._sharding = Sharding(placement.device)
        self._meter = Meter(placement.device, samples, self._sharding)
        self._random = Context.of(placement.device).random
        self._steps_between_reads, self.steps, self.position = 1, 0, 0
        self._totals: Mapping[str, Any] = {}

    @abstractmethod
    def _sizes(self, epoch: int) -> list[int]:
        """The size of each of the epoch's batches."""

    @abstractmethod
    def _update(self, served: Iterator[Arguments]) -> None:
        """Learn from the next batch, and add its score to the meter."""

    @abstractmethod
    def _seek(self, steps: int) -> None:
        """Put the schedule where it stands after so many updates."""

    def _passes(self, batches: Sequence[Array]) -> Sequence[Array]:
        """The sampler's rows for each call of the step. An update may take several calls."""
        return batches

    def _own_passes(self, batches: Sequence[Array]) -> Sequence[Array]:
        return [self._sharding.share(picks) for picks in self._passes(batches)]

    def _set_mode(self) -> None:
        """Training mode, except for frozen batch norms, whose statistics stay fixed too."""
        self._model.train()
        for module in self._frozen_norms:
            module.eval()

    def batches(self, seed: int, epoch: int) -> list[Array]:
        """The sampler's rows for each of an epoch's updates. Epochs count from 1."""
        return shuffled(self._count, self._sizes(epoch), seed, epoch)

    def examples(self, seed: int, epoch: int) -> Sequence[Array]:
        """Batches of every kind that training takes from this epoch on."""
        return self.batches(seed, epoch)

    def evaluator(self, config: TrainingConfig, placement: Placement) -> Scorer:
        size = config.recipe.pass_size
        return Evaluator(config.model, config.valid, config.preprocessing, placement, size)

    def is_scored(self, epoch: int) -> bool:
        """Whether a score on held-out data, and a checkpoint, follow this epoch."""
        return True

    def compile(self, batches: Sequence[Array]) -> None:
        """Build the programs, so that epochs are timed without that."""
        self._set_mode()
        compile_ahead(self.step, self.feed, self._own_passes(batches))

    def epoch(self, batches: Sequence[Array], watch: Callable[[Score], None]) -> Score:
        """Train on the batches, and return the score. `watch` gets it a few times a second."""
        self._set_mode()
        self._meter.restart(**(self._totals if self.position else {}))
        samples, left = sum(map(len, batches[: self.position])), batches[self.position :]
        before, due = self.steps, self.position + self._steps_between_reads
        with contextlib.closing(self.feed.serve(self._own_passes(left))) as served:
            for batch in left:
                self._sharding.begin(self._passes([batch])[0])
                self._update(served)
                self.steps += 1
                self.position += 1
                samples += len(batch)
                # Reads go by steps, not by the clock: the host may be far ahead of the device.
                if self.position in (due, len(batches)):
                    score = self._meter.read(samples)
                    if not math.isfinite(score.loss):
                        finite = self._meter.finite_passes() // len(self._passes([batch]))
                        raise self.diverged(f"the loss is {score.loss}", before + finite + 1)
                    watch(score)
                    pace = self.position / score.seconds
                    self._steps_between_reads = math.ceil(SECONDS_BETWEEN_READS * pace)
                    due = self.position + self._steps_between_reads
        self.position = 0
        return self._meter.read(samples)

    def diverged(self, symptom: str, step: int) -> InputError:
        return InputError(
            f"training diverged: {symptom} at step {step}; use a learning rate below {self._lr:g}"
        )

    def weights(self) -> dict[str, Array]:
        """A copy of the model's state on the host. Raises if a trained weight is not finite."""
        weights = {name: np.array(x) for name, x in self._model.state_dict().items()}
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and not np.isfinite(weights[name]).all():
                raise self.diverged(f"{name} is not finite", self.steps)
        return weights

    def finish(self, epoch: int, weights: Mapping[str, Array] | None) -> None:
        """Leave the model as it was after `epoch`. `weights` are None if it is so already."""
        if weights is not None:
            self._model.load_state_dict(weights)
        broadcast_state(self._model)  # Ranks that round differently may prefer different epochs.

    def state(self) -> dict[str, Any]:
        """All that the next update depends on, as arrays and numbers."""
        return {
            "weights": self.weights(),
            "optimizer": {
                number: {name: np.array(x) for name, x in held.items()}
                for number, held in self._optimizer.state_dict()["state"].items()
            },
            "random": self._random.download(),
            "totals": self._meter.totals(),
        }

    def restore(self, state: Mapping[str, Any], steps: int, position: int) -> None:
        """Load what `state` returned. The optimizer's hyperparameters are left as they are."""
        try:
            self._model.load_state_dict(state["weights"])
            own = self._optimizer.state_dict()
            self._optimizer.load_state_dict({**own, "state": state["optimizer"]})
        except (RuntimeError, ValueError) as error:
            raise InputError(f"the model has changed since the checkpoint: {error}") from error
        self._random.upload(state["random"])
        self._totals, self.steps, self.position = state["totals"], steps, position
        self._seek(steps)
