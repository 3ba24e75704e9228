"""A model's training step on noise, to be planned or timed."""

from dataclasses import dataclass

import numpy as np

from tilegrad import nn
from tilegrad._graph.ops import Shape
from tilegrad._trace.compiled import Compiled
from tilegrad._training.lesson import plan
from tilegrad._training.placement import Placement
from tilegrad._training.trainer import Trainer
from tilegrad.data._encoding import Encoding, TextShape
from tilegrad.data._feed import Arguments
from tilegrad.data._images import Images, check_size
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.data._rows import Rows
from tilegrad.data._sources import Reading, read
from tilegrad.models import _catalogue as catalogue
from tilegrad.models import _designs as designs

WORDS = 20
"""The length of each made-up text."""


@dataclass(frozen=True)
class Rehearsal:
    """A model, and the batches that it takes: `size` samples of `shape`."""

    model: nn.Module
    shape: Shape
    outputs: int
    size: int

    @staticmethod
    def of(name: str, data: str | None, label: str | None, size: int | None) -> "Rehearsal":
        """Without data, a model gets the sizes of the set that it is known from."""
        design = designs.named(name)
        if data is None and label is None:
            usual = catalogue.CATALOGUE.get(name, catalogue.CATALOGUE["lenet"])
            shape = usual.shape if isinstance(design.images, int) else design.images
            model = design.build(shape, usual.classes)
            return Rehearsal(model, shape, usual.classes, size or usual.recipe.batch_size)
        reading = Reading(shape=design.images, label=label, sequences=name == "textcnn")
        train, valid = read(data, None, reading)
        model = design.build(train.shape, train.outputs)
        size = plan(model, train, valid, batch_size=size).recipe.batch_size
        return Rehearsal(model, train.shape, train.outputs, size)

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
        noise, own = self._noise(), catalogue.recipe_for(self.model)
        given = noise._encoding if isinstance(noise, Rows) else Preprocessing.measure(noise)
        recipe = own.adapted(self.size, batch_size=self.size, lr=1e-6)
        self.model.to(placement.device.name).train()
        trainer = Trainer(self.model, noise, given, placement, recipe)
        return trainer.step, next(trainer.feed.serve(trainer.batches(0, 1)))
