"""Finds devices by name. A back end is imported when it is first asked for."""

import functools
import importlib
import re
from typing import Any

from tilegrad._backends import tunings
from tilegrad._backends.interface import Device, DeviceError

KINDS = ("cuda", "opencl", "cpu")

_opened: dict[str, Device] = {}


def _backend(kind: str) -> Any:
    """A module with `describe()`, a line for each device, and `open_device(number)`."""
    try:
        return importlib.import_module(f"tilegrad._backends.{kind}.device")
    except ImportError as error:
        extra = "'tilegrad[cuda]'" if kind == "cuda" else "--force-reinstall tilegrad"
        raise DeviceError(
            f"{kind} needs the Python package {error.name!r}; run: pip install {extra}"
        ) from error


def describe(kind: str) -> dict[str, str]:
    """The name and a description of each device of one kind. DeviceError says why there is none."""
    return {_name(kind, number): text for number, text in enumerate(_backend(kind).describe())}


def _name(kind: str, number: int) -> str:
    return f"{kind}:{number}" if number else kind


def _best() -> str:
    for kind in KINDS[:-1]:
        try:
            if _backend(kind).has_gpu():
                return kind
        except DeviceError:
            continue
    return "cpu"


def kind_of(name: str) -> str:
    """The kind that a name without a number stands for. A GPU is not opened to find out."""
    return _best() if name == "auto" else name if name in KINDS else device(name).name


@functools.cache
def device(name: str) -> Device:
    if name == "auto":
        return device(_best())
    match = re.fullmatch(rf"({'|'.join(KINDS)})(?::([0-9]+))?", name)
    if match is None:
        raise DeviceError(f"no device is called {name!r}; use auto, cpu, cuda[:N] or opencl[:N]")
    kind, number = match[1], int(match[2] or 0)
    if name != _name(kind, number):
        return device(_name(kind, number))
    # Threads that miss the cache together must still end up with the same device.
    return _opened.setdefault(name, _open(kind, number))


def _open(kind: str, number: int) -> Device:
    if (name := _name(kind, number)) not in (found := describe(kind)):
        raise DeviceError(f"there is no {name}; this machine has {', '.join(found)}")
    opened: Device = _backend(kind).open_device(number)
    opened.description = found[name]
    opened.target.tuned = tunings.load(opened)
    return opened
