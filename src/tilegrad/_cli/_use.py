"""`tilegrad eval` and `tilegrad predict`: the commands that use a trained run."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from tilegrad._cli import _options as options
from tilegrad._cli._output import messages, say, say_json, say_table
from tilegrad._cli._progress import merit
from tilegrad._training import prediction, reports, runs
from tilegrad._training.placement import Placement
from tilegrad._training.scores import Evaluator
from tilegrad.data._sources import load_held_out
from tilegrad.models._catalogue import recipe_for


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def evaluate(
    folder: options.RunFolder,
    data: Annotated[str, Option(metavar="PATH", help=options.DATA_KINDS)],
    device: options.Device = "auto",
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    json: options.Json = False,
) -> None:
    """Score a run on the data's validation part, or on all of it."""
    run, placement = runs.load(folder), Placement.choose(device, precision)
    with messages.status("Reading the data") as status:
        samples = load_held_out(data, run.preprocessing, run.classes)
        status.update("Scoring")
        model = run.model.to(placement.device.name)
        size = batch_size or recipe_for(model).batch_size
        evaluator = Evaluator(model, samples, run.preprocessing, placement, size)
        score = evaluator.run()
    classes = (
        reports.by_class(run.classes, samples.labels, evaluator.guesses()) if run.classes else []
    )
    speed, where = score.samples / score.seconds, placement.device.name
    if json:
        figures = {**score.figures, "samples_per_second": speed, "device": where}
        say_json(figures | ({"classes": [asdict(each) for each in classes]} if classes else {}))
        return
    if classes:
        rows = (
            (x.label, f"{x.samples:,}", _percent(x.recall), _percent(x.precision)) for x in classes
        )
        say_table(["Class"], ["Samples", "Recall", "Precision"], rows)
        say("")
    say(
        f"{' '.join(merit(score))} and loss {score.loss:.4f} on {len(samples):,} {samples.noun} "
        f"from {samples.origin}; {speed:,.0f} {samples.noun}/s on {where}"
    )


def predict(
    folder: options.RunFolder,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Pictures or folders of them, tables, or sentences."),
    ],
    device: options.Device = "auto",
    precision: options.Precision = None,
    json: options.Json = False,
) -> None:
    """Give the class, or the value, of each picture, row or sentence."""
    run, placement = runs.load(folder), Placement.choose(device, precision)
    with messages.status("Predicting"):
        predictions = list(prediction.predict(run, inputs, placement))
    if json:
        say_json(predictions)
    elif run.classes:
        rows = ((x["input"], x["label"], _percent(x["probability"])) for x in predictions)
        say_table(["Input", "Label"], ["Probability"], rows)
    else:
        say_table(["Input"], ["Value"], ((x["input"], f"{x['value']:.6g}") for x in predictions))
