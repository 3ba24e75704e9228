"""`tilegrad train`."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tilegrad._cli import options
from tilegrad._cli.output import merit, messages, note, say, say_json
from tilegrad._cli.overview import overview
from tilegrad._cli.progress import Display
from tilegrad._training import folders, reports, runs
from tilegrad._training.checkpointer import Checkpointer, Stopped
from tilegrad._training.loop import Observer, train_epochs
from tilegrad._training.resuming import begin, checkpoint_to_resume
from tilegrad._training.sharing import failing_together, of_first_rank
from tilegrad.distributed import get_rank


@contextlib.contextmanager
def _saying_how_to_go_on(checkpointer: Checkpointer, folder: Path) -> Iterator[None]:
    def advice() -> None:
        if checkpointer.steps:
            command = shlex.join(["tilegrad", "train", "--resume", "--out", str(folder)])
            note(f"The run is kept up to step {checkpointer.steps}. To go on: {command}")

    if checkpointer.steps:
        note(f"Resuming:   {folder}, after step {checkpointer.steps}")
    try:
        yield
    except Stopped as stop:
        advice()
        raise Exit(128 + stop.number) from None
    except BaseException:
        advice()
        raise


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
        Option("--augment/--no-augment", help="Shift and flip images. Default: the recipe."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, or the last one in runs/.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run in --out.")] = False,
    json: options.Json = False,
) -> None:
    """Train a model on images, a table or text, and save it as a run."""
    choices = {
        "model": model,
        "data": data,
        "valid": valid,
        "label": label,
        "classify": classify or None,
        "fine_labels": fine_labels or None,
        "vectors": vectors,
        "weights": weights,
        "partial_weights": partial_weights or None,
        "freeze": freeze or None,
        "epochs": epochs,
        "batch_size": batch_size,
        "lr": lr,
        "augment": augment,
        "seed": seed,
        "device": device,
        "precision": precision,
        "memory_limit": memory_limit,
    }
    given = {name: x for name, x in choices.items() if x is not None}
    with contextlib.ExitStack() as stack:
        saved = None
        with failing_together():
            if leads := get_rank() == 0:
                out = out or (folders.last_with_checkpoint() if resume else None)
                folder = stack.enter_context(
                    folders.reserved(out, overwrite=overwrite, resume=resume)
                )
                saved = checkpoint_to_resume(out, given) if resume else None
        saved = of_first_rank(saved)
        with (
            failing_together(),
            messages.status("Reading the data") if leads else contextlib.nullcontext(),
        ):
            start = begin(given, saved)
        setup, placement, lesson = start.setup, start.placement, start.setup.lesson
        checkpointer = Checkpointer(start.checkpoint, folder if leads else None)
        if not leads:
            with contextlib.suppress(Stopped):
                train_epochs(lesson, placement, start.job.seed, Observer(), checkpointer)
            return
        note(overview(setup, placement))
        display = Display(lesson.recipe.epochs, lesson.train)
        with _saying_how_to_go_on(checkpointer, folder):
            with display.bar:
                history = train_epochs(lesson, placement, start.job.seed, display, checkpointer)
            figures = {
                **history.held_out.figures,
                "samples_per_second": history.samples_per_second,
                "device": placement.device.name,
            }
            record = {
                **asdict(lesson.recipe),
                "seed": start.job.seed,
                "precision": placement.precision,
                **figures,
            }
            files = reports.files(history, lesson.valid)
            run = runs.save(setup.run, folder, record, overwrite=overwrite or resume, reports=files)
    if json:
        say_json({**figures, "run": str(run)})
    else:
        score = " ".join(merit(history.held_out))
        say(f"{score} on held-out {lesson.valid._noun}. The run is in {run}")
