"""What is about to be trained, in words."""

from tilegrad._errors import listed
from tilegrad._training.config import TrainingConfig
from tilegrad._training.jobs.setup import Setup
from tilegrad._training.placement import Placement
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.data._images.images import Images, spelled
from tilegrad.data._images.stream import Stream
from tilegrad.data._samples import Samples
from tilegrad.data._tables.features import Category, Number, Words
from tilegrad.data._tables.rows import Rows
from tilegrad.distributed import get_world_size
from tilegrad.models._recipe import Recipe

_KINDS = {Number: "numbers", Category: "categories", Words: "bags of words"}


def _recipe(config: TrainingConfig) -> str:
    recipe = config.recipe
    batches = f"batches of {recipe.batch_size}"
    if isinstance(recipe, CfgRecipe):
        passes = f" in {recipe.subdivisions} passes" if recipe.subdivisions > 1 else ""
        batches = f"{recipe.updates:,} {batches}{passes}"
    rate = f"peak rate {recipe.lr:.3g}"
    if isinstance(recipe, Recipe) and recipe.head_lr:
        rate += f" and {recipe.head_lr:.3g} for the head"
    changes = [name for name, on in (("shifts", recipe.augment), ("flips", config.flip)) if on]
    return ", ".join([batches, rate, *changes])


def _samples(samples: Samples) -> str:
    words = f"{len(samples):,} {samples._noun}"
    if isinstance(samples, Images):
        words += f" of {spelled(samples.shape)}"
    words += (
        f" in {len(samples.classes)} classes" if samples.classes else " with values to estimate"
    )
    is_streamed = isinstance(samples, Images) and isinstance(samples.pixels, Stream)
    return f"{words}, {'streamed from' if is_streamed else 'from'} {samples.origin}"


def _columns(rows: Rows) -> str:
    features, texts = rows._encoding.features, rows._encoding.texts
    names = {words: [x.name for x in features if type(x) is kind] for kind, words in _KINDS.items()}
    names[f"text with {len(rows._encoding.vocabulary):,} different words"] = list(texts)
    return "; ".join(f"{listed(found, 6)} as {words}" for words, found in names.items() if found)


def overview(setup: Setup, placement: Placement) -> str:
    train, valid = setup.config.train, setup.config.valid
    lines = {
        "Training": _samples(train),
        "Validation": f"{len(valid):,} {valid._noun}, from {valid.origin}",
    }
    if isinstance(train, Rows) and train._encoding.label:
        lines["Columns"] = _columns(train)
    lines["Model"] = (
        f"{setup.run.name} on {placement.device.name} in {placement.precision}"
        + (f", on each of {get_world_size()} ranks" if get_world_size() > 1 else "")
        + "; "
        + _recipe(setup.config)
    )
    return "\n".join(f"{name + ':':11} {text}" for name, text in {**lines, **setup.notes}.items())
