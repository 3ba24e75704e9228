"""The training config: a model, its data, its preprocessing and its recipe."""

from dataclasses import dataclass
from typing import Any

from tilegrad import nn
from tilegrad._errors import InputError, format_shape, listed
from tilegrad.darknet import _recipe as cfg
from tilegrad.darknet._augmentation import warn_of_crowded_pictures
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._images.images import Images
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._samples import Samples
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.rows import Rows
from tilegrad.models._catalogue import recipe_for, table_recipe_for
from tilegrad.models._recipe import Recipe


@dataclass(frozen=True)
class TrainingConfig:
    """A model, its data and its recipe. `flip` mirrors half of the training images.

    Training ends with the weights of the epoch with the best held-out score, unless `keep_last`.
    """

    model: nn.Module
    train: Samples
    valid: Samples
    preprocessing: Preprocessing | Encoding
    recipe: Recipe | CfgRecipe
    flip: bool = False
    keep_last: bool = False


def configure(
    model: nn.Module,
    train: Images | Rows | BoxedPictures,
    valid: Images | Rows | BoxedPictures,
    *,
    trained_with: Preprocessing | Encoding | None = None,
    fine_tuning: bool = False,
    flip: bool | None = None,
    keep_last: bool = False,
    format_1: bool = False,
    **choices: Any,
) -> TrainingConfig:
    """A config with the model's own recipe, and any `epochs`, `batch_size`, `lr` and `augment`."""
    if wrong := [type(x).__name__ for x in (train, valid) if not isinstance(x, Samples)]:
        raise TypeError(f"data must come from tg.data.load or tg.data.Images, not a {wrong[0]}")
    if (train.shape, train.classes) != (valid.shape, valid.classes):
        raise InputError(
            "the training and validation data must have one shape and the same classes, not "
            + " against ".join(
                f"{format_shape(x.shape)} with {listed(x.classes)}" for x in (train, valid)
            )
        )
    if not any(each.requires_grad for each in model.parameters()):
        raise InputError("the model has no parameter to train; freeze less, or add a layer")
    if isinstance(train, Rows):
        _check_suits_rows(model, train, augment=choices.get("augment"), flip=flip)
        for_table = table_recipe_for(model, strong_decay=not (fine_tuning or format_1))
        recipe = (recipe_for(model) if train.tokens else for_table).adapted(len(train), **choices)
        return TrainingConfig(model, train, valid, train._encoding, recipe, keep_last=keep_last)
    if isinstance(model, Network):
        cfg.check_trainable(model)
        if not model.heads:
            cfg.check_classes(model, train.classes)
        elif isinstance(train, BoxedPictures):
            warn_of_crowded_pictures(model, train)
        else:
            raise model.heads[0].section.error(
                "makes this a detector, which needs boxes; train it with `tilegrad train`"
            )
        if flip is None:
            flip = cfg.asks_for_flips(model) and choices.get("augment") is not False
        plain, from_cfg = Preprocessing.plain(train.shape), cfg.recipe(model, len(train), **choices)
        return TrainingConfig(model, train, valid, plain, from_cfg, flip, keep_last)
    assert isinstance(train, Images)
    if not (isinstance(trained_with, Preprocessing) and trained_with.shape == train.shape):
        trained_with = Preprocessing.measure(train)
    recipe = recipe_for(model).for_fine_tuning() if fine_tuning else recipe_for(model)
    recipe = recipe.adapted(len(train), **choices)
    return TrainingConfig(model, train, valid, trained_with, recipe, bool(flip), keep_last)


def _check_suits_rows(model: nn.Module, train: Rows, **image_options: bool | None) -> None:
    if isinstance(model, Network):
        raise InputError(f"a cfg takes images, and {train.origin} has none; leave out the model")
    for name, given in image_options.items():
        if given:
            raise InputError(f"only images can be shifted and flipped; leave out --{name}")
