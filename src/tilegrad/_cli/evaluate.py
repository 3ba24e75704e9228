"""`tilegrad eval`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from tilegrad._cli import options
from tilegrad._cli.output import main_metric, messages, percent, say, say_json, say_table
from tilegrad._training.metrics.evaluation import Evaluator, by_class
from tilegrad._training.placement import Placement
from tilegrad._training.storage import saved_run
from tilegrad.data._sources import load_held_out
from tilegrad.models._catalogue import recipe_for


def evaluate(
    folder: options.RunFolder,
    data: Annotated[str, Option(metavar="PATH", help=options.DATA_KINDS)],
    device: options.Device = "auto",
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    json: options.Json = False,
) -> None:
    """Score a run on the data's validation part, or on all of it."""
    run, placement = saved_run.load(folder), Placement.choose(device, precision)
    with messages.status("Reading the data") as status:
        samples = load_held_out(data, run.preprocessing, run.classes)
        status.update("Scoring")
        model = run.model.to(placement.device.name)
        size = batch_size or recipe_for(model).batch_size
        evaluator = Evaluator(model, samples, run.preprocessing, placement, size)
        score = evaluator.run()
    classes = by_class(run.classes, samples.labels, evaluator.predictions()) if run.classes else []
    speed, where = score.samples / score.seconds, placement.device.name
    if json:
        figures = {**score.figures, "samples_per_second": speed, "device": where}
        say_json(figures | ({"classes": [asdict(each) for each in classes]} if classes else {}))
        return
    if classes:
        rows = (
            (x.label, f"{x.samples:,}", percent(x.recall), percent(x.precision)) for x in classes
        )
        say_table(["Class"], ["Samples", "Recall", "Precision"], rows)
        say("")
    say(
        f"{' '.join(main_metric(score))} and loss {score.loss:.4f} on {len(samples):,} "
        f"{samples._noun} from {samples.origin}; {speed:,.0f} {samples._noun}/s on {where}"
    )
