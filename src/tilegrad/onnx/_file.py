"""Reads a model, with the weights that it keeps in other files, within limits."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tilegrad._errors import InputError
from tilegrad.onnx._types import numpy_type

MOST_BYTES = 2**31 - 1
"""Protobuf can hold no more."""
MOST_WEIGHTS, MOST_NODES = 500_000_000, 100_000


def parsed(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise InputError(f"there is no file {path}; give the path of an .onnx file")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and an ONNX file has at most {MOST_BYTES:,}")
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise InputError(
            f"{path} is damaged or not an ONNX file; download or export it again"
        ) from error


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (each.t for each in node.attribute if each.HasField("t"))


def complete(graph: onnx.GraphProto, folder: Path | None) -> None:
    """Check the graph's size, and only then bring in its external data."""
    if len(graph.node) > MOST_NODES:
        raise ValueError(f"it has {len(graph.node):,} nodes, of at most {MOST_NODES:,}")
    if graph.sparse_initializer:
        raise ValueError("its weights are sparse; export it with dense ones")
    if any(size < 0 for tensor in _tensors(graph) for size in tensor.dims):
        raise ValueError("a tensor has a negative size; export it again")
    if (weights := sum(math.prod(tensor.dims) for tensor in _tensors(graph))) > MOST_WEIGHTS:
        raise ValueError(f"it has {weights:,} weights, of at most {MOST_WEIGHTS:,}")
    for tensor in _tensors(graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = _external(tensor, folder)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")


def _external(tensor: onnx.TensorProto, folder: Path | None) -> bytes:
    """The tensor's own size decides how much is read, whatever length its entry claims."""
    entry = {each.key: each.value for each in tensor.external_data}
    location = entry.get("location", "")
    place = f"{tensor.name!r} is kept in {location!r}"
    if folder is None:
        raise ValueError(f"{place}; load the model from its path, so that this file can be found")
    path: Path = (folder / location).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ValueError(f"{place}, which leads out of the model's folder; copy that file into it")
    if not path.is_file():
        raise ValueError(f"{place}, which is missing; put that file beside the model")
    start = int(entry.get("offset", 0))
    size = math.prod(tensor.dims) * numpy_type(tensor.data_type).itemsize
    if not 0 <= start <= path.stat().st_size - size:
        raise ValueError(f"{place}, which is too short for it; download that file again")
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)
