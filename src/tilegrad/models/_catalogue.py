"""The built-in models by name, with the data that suits each and its recipe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeGuard

from tilegrad import nn
from tilegrad._tensor.tensor import Tensor
from tilegrad.darknet._network import Network
from tilegrad.data._errors import InputError
from tilegrad.data._images import ImageShape, spelled
from tilegrad.models._recipe import Recipe
from tilegrad.models._resnets import ResNet9, ResNet18
from tilegrad.models._small import MLP, LeNet


@dataclass(frozen=True)
class Entry:
    """Pictures are scaled down to `side`. `shape` and `classes` stand in when there is no data."""

    network: Callable[[ImageShape, int], nn.Module]
    recipe: Recipe
    shape: ImageShape
    classes: int = 10
    side: int = 64
    least_side: int = 1


_FOR_PHOTOS = Recipe(
    optimizer="nesterov",
    epochs=20,
    batch_size=512,
    lr=0.4,
    weight_decay=5e-4,
    label_smoothing=0.1,
    augment=True,
)
CATALOGUE = {
    "mlp": Entry(MLP, Recipe(epochs=10), (1, 28, 28)),
    "lenet": Entry(LeNet, Recipe(), (1, 28, 28), least_side=4),
    "resnet9": Entry(ResNet9, _FOR_PHOTOS, (3, 32, 32), least_side=8),
    "resnet18": Entry(
        ResNet18, replace(_FOR_PHOTOS, batch_size=128, lr=0.1), (3, 224, 224), 1000, side=224
    ),
}


def entry(name: str) -> Entry:
    if name not in CATALOGUE:
        raise InputError(
            f"no model is called {name!r}; use {', '.join(CATALOGUE)} or a Darknet .cfg file"
        )
    return CATALOGUE[name]


def name_for(shape: ImageShape) -> str:
    """The model that suits images of this shape."""
    channels, *sides = shape
    if max(sides) > CATALOGUE["resnet9"].side:
        return "resnet18"
    if min(sides) < CATALOGUE["resnet9"].least_side:
        return "mlp"
    return "lenet" if channels == 1 else "resnet9"


def recipe_for(model: nn.Module) -> Recipe:
    return next((x.recipe for x in CATALOGUE.values() if x.network is type(model)), Recipe())


def is_cfg(name: str | None) -> TypeGuard[str]:
    return name is not None and name.lower().endswith(".cfg")


def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    """Darknet's classifiers end in a softmax, and others before it."""
    logits: Tensor = model.logits(images) if isinstance(model, Network) else model(images)
    return logits


def build(name: str, shape: ImageShape, classes: int) -> nn.Module:
    """A new mlp, lenet, resnet9 or resnet18 for images of `shape`: channels, height and width."""
    chosen = entry(name)
    if len(shape) != 3 or min(*shape, classes) < 1:
        raise InputError(
            "a model needs a positive number of classes, and of channels, rows and columns; "
            f"not {classes} and {list(shape)}"
        )
    if min(shape[1:]) < chosen.least_side:
        raise InputError(
            f"{name} needs images of at least {chosen.least_side} pixels a side, and these are "
            f"{spelled(shape[1:])}; use mlp"
        )
    return chosen.network(shape, classes)
