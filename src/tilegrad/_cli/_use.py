"""`tilegrad eval` and `tilegrad predict`: the commands that use a trained run."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilegrad._cli import _options as options
from tilegrad._cli._output import messages, say, say_json, say_table
from tilegrad.data._sources import load_held_out
from tilegrad.models._catalogue import is_cfg, recipe_for
from tilegrad.training import _predict, _runs
from tilegrad.training._placement import Placement
from tilegrad.training._scores import Evaluator


def evaluate(
    folder: options.RunFolder,
    data: Annotated[str, Option(metavar="PATH", help=options.DATA_KINDS)],
    device: options.Device = "auto",
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    json: options.Json = False,
) -> None:
    """Score a run on the data's validation part, or on all of it."""
    run, placement = _runs.load(folder), Placement.choose(device, precision)
    with messages.status("Reading the data") as status:
        shape, rescale = run.preprocessing.shape, is_cfg(run.name)
        images = load_held_out(data, shape, run.classes, rescale=rescale)
        status.update("Scoring")
        model = run.model.to(placement.device.name)
        size = batch_size or recipe_for(model).batch_size
        score = Evaluator(model, images, run.preprocessing, placement, size).run()
    speed = score.samples / score.seconds
    if json:
        figures = {"accuracy": score.accuracy, "loss": score.loss, "samples_per_second": speed}
        say_json({**figures, "device": placement.device.name})
    else:
        say(
            f"Accuracy {score.accuracy:.2%} and loss {score.loss:.4f} on {len(images):,} images "
            f"from {images.origin}; {speed:,.0f} images/s on {placement.device.name}"
        )


def predict(
    folder: options.RunFolder,
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="Picture files, or folders of them.")
    ],
    device: options.Device = "auto",
    precision: options.Precision = None,
    json: options.Json = False,
) -> None:
    """Say which class each picture shows."""
    run, placement = _runs.load(folder), Placement.choose(device, precision)
    with messages.status("Predicting"):
        predictions = list(_predict.predict(run, inputs, placement))
    if json:
        say_json([asdict(each) for each in predictions])
    else:
        rows = ((each.input, each.label, f"{each.probability:.1%}") for each in predictions)
        say_table(["Input", "Label"], ["Probability"], rows)
