"""`tilegrad train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilegrad import manual_seed
from tilegrad._cli import _options as options
from tilegrad._cli._output import messages, note, say, say_json
from tilegrad._cli._progress import Display
from tilegrad.darknet import _files
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import CfgRecipe, check_takes_pictures, check_trainable
from tilegrad.data._errors import InputError
from tilegrad.data._images import spelled
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.data._sources import load_as
from tilegrad.models import _catalogue as catalogue
from tilegrad.models._recipe import Recipe
from tilegrad.training import _runs as runs
from tilegrad.training._fit import choose_recipe, follow
from tilegrad.training._placement import Placement


def _from_cfg(model: str | None, weights: Path | None, partial: bool) -> Network | None:
    """A cfg's network does not depend on the data, so its mistakes show before that is read."""
    if partial and not weights:
        raise InputError("--partial-weights says how to load --weights; give that too")
    if not catalogue.is_cfg(model):
        if weights:
            raise InputError("--weights takes a Darknet .weights file; give its .cfg as the model")
        return None
    network = _files.describe(model)
    check_trainable(network)
    check_takes_pictures(network)
    report = _files.allocate(network, weights, partial=partial)
    if weights:
        note(f"Weights:    {report}")
    return network


def _in_words(recipe: Recipe | CfgRecipe) -> str:
    batches = f"batches of {recipe.batch_size}"
    if isinstance(recipe, CfgRecipe):
        passes = f" in {recipe.subdivisions} passes" * (recipe.subdivisions > 1)
        batches = f"{recipe.updates:,} {batches}{passes}"
    return f"{batches}, peak rate {recipe.lr:.3g}" + ", shifts and flips" * recipe.augment


def train(
    model: Annotated[
        str | None, Argument(help=f"{options.MODEL_NAMES}. Default: the one that suits the data.")
    ] = None,
    data: Annotated[
        str | None,
        Option(metavar="PATH", help=f"{options.DATA_KINDS} Default: a sample of Fashion-MNIST."),
    ] = None,
    valid: Annotated[
        str | None,
        Option(metavar="PATH", help="Validation data. Default: the data's own, or a tenth of it."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder. Default: a new one in runs/.")
    ] = None,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="Start from these Darknet .weights.")
    ] = None,
    partial_weights: Annotated[
        bool,
        Option("--partial-weights", help="--weights may be a backbone, or for other classes."),
    ] = False,
    device: options.Device = "auto",
    precision: options.Precision = None,
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="Passes over the data. Default: the recipe.")
    ] = None,
    batch_size: options.BatchSize = None,
    lr: Annotated[
        float | None, Option(metavar="X", help="The peak learning rate. Default: the recipe.")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Fixes all that is random.")] = 0,
    augment: Annotated[
        bool | None,
        Option("--augment/--no-augment", help="Shift and flip images. Default: the recipe."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run in --out.")] = False,
    json: options.Json = False,
) -> None:
    """Train an image classifier, and save it as a run."""
    placement = Placement.choose(device, precision)
    manual_seed(seed)
    described = _from_cfg(model, weights, partial_weights)
    shape = described.shape if described else catalogue.entry(model or "resnet18").side
    with runs.reserved(out, overwrite=overwrite) as folder:
        with messages.status("Reading the data"):
            images, held_out = load_as(shape, data, valid, seed)
        name = model or catalogue.name_for(images.shape)
        network = described or catalogue.build(name, images.shape, len(images.classes))
        recipe = choose_recipe(
            network, images, epochs=epochs, batch_size=batch_size, lr=lr, augment=augment
        )
        note(
            f"Training:   {len(images):,} images of {spelled(images.shape)} in "
            f"{len(images.classes)} classes, from {images.origin}\n"
            f"Validation: {len(held_out):,} images, from {held_out.origin}\n"
            f"Model:      {name} on {placement.device.name} in {placement.precision}; "
            + _in_words(recipe)
        )
        display = Display(recipe.epochs, len(images))
        with display.bar:
            result = follow(recipe, network, (images, held_out), placement, seed, display)

        preprocessing = Preprocessing(images.shape, result.mean, result.std)
        run = runs.Run(name, network, tuple(images.classes), preprocessing)
        figures = {key: x for key, x in asdict(result).items() if key not in ("mean", "std")}
        record = {**asdict(recipe), "seed": seed, "precision": placement.precision, **figures}
        saved = runs.save(run, folder, record, overwrite=overwrite)
    if json:
        say_json({**figures, "run": str(saved)})
    else:
        say(f"Accuracy {result.accuracy:.2%} on held-out images. The run is in {saved}")
