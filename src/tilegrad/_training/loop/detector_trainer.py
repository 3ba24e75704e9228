"""Training a detector as its cfg describes it."""

import math
from collections.abc import Sequence

from tilegrad._graph.dtypes import Array
from tilegrad._training.config import TrainingConfig
from tilegrad._training.loop.cfg_trainer import CfgTrainer
from tilegrad._training.metrics.evaluation import DetectorEvaluator
from tilegrad._training.placement import Placement
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.data._boxes.augmentation import BoxAugmenter, with_size
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._feed import Feed
from tilegrad.data._warping_feed import WarpingFeed

LEAST_UPDATES_BETWEEN_SCORES = 100
"""On small data, finding and matching the held-out boxes takes as long as many epochs."""


def box_feed(config: TrainingConfig, placement: Placement, *, streamed: bool = False) -> Feed:
    samples, recipe = config.train, config.recipe
    assert isinstance(samples, BoxedPictures) and isinstance(recipe, CfgRecipe) and recipe.jitter
    augmenter = BoxAugmenter(samples, recipe.jitter, config.flip)
    is_limited = streamed or bool(placement.memory_limit)
    return WarpingFeed(samples.pixels(), augmenter, placement.device, streamed=is_limited)


class DetectorTrainer(CfgTrainer):
    """Trains a detector. Each batch's picks also hold the network's input size."""

    def _feed_for(self, config: TrainingConfig, placement: Placement) -> Feed:
        return box_feed(config, placement)

    def _size_at(self, update: int, seed: int) -> tuple[int, int]:
        assert self._recipe.sizes
        return self._recipe.sizes.at(update, self._recipe.updates, seed)

    def batches(self, seed: int, epoch: int) -> list[Array]:
        numbered = enumerate(super().batches(seed, epoch), (epoch - 1) * self._updates_per_epoch)
        return [with_size(picks, self._size_at(update, seed)) for update, picks in numbered]

    def examples(self, seed: int, epoch: int) -> Sequence[Array]:
        sizes = {self._size_at(x, seed) for x in range(self.steps, self._recipe.updates)}
        picks = super().batches(seed, epoch)[0]
        return [with_size(picks, size) for size in sorted(sizes, reverse=True)]

    def evaluator(self, config: TrainingConfig, placement: Placement) -> DetectorEvaluator:
        assert isinstance(config.model, Network) and isinstance(config.valid, BoxedPictures)
        return DetectorEvaluator(config.model, config.valid, placement, self._recipe.pass_size)

    def is_scored(self, epoch: int) -> bool:
        """Now and then after the burn-in, during which nearly every slot is a detection."""
        between = math.ceil(LEAST_UPDATES_BETWEEN_SCORES / self._updates_per_epoch)
        burn_in = self._network.net.integer("burn_in", 0, least=0)
        is_warm = epoch * self._updates_per_epoch * self._recipe.pace > burn_in
        return epoch == self._recipe.epochs or (epoch % between == 0 and is_warm)
