"""A whole training run: epochs of training, each followed by a score on held-out data."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad import manual_seed, nn
from tilegrad._training.cfg_trainer import CfgTrainer
from tilegrad._training.keeper import Keeper
from tilegrad._training.lesson import Lesson, plan
from tilegrad._training.placement import Placement
from tilegrad._training.scores import Evaluator, History, Score
from tilegrad._training.trainer import EpochLoop, Trainer
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.data._images import Images
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.data._rows import Rows
from tilegrad.distributed import broadcast_state


@dataclass(frozen=True, kw_only=True)
class Result:
    """`loss`, and `accuracy` or `rmse`, are on held-out data. `samples_per_second` is training's.

    A model of images takes (pixel / 255 - mean) / std, with one `mean` and `std` to a channel. One
    that regresses gives (value - mean) / std.
    """

    accuracy: float | None
    rmse: float | None
    loss: float
    samples_per_second: float
    device: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Observer:
    """Is told how a run is going. This one ignores it."""

    def compiled(self) -> None:
        """Training begins."""

    def advanced(self, epoch: int, so_far: Score) -> None:
        """Called a few times a second."""

    def finished(self, epoch: int, trained: Score, held_out: Score) -> None:
        """Called after each epoch."""


def _trainer(lesson: Lesson, placement: Placement) -> EpochLoop:
    model, recipe = lesson.model, lesson.recipe
    broadcast_state(model.to(placement.device.name))
    if isinstance(recipe, CfgRecipe):
        assert isinstance(model, Network)
        model.header = model.header._replace(seen=recipe.updates * recipe.batch_size)
        return CfgTrainer(model, lesson.train, lesson.preprocessing, placement, recipe)
    return Trainer(model, lesson.train, lesson.preprocessing, placement, recipe)


def _progress(trainer: EpochLoop, history: History) -> dict[str, Any]:
    return {
        "steps": trainer.steps,
        "position": trainer.position,
        "epochs": history.table(),
        "guesses": history.guesses,
        "state": trainer.state(),
    }


def _take_up(progress: dict[str, Any], trainer: EpochLoop) -> History:
    """The state is taken out of `progress`, so that the host need not keep it."""
    trainer.restore(progress.pop("state"), progress["steps"], progress["position"])
    return History.from_table(progress["epochs"], progress["guesses"])


def follow(
    lesson: Lesson,
    placement: Placement,
    seed: int,
    observer: Observer,
    keeper: Keeper | None = None,
) -> History:
    trainer, history = _trainer(lesson, placement), History([], np.empty(0))
    manual_seed(seed)
    if keeper and keeper.earlier:
        history = _take_up(keeper.earlier, trainer)
    epochs = range(len(history.epochs) + 1, lesson.recipe.epochs + 1)
    if not epochs:
        return history
    trainer.compile(trainer.batches(seed, epochs[0]))
    evaluator = Evaluator(
        lesson.model, lesson.valid, lesson.preprocessing, placement, lesson.recipe.pass_size
    )

    def watch(so_far: Score) -> None:
        observer.advanced(len(history.epochs) + 1, so_far)
        if keeper and keeper.is_due():
            keeper.keep(_progress(trainer, history))

    with keeper.on_duty() if keeper else contextlib.nullcontext():
        observer.compiled()
        for epoch in epochs:
            trained = trainer.epoch(trainer.batches(seed, epoch), watch)
            broadcast_state(lesson.model)  # Each rank has its own running statistics.
            held_out = evaluator.run()
            if not math.isfinite(held_out.loss):
                raise trainer.diverged(f"the held-out loss is {held_out.loss}", trainer.steps)
            history = History([*history.epochs, (trained, held_out)], evaluator.guesses())
            if keeper:
                keeper.keep(_progress(trainer, history))
            observer.finished(epoch, trained, held_out)
    return history


def fit(
    model: nn.Module,
    train: Images | Rows,
    valid: Images | Rows,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    augment: bool | None = None,
    device: str = "auto",
    precision: str | None = None,
    memory_limit: int | None = None,
    seed: int = 0,
) -> Result:
    """Train a model in place, and leave it on `device` in eval mode.

    What is left open comes from a built-in model's recipe, a Darknet network's cfg, or lenet's.
    `seed` fixes the order of the data, and is given to `tg.manual_seed` for all other draws.
    Under mpiexec, every rank makes the same call and learns from its share of each batch.
    """
    lesson = plan(model, train, valid, epochs=epochs, batch_size=batch_size, lr=lr, augment=augment)
    placement = Placement.choose(device, precision, memory_limit)
    history, given = follow(lesson, placement, seed, Observer()), lesson.preprocessing
    if isinstance(given, Preprocessing):
        mean, std = given.mean, given.std
    else:
        mean, std = ((given.scale.mean,), (given.scale.std,)) if given.scale else ((), ())
    return Result(
        accuracy=history.held_out.accuracy,
        rmse=history.held_out.rmse,
        loss=history.held_out.loss,
        samples_per_second=history.samples_per_second,
        device=placement.device.name,
        mean=mean,
        std=std,
    )
