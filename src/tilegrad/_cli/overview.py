"""What is about to be trained, in words."""

import itertools
from collections.abc import Mapping

from tilegrad._errors import format_shape, listed
from tilegrad._training.config import TrainingConfig
from tilegrad._training.jobs.setup import Setup
from tilegrad._training.placement import Placement
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._images.images import Images
from tilegrad.data._images.stream import Stream
from tilegrad.data._samples import Samples
from tilegrad.distributed import get_world_size
from tilegrad.models._recipe import Recipe

_MOST_COLUMNS_LISTED = 60


def _changes(recipe: Recipe | CfgRecipe) -> dict[str, object]:
    """The kinds of augmentation, each with a value that is true if it is in use."""
    if isinstance(recipe, CfgRecipe) and (crops := recipe.crops):
        crop = crops.zoom != (1, 1) or crops.aspect != 1
        return {"crops": crop, "rotations": crops.angle, "colour changes": crops.colour}
    if isinstance(recipe, CfgRecipe) and (jitter := recipe.jitter):
        return {
            "jitter": jitter.jitter or jitter.resize != 1,
            "colour changes": jitter.colour,
            "mosaics": jitter.mosaic,
            "random sizes": recipe.sizes and recipe.sizes.limit,
        }
    return {"shifts": recipe.augment}


def _recipe(config: TrainingConfig) -> str:
    recipe = config.recipe
    batches = f"batches of {recipe.batch_size}"
    if isinstance(recipe, CfgRecipe):
        passes = f" in {recipe.subdivisions} passes" if recipe.subdivisions > 1 else ""
        batches = f"{recipe.updates:,} {batches}{passes}"
    rate = f"peak rate {recipe.lr:.3g}"
    if isinstance(recipe, Recipe) and recipe.head_lr:
        rate += f" and {recipe.head_lr:.3g} for the head"
    changes = {**_changes(recipe), "flips": config.flip}
    return ", ".join([batches, rate, *(name for name, is_on in changes.items() if is_on)])


def _samples(samples: Samples) -> str:
    words = f"{len(samples):,} {samples._noun}"
    if isinstance(samples, Images):
        words += f" of {format_shape(samples.shape)}"
    words += (
        f" in {len(samples.classes)} classes" if samples.classes else " with values to estimate"
    )
    is_streamed = isinstance(samples, Images) and isinstance(samples.pixels, Stream)
    return f"{words}, {'streamed from' if is_streamed else 'from'} {samples.origin}"


def _columns(uses: Mapping[str, str]) -> str:
    """A line for each column. In a wide table, neighbours with the same use share a line."""
    lines = []
    for use, group in itertools.groupby(uses, uses.__getitem__):
        names = [repr(name) for name in group]
        if len(uses) > _MOST_COLUMNS_LISTED and len(names) > 2:
            names = [f"{names[0]} to {names[-1]} ({len(names):,})"]
        lines += [(name, use) for name in names]
    width = min(32, max(len(name) for name, _ in lines))
    return f"\n{'':12}".join(f"{name:{width}}  {use}" for name, use in lines)


def overview(setup: Setup, placement: Placement) -> str:
    train, valid = setup.config.train, setup.config.valid
    lines = {
        "Training": _samples(train),
        "Validation": f"{len(valid):,} {valid._noun}, from {valid.origin}",
    }
    if isinstance(train, BoxedPictures) and isinstance(valid, BoxedPictures):
        lines = {
            "Training": train.annotations.summary,
            "Validation": valid.annotations.summary,
            "Classes": listed(train.classes),
            "Input": format_shape(train.shape),
        }
    if train._column_uses:
        lines["Columns"] = _columns(train._column_uses)
    where = f"on {placement.device.name} in {placement.precision}"
    if get_world_size() > 1:
        where += f", on each of {get_world_size()} ranks"
    lines["Model"] = f"{setup.run.name} {where}; {_recipe(setup.config)}"
    return "\n".join(f"{name + ':':11} {text}" for name, text in {**lines, **setup.notes}.items())
