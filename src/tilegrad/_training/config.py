"""All that training needs: a model, its data, how that is presented, and a recipe."""

from dataclasses import dataclass
from typing import Any

from tilegrad import nn
from tilegrad._errors import InputError, listed
from tilegrad.darknet import _recipe as cfg
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.data._images.images import Images, spelled
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._samples import Samples
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.rows import Rows
from tilegrad.models._catalogue import recipe_for
from tilegrad.models._recipe import FOR_TABLES, Recipe


@dataclass(frozen=True)
class TrainingConfig:
    model: nn.Module
    train: Samples
    valid: Samples
    preprocessing: Preprocessing | Encoding
    recipe: Recipe | CfgRecipe


def configure(
    model: nn.Module,
    train: Images | Rows,
    valid: Images | Rows,
    *,
    trained_with: Preprocessing | Encoding | None = None,
    fine_tuning: bool = False,
    **choices: Any,
) -> TrainingConfig:
    """The model's own recipe, with the user's `epochs`, `batch_size`, `lr` and `augment`."""
    if wrong := [type(x).__name__ for x in (train, valid) if not isinstance(x, Samples)]:
        raise TypeError(f"data must come from tg.data.load or tg.data.Images, not a {wrong[0]}")
    if (train.shape, train.classes) != (valid.shape, valid.classes):
        raise InputError(
            "the training and validation data must have one shape and the same classes, not "
            + " against ".join(
                f"{spelled(x.shape)} with {listed(x.classes)}" for x in (train, valid)
            )
        )
    if not any(each.requires_grad for each in model.parameters()):
        raise InputError("the model has no parameter to train; freeze less, or add a layer")
    recipe = recipe_for(model)
    if isinstance(train, Rows):
        if isinstance(model, Network):
            raise InputError(
                f"a cfg takes images, and {train.origin} has none; leave out the model"
            )
        if choices.get("augment"):
            raise InputError("only images can be shifted and flipped; leave out --augment")
        recipe = recipe if train.tokens else FOR_TABLES
        return TrainingConfig(
            model, train, valid, train._encoding, recipe.adapted(len(train), **choices)
        )
    if isinstance(model, Network):
        cfg.check_trainable(model)
        cfg.check_classes(model, train.classes)
        plain = Preprocessing.plain(train.shape)
        return TrainingConfig(model, train, valid, plain, cfg.recipe(model, len(train), **choices))
    if not (isinstance(trained_with, Preprocessing) and trained_with.shape == train.shape):
        trained_with = Preprocessing.measure(train)
    if fine_tuning:
        recipe = recipe.for_fine_tuning()
    return TrainingConfig(model, train, valid, trained_with, recipe.adapted(len(train), **choices))
