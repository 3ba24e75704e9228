"""`tilegrad predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilegrad._cli import networks, options, out_files
from tilegrad._cli.output import messages, note, percent, rounded, say_json, say_table
from tilegrad._errors import InputError
from tilegrad._tensor.files import write_whole
from tilegrad._training.inference import prediction
from tilegrad._training.inference.predictions_csv import csv_of
from tilegrad._training.placement import Placement


def predict(
    source: options.RunOrCfg,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Pictures or folders of them, tables, or sentences."),
    ],
    weights: options.CfgWeights = None,
    names: options.Names = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Write the input's columns and every probability here."),
    ] = None,
    encoding: options.TextEncoding = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    precision: options.Precision = None,
    trust_code: options.TrustCode = False,
    json: options.Json = False,
) -> None:
    """Give the class, or the value, of each picture, row or sentence."""
    if out:
        if out.suffix.lower() != ".csv":
            raise InputError(
                f"--out writes a CSV table, and {out} is named otherwise; end it in .csv"
            )
        out_files.check_writable(out := out.expanduser(), overwrite=overwrite)
    run = networks.load(source, weights, names, trust_code=trust_code)
    if run.detector:
        raise InputError(f"{source} is a detector; use `tilegrad detect` with the same files")
    placement = Placement.choose(device, precision)
    with messages.status("Predicting"):
        parts = list(prediction.predict(run, inputs, placement, encoding))
    if out:
        write_whole(out, csv_of(parts, run.classes))
        note(f"Wrote {sum(len(part.names) for part in parts):,} predictions to {out}")
        if not json:
            return
    predictions = [record for part in parts for record in part.records(run.classes)]
    if json:
        say_json(predictions)
    elif run.classes:
        rows = ((x["input"], x["label"], percent(x["probability"])) for x in predictions)
        say_table(["Input", "Label"], ["Probability"], rows)
    else:
        say_table(["Input"], ["Value"], ((x["input"], rounded(x["value"], 6)) for x in predictions))
