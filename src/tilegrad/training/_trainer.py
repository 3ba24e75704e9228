"""The training step, and the loop over an epoch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad.data._errors import InputError
from tilegrad.data._feed import Feed
from tilegrad.data._images import Images
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.models._catalogue import logits_of
from tilegrad.models._recipe import Recipe
from tilegrad.optim.lr_scheduler import OneCycleLR
from tilegrad.training._placement import Placement, compile_ahead
from tilegrad.training._scores import Meter, Score, batch_sizes

SECONDS_BETWEEN_READS = 0.25


def _optimizer(model: nn.Module, recipe: Recipe) -> optim.Optimizer:
    parameters, decay = model.parameters(), recipe.weight_decay
    if recipe.optimizer == "nesterov":
        return optim.SGD(parameters, recipe.lr, momentum=0.9, weight_decay=decay, nesterov=True)
    return optim.AdamW(parameters, recipe.lr, weight_decay=decay)


class EpochLoop(ABC):
    """What all trainers share: it makes an epoch's updates, and watches their score."""

    def __init__(self, model: nn.Module, placement: Placement, lr: float) -> None:
        self._model, self._meter, self._lr = model, Meter(placement.device), lr
        self._steps_between_reads, self._steps = 1, 0

    @abstractmethod
    def compile(self) -> None:
        """Build the programs, so that epochs are timed without that."""

    @abstractmethod
    def _begin(self, random: np.random.Generator) -> list[int]:
        """Shuffle the data. Returns the size of each of the epoch's batches."""

    @abstractmethod
    def _update(self, size: int) -> None:
        """Learn from the next batch, and add its score to the meter."""

    def epoch(self, random: np.random.Generator, watch: Callable[[Score], None]) -> Score:
        """`watch` gets the score so far, a few times a second and at the end."""
        self._model.train()
        self._meter.restart()
        sizes = self._begin(random)
        samples, due = 0, self._steps_between_reads
        for steps, size in enumerate(sizes, 1):
            self._update(size)
            self._steps += 1
            samples += size
            # Reads go by steps, not by the clock: the host may be far ahead of the device.
            if steps in (due, len(sizes)):
                watch(score := self._checked(self._meter.read(samples)))
                self._steps_between_reads = math.ceil(SECONDS_BETWEEN_READS * steps / score.seconds)
                due = steps + self._steps_between_reads
        return score

    def _checked(self, score: Score) -> Score:
        if not math.isfinite(score.loss):
            raise InputError(
                f"training diverged: the loss is {score.loss} after {self._steps} "
                f"steps; use a learning rate below {self._lr:g}"
            )
        return score


class Trainer(EpochLoop):
    """`step(size)` takes the next batch from the feed, so the host sends only the learning rate."""

    def __init__(
        self,
        model: nn.Module,
        images: Images,
        preprocessing: Preprocessing,
        placement: Placement,
        recipe: Recipe,
    ) -> None:
        super().__init__(model, placement, recipe.lr)
        self._sizes = batch_sizes(len(images), recipe.batch_size)
        self._feed = feed = Feed(images, preprocessing, placement.device, augment=recipe.augment)
        meter, optimizer = self._meter, _optimizer(model, recipe)
        self._schedule = OneCycleLR(
            optimizer,
            recipe.lr,
            total_steps=recipe.epochs * len(self._sizes),
            pct_start=0.25,
            anneal_strategy="linear",
            cycle_momentum=False,
        )

        def step(size: int) -> None:
            inputs, labels = feed.next(size)
            optimizer.zero_grad()
            logits = logits_of(model, inputs)
            loss = F.cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)
            (loss * (size / recipe.batch_size)).backward()  # A short batch is noisier.
            optimizer.step()
            optimizer.zero_grad()  # Gradients that do not outlive the step need no memory.
            meter.add(loss, logits, labels)

        self.step = placement.compile(step)

    def compile(self) -> None:
        self._model.train()
        compile_ahead(self.step, self._sizes)

    def _begin(self, random: np.random.Generator) -> list[int]:
        self._feed.restart(random.permutation(sum(self._sizes)))
        return self._sizes

    def _update(self, size: int) -> None:
        self.step(size)
        self._schedule.step()
