"""Training as a Darknet cfg describes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import tilegrad.nn.functional as F
from tilegrad import optim
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.factories import zeros_like
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.config import TrainingConfig
from tilegrad._training.data_parallel import Sharding
from tilegrad._training.loop.trainer import Trainer
from tilegrad._training.placement import Placement
from tilegrad.darknet._network import Network
from tilegrad.darknet._plain import Cost, Softmax
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.darknet._schedule import schedule
from tilegrad.data._feed import Arguments
from tilegrad.distributed import average_gradients


def _optimizer(network: Network, recipe: CfgRecipe) -> optim.SGD:
    """Only matrices and kernels decay. `stopbackward` freezes its layer and all before it."""
    layers = list(network.layers)
    for stop in (layer for layer in layers if layer.section.flag("stopbackward")):
        if not any(layer.stored for layer in layers[stop.index + 1 :]):
            raise stop.section.error("leaves nothing to train; move it up", "stopbackward")
        for layer in layers[: stop.index + 1]:
            layer.requires_grad_(False)
    learned = [each for each in network.parameters() if each.requires_grad]
    groups: list[dict[str, Any]] = [
        {
            "params": [each for each in learned if each.ndim > 1],
            "weight_decay": recipe.weight_decay,
        },
        {"params": [each for each in learned if each.ndim == 1]},
    ]
    return optim.SGD(groups, recipe.lr, momentum=recipe.momentum)


def _gain(network: Network) -> float:
    """Darknet's gradient leaves out the temperature, and a trailing [cost] adds it once more."""
    *_, before, last = network.layers
    softmax: Softmax = before if isinstance(last, Cost) else last
    return softmax.temperature * (1 + last.scale if isinstance(last, Cost) else 1)


class DarknetSGD:
    """Darknet's update. Compile `learn` into a step, and call `finish` after a batch's passes."""

    def __init__(
        self,
        network: Network,
        recipe: CfgRecipe,
        placement: Placement,
        sharding: Sharding | None = None,
    ) -> None:
        self._network, self._recipe, self._schedule = network, recipe, schedule(network.net)
        self.optimizer = optimizer = _optimizer(network, recipe)
        self.seek(0)

        self._sharding = sharding or Sharding(placement.device)

        def apply_sums() -> None:
            average_gradients(network.parameters())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

        self._apply_sums = placement.compile(apply_sums)
        optimizer.zero_grad()
        if recipe.subdivisions > 1:  # With sums that are always there, all passes share a program.
            for parameter in network.parameters():
                parameter.grad = zeros_like(parameter) if parameter.requires_grad else None

    def seek(self, updates: int) -> None:
        """Set the learning rate to what it is after this many updates."""
        self.updates = updates
        rate = self._recipe.lr * self._schedule((updates + 1) * self._recipe.pace)
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def learn(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """One pass. Returns its mean loss and its logits."""
        logits = self._network.logits(inputs)
        loss = F.cross_entropy(logits, labels, label_smoothing=self._recipe.label_smoothing)
        share = self._sharding.weighted(loss, len(labels), self._recipe.batch_size)
        (share * _gain(self._network)).backward()
        if self._recipe.subdivisions == 1:
            average_gradients(self._network.parameters())
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss, logits

    def finish(self) -> None:
        if self._recipe.subdivisions > 1:
            self._apply_sums()
        self.seek(self.updates + 1)


class CfgTrainer(Trainer):
    """Follows a cfg. An epoch's last batch is filled up with its first samples."""

    def __init__(self, config: TrainingConfig, placement: Placement) -> None:
        network, images, recipe = config.model, config.train, config.recipe
        assert isinstance(network, Network)
        assert isinstance(recipe, CfgRecipe)
        self._network = network
        self._recipe, self._updates_per_epoch = recipe, math.ceil(len(images) / recipe.batch_size)
        length = self._updates_per_epoch * recipe.batch_size
        feed = placement.feed(
            images, config.preprocessing, augment=recipe.augment, flip=config.flip, length=length
        )
        super().__init__(network, images, feed, placement, recipe.lr)
        self._sgd = DarknetSGD(network, recipe, placement, self._sharding)
        self._optimizer = self._sgd.optimizer
        learn, meter = self._sgd.learn, self._meter

        def step(*arguments: Any) -> None:
            (inputs,), labels = feed.unpack(*arguments)
            meter.add(*learn(inputs, labels), labels)

        self.step = placement.compile(step)

    def finish(self, epoch: int, weights: Mapping[str, Array] | None) -> None:
        super().finish(epoch, weights)
        updates = min(self._recipe.updates, epoch * self._updates_per_epoch)
        self._network.header = self._network.header._replace(seen=updates * self._recipe.batch_size)

    def _sizes(self, epoch: int) -> list[int]:
        left = self._recipe.updates - (epoch - 1) * self._updates_per_epoch
        return [self._recipe.batch_size] * min(self._updates_per_epoch, left)

    def _seek(self, steps: int) -> None:
        self._sgd.seek(steps)

    def _passes(self, batches: Sequence[Array]) -> Sequence[Array]:
        return [part for batch in batches for part in np.split(batch, self._recipe.subdivisions)]

    def _update(self, served: Iterator[Arguments]) -> None:
        for _ in range(self._recipe.subdivisions):
            self.step(*next(served))
        self._sgd.finish()
