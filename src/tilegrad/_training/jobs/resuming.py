"""Sets a run up from the user's choices and, if it is resumed, from its checkpoint."""

import os
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._errors import InputError, format_shape
from tilegrad._training.jobs.digests import digests
from tilegrad._training.jobs.setup import Job, Setup, prepare
from tilegrad._training.placement import Placement
from tilegrad._training.storage import checkpoints, trust
from tilegrad._training.storage.checkpoints import Checkpoint
from tilegrad._training.storage.data_record import DataRecord, SampleHashes, sample_hashes
from tilegrad._training.storage.folders import DEFAULT_PARENT
from tilegrad.data._samples import Samples
from tilegrad.models._factories import PYTHON_COPY, ModelFactory
from tilegrad.models._python_file import is_same_code

CHOICES = {*(each.name for each in fields(Job)), "device", "precision", "memory_limit"}
"""The options of `tilegrad train` that a checkpoint remembers, if they were given."""

_ADVICE = "go back to what the run began with, or leave out --resume and give another --out"


@dataclass(frozen=True)
class PreparedRun:
    """A job that is ready to train. Its `checkpoint` has progress if the run is being resumed."""

    job: Job
    setup: Setup
    placement: Placement
    checkpoint: Checkpoint


def _summary(samples: Samples) -> str:
    labels = zlib.crc32(samples.labels.astype("<f8").tobytes())
    labels = zlib.crc32(ascii(list(samples.classes)).encode(), labels)
    return f"{len(samples)} samples of {format_shape(samples.shape)} with labels {labels:08x}"


def _identity(job: Job, setup: Setup) -> dict[str, Any]:
    """The settings that may not change on resuming. Paths, --epochs and --lr are not among them."""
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


def _check_same_source(kept: Mapping[str, bytes], factory: ModelFactory) -> None:
    """Refuse a .py or .onnx file that differs from the copy in the checkpoint."""
    for name, source in factory.files.items():
        then = kept.get(name, source)  # The earliest checkpoints hold no copy.
        if not (is_same_code(then, source) if name == PYTHON_COPY else then == source):
            raise InputError(
                f"cannot resume: the model {factory.name} has changed since the run began; "
                + _ADVICE
            )


def _check_trusted(saved: Checkpoint, kept: Mapping[str, bytes], factory: ModelFactory) -> None:
    """Refuse Python code that only the checkpoint names, unless this user has trained it."""
    if PYTHON_COPY in factory.files:
        name = str(Path(saved.started_in, Path(saved.choices["model"]).expanduser()))
        file = Path(factory.name.rpartition(":")[0])
        place = file if file.is_file() else f"the `files` of its {checkpoints.LATEST}"
        trust.require(name, kept.get(PYTHON_COPY, factory.files[PYTHON_COPY]), place)


def _check_same_run(saved: Checkpoint, now: Checkpoint, setup: Setup) -> None:
    for name, then in saved.identity.items():
        if now.identity[name] != then:
            raise InputError(
                f"cannot resume: {name} was {then}, and is now {now.identity[name]}; {_ADVICE}"
            )
    for name, digest in saved.digests.items():
        if now.digests.get(name, digest) != digest:
            raise InputError(f"cannot resume: {name} has changed since the run began; {_ADVICE}")
    if not (progress := saved.progress):
        return
    begun = len(progress["epochs"]) + (1 if progress["position"] else 0)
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
    """The folder's checkpoint. If it has none, a command that names a model or data starts anew."""
    if saved := folder and checkpoints.read(folder):
        return saved
    missing = f"{folder or DEFAULT_PARENT} has no checkpoint to resume"
    if not given.keys() & {"model", "data"}:
        raise InputError(f"{missing}; give the run's folder as --out, or leave out --resume")
    warnings.warn(f"{missing}; starting from the beginning", stacklevel=2)
    return None


def begin(given: Mapping[str, Any], saved: Checkpoint | None, *, trust_code: bool) -> PreparedRun:
    """Prepare a run from the `given` options, and take the others from the `saved` checkpoint."""
    kept = {name: x.tobytes() for name, x in saved.files.items()} if saved else {}

    def check(factory: ModelFactory) -> None:
        if saved:
            _check_same_source(kept, factory)
            if "model" not in given and not trust_code:
                _check_trusted(saved, kept, factory)

    choices = {**(saved.choices if saved else {}), **given}
    placement = Placement.choose(
        choices.get("device", "auto"), choices.get("precision"), choices.get("memory_limit")
    )
    job = Job(**{x.name: choices[x.name] for x in fields(Job) if x.name in choices})
    device, here = placement.device, os.fspath(Path.cwd())
    try:
        setup = prepare(job, kept if "model" not in given else None, check)
    except InputError as error:
        if saved and saved.started_in != here:
            raise InputError(f"{error}. The run's paths start from {saved.started_in}") from error
        raise
    if saved and saved.hardware == device.description:
        device.target.tuned = dict(saved.tuned)
    hashes = SampleHashes(sample_hashes(setup.config.train), sample_hashes(setup.config.valid))
    setup = replace(setup, run=replace(setup.run, data=DataRecord.of(hashes)))
    checkpoint = Checkpoint(
        choices={**choices, "precision": placement.precision},
        started_in=here,
        identity=_identity(job, setup),
        hardware=device.description,
        tuned=device.target.tuned,
        files={name: np.frombuffer(x, np.uint8) for name, x in setup.run.files.items()},
        digests=digests(setup.run, hashes),
        progress=saved.progress if saved else None,
    )
    if saved:
        _check_same_run(saved, checkpoint, setup)
    if PYTHON_COPY in setup.run.files:
        trust.remember(setup.run.name, setup.run.files[PYTHON_COPY])
    return PreparedRun(job, setup, placement, checkpoint)
