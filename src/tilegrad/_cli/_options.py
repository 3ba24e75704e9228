"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilegrad.models import _catalogue

MODEL_NAMES = _catalogue.MODEL_NAMES
DATA_KINDS = (
    "Class folders, IDX files, CIFAR's batches, an .npz, a .data file, a CSV table, lines of "
    "labelled text, or fashion-mnist."
)

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder that `tilegrad train` wrote.")]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda[:N] or opencl[:N].")]
Precision = Annotated[
    str | None,
    Option(metavar="P", help="float32 or bfloat16. Default: bfloat16 only on tensor cores."),
]
BatchSize = Annotated[
    int | None, Option(min=1, metavar="N", help="Samples to a step. Default: the model's recipe.")
]
Label = Annotated[str | None, Option(metavar="COLUMN", help="The column of a table to predict.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value on standard output.")]
