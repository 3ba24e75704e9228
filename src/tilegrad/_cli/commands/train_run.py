"""What `tilegrad train` does once its options are read: claim a folder, train, and save."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from typer import Exit

from tilegrad._cli.output import main_metric, messages, note, say, say_json
from tilegrad._cli.overview import overview
from tilegrad._cli.progress import DetectorProgress, ProgressDisplay
from tilegrad._cli.results import say_classes, say_comparison, say_precisions
from tilegrad._training.config import TrainingConfig
from tilegrad._training.data_parallel import broadcast_object, failing_together
from tilegrad._training.jobs.resuming import begin, checkpoint_to_resume
from tilegrad._training.loop.epochs import Callbacks, train_epochs
from tilegrad._training.metrics.average_precision import DetectionScore
from tilegrad._training.metrics.baseline import baseline
from tilegrad._training.metrics.evaluation import by_class
from tilegrad._training.metrics.scores import History
from tilegrad._training.storage import folders, reports, saved_run
from tilegrad._training.storage.checkpointer import Checkpointer, Stopped
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.distributed import get_rank

MOST_CLASSES_SHOWN = 20


@contextlib.contextmanager
def _resume_advice(checkpointer: Checkpointer, folder: Path) -> Iterator[None]:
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


def train_run(
    given: Mapping[str, Any],
    out: Path | None,
    *,
    resume: bool,
    overwrite: bool,
    trust_code: bool,
    json: bool,
) -> None:
    """Train with the `given` options and save the run. Only rank 0 writes files and prints."""
    with contextlib.ExitStack() as stack:
        saved = None
        with failing_together():
            if is_first_rank := get_rank() == 0:
                out = out or (folders.last_with_checkpoint() if resume else None)
                folder = stack.enter_context(
                    folders.reserved(out, overwrite=overwrite, resume=resume)
                )
                saved = checkpoint_to_resume(out, given) if resume else None
        saved = broadcast_object(saved)
        with (
            failing_together(),
            messages.status("Reading the data") if is_first_rank else contextlib.nullcontext(),
        ):
            start = begin(given, saved, trust_code=trust_code)
        setup, placement, config = start.setup, start.placement, start.setup.config
        checkpointer = Checkpointer(start.checkpoint, folder if is_first_rank else None)
        if not is_first_rank:
            with contextlib.suppress(Stopped):
                train_epochs(config, placement, start.job.seed, Callbacks(), checkpointer)
            return
        note(overview(setup, placement))
        kind = DetectorProgress if isinstance(config.train, BoxedPictures) else ProgressDisplay
        display = kind(config.recipe.epochs, config.train)
        with _resume_advice(checkpointer, folder):
            with display.bar:
                history = train_epochs(config, placement, start.job.seed, display, checkpointer)
            figures = {
                **history.held_out.figures,
                "epoch": history.kept_epoch,
                "samples_per_second": history.samples_per_second,
                "device": placement.device.name,
            }
            record = {
                **asdict(config.recipe),
                "flip": config.flip,
                "keep_last": config.keep_last,
                "seed": start.job.seed,
                "precision": placement.precision,
                **figures,
            }
            files = reports.files(history, config, placement, start.job.seed)
            run = saved_run.save(
                setup.run, folder, record, overwrite=overwrite or resume, reports=files
            )
    _report(config, history, {**figures, "run": str(run)}, json=json)


def _report(
    config: TrainingConfig, history: History, figures: Mapping[str, Any], *, json: bool
) -> None:
    valid, kept = config.valid, f"epoch {history.kept_epoch} of {len(history.epochs)}"
    ending = f"{len(valid):,} held-out {valid._noun}, at {kept}. The run is in {figures['run']}"
    if isinstance(valid, BoxedPictures):
        score = DetectionScore.from_table(valid.classes, history.predictions)
        if json:
            say_json({**figures, **score.figures})
        else:
            say_precisions(score, MOST_CLASSES_SHOWN)
            say(f"That is on {ending}")
        return
    trivial = baseline(config.train, valid)
    classes = by_class(valid.classes, valid.labels, history.predictions) if valid.classes else []
    if json:
        by_name = {"classes": [asdict(each) for each in classes]} if classes else {}
        say_json({**figures, "baseline": asdict(trivial), **by_name})
        return
    say_classes(classes, MOST_CLASSES_SHOWN)
    say_comparison(history.held_out, trivial, classes)
    say(f"{' '.join(main_metric(history.held_out))} on {ending}")
