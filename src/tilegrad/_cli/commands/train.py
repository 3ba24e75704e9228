"""The options of `tilegrad train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilegrad._cli import options
from tilegrad._cli.commands.train_run import train_run
from tilegrad._training.jobs.resuming import CHOICES
from tilegrad.data._boxes.sources import KINDS
from tilegrad.models._catalogue import MODEL_NAMES


def train(
    model: Annotated[
        str | None, Argument(help=f"{MODEL_NAMES}. Default: the one that suits the data.")
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help=f"{options.DATA_KINDS} For a detector, {KINDS}. "
            "Default: a sample of Fashion-MNIST.",
        ),
    ] = None,
    valid: Annotated[
        str | None,
        Option(metavar="PATH", help="Validation data. Default: the data's own, or a tenth of it."),
    ] = None,
    label: options.Label = None,
    ignore: options.Ignore = None,
    categorical: options.Categorical = None,
    encoding: options.TextEncoding = None,
    classify: Annotated[
        bool | None,
        Option("--classify", help="Take the numbers in --label for classes, not values."),
    ] = None,
    fine_labels: Annotated[
        bool | None, Option("--fine-labels", help="Learn all of a label like COARSE:fine.")
    ] = None,
    vectors: Annotated[
        str | None, Option(metavar="FILE", help="Word vectors for textcnn, in GloVe's text format.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder. Default: a new one in runs/.")
    ] = None,
    weights: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Start from a safetensors or .pt file, a run, hf:OWNER/NAME, or Darknet .weights.",
        ),
    ] = None,
    partial_weights: Annotated[
        bool | None,
        Option("--partial-weights", help="Load only those of --weights that fit."),
    ] = None,
    freeze: Annotated[
        list[str] | None,
        Option(metavar="PREFIX", help="Keep these parameters fixed; backbone is all but the head."),
    ] = None,
    device: Annotated[
        str | None, Option(metavar="D", help="auto (the default), cpu, cuda[:N] or opencl[:N].")
    ] = None,
    precision: options.Precision = None,
    memory_limit: options.MemoryLimit = None,
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="Passes over the data. Default: the recipe.")
    ] = None,
    batch_size: options.BatchSize = None,
    lr: Annotated[
        float | None, Option(metavar="X", help="The peak learning rate. Default: the recipe.")
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="Fixes all that is random. Default: 0.")
    ] = None,
    augment: Annotated[
        bool | None,
        Option("--augment/--no-augment", help="Vary images at random. Default: the recipe or cfg."),
    ] = None,
    flip: Annotated[
        bool | None,
        Option(
            "--flip/--no-flip",
            help="Mirror half of the images left to right. Default: only for detectors.",
        ),
    ] = None,
    keep_last: Annotated[
        bool | None,
        Option("--keep-last", help="Save the last epoch, not that with the best held-out score."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, or the last one in runs/.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run in --out.")] = False,
    trust_code: options.TrustCode = False,
    json: options.Json = False,
) -> None:
    """Train a model on images, boxes, a table or text, and save it as a run."""
    passed = dict(locals())
    given = {name: x for name, x in passed.items() if name in CHOICES and x not in (None, [])}
    out = out and out.expanduser()
    train_run(given, out, resume=resume, overwrite=overwrite, trust_code=trust_code, json=json)
