"""A whole training run: epochs of training, each followed by a score on held-out data."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad import manual_seed, nn
from tilegrad.darknet import _recipe as cfg
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.data._errors import InputError, listed
from tilegrad.data._images import Images, spelled
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.models._catalogue import recipe_for
from tilegrad.models._recipe import Recipe
from tilegrad.training._cfg_trainer import CfgTrainer
from tilegrad.training._placement import Placement
from tilegrad.training._scores import Evaluator, Score
from tilegrad.training._trainer import EpochLoop, Trainer


@dataclass(frozen=True, kw_only=True)
class Result:
    """`accuracy` and `loss` are on held-out data, and `samples_per_second` is that of training.

    The trained model takes (pixel / 255 - mean) / std, with one `mean` and `std` to a channel.
    """

    accuracy: float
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


def choose_recipe(
    model: nn.Module,
    train: Images,
    *,
    epochs: int | None,
    batch_size: int | None,
    lr: float | None,
    augment: bool | None,
) -> Recipe | CfgRecipe:
    """The model's own, with the user's choices."""
    choices: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "lr": lr}
    if not isinstance(model, Network):
        return recipe_for(model).adapted(len(train), augment=augment, **choices)
    cfg.check_trainable(model)
    cfg.check_classes(model, train.classes)
    return cfg.recipe(model, len(train), augment=augment, **choices)


def follow(
    recipe: Recipe | CfgRecipe,
    model: nn.Module,
    data: tuple[Images, Images],
    placement: Placement,
    seed: int,
    observer: Observer,
) -> Result:
    train, valid = data
    if (train.shape, train.classes) != (valid.shape, valid.classes):
        raise InputError(
            "the training and validation data must have one shape and the same classes, not "
            + " against ".join(f"{spelled(x.shape)} with {listed(x.classes)}" for x in data)
        )
    model.to(placement.device.name)
    trainer: EpochLoop
    if isinstance(recipe, CfgRecipe):
        assert isinstance(model, Network)
        preprocessing, size = Preprocessing.plain(train.shape), recipe.pass_size
        model.header = model.header._replace(seen=recipe.updates * recipe.batch_size)
        trainer = CfgTrainer(model, train, preprocessing, placement, recipe)
    else:
        preprocessing, size = Preprocessing.measure(train), recipe.batch_size
        trainer = Trainer(model, train, preprocessing, placement, recipe)
    trainer.compile()
    evaluator = Evaluator(model, valid, preprocessing, placement, size)
    observer.compiled()

    manual_seed(seed)
    samples, seconds = 0, 0.0
    for epoch in range(1, recipe.epochs + 1):
        random = np.random.default_rng([seed, epoch])
        trained = trainer.epoch(random, functools.partial(observer.advanced, epoch))
        samples, seconds = samples + trained.samples, seconds + trained.seconds
        observer.finished(epoch, trained, held_out := evaluator.run())
    return Result(
        accuracy=held_out.accuracy,
        loss=held_out.loss,
        samples_per_second=samples / seconds,
        device=placement.device.name,
        mean=preprocessing.mean,
        std=preprocessing.std,
    )


def fit(
    model: nn.Module,
    train: Images,
    valid: Images,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    augment: bool | None = None,
    device: str = "auto",
    precision: str | None = None,
    seed: int = 0,
) -> Result:
    """Train a classifier in place, and leave it on `device` in eval mode.

    What is left open comes from a built-in model's recipe, a Darknet network's cfg, or lenet's.
    `seed` fixes the order of the data, and is given to `tg.manual_seed` for all other draws.
    """
    recipe = choose_recipe(
        model, train, epochs=epochs, batch_size=batch_size, lr=lr, augment=augment
    )
    placement = Placement.choose(device, precision)
    return follow(recipe, model, (train, valid), placement, seed, Observer())
