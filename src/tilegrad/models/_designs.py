"""What MODEL can name, other than a Darknet cfg."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tilegrad import nn
from tilegrad._graph.ops import Shape
from tilegrad.data._errors import InputError, extra
from tilegrad.data._images import ImageShape
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.models import _catalogue as catalogue
from tilegrad.models import _own

PYTHON_COPY, ONNX_COPY = "design.py", "design.onnx"


@dataclass(frozen=True)
class Design:
    """`build` takes the data's shape and the number of outputs.

    `images` is the shape that images must have, or the longest side that they should. `files` go
    into a run's folder, so that `stored` can find the design again. A design that comes with
    trained weights has the `preprocessing` that they need.
    """

    name: str
    build: Callable[[Shape, int], nn.Module]
    images: ImageShape | int = 224
    files: Mapping[str, bytes] = field(default_factory=dict)
    preprocessing: Preprocessing | None = None


def named(model: str) -> Design:
    return _design(model, None)


def stored(model: str, folder: Path) -> Design:
    """The design of a run, from the files in its folder."""
    return _design(model, folder)


def _from_onnx(model: str, path: Path) -> Design:
    extra("onnx", "onnx", f"reading {path}")
    from tilegrad.models._imported import OnnxFile

    file = OnnxFile(path)
    images = file.preprocessing.shape if file.preprocessing else file.images or Design.images
    return Design(model, file.build, images, {ONNX_COPY: file.contents}, file.preprocessing)


def _design(model: str, folder: Path | None) -> Design:
    if model.lower().endswith(".onnx"):
        return _from_onnx(model, folder / ONNX_COPY if folder else Path(model).expanduser())
    file, colon, attribute = model.rpartition(":")
    if model.lower().endswith(".py"):
        raise InputError(f"say which model in {model} to train, as in {model}:Net")
    if colon and file.lower().endswith(".py"):
        original = Path(file).expanduser().absolute()
        if not (path := folder / PYTHON_COPY if folder else Path(file).expanduser()).is_file():
            raise InputError(f"there is no file {path}; check the path")
        source = path.read_bytes()
        build = functools.partial(_own.build, source, path, original.parent, attribute)
        return Design(f"{original}:{attribute}", build, files={PYTHON_COPY: source})
    return Design(model, functools.partial(catalogue.build, model), catalogue.entry(model).side)
