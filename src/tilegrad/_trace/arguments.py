"""A compiled function's arguments: what a replay depends on in them, and how they are moved."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import Array
from tilegrad._runtime.cell import Cell, Emulated
from tilegrad._runtime.storage import Storage
from tilegrad._tensor import emulation
from tilegrad._tensor.base import LEAF
from tilegrad._tensor.ragged import Ragged
from tilegrad._tensor.recording import narrowed, on_host
from tilegrad._tensor.tensor import Tensor, from_host
from tilegrad._tensor.views import SliceView
from tilegrad._trace import purity

Value = Tensor | Array
"""An argument whose values differ from call to call. Parameters are part of the program instead."""


class Identity:
    """Compares by identity, and keeps the object alive so that the identity is not reused."""

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.thing is other.thing

    def __hash__(self) -> int:
        return id(self.thing)


def can_copy_rows(tensor: Tensor) -> bool:
    """Whether its first view is rows that a replay can copy out, wherever they start."""
    view, storage = tensor._views[0].view, tensor._cell.storage
    if not (isinstance(view, SliceView) and view.takes_rows) or storage is None:
        return False
    return storage.is_row_major and not storage.layout.is_state


def is_more_than_its_items(container: object) -> bool:
    """Whether a list, tuple or dict has attributes too."""
    if type(container) in (list, tuple, dict):
        return False
    attributes = getattr(container, "__dict__", None) or getattr(type(container), "__slots__", ())
    return bool(attributes) or isinstance(container, defaultdict)


class Arguments:
    """`signature` is all that a replay depends on, but for the `values` and the `objects`' state.

    It `is_tracked` if a gradient can flow back through one of the values.
    """

    __slots__ = ("_cells", "_shares_cells", "is_tracked", "objects", "signature", "values")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.values: list[Value] = []
        self.objects: list[object] = []
        self._cells: set[Cell] = set()
        self.is_tracked = self._shares_cells = False
        parts = list(map(self._describe, args))
        if kwargs:
            parts.append(self._describe(kwargs))
        self.signature = (*parts, len(args), self._aliasing() if self._shares_cells else None)

    def _aliasing(self) -> Hashable:
        """Which tensors are the same, or share a cell or their first view."""
        tensors = [each for each in self.values if isinstance(each, Tensor)]
        first: dict[int, int] = {}
        parts = [part for x in tensors for part in (x, x._cell, *x._views[:1])]
        return tuple(first.setdefault(id(part), len(first)) for part in parts)

    def _describe(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is Tensor and thing._origin is not LEAF:
            self.values.append(thing)
            if thing._origin is not None or thing._base is not None:
                self.is_tracked |= thing._root._origin is not None
            cell, views = thing._cell, thing._views
            if cell in self._cells:
                self._shares_cells = True
            self._cells.add(cell)
            if thing.__dict__:  # Attributes of the user's own. Such a call is never replayed.
                return None
            if not views:
                return thing._type, cell.device, cell.emulated
            first = views[0].view if can_copy_rows(thing) else views[0]
            return cell.device, cell.emulated, first, *views[1:]
        if isinstance(thing, np.ndarray):
            self.values.append(thing)
            return thing.shape, thing.dtype, thing.flags.c_contiguous or thing.strides
        if kind in purity.VALUES or isinstance(thing, np.number):
            return kind, repr(thing)
        if kind is Ragged:
            return kind, thing._steps, *map(self._describe, thing._parts)
        if isinstance(thing, list | tuple | dict):
            own = Identity(thing) if is_more_than_its_items(thing) else None
            self.objects.append(kind if own is None else thing)
            items = (
                [x for pair in thing.items() for x in pair] if isinstance(thing, dict) else thing
            )
            return kind, own, *map(self._describe, items)
        if isinstance(thing, str):
            return kind, str(thing)
        self.objects.append(thing)
        return Identity(thing)


def rebuilt(container: Any, items: Iterable[Any]) -> Any:
    """A list, tuple, dict or ragged batch like `container`, with other items or values."""
    if isinstance(container, Ragged):
        return container._of(*items)
    if isinstance(container, tuple):
        return getattr(type(container), "_make", type(container))(items)
    twin = copy.copy(container)
    for key, item in zip(
        container if isinstance(twin, dict) else range(len(twin)), items, strict=True
    ):
        twin[key] = item
    return twin


def items_of(thing: Any) -> list[Any] | None:
    """What `rebuilt` replaces, or None if it is no container."""
    if isinstance(thing, Ragged):
        return list(thing._parts)
    if isinstance(thing, dict):
        return list(thing.values())
    return list(thing) if isinstance(thing, list | tuple) else None


def _on_host(value: Value) -> Array:
    return on_host(Tensor, value) if isinstance(value, Tensor) else narrowed(value)


def _emulated_for(value: Value) -> Emulated | None:
    return emulation.of_tensor(value) if isinstance(value, Tensor) else emulation.of_array(value)


def uploaded(value: Value, device: Device) -> Storage:
    return Storage.of(_on_host(value), device)


class StandIns:
    """Copies on the function's device, of the arrays and CPU tensors among its arguments.

    `copies` has them by the ids of the originals.
    """

    def __init__(self, device: Device, values: Iterable[Value]) -> None:
        self.copies: dict[int, Tensor] = {}
        self._originals: dict[int, Any] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._containers: list[tuple[Any, Any]] = []
        for value in values:
            if isinstance(value, Tensor):
                stays = value._cell.device.name != "cpu" or device.name == "cpu"
                if stays or value.requires_grad:
                    continue
            if id(value) not in self.copies:
                self.copies[id(value)] = copy = from_host(_on_host(value), device)
                copy._cell.emulated = _emulated_for(value)
                self._originals[id(copy)] = value
                self._versions.append((copy, copy._cell.current().version))

    def replaced(self, thing: Any) -> Any:
        """A container is copied only if something in it is."""
        if (items := items_of(thing) if self.copies else None) is None:
            return self.copies.get(id(thing), thing)
        new = list(map(self.replaced, items))
        if all(a is b for a, b in zip(items, new, strict=True)):
            return thing
        twin = rebuilt(thing, new)
        self._originals[id(twin)] = thing
        self._containers.append((thing, twin))
        return twin

    def write_back(self) -> None:
        """Let the caller see what the function did to the copies."""
        for stand_in, version in self._versions:
            cell, original = stand_in._cell, self._originals[id(stand_in)]
            if cell.tape is None and cell.storage is not None and cell.storage.version == version:
                continue
            if isinstance(original, Tensor):
                original._load(stand_in._values())
            elif original.flags.writeable:
                original[...] = stand_in._values()
        restore: Callable[[Any], Any] = lambda item: self._originals.get(id(item), item)  # noqa: E731
        for original, twin in self._containers:
            if isinstance(original, list):
                original[:] = map(restore, twin)
            elif isinstance(original, dict):
                contents = {key: restore(item) for key, item in twin.items()}
                original.clear()
                original.update(contents)
