"""Reads and writes a run's checkpoint. The one before it is kept, in case it is damaged."""

import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._tensor import files

FORMAT = 2
LATEST, PREVIOUS = NAMES = "checkpoint.safetensors", "checkpoint.previous.safetensors"
STAGED = ".checkpoint.partial"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """All that `--resume` needs.

    `choices` are the user's options, whose paths start from the folder `started_in`. `identity`
    holds the settings that may not change on resuming, and `digests` the hashes of the data and
    code that may not. `tuned` holds the kernel plans in use on `hardware`. `files` are the
    model's source, as bytes. `progress` is None before the first step.
    """

    choices: Mapping[str, Any]
    started_in: str
    identity: Mapping[str, Any]
    hardware: str
    tuned: Mapping[str, str]
    files: Mapping[str, Array] = field(default_factory=dict)
    digests: Mapping[str, str] = field(default_factory=dict)
    progress: dict[str, Any] | None = None


def _checksum(thing: object, so_far: int = 0) -> int:
    if isinstance(thing, np.ndarray):
        return zlib.crc32(thing.tobytes(), _checksum((thing.shape, thing.dtype.name), so_far))
    if isinstance(thing, Mapping | list | tuple):
        for part in thing.items() if isinstance(thing, Mapping) else thing:
            so_far = _checksum(part, so_far)
        return so_far
    return zlib.crc32(str(thing).encode("unicode_escape"), so_far)


def exists(folder: Path) -> bool:
    return any((folder / name).is_file() for name in NAMES)


def write(checkpoint: Checkpoint, folder: Path) -> None:
    """Write atomically: a folder that held an intact checkpoint holds one at every moment."""
    fields = vars(checkpoint)
    try:
        files.save({"format": FORMAT, "crc32": _checksum(fields), **fields}, folder / STAGED)
        if (folder / LATEST).exists():
            (folder / LATEST).replace(folder / PREVIOUS)
        (folder / STAGED).replace(folder / LATEST)
    finally:
        (folder / STAGED).unlink(missing_ok=True)


def drop_latest(folder: Path) -> None:
    """Drop the latest checkpoint. The one before it takes its place."""
    (folder / LATEST).unlink(missing_ok=True)
    if (folder / PREVIOUS).exists():
        (folder / PREVIOUS).replace(folder / LATEST)


def _from_format_1(old: Checkpoint) -> Checkpoint:
    """Upgrade a checkpoint of format 1, which kept its last epoch and flipped if it shifted.

    Its data is read by the rules of that time, and a table keeps the weight decay it began with.
    """
    augment = old.identity["--augment"]
    choices = {**old.choices, "augment": augment, "flip": augment, "keep_last": True}
    choices["format_1"] = True
    identity = {**old.identity, "--flip": augment, "--keep-last": True}
    if progress := old.progress:
        progress["predictions"] = progress.pop("guesses")
        progress.update(kept_epoch=len(progress["epochs"]), best_weights=None)
    return replace(old, choices=choices, identity=identity)


def _read_intact(path: Path) -> Checkpoint | None:
    """The checkpoint in a file, or None if the file is missing or damaged."""
    try:
        fields = dict(files.load(path))
    except (ValueError, TypeError, FileNotFoundError):
        return None
    version, crc = fields.pop("format", None), fields.pop("crc32", None)
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this tilegrad reads up to {FORMAT}; upgrade tilegrad"
        )
    if crc != _checksum(fields):
        return None
    return _from_format_1(Checkpoint(**fields)) if version == 1 else Checkpoint(**fields)


def read(folder: Path) -> Checkpoint | None:
    """The newest intact checkpoint, or None if the folder has no checkpoint files."""
    if not exists(folder):
        return None
    if latest := _read_intact(folder / LATEST):
        return latest
    damaged = [folder / name for name in NAMES if (folder / name).exists()]
    if not (previous := _read_intact(folder / PREVIOUS)):
        raise InputError(
            f"{damaged[0]} is damaged, and there is no earlier checkpoint to go back to; "
            "restore it, or start again with --overwrite in place of --resume"
        )
    if len(damaged) > 1:
        warnings.warn(f"{damaged[0]} is damaged; going on from the one before it", stacklevel=2)
    drop_latest(folder)
    return previous
