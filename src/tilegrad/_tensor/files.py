"""Saving and loading, as safetensors files.

A tensor is stored under its path of keys, joined by dots, so a model's state has the names that
other libraries expect. The metadata holds the format's version and, as JSON, the structure around
the tensors: scalars are themselves, and all else is an object of one item, {kind: contents}.
"""

import json
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._runtime.tape import needs_python
from tilegrad._tensor.devices import home
from tilegrad._tensor.factories import tensor
from tilegrad._tensor.tensor import Tensor
from tilegrad._tensor.torch_files import archives

VERSION = 1
_KEY = "tilegrad"
"""There is one entry, since safetensors would write several in an order that varies."""


def _packed(thing: Any, path: tuple[str, ...], arrays: dict[str, Array]) -> Any:
    """The structure of `thing`. Its tensors are added to `arrays`."""
    if isinstance(thing, np.generic):
        thing = thing.item()
    if isinstance(thing, float) and not math.isfinite(thing):
        return {"float": repr(thing)}
    if thing is None or isinstance(thing, int | float | str):
        return thing
    if isinstance(thing, Tensor | np.ndarray):
        name = ".".join(path) or "tensor"
        while name in arrays or name == "__metadata__":
            name += "'"
        array = thing._values() if isinstance(thing, Tensor) else thing
        arrays[name] = np.asarray(array, order="C")
        return {"tensor" if isinstance(thing, Tensor) else "array": name}
    if isinstance(thing, Mapping):
        return {
            "dict": [
                [_packed(key, path, arrays), _packed(item, (*path, str(key)), arrays)]
                for key, item in thing.items()
            ]
        }
    if isinstance(thing, list | tuple):
        items = [_packed(item, (*path, str(place)), arrays) for place, item in enumerate(thing)]
        return {"list" if isinstance(thing, list) else "tuple": items}
    raise TypeError(
        f"cannot save the {type(thing).__name__} at {'.'.join(path) or 'the top'}: files hold "
        "tensors, numbers, strings, lists and dicts. For a model or optimizer, save .state_dict()"
    )


def _unpacked(structure: Any, arrays: Mapping[str, Array], device: str | None) -> Any:
    def unpack(part: Any) -> Any:
        match part:
            case {"tensor": name}:
                return tensor(arrays[name], device=device)
            case {"array": name}:
                return arrays[name]
            case {"float": text}:
                return float(text)
            case {"dict": items}:
                return {unpack(key): unpack(item) for key, item in items}
            case {"list": items}:
                return [unpack(item) for item in items]
            case {"tuple": items}:
                return tuple(unpack(item) for item in items)
            case dict() | list():
                raise KeyError(part)
        return part

    return unpack(structure)


def save(obj: Any, f: str | os.PathLike[str] | BinaryIO) -> None:
    """Write tensors, arrays and scalars in any nesting of dicts, lists and tuples.

    `f` is an open file, or the path of one that appears whole or not at all.
    """
    import safetensors.numpy

    needs_python("a file is written")
    arrays: dict[str, Array] = {}
    structure = json.dumps(_packed(obj, (), arrays))
    contents = safetensors.numpy.save(arrays, {_KEY: f"{VERSION} {structure}"})
    if isinstance(f, str | os.PathLike):
        write_whole(f, contents)
    else:
        f.write(contents)


def write_whole(f: str | os.PathLike[str], contents: bytes) -> None:
    """The file appears whole or not at all."""
    path = Path(f).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {f}: create the folder {path.parent} first")
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _check_readable(f: str | os.PathLike[str], name: str, dtype: str) -> None:
    if dtype.partition("_")[0] in ("F4", "F6", "F8"):
        raise ValueError(
            f"{f} holds {name!r} as {dtype}, and tilegrad has no floats of 8 bits or fewer; "
            "use a file in float32, float16 or bfloat16"
        )


def load(
    f: str | os.PathLike[str] | BinaryIO,
    map_location: str | None = None,
    *,
    weights_only: bool = True,
) -> Any:
    """Read what `save` wrote, any safetensors file, or `torch.save`'s tensors and plain data.

    Tensors go to `map_location`, or else to the CPU. Loading never runs code from a file, so
    either value of `weights_only` is honoured.
    """
    import safetensors

    needs_python("a file is read")
    if not isinstance(f, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "stream")).write_bytes(f.read())
            return load(path, map_location)
    dtypes.to_numpy(DType.bfloat16)  # Teaches NumPy the type's name.
    if not Path(f).is_file():
        raise FileNotFoundError(f"there is no file {f}; give a safetensors or PyTorch file")
    if archives.is_torch_file(f):
        return archives.load(f, home(map_location).name)
    try:
        with safetensors.safe_open(f, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            for name in names:
                _check_readable(f, name, file.get_slice(name).get_dtype())
            arrays = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{f} is damaged or not a safetensors file ({error}), nor one that torch.save has "
            "written since PyTorch 0.4; fetch or save it again"
        ) from error
    if _KEY not in metadata:
        return {name: tensor(array, device=map_location) for name, array in arrays.items()}
    version, _, structure = metadata[_KEY].partition(" ")
    if version != str(VERSION):
        raise ValueError(
            f"{f} has format version {version}, and this tilegrad reads {VERSION}; upgrade tilegrad"
        )
    try:
        return _unpacked(json.loads(structure), arrays, map_location)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{f} is damaged: its metadata does not match its tensors") from error
