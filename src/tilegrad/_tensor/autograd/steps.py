"""A tape's or a subgraph's entries as steps of a backward pass that goes one entry at a time.

Each step holds its operands as tensors. So the pass can go on whatever the Python between two steps
does: if that reads a value, the operands that are still needed are stored.
"""

import functools
import itertools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from tilegrad._graph.dtypes import DType
from tilegrad._runtime import entries, pullbacks
from tilegrad._runtime.entries import FURTHER
from tilegrad._runtime.history import Subgraph, Tap
from tilegrad._runtime.operations import (
    Number,
    NumberType,
    Operation,
    TensorType,
    operation_for,
    type_of,
)
from tilegrad._runtime.overwrites import CellView
from tilegrad._runtime.tape import Tape
from tilegrad._tensor import recording
from tilegrad._tensor.autograd.overwritten import NewValues, new_values
from tilegrad._tensor.base import TensorBase


class BackwardStep(NamedTuple):
    """The entry whose results begin at `slot`, with their `taps`. `slots` are its operands'.

    It hands its gradient to a `source`, or has `operands` if a gradient goes on through it. One
    that draws has the `random` state, from which there were `draws` before it. A `function` of the
    user's own needs its `results` too, and so does a gradient that is to be differentiated, and one
    whose results were `overwritten`.
    """

    slot: int
    operation: Operation
    slots: tuple[int, ...]
    taps: list[Tap | None]
    source: Any
    function: Any
    operands: list[Any]
    results: list[TensorBase]
    random: TensorBase | None
    draws: int
    overwritten: tuple[int, ...]


class StepMaker:
    """Makes tensors for the graph's slots on `tape`, which must not run meanwhile.

    They are `tracked` if the gradients are to be differentiated in their turn.
    """

    def __init__(
        self, kind: type[TensorBase], graph: Tape | Subgraph, tape: Tape, *, tracked: bool
    ) -> None:
        self._kind, self._graph, self._tape, self._tracked = kind, graph, tape, tracked
        self._entries = graph.entries
        self._given = graph.given if isinstance(graph, Subgraph) else graph.numbers_by_slot()
        self._places: dict[int, int] = {}
        self._tensors: dict[tuple[int, bool], TensorBase] = {}

    def steps(self, path: Collection[int], crossed: Collection[int]) -> list[BackwardStep]:
        """In the order in which they were recorded. Gradients go on from the slots `crossed`."""
        own = self._entries
        firsts = {entries.first_slot(own, slot) for slot in crossed}
        changed = new_values(self._graph, path)
        if isinstance(self._graph, Subgraph):
            self._record_again(firsts)
        slots = sorted({entries.first_slot(own, slot) for slot in path})
        none = NewValues({}, {})
        return [self._step(x, changed.get(x, none), is_crossed=x in firsts) for x in slots]

    def _step(self, slot: int, new: NewValues, *, is_crossed: bool) -> BackwardStep:
        operation, *slots = self._entries[slot]
        taps = [self._graph.taps.get(slot + n) for n in range(len(operation.results))]
        source, operands, results, random, draws = self._graph.sources.get(slot), [], [], None, 0
        function = taps[0] and taps[0].function
        if is_crossed:
            operands = list(map(self._operand, slots, operation.operand_types))
            if function is not None or self._tracked or new.results:
                pairs = enumerate(zip(operation.results, operation.flows, strict=True), slot)
                results = [self._operand(n, x.tracked if flows else x) for n, (x, flows) in pairs]
            for tensors, places in (operands, new.operands), (results, new.results):
                for n, place in places.items():
                    tensors[n] = self._overwritten(tensors[n], place)
            if operation.draws:
                random = recording.result(self._kind, self._tape, self._random, _RANDOM, ())
                draws = self._draws[slot]
        values = operands, results, random, draws, tuple(new.results)
        return BackwardStep(slot, operation, tuple(slots), taps, source, function, *values)

    def _overwritten(self, old: TensorBase, place: CellView) -> TensorBase:
        tensor = self._kind._over(*place)
        tensor._origin = old._origin
        return tensor

    def _operand(self, slot: int, type: TensorType | NumberType) -> Any:
        if isinstance(type, NumberType):
            return self._given[slot]
        is_tracked = self._tracked and type.is_tracked
        if (tensor := self._tensors.get((slot, is_tracked))) is None:
            place, own = self._places.get(slot, slot), type_of(type.shape, type.dtype)
            tensor = recording.result(self._kind, self._tape, place, own, ())
            tensor._origin = self._graph.history(slot) if is_tracked else None
            self._tensors[slot, is_tracked] = tensor
        return tensor

    @functools.cached_property
    def _draws(self) -> list[int]:
        """How many there were before each slot."""
        counts = (x[0].draws if isinstance(x[0], Operation) else 0 for x in self._entries)
        return list(itertools.accumulate(counts, initial=0))

    @functools.cached_property
    def _random(self) -> int:
        """The slot for the random state that the graph drew from."""
        if isinstance(self._graph, Subgraph) and self._graph.random is not None:
            return self._tape.input(self._graph.random.storage)
        return self._tape.add(operation_for((pullbacks.random_state, None)), [])

    def _record_again(self, slots: Iterable[int]) -> None:
        """Put these entries of a subgraph, and all that they are computed from, on the tape."""
        own, tape, places = self._entries, self._tape, self._places
        for slot in sorted(entries.ancestors(own, slots)):
            head, *operands = own[slot]
            if isinstance(head, Operation):
                first = self._operation_again(slot, head, [places[each] for each in operands])
                places.update((slot + n, first + n) for n in range(len(head.results)))
            elif head is not FURTHER:
                held = self._given[slot]
                if isinstance(held, Number):
                    places[slot] = tape.number(held.value, held.type)
                else:
                    places[slot] = tape.input(held.storage)

    def _operation_again(self, slot: int, operation: Operation, operands: list[int]) -> int:
        if operation.function is pullbacks.random_state:
            return self._random
        if operation.draws or operation.checks:
            key = pullbacks.repeated, None, operation, self._draws[slot], _RANDOM
            operation = operation_for((*key, *operation.operand_types))
            operands = [self._random, *operands]
        return self._tape.add(operation, operands)


_RANDOM = type_of((2,), DType.int32)
