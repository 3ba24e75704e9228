"""Backward passes that call no Python. Each is one entry for all of a tape or a subgraph."""

from typing import Any

from tilegrad._graph.node import Node, cast, constant
from tilegrad._runtime import entries
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.history import (
    FREED,
    History,
    Pass,
    SpeculativePass,
    Subgraph,
    calls_python,
    gradients_of,
    through_subgraph,
)
from tilegrad._runtime.operations import FLOAT, FLOAT_BESIDE_NARROW, Number, operation_for
from tilegrad._runtime.tape import thread
from tilegrad._tensor import recording
from tilegrad._tensor.autograd.leaves import took_first_gradient
from tilegrad._tensor.autograd.overwritten import new_values
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.recording import record_on

Parts = list[tuple[Any, TensorBase]]
"""Pairs of a leaf or an earlier history, and a part of its gradient."""


def _within_tape(output: Node, seed: Node | None, *sources: Node) -> list[Node]:
    given = constant(1, output.shape, output.dtype) if seed is None else cast(seed, output.dtype)
    return gradients_of([(output, given)], sources)


def first_pass(
    kind: type[TensorBase], output: TensorBase, seed: TensorBase | None, retain: bool
) -> Parts | None:
    """The pass through the tape, or None if that has to go an entry at a time.

    If it has work of its own, that runs apart from the subgraphs behind it. Their programs then
    stay the same where this one changes, as a loss over the elements of a mask does.
    """
    tape = recording.tape_for(output._cell.device)
    slot = recording.slot_of(output, tape, tracked=True)
    path = entries.gradient_path(tape.entries, [slot])
    if tape.taps and calls_python(tape.taps, path):
        return None
    if not tape.freed.isdisjoint(path):
        raise RuntimeError(FREED)
    if new_values(tape, path):
        return None
    slots = sorted(path & tape.sources.keys())
    types = [tape.entries[each][0].results[0].tracked for each in slots]
    given = [] if seed is None else [recording.slot_of(seed, tape, tracked=False)]
    key = _within_tape, None, output._type.tracked, None if seed is None else seed._type, *types
    first = tape.add(operation := operation_for(key), [slot, *given, *slots])
    if not retain:
        tape.free(path)
    tape.tracking, tape.differentiated = False, True
    sources = [tape.sources[each] for each in slots]
    if any(type(each) is History and each.subgraph is None for each in sources):
        raise RuntimeError(FREED)
    tape.due |= len(path) > len(slots) and any(type(each) is History for each in sources)
    parts, is_scaled = [], thread.loss_scale is not None
    for place, (source, result) in enumerate(zip(sources, operation.results, strict=True), first):
        if is_scaled or not took_first_gradient(kind, source, tape, place, result):
            parts.append((source, recording.result(kind, tape, place, result, ())))
    return parts


def _to_speculate(subgraph: Subgraph, loss: int, path: set[int]) -> SpeculativePass | None:
    """The pass to add to the next forward pass, unless gradients outweigh the activations."""
    own, sources = subgraph.entries, sorted(path & subgraph.sources.keys())
    types = [entries.result_type(own, slot).tracked for slot in sources]
    saved = sum(entries.result_type(own, slot).nbytes for slot in entries.saving(own, path))
    if saved < sum(each.nbytes for each in types):
        return None
    key = _within_tape, None, entries.result_type(own, loss).tracked, None, *types
    return SpeculativePass(operation_for(key), loss, sources)


def speculated_pass(kind: type[TensorBase], output: TensorBase, retain: bool) -> Parts | None:
    """What `first_pass` gives for a loss that has been read, if its gradients came with it."""
    history = output._origin if output._base is None else None
    if type(history) is not History or not isinstance(subgraph := history.subgraph, Subgraph):
        return None
    path = entries.gradient_path(subgraph.entries, [history.slot])
    if subgraph.recomputations or calls_python(subgraph.taps, path) or new_values(subgraph, path):
        return None
    if subgraph.speculated is None or subgraph.speculated[0].loss != history.slot:
        subgraph.structure.expected = _to_speculate(subgraph, history.slot, path)
        return None
    (expected, cells), subgraph.speculated = subgraph.speculated, None
    subgraph.structure.expected = expected
    targets = [subgraph.sources[slot] for slot in expected.sources]
    if not retain:
        subgraph.free(path)
    tape = recording.tape_for(subgraph.device)
    tape.tracking, tape.differentiated = False, True
    return list(zip(targets, map(kind._over, cells), strict=True))


def subgraph_pass(
    kind: type[TensorBase], subgraph: Subgraph, seeds: dict[History, TensorBase], retain: bool
) -> Parts:
    own, ordered = subgraph.entries, sorted(seeds, key=lambda history: history.slot)
    outputs = tuple(history.slot for history in ordered)
    path, needed = entries.gradient_path(own, outputs), entries.ancestors(own, outputs)
    sources = sorted(path & subgraph.sources.keys())
    given = sorted(needed & subgraph.given.keys())

    def argument(held: Any) -> Any:
        if isinstance(held, Number):
            return Number(held.value, FLOAT) if held.type is FLOAT_BESIDE_NARROW else held
        return None if held is None else kind._over(Cell.holding(held.storage))

    backward = Pass(subgraph.structure, tuple(given), outputs, tuple(sources))
    held = [subgraph.random, *(subgraph.given[slot] for slot in given)]
    arguments = [backward, *map(argument, held), *(seeds[history] for history in ordered)]
    parts = record_on(kind, subgraph.device, through_subgraph, arguments)
    targets = [subgraph.sources[slot] for slot in sources]
    if not retain:
        subgraph.free(path)
    tape = thread.tape(subgraph.device)
    tape.differentiated, tape.options = True, tape.options & subgraph.options
    return list(zip(targets, parts, strict=True))
