"""Finds devices by name. A back end is imported when it is first asked for."""

import functools
import importlib
import re
from collections.abc import Iterator
from typing import Any

from tilegrad._backends import first_use, tunings
from tilegrad._backends.binding import undo_default_binding
from tilegrad._backends.interface import Device, DeviceError

KINDS = ("cuda", "opencl", "cpu")
_PACKAGES = {
    "cuda": '"cuda-bindings==13.*" "nvidia-cuda-nvrtc==13.*"',
    "opencl": "pyopencl",
    "cpu": "llvmlite",
}

_opened: dict[str, Device] = {}


def _backend(kind: str) -> Any:
    """A module with `describe()`, a line for each device, and `open_device(number)`.

    A GPU's also has `gpus()`, which gives the numbers of the devices that `auto` may choose.
    """
    try:
        return importlib.import_module(f"tilegrad._backends.{kind}.device")
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError):
            problem = f"needs the Python package {error.name!r}; run: pip install {_PACKAGES[kind]}"
        else:
            problem = f"cannot load its library ({error}); install the device's driver, or run: "
            problem += f"pip install --force-reinstall {_PACKAGES[kind]}"
        raise DeviceError(f"{kind} {problem}") from error


def describe(kind: str) -> dict[str, str]:
    """The name and a description of each device of one kind. DeviceError says why there is none."""
    return {_name(kind, number): text for number, text in enumerate(_backend(kind).describe())}


def _name(kind: str, number: int) -> str:
    return f"{kind}:{number}" if number else kind


def _gpus(kind: str) -> list[int]:
    try:
        return [] if kind == "cpu" else list(_backend(kind).gpus())
    except DeviceError:
        return []


def _automatic() -> Iterator[str]:
    """The devices that `auto` may choose, best first. They are all of one kind."""
    if numbers := _gpus("cuda"):
        yield from (_name("cuda", number) for number in numbers)
        return
    found = False
    for number in _gpus("opencl"):
        if first_use.passes(name := _name("opencl", number), _backend("opencl").identity(number)):
            found = True
            yield name
    if not found:
        yield "cpu"


def alike(name: str) -> list[str]:
    """The devices that a name without a number stands for: a kind's GPUs, if it has any.

    No GPU is opened to find out.
    """
    if name == "auto":
        return list(_automatic())
    if name not in KINDS:
        return [device(name).name]
    return [_name(name, number) for number in _gpus(name)] or list(describe(name))


@functools.cache
def device(name: str) -> Device:
    if name == "auto":
        return device(next(_automatic()))
    match = re.fullmatch(rf"({'|'.join(KINDS)})(?::([0-9]+))?", name)
    if match is None:
        raise DeviceError(f"no device is called {name!r}; use auto, cpu, cuda[:N] or opencl[:N]")
    kind, number = match[1], int(match[2] or 0)
    if name != _name(kind, number):
        return device(_name(kind, number))
    # Threads that miss the cache together must still end up with the same device.
    return _opened.setdefault(name, _open(kind, number))


def _open(kind: str, number: int) -> Device:
    undo_default_binding()
    if (name := _name(kind, number)) not in (found := describe(kind)):
        raise DeviceError(f"there is no {name}; this machine has {', '.join(found)}")
    opened: Device = _backend(kind).open_device(number)
    opened.description = found[name]
    opened.target.tuned = tunings.load(opened)
    return opened
