"""From functions to a folder that a C compiler turns into a library."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilegrad._errors import InputError
from tilegrad._trace.compiled import settings_for
from tilegrad.native import _memory, _project, _state
from tilegrad.native._c_tables import Library
from tilegrad.native._capture import captured
from tilegrad.native._signature import FunctionSpec
from tilegrad.native._state import Owner
from tilegrad.native._targets import Platform, platform_for

STATE = "state.safetensors"


def export(
    folder: str | os.PathLike[str],
    functions: Mapping[str, Any],
    *,
    target: str | None = None,
    device: str = "cpu",
    state: Mapping[str, Owner] | None = None,
    memory_limit: float | None = None,
    overwrite: bool = False,
) -> None:
    """Write the sources of a C library that runs `functions`, and their state as it is now.

    `functions` maps a name to a function and its example arguments: {"train": (step, (x, y))}.
    Their tensors and arrays give the shapes and types of the inputs, and all other arguments are
    fixed. The functions share the modules, optimizers and tensors that they use, and `state` may
    name those for the state file. Nothing is run, and no tensor changes.

    `target` is "linux-x86_64", "linux-aarch64" or "android-aarch64". The default, "host", is this
    very processor or GPU. `device` is "cpu" or "opencl". To stay within `memory_limit` bytes for
    all its tensors, the library computes some activations twice.
    """
    platform = platform_for(target, device)
    write(Path(folder), functions, platform, state or {}, memory_limit, overwrite)


def _check_folder(folder: Path, *, overwrite: bool) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} is a file; give the name of a folder")
    if not overwrite and folder.is_dir() and any(folder.iterdir()):
        raise InputError(
            f"{folder} is not empty; give another folder, or allow its files to be replaced with "
            "overwrite=True or --overwrite"
        )


def write(
    folder: Path,
    functions: Mapping[str, Any],
    platform: Platform,
    named: Mapping[str, Owner],
    memory_limit: float | None,
    overwrite: bool,
    notes: Sequence[str] = (),
) -> None:
    """Export as `export` does, with `notes` in the header. Files are staged, and then moved in."""
    if not isinstance(functions, Mapping) or not functions:
        raise TypeError('functions must be a dict such as {"train": (step, (x, y))}')
    examples = [FunctionSpec.of(*each) for each in functions.items()]
    limit = settings_for(memory_limit=memory_limit).options.memory_limit
    _state.check_owners(named)
    _check_folder(folder := folder.expanduser(), overwrite=overwrite)

    # The staging folder is on the same file system, so that files move out of it by renaming.
    place = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=place) as temporary:
        staging = Path(temporary)
        with captured(examples) as capture:
            owners = _state.owners_of(capture, named)
            _state.write_state(staging / STATE, owners, capture.random)
            state = _state.describe(capture, owners, staging / STATE)
        if _state.are_optimizers_new(owners):  # Then a file need not hold their state.
            _state.write_state(staging / STATE, owners, capture.random)

        buffers = [each.buffer for each in state.variables]
        memory = _memory.plan(capture.functions, buffers, platform.target, limit)
        library = Library(_project.library_name(folder.resolve()), platform, memory, state, notes)
        files = _project.files_of(library)
        for each in staging, folder:
            (each / "runtime").mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            (staging / name).write_bytes(contents)
        for name in *files, STATE:
            (staging / name).replace(folder / name)
