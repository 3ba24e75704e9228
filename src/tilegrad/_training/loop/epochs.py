"""A whole training run: epochs of training, each followed by a score on held-out data."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._tensor.seeds import manual_seed
from tilegrad._training.config import TrainingConfig
from tilegrad._training.loop.cfg_trainer import CfgTrainer
from tilegrad._training.loop.detector_trainer import DetectorTrainer
from tilegrad._training.loop.recipe_trainer import RecipeTrainer
from tilegrad._training.loop.trainer import Trainer
from tilegrad._training.metrics.evaluation import Scorer
from tilegrad._training.metrics.scores import UNSCORED, History, Score
from tilegrad._training.placement import Placement
from tilegrad._training.storage.checkpointer import Checkpointer
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.distributed import broadcast_state


class Callbacks:
    """Callbacks for a run's progress. These do nothing."""

    def on_compiled(self) -> None:
        """Called before the first step."""

    def on_progress(self, epoch: int, so_far: Score) -> None:
        """Called a few times a second."""

    def on_epoch_end(self, epoch: int, trained: Score, held_out: Score) -> None:
        """Called after each epoch."""


class _Progress:
    """A run's scores so far, and the weights of its best epoch unless it keeps the last."""

    def __init__(self, trainer: Trainer, keep_last: bool) -> None:
        self._trainer, self._keep_last = trainer, keep_last
        self.history = History([], 0, np.empty(0))
        self.best_weights: dict[str, Array] | None = None

    def add_epoch(self, trained: Score, held_out: Score, evaluator: Scorer) -> None:
        epochs = [*self.history.epochs, (trained, held_out)]
        is_first = not self.history.kept_epoch
        if held_out is not UNSCORED and (
            self._keep_last or is_first or held_out.error < self.history.held_out.error
        ):
            self.history = History(epochs, len(epochs), evaluator.predictions())
            self.best_weights = None if self._keep_last else self._trainer.weights()
        else:
            self.history = replace(self.history, epochs=epochs)

    def state(self) -> dict[str, Any]:
        """For a checkpoint. The best weights are left out while they are the current ones."""
        trainer, history = self._trainer, self.history
        is_at_best = trainer.position == 0 and history.kept_epoch == len(history.epochs)
        return {
            "steps": trainer.steps,
            "position": trainer.position,
            "epochs": history.table(),
            "kept_epoch": history.kept_epoch,
            "predictions": history.predictions,
            "best_weights": None if is_at_best else self.best_weights,
            "state": trainer.state(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """The large arrays are removed from `saved`, so that their memory can be freed."""
        state, best_weights = saved.pop("state"), saved.pop("best_weights")
        self._trainer.restore(state, saved["steps"], saved["position"])
        self.history = History.from_table(
            saved["epochs"], saved["kept_epoch"], saved["predictions"]
        )
        if self.history.kept_epoch and not self._keep_last:
            self.best_weights = best_weights or state["weights"]


def trainer_for(config: TrainingConfig, placement: Placement) -> Trainer:
    if not isinstance(config.recipe, CfgRecipe):
        return RecipeTrainer(config, placement)
    return (DetectorTrainer if config.recipe.jitter else CfgTrainer)(config, placement)


def train_epochs(
    config: TrainingConfig,
    placement: Placement,
    seed: int,
    callbacks: Callbacks,
    checkpointer: Checkpointer | None = None,
) -> History:
    """Train `config.model` in place, from the checkpointer's earlier progress if it has any."""
    broadcast_state(config.model.to(placement.device.name))
    trainer = trainer_for(config, placement)
    progress = _Progress(trainer, config.keep_last)
    manual_seed(seed)
    if checkpointer and checkpointer.earlier:
        progress.restore(checkpointer.earlier)

    def watch(so_far: Score) -> None:
        callbacks.on_progress(len(progress.history.epochs) + 1, so_far)
        if checkpointer and checkpointer.is_due():
            checkpointer.save(progress.state())

    if epochs := range(len(progress.history.epochs) + 1, config.recipe.epochs + 1):
        trainer.compile(trainer.examples(seed, epochs[0]))
        evaluator = trainer.evaluator(config, placement)
        with checkpointer.active() if checkpointer else contextlib.nullcontext():
            callbacks.on_compiled()
            for epoch in epochs:
                trained, held_out = trainer.epoch(trainer.batches(seed, epoch), watch), UNSCORED
                broadcast_state(config.model)  # Each rank has its own running statistics.
                if trainer.is_scored(epoch):
                    held_out = evaluator.run()
                    if not math.isfinite(error := held_out.error):
                        raise trainer.diverged(f"the held-out loss is {error}", trainer.steps)
                progress.add_epoch(trained, held_out, evaluator)
                if checkpointer and (held_out is not UNSCORED or checkpointer.is_due()):
                    checkpointer.save(progress.state())
                callbacks.on_epoch_end(epoch, trained, held_out)
    if progress.history.epochs[-1][1].samples == 0:  # Resumed with fewer epochs, all of them done.
        *earlier, (trained, _) = progress.history.epochs
        progress.history = replace(progress.history, epochs=earlier)
        evaluator = trainer.evaluator(config, placement)
        progress.add_epoch(trained, evaluator.run(), evaluator)
    trainer.finish(progress.history.kept_epoch, progress.best_weights)
    return progress.history
