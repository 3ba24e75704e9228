"""Finds graphs that differ only in their numbers, and the padded graph that each is to run as."""

import contextlib
import math
import operator
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from tilegrad._compiler.frozen import FrozenGraph
from tilegrad._graph import ops
from tilegrad._kernels.machine import round_up
from tilegrad._runtime.buckets.padding import Outline, PaddedGraph, Padder
from tilegrad._runtime.buckets.rules import CannotPad

EXACT_MEMBERS = 6
"""So many graphs of a family are compiled at their own sizes, before any is padded."""
VALUES_TO_VARY = 3
"""Two values may be only those of a whole batch and of an epoch's last."""
SAMPLES = 4
"""Numbers that agree in so many graphs, and in the present one, are taken to vary alike."""
GROWTH = 1.25
"""A new bucket leaves this much room along each axis."""
MOST_WASTE, FREE_ELEMENTS = 1.5, 1 << 20
"""A bucket is used if it has at most so many times the elements of a new one, and so many more."""
MOST_FAMILIES = 256

Trace = tuple[int, ...]
"""A size in each of the samples, and then in the present graph."""


class _Numbers:
    """What is known of the numbers of one skeleton, and its buckets."""

    def __init__(self, count: int) -> None:
        self._values: list[set[Any]] = [set() for _ in range(count)]
        self._samples: list[Sequence[Any]] = []
        self._buckets: list[dict[int, int]] = []

    def note(self, numbers: Sequence[Any]) -> None:
        if len(self._samples) < SAMPLES:
            self._samples.append(numbers)
        for values, number in zip(self._values, numbers, strict=True):
            if len(values) < VALUES_TO_VARY:
                values.add(number)

    def padded(self, outline: Outline, inputs: Sequence[Any]) -> PaddedGraph | None:
        traces = enumerate(zip(*self._samples, outline.numbers, strict=True))
        if names := {n: x for n, x in traces if len(self._values[n]) == VALUES_TO_VARY}:
            sizes = {n: names[n] for n in outline.sizes if n in names}
            with contextlib.suppress(CannotPad):
                return Padder(outline, names, self._bucket(outline, sizes), inputs).run()
        return None

    def _bucket(self, outline: Outline, sizes: dict[int, Trace]) -> dict[int, int]:
        room = _capacities(set(sizes.values()))
        new = {n: room[trace] for n, trace in sizes.items()}
        fitting = [x for x in self._buckets if all(x.get(n, 0) >= sizes[n][-1] for n in sizes)]
        best = min(fitting, key=outline.elements, default=new)
        if outline.elements(best) > MOST_WASTE * outline.elements(new) + FREE_ELEMENTS:
            best = new
        if best is new:
            self._buckets.append(new)
        return best


def _capacities(traces: set[Trace]) -> dict[Trace, int]:
    """A multiple of another size grows with that, as the rows of a flattened batch do."""
    room: dict[Trace, int] = {}
    for trace in sorted(traces, key=lambda each: (each[-1], each)):
        grown = math.ceil(trace[-1] * GROWTH)
        capacity = round_up(grown, 8) if grown > 8 else grown
        for factor in room:
            if not any(map(operator.mod, trace, factor)):
                rest = tuple(map(operator.floordiv, trace, factor))
                if rest in room or len(set(rest)) == 1:
                    capacity = room[factor] * room.get(rest, rest[0])
        room[trace] = capacity
    return room


class _Family:
    """Graphs of the same operations. Looking closer is put off until there are many."""

    def __init__(self) -> None:
        self._first: list[FrozenGraph] = []
        self._skeletons: dict[Hashable, _Numbers] = {}

    def padded(
        self, graph: FrozenGraph, inputs: Sequence[Any], exact: Collection[int]
    ) -> PaddedGraph | None:
        if graph in self._first:
            return None
        if len(self._first) < EXACT_MEMBERS:
            self._first.append(graph)
            return None
        for each in () if self._skeletons else self._first:
            self._noted(Outline(each, exact))
        outline = Outline(graph, exact)
        return self._noted(outline).padded(outline, inputs)

    def _noted(self, outline: Outline) -> _Numbers:
        numbers = self._skeletons.setdefault(outline.skeleton, _Numbers(len(outline.numbers)))
        numbers.note(outline.numbers)
        if len(self._skeletons) > MOST_FAMILIES:
            del self._skeletons[next(iter(self._skeletons))]
        return numbers


_families: OrderedDict[Hashable, _Family] = OrderedDict()


def padded(
    graph: FrozenGraph, inputs: Sequence[Any], exact: Collection[int], device: Hashable
) -> PaddedGraph | None:
    """What to run in the graph's place, if its sizes keep changing.

    `inputs` are the data of its slots. Those in the slots `exact`, such as weights, are not padded.
    """
    kinds = (x.op if isinstance(x.op, ops.Elementwise) else type(x.op) for x in graph.nodes)
    shapes = (inputs[slot].shape for slot in sorted(exact))
    key = device, hash((*kinds, *(x.inputs for x in graph.nodes), *exact, *shapes))
    family = _families.setdefault(key, _Family())
    _families.move_to_end(key)
    if len(_families) > MOST_FAMILIES:
        _families.popitem(last=False)
    return family.padded(graph, inputs, exact)


def forget() -> None:
    _families.clear()
