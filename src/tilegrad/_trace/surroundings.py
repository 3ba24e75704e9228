"""Notices when the Python values that a trace baked in have changed.

Those are the scalars in the function's closure and globals, in the functions and plain objects
found there, and in the modules that it used. Methods, and the attributes of the user's classes and
Python modules, count if that code mentions their names. Anything else counts by identity.
"""

import dis
import enum
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._tensor.base import TensorBase

_SCALARS = (bool, int, float, str, bytes, enum.Enum, np.generic, types.NoneType)
_LIBRARIES = (Path(__file__).parents[1], *map(Path, map(sysconfig.get_path, ("stdlib", "purelib"))))
_MOST_ITEMS, _DEPTH = 1024, 3


class Tracked:
    """An object that calls `Changes.note()` when it changes, so that it need not be polled."""


class Opaque:
    """An object that looks after traces itself, through their hooks."""


class Identity:
    """Compares by identity, and keeps the object alive so that the identity is not reused."""

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.thing is other.thing

    def __hash__(self) -> int:
        return id(self.thing)


def _is_users(function: object) -> bool:
    if not isinstance(function, types.FunctionType):
        return False
    return not _in_library(function.__code__.co_filename)


@functools.cache
def _in_library(file: str) -> bool:
    return any(map(Path(file).is_relative_to, _LIBRARIES))


def _namespaces(thing: object) -> list[Any]:
    """Those of the user's Python modules, classes and objects that hold `thing`'s attributes."""

    def is_users(module: object) -> bool:
        if getattr(module, "__name__", None) in sys.builtin_module_names:
            return False
        return not _in_library(getattr(module, "__file__", None) or "")

    if isinstance(thing, types.ModuleType):
        return [thing] if is_users(thing) else []
    kind = thing if isinstance(thing, type) else type(thing)
    found = [each for each in kind.__mro__ if is_users(sys.modules.get(each.__module__))]
    plain = found and hasattr(thing, "__dict__") and not isinstance(thing, type | Tracked | Opaque)
    return [*found, thing] if plain else found


def _parts(thing: Any) -> Iterable[tuple[Any, Any]] | None:
    """The named contents of a container or of a plain object."""
    if isinstance(thing, list | tuple | dict):
        if len(thing) > _MOST_ITEMS:
            return None
        return thing.items() if isinstance(thing, dict) else enumerate(thing)
    unseen = TensorBase, Tracked, Opaque, type, types.ModuleType, types.FunctionType, np.ndarray
    if isinstance(thing, unseen) or not hasattr(thing, "__dict__"):
        return None
    return ((name, each) for name, each in vars(thing).items() if not name.startswith("_"))


def fingerprint(thing: object, depth: int = _DEPTH) -> Any:
    if isinstance(thing, _SCALARS):
        return type(thing), repr(thing)
    parts = _parts(thing) if depth else None
    if parts is None:
        return Identity(thing)
    return type(thing), tuple((name, fingerprint(each, depth - 1)) for name, each in parts)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _globals_read(code: types.CodeType) -> list[str]:
    """Not all its names: `optimizer.step()` has nothing to do with a global that counts steps."""
    loads = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
    instructions = (x for each in _codes(code) for x in dis.get_instructions(each))
    return list(dict.fromkeys(x.argval for x in instructions if x.opname in loads))


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class Surroundings:
    """`polled` must be asked at every call, and `tracked` only after a change has been noted."""

    def __init__(self, things: Iterable[object]) -> None:
        self.polled: list[Callable[[], bool]] = []
        self.tracked: list[Callable[[], bool]] = []
        self._seen: dict[int, object] = {}
        self._mentioned = {"__call__", "forward"}
        for thing in things:
            self._explore(thing, _DEPTH)
        self._explore_attributes()

    def watch(self, get: Callable[[], object]) -> None:
        """Poll whatever `get` returns."""
        thing = get()
        before = fingerprint(thing)
        if _parts(thing) is None:
            self.polled.append(lambda: get() is thing or fingerprint(get()) == before)
        else:
            self.polled.append(lambda: fingerprint(get()) == before)
        self._explore(thing, _DEPTH)

    def _explore(self, thing: Any, depth: int) -> None:
        if id(thing) in self._seen or isinstance(thing, _SCALARS):
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, types.MethodType):
            self.watch(lambda: thing.__self__)
            self._explore(thing.__func__, depth)
        elif isinstance(thing, functools.partial):
            self._explore(thing.func, depth)
            self.watch(lambda: (*thing.args, *thing.keywords.values()))
        elif isinstance(thing, Tracked):
            self._explore_tracked(thing)
        elif _is_users(thing):
            self._mentioned.update(*(each.co_names for each in _codes(thing.__code__)))
            for cell in thing.__closure__ or ():
                self.watch(lambda cell=cell: _contents(cell))  # type: ignore[misc]
            for name in _globals_read(thing.__code__):
                if name in thing.__globals__:
                    self.watch(lambda name=name: thing.__globals__.get(name))  # type: ignore[misc]
        elif depth:
            self._explore(getattr(thing, "__wrapped__", None) if callable(thing) else None, depth)
            for _, each in _parts(thing) or ():
                self._explore(each, depth - 1)

    def _explore_attributes(self) -> None:
        """Each method found may mention more names, so this goes on until it finds nothing new."""
        done: set[tuple[int, str]] = set()
        while new := {
            (id(owner), name): owner
            for thing in self._seen.values()
            for owner in _namespaces(thing)
            for name in self._mentioned & vars(owner).keys()
            if (id(owner), name) not in done
        }:
            done.update(new)
            for (_, name), owner in new.items():
                value = vars(owner)[name]
                shared = isinstance(owner, type | types.ModuleType)
                if isinstance(value, property):
                    self._explore(value.fget, _DEPTH)
                elif shared and isinstance(value, types.FunctionType | staticmethod | classmethod):
                    self._explore(getattr(value, "__func__", value), _DEPTH)
                elif shared or (name.startswith("_") and isinstance(value, _SCALARS)):
                    self.watch(functools.partial(vars(owner).get, name))

    def _explore_tracked(self, thing: Tracked) -> None:
        before = fingerprint(vars(thing))
        self.tracked.append(lambda: fingerprint(vars(thing)) == before)
        for name, each in vars(thing).items():
            if name.startswith("_") or isinstance(each, tuple) or _parts(each) is None:
                self._explore(each, _DEPTH)
            else:  # A list or a settings object can change without its owner knowing.
                self.watch(lambda each=each: each)  # type: ignore[misc]
