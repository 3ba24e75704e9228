"""Splits nested arguments and results into their tensors and a hashable outline of the rest."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_PLAIN = bool, int, float, str, type(None)


class Outputs(dict[Any, Any]):
    """Replaces a library's result class. Items can be read by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the model's results are {list(self)}, and {name!r} is not one")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


class LeftOut(NamedTuple):
    """Stands for a result that is neither a tensor nor plain data, such as a library's cache."""

    kind: str


class Outline(NamedTuple):
    """`kind` is a container's class, a plain value's, or None for a tensor."""

    kind: type | None
    value: Hashable = None
    parts: tuple["Outline", ...] = ()


def outline_of(thing: Any, kinds: Any, tensors: list[Any], *, is_result: bool = False) -> Outline:
    """The tensors in `thing`, which are instances of `kinds`, are added to `tensors`."""

    def parts(items: Any) -> tuple[Outline, ...]:
        return tuple(outline_of(each, kinds, tensors, is_result=is_result) for each in items)

    if isinstance(thing, kinds):
        tensors.append(thing)
        return Outline(None)
    if isinstance(thing, _PLAIN):
        return Outline(type(thing), thing)
    if isinstance(thing, Mapping):
        kind = Outputs if is_result and type(thing) is not dict else dict
        return Outline(kind, tuple(thing), parts(thing.values()))
    if isinstance(thing, list | tuple) and not isinstance(thing, LeftOut):
        if hasattr(thing, "_asdict"):
            return Outline(type(thing), None, parts(thing))
        return Outline(list if isinstance(thing, list) else tuple, None, parts(thing))
    if not is_result:
        name = thing.kind if isinstance(thing, LeftOut) else type(thing).__qualname__
        raise TypeError(
            "a converted model takes tilegrad's tensors, numbers, strings and None, in lists, "
            f"tuples and dicts, and not a {type(thing).__module__.partition('.')[0]} {name}; "
            "make a tensor with tg.tensor or tg.from_dlpack"
        )
    if dataclasses.is_dataclass(thing):
        names = tuple(each.name for each in dataclasses.fields(thing))
        return Outline(Outputs, names, parts(getattr(thing, name) for name in names))
    return Outline(LeftOut, type(thing).__qualname__)


def _filled(outline: Outline, tensors: Iterator[Any]) -> Any:
    kind: Any = outline.kind
    if kind is None:
        return next(tensors)
    if kind is LeftOut:
        return LeftOut(str(outline.value))
    if issubclass(kind, _PLAIN):
        return outline.value
    items = [_filled(each, tensors) for each in outline.parts]
    if issubclass(kind, dict):
        return kind(zip(outline.value, items, strict=True))  # type: ignore[call-overload]
    return kind(items) if kind in (list, tuple) else kind(*items)


def filled(outline: Outline, tensors: Sequence[Any]) -> Any:
    """The inverse of `outline_of`."""
    return _filled(outline, iter(tensors))
