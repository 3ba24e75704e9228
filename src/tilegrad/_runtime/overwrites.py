"""Writes through `.data` to values that a forward pass has read.

PyTorch's backward pass reads a saved tensor's memory as it is by then, and `.data` hides a write
from its check. A graph here holds values that never change, so it is told of each such write.
"""

import weakref
from collections.abc import Container
from typing import Any, NamedTuple

from tilegrad._runtime.cell import Cell


class Place(NamedTuple):
    """A cell, seen through views."""

    cell: Cell
    views: tuple[Any, ...]


class Rebinding(NamedTuple):
    """`tensor.data = ...`. The tensor showed its `old` cell through `views`, and then `new`."""

    tensor: "weakref.ref[Any]"
    identity: int
    old: "weakref.ref[Cell]"
    views: tuple[Any, ...]
    new: Place


class Overwrites:
    """For one graph, by slot. A value in `written` has a later one in that place.

    `rebound` has each rebinding with the number of entries that came before it, and the views that
    lead from the cell to the slot. `copies` are inputs that were copied out of a cell through such
    views. `readers` are the ids of the arguments of each entry that mixes tracked tensors with
    others, which tell a tensor from its aliases.
    """

    __slots__ = ("copies", "readers", "rebound", "written")

    def __init__(self) -> None:
        self.written: dict[int, Place] = {}
        self.rebound: dict[int, list[tuple[Rebinding, int, tuple[Any, ...]]]] = {}
        self.copies: dict[int, tuple[weakref.ref[Cell], tuple[Any, ...]]] = {}
        self.readers: dict[int, tuple[int, ...]] = {}

    def __bool__(self) -> bool:
        return bool(self.written or self.rebound)

    def note(self, cell: Cell, slots: list[int], rebinding: Rebinding | None, count: int) -> None:
        """`slots` hold all of the cell's values, and the graph has `count` entries so far."""
        found: dict[int, tuple[Any, ...]] = dict.fromkeys(slots, ())
        for slot, (own, views) in self.copies.items():
            if own() is cell:
                found[slot] = views
        for slot, views in found.items():
            if rebinding is None:
                self.written[slot] = Place(cell, views)
            else:
                self.rebound.setdefault(slot, []).append((rebinding, count, views))

    def keep(self, slots: Container[int]) -> None:
        """Let go of the new values for all other slots."""
        self.written = {slot: x for slot, x in self.written.items() if slot in slots}
        self.rebound = {slot: x for slot, x in self.rebound.items() if slot in slots}
        self.copies = {slot: x for slot, x in self.copies.items() if slot in slots}
