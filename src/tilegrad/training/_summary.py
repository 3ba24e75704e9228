"""A model's layers and memory, found by planning a training step without running it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilegrad import nn
from tilegrad._tensor.tensor import Tensor
from tilegrad.data._images import Images, ImageShape, check_size
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.models._catalogue import recipe_for
from tilegrad.training._placement import Placement, batches_of
from tilegrad.training._trainer import Trainer


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    output_shape: tuple[int, ...]
    parameters: int


@dataclass(frozen=True)
class Summary:
    """`peak_bytes` counts one batch of data, not the whole set."""

    parameters: int
    peak_bytes: int
    layers: list[Layer]


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def summarise(model: nn.Module, shape: ImageShape, size: int, placement: Placement) -> Summary:
    """The model is used up: its layers are left recording their outputs."""
    layers: list[Layer] = []

    def recording(name: str, module: nn.Module) -> Callable[[Tensor], Tensor]:
        forward = module.forward

        def record(x: Tensor) -> Tensor:
            output: Tensor = forward(x)
            layers.append(Layer(name, type(module).__name__, (*output.shape[1:],), _count(module)))
            return output

        return record

    for name, module in model.named_modules():
        if not list(module.children()):
            vars(module)["forward"] = recording(name, module)

    channels, height, width = shape
    check_size((size, *shape), "a batch")
    blank = Images(np.zeros((size, height, width, channels), np.uint8), np.zeros(size, int), [""])
    recipe = recipe_for(model).adapted(size, batch_size=size)
    model.to(placement.device.name)
    trainer = Trainer(model, blank, Preprocessing.measure(blank), placement, recipe)
    with batches_of(size):
        peak_bytes = trainer.step.plan(size).peak_bytes
    return Summary(_count(model), peak_bytes, layers)
