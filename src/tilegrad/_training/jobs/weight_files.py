"""Reads a model's state from one file, or from the shards that an index lists."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from tilegrad._errors import InputError, in_mib, listed
from tilegrad._tensor.files import load
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.storage.folders import WEIGHTS

MOST_BYTES = 4 << 30
INDEX = ".index.json"
NAMES = WEIGHTS, WEIGHTS + INDEX, "pytorch_model.bin", "pytorch_model.bin" + INDEX
"""What a folder or a repository may call its weights, in order of preference."""


def in_folder(folder: Path) -> Path:
    return next((folder / name for name in NAMES if (folder / name).is_file()), folder / WEIGHTS)


def shards(index: Path) -> dict[str, list[str]]:
    """The names of the files beside an index, each with the keys that it should hold."""
    found: dict[str, list[str]] = {}
    try:
        for key, name in json.loads(index.read_bytes())["weight_map"].items():
            found.setdefault(name, []).append(key)
        outside = [x for x in found if PureWindowsPath(x).name != x or not x.isprintable()]
    except OSError as error:
        raise InputError(f"cannot read {index}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{index} is damaged, or has no weight_map; fetch it again") from error
    if outside := outside + [name for name in found if name in ("", "..") or len(name) > 200]:
        raise InputError(f"{index} names {outside[0][:200]!r}, but shards must lie beside it")
    return found


def _is_state(thing: Any) -> bool:
    return isinstance(thing, dict) and all(
        isinstance(key, str) and isinstance(x, Tensor) for key, x in thing.items()
    )


def _state_in(path: Path) -> dict[str, Tensor]:
    """The file's contents or, of a checkpoint, the one entry that is a model's state."""
    try:
        contents = load(path)
    except (ValueError, TypeError, OSError) as error:
        raise InputError(str(error)) from error
    if _is_state(contents):
        return dict(contents)
    entries = contents if isinstance(contents, dict) else {}
    distinct = {id(x): key for key, x in entries.items() if isinstance(x, dict) and x}
    keys = [key for key in distinct.values() if _is_state(entries[key])]
    if len(keys) != 1:
        held = f"several states, {listed(map(str, keys))}" if keys else "no model's state"
        raise InputError(f"{path} holds {held}; save one model.state_dict() alone")
    return dict(entries[keys[0]])


def read(path: Path) -> dict[str, Tensor]:
    """The state in a file or in its shards, without key prefixes from PyTorch's wrappers."""
    if path.suffix.lower() == ".weights":
        raise InputError(f"{path} is in Darknet's format; give its .cfg as the model")
    parts = shards(path) if path.name.lower().endswith(INDEX) else None
    files = [path] if parts is None else [path.with_name(name) for name in parts]
    if (size := sum(each.stat().st_size for each in files if each.is_file())) > MOST_BYTES:
        raise InputError(
            f"{path} has {in_mib(size)}, and weights may have {in_mib(MOST_BYTES)}; "
            "use a smaller model"
        )
    state = _state_in(path) if parts is None else {}
    for name, keys in (parts or {}).items():
        shard = _state_in(path.with_name(name))
        if missing := [key for key in keys if key not in shard]:
            raise InputError(f"{name} lacks {listed(missing, 3)}, unlike {path}; fetch both again")
        state |= {key: shard[key] for key in keys}
    return {re.sub(r"^((module|_orig_mod)\.)+", "", key): x for key, x in state.items()}
