"""A whole training run: epochs of training, each followed by a score on held-out data."""

import functools
from dataclasses import dataclass

import numpy as np

from tilegrad import manual_seed, nn
from tilegrad.data._errors import InputError, listed
from tilegrad.data._images import Images, spelled
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.models._catalogue import recipe_for
from tilegrad.models._recipe import Recipe
from tilegrad.training._placement import Placement
from tilegrad.training._scores import Evaluator, Score
from tilegrad.training._trainer import Trainer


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


def follow(
    recipe: Recipe,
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
    preprocessing = Preprocessing.measure(train)
    trainer = Trainer(model, train, preprocessing, placement, recipe)
    trainer.compile()
    evaluator = Evaluator(model, valid, preprocessing, placement, recipe.batch_size)
    observer.compiled()

    manual_seed(seed)
    seconds = 0.0
    for epoch in range(1, recipe.epochs + 1):
        random = np.random.default_rng([seed, epoch])
        trained = trainer.epoch(random, functools.partial(observer.advanced, epoch))
        seconds += trained.seconds
        observer.finished(epoch, trained, held_out := evaluator.run())
    return Result(
        accuracy=held_out.accuracy,
        loss=held_out.loss,
        samples_per_second=recipe.epochs * len(train) / seconds,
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

    What is left open comes from the recipe of a built-in model, and for any other from lenet's.
    `seed` fixes the order of the data, and is given to `tg.manual_seed` for all other draws.
    """
    recipe = recipe_for(model).adapted(
        len(train), epochs=epochs, batch_size=batch_size, lr=lr, augment=augment
    )
    placement = Placement.choose(device, precision)
    return follow(recipe, model, (train, valid), placement, seed, Observer())
