"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilegrad.models._catalogue import CATALOGUE

MODEL_NAMES = f"{', '.join(CATALOGUE)}, or a Darknet .cfg file"
DATA_KINDS = "A folder of class folders, a folder of IDX files, a .data file, or fashion-mnist."

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder that `tilegrad train` wrote.")]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda[:N] or opencl[:N].")]
Precision = Annotated[
    str | None,
    Option(metavar="P", help="float32 or bfloat16. Default: bfloat16 only on tensor cores."),
]
BatchSize = Annotated[
    int | None, Option(min=1, metavar="N", help="Images to a step. Default: the model's recipe.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value on standard output.")]
