"""Training by a recipe."""

from collections.abc import Iterator
from typing import Any

from tilegrad import nn, optim
from tilegrad._training.config import TrainingConfig
from tilegrad._training.loop.trainer import Trainer
from tilegrad._training.metrics.meter import loss_of
from tilegrad._training.placement import Placement
from tilegrad.data._feed import Arguments
from tilegrad.data._sampler import batch_sizes
from tilegrad.distributed import average_gradients
from tilegrad.models._catalogue import logits_of
from tilegrad.models._head import head_of
from tilegrad.models._recipe import Recipe
from tilegrad.optim.lr_scheduler import OneCycleLR


def _optimizer(model: nn.Module, recipe: Recipe) -> optim.Optimizer:
    head, decay = head_of(model) if recipe.head_lr else {}, recipe.weight_decay
    learned = {name: x for name, x in model.named_parameters() if x.requires_grad}
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": lr}
        for in_head, lr in ((False, recipe.lr), (True, recipe.head_lr))
        if (parameters := [x for name, x in learned.items() if (name in head) == in_head])
    ]
    if recipe.optimizer == "nesterov":
        return optim.SGD(groups, momentum=0.9, weight_decay=decay, nesterov=True)
    return optim.AdamW(groups, weight_decay=decay)


class RecipeTrainer(Trainer):
    """Follows a recipe: one pass to an update, under a one-cycle schedule."""

    def __init__(self, config: TrainingConfig, placement: Placement) -> None:
        model, samples, recipe = config.model, config.train, config.recipe
        assert isinstance(recipe, Recipe)
        feed = placement.feed(
            samples, config.preprocessing, augment=recipe.augment, flip=config.flip
        )
        super().__init__(model, samples, feed, placement, recipe.lr)
        self._batch_sizes = batch_sizes(len(samples), recipe.batch_size)
        meter, sharding, optimizer = self._meter, self._sharding, _optimizer(model, recipe)
        self._optimizer = optimizer
        self._schedule = OneCycleLR(
            optimizer,
            [group["lr"] for group in optimizer.param_groups],
            total_steps=recipe.epochs * len(self._batch_sizes),
            pct_start=0.25,
            anneal_strategy="linear",
            cycle_momentum=False,
        )

        def step(*arguments: Any) -> None:
            inputs, labels = feed.unpack(*arguments)
            optimizer.zero_grad()
            outputs = logits_of(model, *inputs)
            loss = loss_of(outputs, labels, samples, recipe.label_smoothing)
            # A short batch is noisier, so it counts for less.
            sharding.weighted(loss, labels.shape[0], recipe.batch_size).backward()
            average_gradients(model.parameters())
            optimizer.step()
            optimizer.zero_grad()  # Gradients that do not outlive the step need no memory.
            meter.add(loss, outputs, labels)

        self.step = placement.compile(step)

    def _sizes(self, epoch: int) -> list[int]:
        return self._batch_sizes

    def _seek(self, steps: int) -> None:
        self._schedule.last_epoch = steps - 1
        self._schedule.step()

    def _update(self, served: Iterator[Arguments]) -> None:
        self.step(*next(served))
        self._schedule.step()
