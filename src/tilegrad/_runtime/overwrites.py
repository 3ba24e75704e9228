"""Writes through `.data` or NumPy to values that a forward pass has read.

PyTorch's backward pass reads a saved tensor's memory as it is by then, and such writes are hidden
from its check. A graph here holds values that never change. So it is told of each write through
`.data`, and compares memory that NumPy shares with a snapshot.
"""

import weakref
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from tilegrad._graph.dtypes import Array
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.storage import Snapshot

Uses = dict[int, tuple[Any, ...]]
"""The slots of a graph that hold a cell's values, each with the views that lead there."""


class CellView(NamedTuple):
    """A cell, seen through views."""

    cell: Cell
    views: tuple[Any, ...]


class Rebinding(NamedTuple):
    """`tensor.data = ...`. The tensor showed its `old` cell through `views`, and then `new`."""

    tensor: "weakref.ref[Any]"
    identity: int
    old: "weakref.ref[Cell]"
    views: tuple[Any, ...]
    new: CellView


class SharedValue:
    """A value that NumPy can change at `place`. It was `snapshot`, seen through `views`."""

    __slots__ = ("_exposure", "_writes", "array", "place", "snapshot", "views")

    def __init__(self, place: CellView, snapshot: Snapshot, views: tuple[Any, ...] = ()) -> None:
        assert place.cell.exposure is not None
        self.place, self.snapshot, self.views = place, snapshot, views
        self._exposure, self._writes = place.cell.exposure, place.cell.exposure.writes
        self.array: Array = self._exposure.array  # While this is held, the cell stays exposed.

    @property
    def was_written_by_us(self) -> bool:
        return self._exposure.writes != self._writes


class Overwrites:
    """For one graph, by slot. A value in `written` has a later one in that place.

    `rebound` has each rebinding with the number of entries that came before it, and the views that
    lead from the cell to the slot. `copies` are inputs that were copied out of a cell through such
    views. `readers` are the ids of the arguments of each entry that mixes tracked tensors with
    others, which tell a tensor from its aliases. `shared` are the values that NumPy can change.
    """

    __slots__ = ("copies", "readers", "rebound", "shared", "written")

    def __init__(self) -> None:
        self.written: dict[int, CellView] = {}
        self.rebound: dict[int, list[tuple[Rebinding, int, tuple[Any, ...]]]] = {}
        self.copies: dict[int, tuple[weakref.ref[Cell], tuple[Any, ...]]] = {}
        self.readers: dict[int, tuple[int, ...]] = {}
        self.shared: dict[int, SharedValue] = {}

    def __bool__(self) -> bool:
        return bool(self.written or self.rebound)

    def with_copies(self, cell: Cell, slots: Iterable[int]) -> Uses:
        """`slots`, which hold all of the cell's values, and those that were copied out of it."""
        found: Uses = dict.fromkeys(slots, ())
        for slot, (own, views) in self.copies.items():
            if own() is cell:
                found[slot] = views
        return found

    def note(self, cell: Cell, uses: Uses, rebinding: Rebinding | None, count: int) -> None:
        """Note a write through `.data`. The graph has `count` entries so far."""
        for slot, views in uses.items():
            if rebinding is None:
                self.written[slot] = CellView(cell, views)
            else:
                self.rebound.setdefault(slot, []).append((rebinding, count, views))

    def keep(self, slots: Container[int]) -> None:
        """Let go of the new values for all other slots."""
        self.written = {slot: x for slot, x in self.written.items() if slot in slots}
        self.rebound = {slot: x for slot, x in self.rebound.items() if slot in slots}
        self.copies = {slot: x for slot, x in self.copies.items() if slot in slots}
        self.shared = {slot: x for slot, x in self.shared.items() if slot in slots}
