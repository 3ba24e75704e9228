"""The values that PyTorch's backward pass would see after writes through `.data` or NumPy.

An operation may say what PyTorch saves for it (`effects.saves_operands`, `effects.saves_result`).
For any other it is an error if a value that its gradient needs has been written to.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tilegrad._runtime import entries, pullbacks
from tilegrad._runtime.effects import Saved
from tilegrad._runtime.history import History, Subgraph
from tilegrad._runtime.operations import NumberType, Operation, TensorType
from tilegrad._runtime.overwrites import CellView, Rebinding, SharedValue
from tilegrad._runtime.tape import Tape
from tilegrad._tensor import recording, views
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.views import ViewStep


class NewValues(NamedTuple):
    """Those of an entry's operands and results, counted from 0."""

    operands: dict[int, CellView]
    results: dict[int, CellView]


def new_values(graph: Tape | Subgraph, path: Collection[int]) -> dict[int, NewValues]:
    """By their first slots, the entries along `path` whose gradients a write has changed."""
    changed = {slot: x for slot, x in graph.overwrites.shared.items() if _has_changed(x, ())}
    if not (graph.overwrites or changed):
        return {}
    own, finder = graph.entries, _Finder(graph, changed)
    firsts = sorted({entries.first_slot(own, slot) for slot in path})
    found = {slot: finder.for_entry(slot, path) for slot in firsts if own[slot][0].saves}
    return {slot: x for slot, x in found.items() if x.operands or x.results}


def _has_changed(value: SharedValue, steps: tuple[ViewStep, ...]) -> bool:
    """Whether NumPy has changed any bits in what `steps` show of it."""
    if value.was_written_by_us:
        return False
    before = value.snapshot.storage.on_host()
    assert before is not None
    bits = f"u{before.itemsize}"
    old = recording.host_view(before.view(bits), (*value.views, *steps))
    new = recording.host_view(value.array.view(bits), (*value.place.views, *steps))
    return not np.array_equal(old, new)


class _Finder:
    """`changed` are the values that NumPy has written to."""

    def __init__(self, graph: Tape | Subgraph, changed: dict[int, SharedValue]) -> None:
        self._changed = changed
        self._written = {slot: x.place for slot, x in changed.items()} | graph.overwrites.written
        self._graph, self._entries, self._overwrites = graph, graph.entries, graph.overwrites
        self._numbers = graph.numbers_by_slot()
        self._is_checkpointed = isinstance(graph, Subgraph) and bool(graph.recomputations)

    def for_entry(self, slot: int, path: Collection[int]) -> NewValues:
        operation = self._entries[slot][0]
        outputs, written = range(len(operation.results)), self._written
        new = NewValues({}, {n: written[slot + n] for n in outputs if slot + n in written})
        tap = self._graph.taps.get(slot)
        is_function = tap is not None and tap.function is not None
        saved = {} if self._is_checkpointed else operation.saved
        for n, type in enumerate(operation.operand_types):
            how = Saved.ITSELF if is_function else saved.get(n)
            is_saved = isinstance(type, TensorType) and how is not Saved.NOT
            if is_saved and (place := self._place(slot, n, follows_tensor=how is not Saved.VIEW)):
                new.operands[n] = place
        if not (new.operands or new.results):
            return new
        if not is_function:
            new = self._needed(slot, new, saved, path)
        for n, (cell, steps) in new.operands.items():
            type, now = operation.operand_types[n], steps[-1].view.type if steps else cell.type
            if now.tracked is not type.tracked or cell.device is not self._graph.device:
                raise _refusal(type, "was given another shape, type or device")
        return new

    def _needed(
        self, slot: int, new: NewValues, saved: Collection[int], path: Collection[int]
    ) -> NewValues:
        """Those that the gradients along `path` read. PyTorch is known to save those `saved`."""
        operation, *slots = self._entries[slot]
        given = tuple(n for n in range(len(operation.results)) if slot + n in path)
        reached = {position - 1 for n in given for position in operation.flows[n]}
        wanted = tuple(sorted(n for n in reached if slots[n] in path))
        operands, results = pullbacks.values_needed(operation, given, wanted)
        for n in new.operands.keys() & operands:
            if n not in saved:
                raise _refusal(operation.operand_types[n], "was changed")
        read = set(given) if operation.saves_result else set() if saved else results
        for n in new.results.keys() & read:
            if not (saved and n in results):
                raise _refusal(operation.results[n], "was changed")
        return NewValues(
            {n: x for n, x in new.operands.items() if n in operands},
            {n: x for n, x in new.results.items() if n in read},
        )

    def _place(self, entry: int, position: int, *, follows_tensor: bool) -> CellView | None:
        """Where an operand's values are now, if they have changed."""
        slot, steps = self._unviewed(self._entries[entry][1 + position])
        for rebinding, count, first in self._overwrites.rebound.get(slot, ()):
            is_alike = entry < count and (*first, *steps) == rebinding.views
            if follows_tensor and is_alike and self._is_operand(rebinding, entry, position):
                tensor = rebinding.tensor()
                now = rebinding.new if tensor is None else CellView(tensor._cell, tensor._views)
                if now != (rebinding.old(), rebinding.views):
                    return now
        whole = self._written.get(slot)
        if steps and slot in self._changed and not _has_changed(self._changed[slot], steps):
            whole = self._overwrites.written.get(slot)  # NumPy wrote to another part of it.
        return None if whole is None else CellView(whole.cell, (*whole.views, *steps))

    def _unviewed(self, slot: int) -> tuple[int, tuple[ViewStep, ...]]:
        """The slot that holds the memory which this one shows, and the views between them."""
        steps: list[ViewStep] = []
        while isinstance(operation := self._entries[slot][0], Operation):
            if operation.function is views.viewed:
                starts = [self._numbers[x] for x in self._entries[slot][2:]]
                steps.append(ViewStep(operation.arguments[0], tuple(int(x.value) for x in starts)))
            elif operation.function not in recording.ATTACHING:
                break
            slot = self._entries[slot][1]
        return slot, tuple(reversed(steps))

    def _is_operand(self, rebinding: Rebinding, entry: int, position: int) -> bool:
        """Whether the entry took that very tensor, and not another in the same memory."""
        operation, *slots = self._entries[entry]
        if (readers := self._overwrites.readers.get(entry)) is not None:
            pairs = zip(readers, operation.arguments, strict=True)
            operands = [x for x, type in pairs if isinstance(type, TensorType | NumberType)]
            return operands[position] == rebinding.identity
        if isinstance(source := self._graph.sources.get(slots[position]), TensorBase):
            return id(source) == rebinding.identity
        tensor = rebinding.tensor()
        return tensor is None or isinstance(tensor._origin, History)


def _refusal(type: TensorType, what: str) -> RuntimeError:
    return RuntimeError(
        f"a tensor of shape {list(type.shape)} {what} through .data or NumPy after a forward pass "
        "used it, and its old values are needed for a gradient; write to it after backward(), "
        "or give the forward pass a clone()"
    )
