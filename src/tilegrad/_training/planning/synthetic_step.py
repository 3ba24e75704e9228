"""A model's training step on noise, to be planned or timed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad import nn
from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._graph.ops import Shape
from tilegrad._trace.compiled import Compiled
from tilegrad._training.config import TrainingConfig
from tilegrad._training.jobs.setup import Job, prepare
from tilegrad._training.loop.darknet_sgd import DarknetSGD
from tilegrad._training.loop.recipe_trainer import RecipeTrainer
from tilegrad._training.placement import Placement
from tilegrad.darknet._files import allocate, describe
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import batching, check_trainable
from tilegrad.darknet._recipe import recipe as cfg_recipe
from tilegrad.data._feed import Arguments
from tilegrad.data._images.images import Images, check_size
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._tables.encoding import Encoding, TextShape
from tilegrad.data._tables.rows import Rows
from tilegrad.models import _catalogue as catalogue
from tilegrad.models import _factories as factories

WORDS = 20
"""The length of each made-up text."""
BOXES = 32
"""The room for boxes in each made-up picture."""


def blank_targets(network: Network, size: int) -> Array:
    """A batch's labels or, for a detector, its empty lists of boxes."""
    return np.zeros((size, BOXES, 5), np.float32) if network.heads else np.zeros(size, np.int64)


def cfg_network(cfg: str, data: str | None, label: str | None) -> Network:
    if data or label:
        raise InputError("a cfg sets its own sizes; leave out --data and --label")
    return describe(cfg)


@dataclass(frozen=True)
class SyntheticStep:
    """A model, and the batches that it takes: `size` samples of `shape`."""

    model: nn.Module
    shape: Shape
    outputs: int
    size: int

    @staticmethod
    def of(
        name: str, data: str | None, label: str | None, size: int | None, **reading: Any
    ) -> "SyntheticStep":
        """The model called `name`, sized for `data` or else as is usual for it.

        `reading` holds the other fields of a `Job` that say how to read a table, or None for each.
        """
        if catalogue.is_cfg(name):
            check_trainable(network := cfg_network(name, data, label))
            allocate(network)
            (batch, passes), outputs = batching(network, size), network.layers[-1].shape[0]
            return SyntheticStep(network, network.shape, outputs, batch // passes)
        reading = {key: value for key, value in reading.items() if value is not None}
        if data is None and label is None and not any(reading.values()):
            factory = factories.by_name(name)
            model = factory.build(*factory.usual)
            size = size or catalogue.recipe_for(model).batch_size
            return SyntheticStep(model, *factory.usual, size)
        config = prepare(Job(model=name, data=data, label=label, batch_size=size, **reading)).config
        train = config.train
        return SyntheticStep(config.model, train.shape, train.outputs, config.recipe.batch_size)

    def _noise(self) -> Images | Rows:
        random, shape, size = np.random.default_rng(0), self.shape, self.size
        labels, classes = np.zeros(size, np.int32), [""] * self.outputs
        if catalogue.kind_of(shape) == "images":
            check_size((size, *shape), "a batch")
            pixels = random.integers(0, 256, (size, *shape[1:], shape[0]), np.uint8)
            return Images(pixels, labels, classes)
        check_size((size, shape[-1] + WORDS, 4), "a batch", "rows")
        features, tokens = random.random((size, shape[-1]), np.float32), None
        if isinstance(shape, TextShape):
            tokens = list(random.integers(0, shape.tokens, (size, WORDS), np.int32))
        return Rows(features, tokens, labels, classes, Encoding(None, ()), "noise")

    def step(self, placement: Placement) -> tuple[Compiled, Arguments]:
        """A new step, and arguments to call it with."""
        if isinstance(network := self.model, Network) and network.heads:
            chosen = cfg_recipe(network, self.size, epochs=1, batch_size=self.size, lr=1e-6)
            sgd = DarknetSGD(network.to(placement.device.name).train(), chosen, placement)
            check_size(shape := (self.size, *self.shape), "a batch")
            images = np.random.default_rng(0).random(shape, np.float32)
            return placement.compile(sgd.learn), (images, blank_targets(network, self.size))
        noise, own = self._noise(), catalogue.recipe_for(self.model)
        given = noise._encoding if isinstance(noise, Rows) else Preprocessing.measure(noise)
        recipe = own.adapted(self.size, batch_size=self.size, lr=1e-6)
        self.model.to(placement.device.name).train()
        trainer = RecipeTrainer(TrainingConfig(self.model, noise, noise, given, recipe), placement)
        return trainer.step, next(trainer.feed.serve(trainer.batches(0, 1)))
