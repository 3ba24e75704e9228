"""How reductions accumulate: each kind has a state that can take a term or merge with another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from tilegrad import _lang as tl
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import power_of_two_below
from tilegrad._lang import maths

State = Sequence[tl.Value]


class Accumulator(ABC):
    def __init__(self, dtype: DType) -> None:
        self.dtype = dtypes.accumulator(dtype) if dtype.is_floating_point else dtype

    @abstractmethod
    def fields(self) -> list[tuple[DType, float]]:
        """The type of each part of the state, and its value before any term."""

    @abstractmethod
    def merge(self, a: State, b: State) -> State: ...

    def start(self, term: tl.Value, position: tl.Index) -> State:
        return [term]

    def add(self, state: State, term: tl.Value, position: tl.Index) -> State:
        return self.merge(state, self.start(term, position))

    def result(self, kind: str, state: State) -> tl.Value:
        return state[-1]


class Sum(Accumulator):
    def fields(self) -> list[tuple[DType, float]]:
        return [(self.dtype, 0)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]


class Max(Accumulator):
    def fields(self) -> list[tuple[DType, float]]:
        lowest = {DType.int32: -(2**31), DType.int64: -(2**63)}.get(self.dtype, 0)
        return [(self.dtype, -math.inf if self.dtype.is_floating_point else lowest)]

    def merge(self, a: State, b: State) -> State:
        return [maths.maximum(a[0], b[0])]


class ArgMax(Max):
    """The state is (value, position). NaN beats numbers, and the earlier of equals wins."""

    def fields(self) -> list[tuple[DType, float]]:
        return [*super().fields(), (DType.int32, 2**31 - 1)]

    def start(self, term: tl.Value, position: tl.Index) -> State:
        return [term, position.value().to(tl.Type.I32)]

    def _beats(self, b: tl.Value, a: tl.Value) -> tl.Value:
        if a.type is tl.Type.BOOL:
            return b & ~a
        return ~(b <= a) & a.equals(a) if a.type.is_float else b > a

    def merge(self, a: State, b: State) -> State:
        wins = self._beats(b[0], a[0])
        if b[1].constant is None:  # A constant position comes from code that runs in order.
            wins |= ~self._beats(a[0], b[0]) & (b[1] < a[1])
        return [maths.maximum(a[0], b[0]), tl.where(wins, b[1], a[1])]


class Moments(Accumulator):
    """The state is (count, mean, sum of centred squares), since raw squares cancel.

    Terms come in by Welford's rule, and states merge by Chan's. All lanes of a running state have
    the same count, so a term costs one reciprocal for the whole vector. A rough one will do, except
    for the first term, whose gap is all of the mean.
    """

    def fields(self) -> list[tuple[DType, float]]:
        return [(self.dtype, 0)] * 3

    def start(self, term: tl.Value, position: tl.Index) -> State:
        return [tl.literal(1, term.type), term, term - term]

    def add(self, state: State, term: tl.Value, position: tl.Index) -> State:
        count, gap = state[0][0] + 1, term - state[1]
        share = tl.where(count.equals(1), 1, maths.rough_reciprocal(count))
        mean = tl.fma(gap, share, state[1])
        return [count, mean, tl.fma(gap, term - mean, state[2])]

    def merge(self, a: State, b: State) -> State:
        count, gap = a[0] + b[0], b[1] - a[1]
        shift = gap * (b[0] / maths.maximum(count, 1))
        return [count, a[1] + shift, tl.fma(shift * a[0], gap, a[2] + b[2])]

    def result(self, kind: str, state: State) -> tl.Value:
        return state[1] if kind == "mean" else state[2] / state[0]


_KINDS: dict[str, type[Accumulator]] = {
    "sum": Sum,
    "max": Max,
    "argmax": ArgMax,
    "mean": Moments,
    "variance": Moments,
}


def _identity(node: Node) -> tuple[type[Accumulator], Node]:
    assert isinstance(node.op, ops.Reduce)
    return _KINDS[node.op.kind], node.inputs[0]


class Totals:
    """The accumulators of several reductions over the same axes, with one flat state."""

    def __init__(self, reductions: Sequence[Node]) -> None:
        self.reductions = reductions
        self.parts = {key: key[0](key[1].dtype) for key in map(_identity, reductions)}
        self.terms = [term for _, term in self.parts]
        self.fields = [field for each in self.parts.values() for field in each.fields()]

    def _split(self, state: State) -> Iterator[tuple[Accumulator, State]]:
        for each in self.parts.values():
            count = len(each.fields())
            yield each, state[:count]
            state = state[count:]

    def start(self, terms: Sequence[tl.Value], position: tl.Index) -> State:
        pairs = zip(self.parts.values(), terms, strict=True)
        return [value for each, term in pairs for value in each.start(term, position)]

    def add(self, state: State, terms: Sequence[tl.Value], position: tl.Index) -> State:
        pairs = zip(self._split(state), terms, strict=True)
        return [value for (each, own), term in pairs for value in each.add(own, term, position)]

    def merge(self, a: State, b: State) -> State:
        pairs = zip(self._split(a), self._split(b), strict=True)
        return [value for (each, left), (_, right) in pairs for value in each.merge(left, right)]

    def merge_lanes(self, state: State) -> State:
        """By halves. An odd width is first cut at a power of two."""
        lanes = state[0].lanes
        if lanes == 1:
            return state
        cut = power_of_two_below(lanes - 1)
        low, high = ([tl.shuffle([x], at) for x in state] for at in (range(cut), range(cut, lanes)))
        if 2 * cut == lanes:
            return self.merge_lanes(self.merge(low, high))
        return self.merge(self.merge_lanes(low), self.merge_lanes(high))

    def results(self, state: State) -> dict[Node, tl.Value]:
        states = dict(zip(self.parts, self._split(state), strict=True))
        results = {}
        for node in self.reductions:
            assert isinstance(node.op, ops.Reduce)
            accumulator, own = states[_identity(node)]
            results[node] = accumulator.result(node.op.kind, own)
        return results


class Running:
    """A state held in variables, so that loops and branches can advance it."""

    def __init__(self, totals: Totals, lanes: int) -> None:
        self.totals = totals
        self.variables = [
            tl.Variable(tl.literal(initial, tl.REGISTER[dtype]).spread(lanes), "total")
            for dtype, initial in totals.fields
        ]

    def get(self) -> State:
        return [each.get() for each in self.variables]

    def set(self, state: State) -> None:
        for variable, value in zip(self.variables, state, strict=True):
            variable.set(value)

    def add(self, terms: Sequence[tl.Value], position: tl.Index = tl.ZERO) -> None:
        self.set(self.totals.add(self.get(), terms, position))

    def merge(self, state: State) -> None:
        self.set(self.totals.merge(self.get(), state))


class Partials:
    """A table of states, [parts, columns], with one buffer for each field."""

    def __init__(self, totals: Totals, parts: int, columns: int, *, local: bool = False) -> None:
        self.parts, self.columns = parts, columns
        make = tl.local if local else tl.Buffer
        self.buffers = [make(dtype, parts * columns, "partial") for dtype, _ in totals.fields]

    def load(self, part: tl.Integer, column: tl.Index, guard: tl.Condition = True) -> State:
        return [tl.load(each, column + part * self.columns, guard) for each in self.buffers]

    def store(self, part: tl.Integer, column: tl.Index, state: State) -> None:
        for buffer, value in zip(self.buffers, state, strict=True):
            tl.store(buffer, column + part * self.columns, value)
