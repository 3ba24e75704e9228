"""Run folders: a trained model's weights, and all else that is needed to use them."""

import contextlib
import json
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tilegrad import nn
from tilegrad._errors import InputError
from tilegrad._graph.ops import Shape
from tilegrad._tensor import files as tensor_files
from tilegrad._training.storage import checkpoints, trust
from tilegrad._training.storage.data_record import DataRecord
from tilegrad._training.storage.folders import (
    DEFAULT_PARENT,
    DESCRIPTION,
    REPORTS,
    STAGING,
    WEIGHTS,
    holds_run,
    new_folder,
)
from tilegrad.darknet._detection import class_count
from tilegrad.darknet._files import allocate
from tilegrad.darknet._network import Header, Network
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._tables.encoding import Encoding
from tilegrad.models import _factories

FORMAT = 1
_ADVICE = "restore it, or train again"


@dataclass(frozen=True)
class Run:
    """A run without `classes` regresses. `files` hold the source of a model that is not built in.

    `data` identifies what it was trained on. Older runs lack it.
    """

    name: str
    model: nn.Module
    classes: tuple[str, ...]
    preprocessing: Preprocessing | Encoding
    files: Mapping[str, bytes] = field(default_factory=dict)
    data: DataRecord | None = None

    @property
    def detector(self) -> Network | None:
        """The model, if it is a detector."""
        return self.model if isinstance(self.model, Network) and self.model.heads else None


def save(
    run: Run,
    folder: Path,
    training: Mapping[str, Any],
    *,
    overwrite: bool,
    reports: Mapping[str, bytes] | None = None,
) -> Path:
    """Write the run. All files are complete on disk before any replaces an old one.

    Returns the folder, which is a new numbered one beside it if another run appeared there.
    """
    if holds_run(folder) and not overwrite:
        folder = new_folder(folder.absolute().parent)
    kind = "encoding" if isinstance(run.preprocessing, Encoding) else "preprocessing"
    description: dict[str, Any] = {
        "format": FORMAT,
        "model": run.name,
        "classes": run.classes,
        "training": training,
        kind: asdict(run.preprocessing),
    }
    if run.data:
        description["data"] = asdict(run.data)
    if isinstance(run.model, Network):
        description["darknet"] = {"seen": run.model.header.seen, "cfg": run.model.text}
    files = {**run.files, **(reports or {})}
    files[DESCRIPTION] = f"{json.dumps(description, indent=2)}\n".encode()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as staging:
        tensor_files.save(run.model.state_dict(), Path(staging, WEIGHTS))
        for name, content in files.items():
            tensor_files.write_whole(Path(staging, name), content)
        if holds_run(folder):  # Its pictures would describe another model.
            for name in REPORTS:
                (folder / name).unlink(missing_ok=True)
        for name in WEIGHTS, *files:
            Path(staging, name).replace(folder / name)
    (folder / checkpoints.PREVIOUS).unlink(missing_ok=True)
    return folder


@contextlib.contextmanager
def _description(folder: Path) -> Iterator[Mapping[str, Any]]:
    """Yields the contents of run.json. An error in the block is blamed on that file."""
    for name in DESCRIPTION, WEIGHTS:
        if not (folder / name).is_file():
            if checkpoints.exists(folder):
                raise InputError(
                    f"{folder} is not finished; go on with: tilegrad train --resume --out {folder}"
                )
            raise InputError(
                f"{folder} is not a run: it has no {name}; give a folder that "
                f"`tilegrad train` wrote, such as {DEFAULT_PARENT / '1'}"
            )
    path = folder / DESCRIPTION
    try:
        description = json.loads(path.read_bytes())
        if description["format"] != FORMAT:
            raise InputError(
                f"the run has format {description['format']!r}, and this tilegrad reads format "
                f"{FORMAT}; upgrade tilegrad"
            )
        yield description
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged ({cause}); {_ADVICE}") from error


def describe(folder: Path) -> tuple[str, Preprocessing | Encoding, tuple[str, ...]]:
    """The name of a run's model, its preprocessing and its classes."""
    with _description(folder) as given:
        name, classes = str(given["model"]), given["classes"]
        if not isinstance(classes, list) or not all(isinstance(each, str) for each in classes):
            raise TypeError("classes must be a list of names")
        if "encoding" in given:
            return name, Encoding.from_dict(given["encoding"]), tuple(classes)
        return name, Preprocessing.from_dict(given["preprocessing"]), tuple(classes)


def load(folder: Path, *, trust_code: bool = False) -> Run:
    """A model in Python is executed only if this user trained it, or with `trust_code`."""
    name, preprocessing, classes = describe(folder)
    with _description(folder) as given:
        data = DataRecord.from_dict(given["data"]) if "data" in given else None
        if "darknet" in given:
            network = _network(name, given["darknet"], preprocessing.shape, len(classes))
            factory = _factories.ModelFactory(name, lambda shape, outputs: network)
        else:
            factory = _factories.from_run(name, folder)
    if _factories.PYTHON_COPY in factory.files and not trust_code:
        source = factory.files[_factories.PYTHON_COPY]
        trust.require(factory.name, source, folder / _factories.PYTHON_COPY)
    with _description(folder):
        model = factory.build(preprocessing.shape, len(classes) or 1)
    run = Run(name, model, classes, preprocessing, factory.files, data)
    try:
        run.model.load_state_dict(tensor_files.load(folder / WEIGHTS))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{WEIGHTS} does not fit {folder / DESCRIPTION}; {_ADVICE}. {error}"
        ) from error
    return run


def _network(name: str, given: Mapping[str, Any], shape: Shape, classes: int) -> Network:
    with warnings.catch_warnings(action="ignore"):  # Training has shown them.
        network = Network(str(given["cfg"]), name)
    outputs = (
        class_count(network) if network.heads else network.softmax and network.softmax.shape[0]
    )
    if (network.shape, outputs) != (shape, classes):
        raise ValueError("its cfg does not suit its shape and classes")
    network.header = Header(seen=int(given["seen"]))
    allocate(network)
    return network
