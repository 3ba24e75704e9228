"""Finds what builds a model from its name: a built-in one, an ONNX file or a Python file."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tilegrad import nn
from tilegrad._errors import InputError, extra
from tilegrad._graph.ops import Shape
from tilegrad.darknet._network import Network
from tilegrad.data._images.images import ImageShape
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.models import _catalogue as catalogue
from tilegrad.models import _python_file

PYTHON_COPY, ONNX_COPY = COPIES = "design.py", "design.onnx"


@dataclass(frozen=True)
class ModelFactory:
    """Builds a model for the data's shape and number of outputs.

    `images` is the shape that images must have, or the longest side that they should. `files` go
    into a run's folder, for `from_run`. A model that comes with trained weights has the
    `preprocessing` that they need. `usual` are a shape and a number of outputs to build with when
    there is no data. A Darknet `network` does not depend on the data.
    """

    name: str
    build: Callable[[Shape, int], nn.Module]
    images: ImageShape | int = 224
    files: Mapping[str, bytes] = field(default_factory=dict)
    preprocessing: Preprocessing | None = None
    usual: tuple[Shape, int] = (1, 28, 28), 10
    network: Network | None = None


def by_name(model: str, kept: Mapping[str, bytes] | None = None) -> ModelFactory:
    """The factory for a name. `kept` are a resumed run's `files`, used if the original is gone."""
    return _factory(
        model, lambda path, copy: (path, None if path.is_file() else (kept or {}).get(copy))
    )


def from_run(model: str, folder: Path) -> ModelFactory:
    """The factory of a run's model, from the files in its folder."""
    return _factory(model, lambda path, copy: (folder / copy, None))


def _from_onnx(model: str, path: Path, contents: bytes | None) -> ModelFactory:
    extra("onnx", "onnx", f"reading {path}")
    from tilegrad.models._onnx_file import OnnxFile

    file = OnnxFile(path, contents)
    images = file.preprocessing.shape if file.preprocessing else file.images or ModelFactory.images
    files = {ONNX_COPY: file.contents}
    return ModelFactory(model, file.build, images, files, file.preprocessing, file.usual)


def _factory(model: str, find: Callable[[Path, str], tuple[Path, bytes | None]]) -> ModelFactory:
    """The factory for a name. `find` maps a file and its copy's name to a path and any contents."""
    if model.lower().endswith(".onnx"):
        return _from_onnx(model, *find(Path(model).expanduser(), ONNX_COPY))
    file, colon, attribute = model.rpartition(":")
    if model.lower().endswith(".py"):
        raise InputError(f"say which model in {model} to train, as in {model}:Net")
    if colon and file.lower().endswith(".py"):
        path, source = find(Path(file).expanduser(), PYTHON_COPY)
        if not (source or path.is_file()):
            raise InputError(f"there is no file {path}; check the path")
        source, original = source or path.read_bytes(), Path(file).expanduser().absolute()
        build = functools.partial(_python_file.build, source, path, original.parent, attribute)
        return ModelFactory(f"{original}:{attribute}", build, files={PYTHON_COPY: source})
    if model not in catalogue.CATALOGUE and Path(model).exists():
        raise InputError(
            f"{model} is not a model; give data as --data, and a run or a weights file as "
            f"--weights. A model is {catalogue.MODEL_NAMES}"
        )
    spec, build = catalogue.spec(model), functools.partial(catalogue.build, model)
    return ModelFactory(model, build, spec.side, usual=(spec.shape, spec.classes))
