"""`tilegrad train`."""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilegrad._cli import _options as options
from tilegrad._cli._output import messages, note, say, say_json
from tilegrad._cli._overview import overview
from tilegrad._cli._progress import Display, merit
from tilegrad.distributed import get_rank
from tilegrad.training import _reports as reports
from tilegrad.training import _runs as runs
from tilegrad.training._fit import Observer, follow
from tilegrad.training._placement import Placement
from tilegrad.training._setup import Job, prepare
from tilegrad.training._sharing import in_step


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
    label: options.Label = None,
    classify: Annotated[
        bool, Option("--classify", help="Take the numbers in --label for classes, not values.")
    ] = False,
    fine_labels: Annotated[
        bool, Option("--fine-labels", help="Learn all of a label like COARSE:fine.")
    ] = False,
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
            help="Start from a safetensors file, a run, hf:OWNER/NAME, or Darknet .weights.",
        ),
    ] = None,
    partial_weights: Annotated[
        bool,
        Option("--partial-weights", help="Load only those of --weights that fit."),
    ] = False,
    freeze: Annotated[
        list[str] | None,
        Option(metavar="PREFIX", help="Keep these parameters fixed; backbone is all but the head."),
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    memory_limit: options.MemoryLimit = None,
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
    """Train a model on images, a table or text, and save it as a run."""
    job = Job(
        model=model,
        data=data,
        valid=valid,
        label=label,
        classify=classify,
        fine_labels=fine_labels,
        vectors=vectors,
        weights=weights,
        partial_weights=partial_weights,
        freeze=freeze or (),
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        augment=augment,
        seed=seed,
    )
    with contextlib.ExitStack() as stack:
        with in_step():
            placement = Placement.choose(device, precision, memory_limit)
            if leads := get_rank() == 0:
                folder = stack.enter_context(runs.reserved(out, overwrite=overwrite))
            with messages.status("Reading the data") if leads else contextlib.nullcontext():
                setup = prepare(job)
        lesson = setup.lesson
        if not leads:
            follow(lesson, placement, seed, Observer())
            return
        note(overview(setup, placement))
        display = Display(lesson.recipe.epochs, lesson.train)
        with display.bar:
            history = follow(lesson, placement, seed, display)

        figures = {
            **history.held_out.figures,
            "samples_per_second": history.samples_per_second,
            "device": placement.device.name,
        }
        record = {
            **asdict(lesson.recipe),
            "seed": seed,
            "precision": placement.precision,
            **figures,
        }
        files = reports.files(history, lesson.valid)
        saved = runs.save(setup.run, folder, record, overwrite=overwrite, reports=files)
    if json:
        say_json({**figures, "run": str(saved)})
    else:
        score = " ".join(merit(history.held_out))
        say(f"{score} on held-out {lesson.valid.noun}. The run is in {saved}")
