"""The contents of a tape, which are also the key of its program.

Entry n makes the value in slot n. It is one of:

    (layout,)                      an input
    (number type,)                 a Python number
    (operation, *operands' slots)  an operation's first result
    (FURTHER, that first slot)     one of its further results
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from tilegrad._graph.node import Operand
from tilegrad._runtime import effects
from tilegrad._runtime.operations import Operation, TensorType

Entry = tuple[Any, ...]
FURTHER = object()


def evaluate(
    entries: Sequence[Entry], given: Mapping[int, Operand], wanted: Container[int] | None = None
) -> list[Any]:
    """The node in each slot, or in each `wanted` one, given the inputs and the numbers."""
    values: list[Any] = [given.get(slot) for slot in range(len(entries))]
    for slot, (operation, *operands) in enumerate(entries):
        if not isinstance(operation, Operation):
            continue
        if wanted is None or slot in wanted:
            results = operation.build([values[each] for each in operands])
            values[slot : slot + len(results)] = results
        else:
            effects.current().draws += operation.draws
    return values


def first_slot(entries: Sequence[Entry], slot: int) -> int:
    """The slot of the first result of the operation that computes `slot`."""
    first: int = entries[slot][1] if entries[slot][0] is FURTHER else slot
    return first


def is_result(entry: Entry) -> bool:
    return entry[0] is FURTHER or isinstance(entry[0], Operation)


def result_type(entries: Sequence[Entry], slot: int) -> TensorType:
    first = first_slot(entries, slot)
    operation: Operation = entries[first][0]
    return operation.results[slot - first]


def ancestors(entries: Sequence[Entry], slots: Iterable[int]) -> set[int]:
    """`slots`, and all that their values are computed from."""
    found = set(slots)
    waiting = list(found)
    while waiting:
        for each in entries[waiting.pop()][1:]:
            if each not in found:
                found.add(each)
                waiting.append(each)
    return found


def gradient_targets(entries: Sequence[Entry], slot: int) -> list[int]:
    entry, index = entries[slot], 0
    if entry[0] is FURTHER:
        entry, index = entries[entry[1]], slot - entry[1]
    return [entry[position] for position in entry[0].flows[index]]


def gradient_path(entries: Sequence[Entry], slots: Iterable[int]) -> set[int]:
    """`slots`, and all that their gradients flow back through."""
    found = set(slots)
    waiting = list(found)
    while waiting:
        entry, index = entries[slot := waiting.pop()], 0
        if entry[0] is FURTHER:
            entry, index = entries[entry[1]], slot - entry[1]
        for position in entry[0].flows[index]:
            if (each := entry[position]) not in found:
                found.add(each)
                waiting.append(each)
    return found


def saving(entries: Sequence[Entry], path: Iterable[int]) -> set[int]:
    """The slots of a path that a backward pass frees."""
    firsts = ((slot, entries[slot]) for slot in path)
    return {slot for slot, x in firsts if (entries[x[1]] if x[0] is FURTHER else x)[0].saves}


def differentiable(entries: Sequence[Entry], slots: Iterable[int], freed: set[int]) -> set[int]:
    """Those of `slots` whose gradient would meet nothing that has been freed."""
    slots = set(slots) - freed
    if slots and freed:
        blocked = set(freed)
        for slot in sorted(gradient_path(entries, slots)):
            if not blocked.isdisjoint(gradient_targets(entries, slot)):
                blocked.add(slot)
        slots -= blocked
    return slots
