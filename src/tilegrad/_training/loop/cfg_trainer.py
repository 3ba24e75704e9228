"""Training as a Darknet cfg describes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._training.config import TrainingConfig
from tilegrad._training.loop.darknet_sgd import DarknetSGD
from tilegrad._training.loop.trainer import Trainer
from tilegrad._training.placement import Placement
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.data._feed import Arguments, Feed
from tilegrad.data._images.crops import CropAugmenter
from tilegrad.data._images.images import Images
from tilegrad.data._warping_feed import WarpingFeed


class CfgTrainer(Trainer):
    """Follows a cfg. An epoch's last batch is filled up with its first samples."""

    def __init__(self, config: TrainingConfig, placement: Placement) -> None:
        network, images, recipe = config.model, config.train, config.recipe
        assert isinstance(network, Network)
        assert isinstance(recipe, CfgRecipe)
        self._network = network
        self._recipe, self._updates_per_epoch = recipe, math.ceil(len(images) / recipe.batch_size)
        feed = self._feed_for(config, placement)
        super().__init__(network, images, feed, placement, recipe.lr)
        self._sgd = DarknetSGD(network, recipe, placement, self._sharding)
        self._optimizer = self._sgd.optimizer
        learn, meter = self._sgd.learn, self._meter

        def step(*arguments: Any) -> None:
            (inputs,), labels = feed.unpack(*arguments)
            meter.add(*learn(inputs, labels), labels)

        self.step = placement.compile(step)

    def _feed_for(self, config: TrainingConfig, placement: Placement) -> Feed:
        images, recipe = config.train, self._recipe
        assert isinstance(images, Images)
        if recipe.crops:
            augmenter = CropAugmenter(images, recipe.crops, config.flip)
            is_limited = bool(placement.memory_limit)
            return WarpingFeed(images.pixels, augmenter, placement.device, streamed=is_limited)
        length = self._updates_per_epoch * recipe.batch_size
        return placement.feed(
            images, config.preprocessing, augment=recipe.augment, flip=config.flip, length=length
        )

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
