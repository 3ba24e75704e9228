"""`tilegrad predict`."""

from typing import Annotated

from typer import Argument

from tilegrad._cli import options
from tilegrad._cli.output import messages, percent, rounded, say_json, say_table
from tilegrad._training.inference import prediction
from tilegrad._training.placement import Placement
from tilegrad._training.storage import saved_run


def predict(
    folder: options.RunFolder,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Pictures or folders of them, tables, or sentences."),
    ],
    device: options.Device = "auto",
    precision: options.Precision = None,
    trust_code: options.TrustCode = False,
    json: options.Json = False,
) -> None:
    """Give the class, or the value, of each picture, row or sentence."""
    run = saved_run.load(folder, trust_code=trust_code)
    placement = Placement.choose(device, precision)
    with messages.status("Predicting"):
        predictions = list(prediction.predict(run, inputs, placement))
    if json:
        say_json(predictions)
    elif run.classes:
        rows = ((x["input"], x["label"], percent(x["probability"])) for x in predictions)
        say_table(["Input", "Label"], ["Probability"], rows)
    else:
        say_table(["Input"], ["Value"], ((x["input"], rounded(x["value"], 6)) for x in predictions))
