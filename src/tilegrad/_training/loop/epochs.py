"""A whole training run: epochs of training, each followed by a score on held-out data."""

import contextlib
import math
from typing import Any

import numpy as np

from tilegrad import manual_seed
from tilegrad._training.config import TrainingConfig
from tilegrad._training.loop.cfg_trainer import CfgTrainer
from tilegrad._training.loop.recipe_trainer import RecipeTrainer
from tilegrad._training.loop.trainer import Trainer
from tilegrad._training.metrics.evaluation import Evaluator
from tilegrad._training.metrics.scores import History, Score
from tilegrad._training.placement import Placement
from tilegrad._training.storage.checkpointer import Checkpointer
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.distributed import broadcast_state


class Observer:
    """Is told how a run is going. This one ignores it."""

    def compiled(self) -> None:
        """Training begins."""

    def advanced(self, epoch: int, so_far: Score) -> None:
        """Called a few times a second."""

    def finished(self, epoch: int, trained: Score, held_out: Score) -> None:
        """Called after each epoch."""


def _trainer(config: TrainingConfig, placement: Placement) -> Trainer:
    model, recipe = config.model, config.recipe
    broadcast_state(model.to(placement.device.name))
    if isinstance(recipe, CfgRecipe):
        assert isinstance(model, Network)
        model.header = model.header._replace(seen=recipe.updates * recipe.batch_size)
        return CfgTrainer(model, config.train, config.preprocessing, placement, recipe)
    return RecipeTrainer(model, config.train, config.preprocessing, placement, recipe)


def _progress(trainer: Trainer, history: History) -> dict[str, Any]:
    return {
        "steps": trainer.steps,
        "position": trainer.position,
        "epochs": history.table(),
        "guesses": history.predictions,
        "state": trainer.state(),
    }


def _restore(progress: dict[str, Any], trainer: Trainer) -> History:
    """The state is taken out of `progress`, so that the host need not keep it."""
    trainer.restore(progress.pop("state"), progress["steps"], progress["position"])
    return History.from_table(progress["epochs"], progress["guesses"])


def train_epochs(
    config: TrainingConfig,
    placement: Placement,
    seed: int,
    observer: Observer,
    checkpointer: Checkpointer | None = None,
) -> History:
    trainer, history = _trainer(config, placement), History([], np.empty(0))
    manual_seed(seed)
    if checkpointer and checkpointer.earlier:
        history = _restore(checkpointer.earlier, trainer)
    epochs = range(len(history.epochs) + 1, config.recipe.epochs + 1)
    if not epochs:
        return history
    trainer.compile(trainer.batches(seed, epochs[0]))
    evaluator = Evaluator(
        config.model, config.valid, config.preprocessing, placement, config.recipe.pass_size
    )

    def watch(so_far: Score) -> None:
        observer.advanced(len(history.epochs) + 1, so_far)
        if checkpointer and checkpointer.is_due():
            checkpointer.save(_progress(trainer, history))

    with checkpointer.active() if checkpointer else contextlib.nullcontext():
        observer.compiled()
        for epoch in epochs:
            trained = trainer.epoch(trainer.batches(seed, epoch), watch)
            broadcast_state(config.model)  # Each rank has its own running statistics.
            held_out = evaluator.run()
            if not math.isfinite(held_out.loss):
                raise trainer.diverged(f"the held-out loss is {held_out.loss}", trainer.steps)
            history = History([*history.epochs, (trained, held_out)], evaluator.predictions())
            if checkpointer:
                checkpointer.save(_progress(trainer, history))
            observer.finished(epoch, trained, held_out)
    return history
