"""Finds and claims the folder that a run is written to."""

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tilegrad._errors import InputError, listed
from tilegrad._training.storage import checkpoints
from tilegrad.models._factories import COPIES

WEIGHTS, DESCRIPTION = "model.safetensors", "run.json"
METRICS, CURVES, CONFUSION = "metrics.csv", "curves.png", "confusion.png"
PRECISION_RECALL, BATCH = "precision-recall.png", "batch.jpg"
REPORTS = METRICS, CURVES, CONFUSION, PRECISION_RECALL, BATCH
STAGING = ".saving-"
DEFAULT_PARENT = Path("runs")


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (WEIGHTS, DESCRIPTION))


def _numbered(parent: Path) -> list[Path]:
    found = (path for path in parent.glob("*") if path.name.isdecimal())
    return sorted(found, key=lambda path: int(path.name))


def new_folder(parent: Path) -> Path:
    """Create the next numbered folder. Two processes never get the same one."""
    parent.mkdir(parents=True, exist_ok=True)
    taken = _numbered(parent)
    for number in itertools.count(int(taken[-1].name) + 1 if taken else 1):
        with contextlib.suppress(FileExistsError):
            (parent / str(number)).mkdir()
            break
    return parent / str(number)


def last_with_checkpoint() -> Path | None:
    return next(filter(checkpoints.exists, reversed(_numbered(DEFAULT_PARENT))), None)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder, if its file system has locks. The lock ends with the process."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with contextlib.suppress(OSError):
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(
                        f"another process is training in {folder}; stop it, or give another --out"
                    ) from None
        yield


def _remove_partial_files(folder: Path) -> None:
    """Remove the half-written files of a process that was killed."""
    for path in folder.glob(f".{'[0-9a-f]' * 16}.partial"):
        path.unlink()
    for path in folder.glob(f"{STAGING}*"):
        shutil.rmtree(path, ignore_errors=True)


def _check_unused(folder: Path, *, resume: bool) -> None:
    is_resumable = checkpoints.exists(folder)
    if resume and holds_run(folder) and not is_resumable:
        raise InputError(
            f"{folder} holds a finished run with no checkpoint; "
            f"to train it further, give --weights {folder} and another --out"
        )
    if not resume and (holds_run(folder) or is_resumable):
        option = "--resume to go on with it, " if is_resumable else ""
        raise InputError(
            f"{folder} already holds a run; give another --out, "
            f"{option}or --overwrite to replace it"
        )
    if not is_resumable and (own := [x for x in (*REPORTS, *COPIES) if (folder / x).exists()]):
        raise InputError(
            f"a run in {folder} could replace {listed(own)}; give another --out, or --overwrite"
        )


@contextlib.contextmanager
def reserved(folder: Path | None, *, overwrite: bool, resume: bool) -> Iterator[Path]:
    """Create and lock a run's folder. If it is new and stays empty, it is removed again."""
    is_new = not (folder and folder.exists())
    try:
        folder = folder or new_folder(DEFAULT_PARENT)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"cannot write a run to {folder or DEFAULT_PARENT} ({error.strerror}); "
            "give --out a folder that you can write to"
        ) from error
    with _locked(folder):
        try:
            if not overwrite:
                _check_unused(folder, resume=resume)
            _remove_partial_files(folder)
            yield folder
        finally:
            if is_new:
                with contextlib.suppress(OSError):
                    folder.rmdir()
