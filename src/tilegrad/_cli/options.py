"""Arguments and options that several commands share."""

import math
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

DATA_KINDS = (
    "Class folders, IDX files, CIFAR's batches, an .npz, a .data file, a CSV, Parquet or Excel "
    "table, lines of labelled text, or fashion-mnist."
)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None or not float(match[1]):
        raise BadParameter(f"{text!r} is not a size; write one like 512MiB or 2GiB")
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return min(math.ceil(float(match[1]) * unit), 1 << 62)


RunOrCfg = Annotated[
    Path,
    Argument(metavar="RUN", help="A folder that `tilegrad train` wrote, or a .cfg with --weights."),
]
CfgWeights = Annotated[Path | None, Option(metavar="FILE", help="The .weights file of a .cfg.")]
Names = Annotated[
    Path | None, Option(metavar="FILE", help="The class names of a .cfg, one to a line.")
]
Letterbox = Annotated[
    bool | None,
    Option(
        "--letterbox/--stretch",
        help="How pictures are fitted to a detector. Default: as its cfg and weights say.",
    ),
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda[:N] or opencl[:N].")]
Precision = Annotated[
    str | None,
    Option(
        metavar="P", help="float32, tf32, bfloat16 or float16. Default: bfloat16 on tensor cores."
    ),
]
BatchSize = Annotated[
    int | None, Option(min=1, metavar="N", help="Samples to a step. Default: the model's recipe.")
]
MemoryLimit = Annotated[
    int | None,
    Option(
        metavar="SIZE",
        parser=_bytes,
        help="The most memory for a step, such as 512MiB. Activations are recomputed to fit.",
    ),
]
SizingData = Annotated[
    str | None, Option(metavar="PATH", help=f"Data to size the model to. {DATA_KINDS}")
]
Label = Annotated[
    str | None,
    Option(metavar="COLUMN", help="The column of a table to predict: its name, or number from 1."),
]
Ignore = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="A column of a table to leave out.")
]
Categorical = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="A column whose values are categories, even numbers or NA."),
]
TextEncoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The encoding of a table or text, such as cp1252 or cp932."),
]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Run the Python code of a run that you did not train.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that are already there.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value on standard output.")]
