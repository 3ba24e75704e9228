"""Run folders: a trained model's weights, and all else that is needed to use them."""

import contextlib
import itertools
import json
import math
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tilegrad as tg
from tilegrad import nn
from tilegrad.darknet._files import allocate
from tilegrad.darknet._network import Header, Network
from tilegrad.data._errors import InputError
from tilegrad.data._images import ImageShape
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.models._catalogue import build

FORMAT = 1
WEIGHTS, DESCRIPTION = "model.safetensors", "run.json"
DEFAULT_PARENT = Path("runs")


@dataclass(frozen=True)
class Run:
    name: str
    model: nn.Module
    classes: tuple[str, ...]
    preprocessing: Preprocessing


def _holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (WEIGHTS, DESCRIPTION))


def _new_folder(parent: Path) -> Path:
    """The next number. Making the folder claims it, even against another process."""
    parent.mkdir(parents=True, exist_ok=True)
    taken = [int(path.name) for path in parent.iterdir() if path.name.isdecimal()]
    for number in itertools.count(max(taken, default=0) + 1):
        with contextlib.suppress(FileExistsError):
            (parent / str(number)).mkdir()
            break
    return parent / str(number)


@contextlib.contextmanager
def reserved(folder: Path | None, *, overwrite: bool) -> Iterator[Path]:
    """A folder that is known to be writable before training. A new one goes if it stays empty."""
    if folder and _holds_run(folder) and not overwrite:
        raise InputError(
            f"{folder} already holds a run; give another --out, or --overwrite to replace it"
        )
    is_new = not (folder and folder.exists())
    try:
        folder = folder or _new_folder(DEFAULT_PARENT)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"cannot write a run to {folder or DEFAULT_PARENT} ({error.strerror}); "
            "give --out a folder that you can write to"
        ) from error
    try:
        yield folder
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


def save(run: Run, folder: Path, training: Mapping[str, Any], *, overwrite: bool) -> Path:
    """Both files are complete on disk before either replaces an old one.

    Returns the folder, which is a numbered one beside it if another run has got there first.
    """
    if _holds_run(folder) and not overwrite:
        folder = _new_folder(folder.absolute().parent)
    description: dict[str, Any] = {
        "format": FORMAT,
        "model": run.name,
        "classes": run.classes,
        "preprocessing": asdict(run.preprocessing),
        "training": training,
    }
    if isinstance(run.model, Network):
        description["darknet"] = {"seen": run.model.header.seen, "cfg": run.model.text}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        tg.save(run.model.state_dict(), Path(staging, WEIGHTS))
        with Path(staging, DESCRIPTION).open("w") as file:
            print(json.dumps(description, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        for name in WEIGHTS, DESCRIPTION:
            Path(staging, name).replace(folder / name)
    return folder


def load(folder: Path) -> Run:
    for name in DESCRIPTION, WEIGHTS:
        if not (folder / name).is_file():
            raise InputError(
                f"{folder} is not a run: it has no {name}; give a folder that "
                f"`tilegrad train` wrote, such as {DEFAULT_PARENT / '1'}"
            )
    path, advice = folder / DESCRIPTION, "restore it, or train again"
    try:
        run = _described(json.loads(path.read_bytes()))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged ({cause}); {advice}") from error
    try:
        run.model.load_state_dict(tg.load(folder / WEIGHTS))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{WEIGHTS} does not fit {path}; {advice}. {error}") from error
    return run


def _described(description: Mapping[str, Any]) -> Run:
    if description["format"] != FORMAT:
        raise InputError(
            f"the run has format {description['format']!r}, and this tilegrad reads format "
            f"{FORMAT}; upgrade tilegrad"
        )
    name, classes, given = (description[key] for key in ("model", "classes", "preprocessing"))
    if not isinstance(classes, list) or not all(isinstance(each, str) for each in classes):
        raise TypeError("classes must be a list of names")
    channels, height, width = map(int, given["shape"])
    mean, std = (tuple(map(float, given[key])) for key in ("mean", "std"))
    usable = all(map(math.isfinite, mean + std)) and all(each > 0 for each in std)
    if not usable or channels not in (1, 3) or not channels == len(mean) == len(std):
        raise ValueError("there must be 1 or 3 channels, each with a mean and a positive std")
    preprocessing = Preprocessing((channels, height, width), mean, std)
    if "darknet" in description:
        model: nn.Module = _network(name, description["darknet"], preprocessing.shape, classes)
    else:
        model = build(name, preprocessing.shape, len(classes))
    return Run(name, model, tuple(classes), preprocessing)


def _network(name: str, given: Mapping[str, Any], shape: ImageShape, classes: list[str]) -> Network:
    with warnings.catch_warnings(action="ignore"):  # Training has shown them.
        network = Network(str(given["cfg"]), name)
    if not network.softmax or (network.shape, network.softmax.shape[0]) != (shape, len(classes)):
        raise ValueError("its cfg does not suit its shape and classes")
    network.header = Header(seen=int(given["seen"]))
    allocate(network)
    return network
