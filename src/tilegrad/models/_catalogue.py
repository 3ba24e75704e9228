"""The built-in models by name, with the data that suits each and its recipe."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from tilegrad import nn
from tilegrad._errors import InputError, format_shape
from tilegrad._graph.ops import Shape
from tilegrad._tensor.tensor import Tensor
from tilegrad.darknet._network import Network
from tilegrad.data._tables.encoding import TextShape
from tilegrad.models._mobilenet import MobileNetV2
from tilegrad.models._recipe import FOR_TABLES, MLP_FOR_TABLES, Recipe
from tilegrad.models._resnets import ResNet9, ResNet18, ResNet50
from tilegrad.models._small import MLP, LeNet
from tilegrad.models._text import TextCNN
from tilegrad.models._yolo import NAME as DETECTOR


@dataclass(frozen=True)
class ModelSpec:
    """A built-in model. Pictures shrink to `side`. `shape` and `classes` serve without data."""

    network: Callable[[Any, int], nn.Module]
    recipe: Recipe
    shape: Shape
    classes: int = 10
    side: int = 64
    least_side: int = 1
    takes: tuple[str, ...] = ("images",)


_FOR_PHOTOS = Recipe(
    optimizer="nesterov",
    epochs=20,
    batch_size=512,
    lr=0.4,
    weight_decay=5e-4,
    label_smoothing=0.1,
    augment=True,
)
_FOR_LARGE_PHOTOS = replace(_FOR_PHOTOS, batch_size=128, lr=0.1)
_IMAGENET = (3, 224, 224), 1000, 224
CATALOGUE = {
    "mlp": ModelSpec(MLP, Recipe(epochs=10), (1, 28, 28), takes=("images", "a table")),
    "lenet": ModelSpec(LeNet, Recipe(), (1, 28, 28), least_side=4),
    "resnet9": ModelSpec(ResNet9, _FOR_PHOTOS, (3, 32, 32), least_side=8),
    "resnet18": ModelSpec(ResNet18, _FOR_LARGE_PHOTOS, *_IMAGENET),
    "resnet50": ModelSpec(ResNet50, replace(_FOR_PHOTOS, batch_size=64, lr=0.05), *_IMAGENET),
    "mobilenet_v2": ModelSpec(
        MobileNetV2, replace(_FOR_LARGE_PHOTOS, weight_decay=4e-5), *_IMAGENET
    ),
    "textcnn": ModelSpec(
        TextCNN, Recipe(epochs=7, batch_size=32), TextShape(20_000, 128, 0), 6, takes=("text",)
    ),
}
MODEL_NAMES = f"{', '.join(CATALOGUE)}, {DETECTOR}, a Darknet .cfg, an .onnx file, or file.py:name"


def spec(name: str) -> ModelSpec:
    if name == DETECTOR:
        raise InputError(
            f"{name} is made to suit its boxes; use `tilegrad train --data` with those"
        )
    if name not in CATALOGUE:
        raise InputError(f"no model is called {name!r}; use {MODEL_NAMES}")
    return CATALOGUE[name]


def kind_of(shape: Shape) -> str:
    return "text" if isinstance(shape, TextShape) else "a table" if len(shape) == 1 else "images"


def name_for(shape: Shape) -> str:
    """The model that suits data of this shape."""
    if (kind := kind_of(shape)) != "images":
        return "textcnn" if kind == "text" else "mlp"
    channels, *sides = shape
    if max(sides) > CATALOGUE["resnet9"].side:
        return "resnet18"
    if min(sides) < CATALOGUE["resnet9"].least_side:
        return "mlp"
    return "lenet" if channels == 1 else "resnet9"


def recipe_for(model: nn.Module) -> Recipe:
    return next((x.recipe for x in CATALOGUE.values() if x.network is type(model)), Recipe())


def table_recipe_for(model: nn.Module, *, strong_decay: bool) -> Recipe:
    """The recipe for rows without tokens. Only `mlp` is known to gain from `strong_decay`."""
    return MLP_FOR_TABLES if strong_decay and type(model) is MLP else FOR_TABLES


def is_cfg(name: str | None) -> TypeGuard[str]:
    return name is not None and name.lower().endswith(".cfg")


def logits_of(model: nn.Module, *inputs: Any) -> Tensor:
    """The model's outputs before any softmax, which a Darknet classifier ends in."""
    logits: Tensor = model.logits(*inputs) if isinstance(model, Network) else model(*inputs)
    return logits


def build(name: str, shape: Shape, classes: int) -> nn.Module:
    """A new built-in model for data of this `shape`: for images, channels, height and width."""
    chosen = spec(name)
    if (kind := kind_of(shape)) not in chosen.takes:
        raise InputError(
            f"{name} takes {' or '.join(chosen.takes)}, not {kind}; "
            "leave out the model to get one that suits the data"
        )
    if classes < 1 or (kind != "text" and (len(shape) not in (1, 3) or min(shape) < 1)):
        raise InputError(
            "a model needs a positive number of classes, and of channels, rows and columns; "
            f"not {classes} and {list(shape)}"
        )
    if kind == "images" and min(shape[1:]) < chosen.least_side:
        raise InputError(
            f"{name} needs images of at least {chosen.least_side} pixels a side, and these are "
            f"{format_shape(shape[1:])}; use mlp"
        )
    return chosen.network(shape, classes)
