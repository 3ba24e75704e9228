"""Sets a run up from the user's choices and, if it is resumed, from its checkpoint."""

import os
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._errors import InputError
from tilegrad._training.jobs.setup import Job, Setup, prepare
from tilegrad._training.placement import Placement
from tilegrad._training.storage import checkpoints
from tilegrad._training.storage.checkpoints import Checkpoint
from tilegrad._training.storage.folders import DEFAULT_PARENT
from tilegrad.data._images.images import spelled
from tilegrad.data._samples import Samples

_ADVICE = "give what it began with, or leave out --resume and give another --out"


@dataclass(frozen=True)
class Start:
    """What a process begins to train from. The `checkpoint` has progress if it resumes."""

    job: Job
    setup: Setup
    placement: Placement
    checkpoint: Checkpoint


def _summary(samples: Samples) -> str:
    labels = zlib.crc32(samples.labels.astype("<f8").tobytes())
    labels = zlib.crc32(ascii(list(samples.classes)).encode(), labels)
    return f"{len(samples)} samples of {spelled(samples.shape)} with labels {labels:08x}"


def _identity(job: Job, setup: Setup) -> dict[str, Any]:
    """What a run keeps to its end. Its files may move, and its length and rate may change."""
    config = setup.config
    return {
        "the model": Path(setup.run.name).name,
        "--seed": job.seed,
        "--batch-size": config.recipe.batch_size,
        "--augment": config.recipe.augment,
        "--flip": config.flip,
        "--keep-last": config.keep_last,
        "--freeze": sorted(job.freeze),
        "--weights": "given" if job.weights else "left out",
        "--vectors": "given" if job.vectors else "left out",
        "the training data": _summary(config.train),
        "the validation data": _summary(config.valid),
    }


def _check_same_run(saved: Checkpoint, now: Checkpoint, setup: Setup) -> None:
    for name, then in saved.identity.items():
        if now.identity[name] != then:
            raise InputError(
                f"cannot resume: {name} was {then}, and is now {now.identity[name]}; {_ADVICE}"
            )
    if not (progress := saved.progress):
        return
    begun = len(progress["epochs"]) + bool(progress["position"])
    if setup.config.recipe.epochs < begun:
        raise InputError(f"the run has reached epoch {begun}; give --epochs {begun} or more")
    if changed := [x for x in ("epochs", "lr") if saved.choices.get(x) != now.choices.get(x)]:
        options = " ".join(f"--{name} {now.choices[name]}" for name in changed)
        warnings.warn(f"the rest of the run follows the schedule for {options}", stacklevel=2)
    if (saved.hardware, saved.choices["precision"]) != (now.hardware, now.choices["precision"]):
        warnings.warn(
            f"the run began on {saved.hardware} in {saved.choices['precision']}, "
            "so from here on its numbers will be rounded differently",
            stacklevel=2,
        )


def checkpoint_to_resume(folder: Path | None, given: Mapping[str, Any]) -> Checkpoint | None:
    """A command that says what to train can be repeated until it ends, from its first time on."""
    if saved := folder and checkpoints.read(folder):
        return saved
    missing = f"{folder or DEFAULT_PARENT} has no checkpoint to resume"
    if not given.keys() & {"model", "data"}:
        raise InputError(f"{missing}; give the run's folder as --out, or leave out --resume")
    warnings.warn(f"{missing}; starting from the beginning", stacklevel=2)
    return None


def begin(given: Mapping[str, Any], saved: Checkpoint | None) -> Start:
    """`given` holds a placement's and a job's fields, where the user has chosen them."""
    choices = {**(saved.choices if saved else {}), **given}
    placement = Placement.choose(
        choices.get("device", "auto"), choices.get("precision"), choices.get("memory_limit")
    )
    job = Job(**{x.name: choices[x.name] for x in fields(Job) if x.name in choices})
    device, here = placement.device, os.fspath(Path.cwd())
    kept = {name: x.tobytes() for name, x in saved.files.items()} if saved else {}
    try:
        setup = prepare(job, kept if "model" not in given else None)
    except InputError as error:
        if saved and saved.started_in != here:
            raise InputError(f"{error}. The run's paths start from {saved.started_in}") from error
        raise
    if saved and saved.hardware == device.description:
        device.target.tuned = dict(saved.tuned)
    checkpoint = Checkpoint(
        choices={**choices, "precision": placement.precision},
        started_in=here,
        identity=_identity(job, setup),
        hardware=device.description,
        tuned=device.target.tuned,
        files={name: np.frombuffer(x, np.uint8) for name, x in setup.run.files.items()},
        progress=saved.progress if saved else None,
    )
    if saved:
        _check_same_run(saved, checkpoint, setup)
    return Start(job, setup, placement, checkpoint)
