"""Computes any element of a node from memory: the common core of every fused kernel.

Views, padding and windows only move coordinates. Elementwise operations and short reductions are
evaluated in registers. Coordinates may have lanes, and then so does the result. Under a false
`guard` nothing is read, and the result is meaningless.
"""

import math
import operator
import typing
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.dtypes import HALVES, DType
from tilegrad._graph.node import Node, toposort
from tilegrad._kernels import random, scatter
from tilegrad._kernels.accumulators import Running, State, Totals
from tilegrad._kernels.views import BufferView, Coordinates, behind_view
from tilegrad._lang import maths

_FUNCTIONS: dict[str, Callable[..., tl.Value]] = {
    **{name: getattr(operator, name) for name in ("neg", "add", "sub", "mul", "lt", "le", "xor")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "eq": tl.Value.equals,
    "ne": tl.Value.differs,
    "abs": maths.absolute,
    "relu": lambda x: maths.maximum(x, 0),
    "floordiv": maths.floor_divide,
    "pow": maths.power,
    "fma": tl.fma,
    "where": tl.where,
}
"""Any other function is the one of the same name in `maths`."""
_ON_TRUTH_VALUES = {"add": "or", "mul": "and"}
_EXACT = {"neg", "abs", "relu", "maximum", "minimum", "where"}

UNROLLED_COST = 256
"""A short reduction is a loop if its costly functions or gathers take more instructions."""

SEGMENT_LOADS = 8
"""A segment has one thread, which must have many rows on their way to hide the memory's latency."""


def narrowed(value: tl.Value, dtype: DType) -> tl.Value:
    """`value` as memory of `dtype` would return it, so that fusion never changes a result."""
    value = value.to(tl.REGISTER[dtype])
    if dtype in HALVES:
        return tl.round_to(dtype, value)
    return value & 255 if dtype is DType.uint8 else value


def _number(constant: ops.Constant, dtype: DType) -> tl.Value:
    return tl.literal(constant.value, tl.REGISTER[dtype])


def _elementwise(node: Node, name: str, operands: Sequence[tl.Value]) -> tl.Value:
    if name == "cast":
        return narrowed(operands[0], node.dtype)
    if node.inputs[0].dtype is DType.bool and name != "where":
        name = _ON_TRUTH_VALUES.get(name, name)
        operands = [each.to(tl.Type.I32) for each in operands]
    result: tl.Value = (_FUNCTIONS.get(name) or getattr(maths, name))(*operands)
    loose = any(isinstance(x.op, ops.Constant) and x.op.value != 0 for x in node.inputs)
    exact = name in _EXACT and not loose and node.dtype.is_floating_point
    return result if exact else narrowed(result, node.dtype)


def _replaced(at: Coordinates, axes: Sequence[int], new: Sequence[tl.Index]) -> Coordinates:
    changes = dict(zip(axes, new, strict=True))
    return tuple(changes.get(axis, index) for axis, index in enumerate(at))


def _rows_differ(row: tl.Index, guard: tl.Condition) -> bool:
    """Whether each lane would have a loop of its own to run."""
    return row.lanes > 1 or (not isinstance(guard, bool) and guard.lanes > 1)


Wanted = tuple[Node, Coordinates, tl.Condition]
Computing = Generator[Wanted, tl.Value, tl.Value]
"""Work on one element. It yields each element that it needs, and is sent that one's value."""


class Evaluator:
    """`sources` are read from memory. `given` nodes are in registers, for the element at hand."""

    def __init__(self, sources: Mapping[Node, BufferView], given: Mapping[Node, tl.Value]) -> None:
        self.sources, self.given = sources, given

    def at(self, node: Node, at: Coordinates, guard: tl.Condition = True) -> tl.Value:
        """Depth first, on a stack of its own, since a chain of operations may be very long."""
        under_way: list[tuple[Wanted, Computing]] = []
        value = self._begin(node, at, guard, under_way)
        while under_way:
            wanted, computing = under_way[-1]
            try:
                value = self._begin(*computing.send(value), under_way)
            except StopIteration as done:
                value = tl.memoized()[wanted] = done.value
                under_way.pop()
        return typing.cast(tl.Value, value)

    def _begin(
        self,
        node: Node,
        at: Coordinates,
        guard: tl.Condition,
        under_way: list[tuple[Wanted, Computing]],
    ) -> Any:
        """The element's value if it is at hand. If not, None, and work on it is put `under_way`."""
        if node in self.given:
            return self.given[node]
        if guard is False:
            return tl.literal(0, tl.REGISTER[node.dtype])
        if 1 in node.shape:
            at = tuple(tl.ZERO if size == 1 else i for i, size in zip(at, node.shape, strict=True))
        if all(i.low >= 0 and i.high < size for i, size in zip(at, node.shape, strict=True)):
            guard = True
        if (value := tl.memoized().get((node, at, guard))) is None:
            under_way.append(((node, at, guard), self._compute(node, at, guard)))
        return value

    def _compute(self, node: Node, at: Coordinates, guard: tl.Condition) -> Computing:
        if node in self.sources:
            return self._read(node, at, guard)
        match node.op:
            case ops.Constant():
                return _number(node.op, node.dtype)
            case ops.Iota(axis):
                return narrowed(at[axis].value(), node.dtype)
            case ops.Elementwise(name):
                operands = []
                for x in node.inputs:
                    operands.append((yield x, at, guard))
                return _elementwise(node, name, operands)
            case ops.Relayout() | ops.After() | ops.Alias() | ops.BlockDiagonal():
                return (yield node.inputs[0], at, guard)
            case ops.View():
                return (yield node.inputs[0], behind_view(node, at), guard)
            case ops.Pad():
                return (yield from self._pad(node, node.op, at, guard))
            case ops.Concat(axis):
                return (yield from self._concat(node, axis, at, guard))
            case ops.Patches():
                return (yield from self._patches(node, node.op, at, guard))
            case ops.Take():
                return (yield from self._take(node, at, guard))
            case ops.Fold(window):
                return self._fold(node, window, at, guard)
            case scatter.SumRows() | ops.SegmentReduce() if _rows_differ(at[0], guard):
                return self._lane_by_lane(node, at, guard)
            case scatter.SumRows(loads):
                return self._sum_rows(node, loads, at, guard)
            case ops.SegmentReduce(kind):
                return self._reduce_segment(node, kind, at, guard)
            case ops.Reduce(axes):
                return self._reduce(node, axes, at, guard)
            case ops.Random(draw):
                key, counter = (self.at(node.inputs[0], (tl.Index(word),)) for word in range(2))
                return random.sample(node, at, key, counter + draw)
        raise AssertionError(f"{node} has no value at a single element")

    def _read(self, node: Node, at: Coordinates, guard: tl.Condition) -> tl.Value:
        view = self.sources[node]
        if view.copies == 1 and view.buffer.dtype is node.dtype:
            return tl.load(view.buffer, view.locate(at), guard)

        def part(copy: tl.Integer) -> tl.Value:
            return tl.load(view.buffer, view.locate(at, copy), guard)

        (total,) = tl.fold(view.copies, lambda: [part(0)], lambda s, n: [s[0] + part(n)], lanes=1)
        return narrowed(total, node.dtype)

    def _pad(self, node: Node, op: ops.Pad, at: Coordinates, guard: tl.Condition) -> Computing:
        (x,) = node.inputs
        inner, tests = [], []
        for index, start, step, size, outer in zip(
            at, op.starts, op.steps, x.shape, node.shape, strict=True
        ):
            position, gap = divmod(index - start if step > 0 else start - index, abs(step))
            inner.append(position)
            if size != outer:
                tests += [gap.equals(0), position.within(size)]
        inside = tl.all_of(*tests)
        value = yield x, tuple(inner), tl.all_of(guard, inside)
        return tl.where(inside, value, _number(op.fill, node.dtype))

    def _concat(self, node: Node, axis: int, at: Coordinates, guard: tl.Condition) -> Computing:
        result, start = None, 0
        for part in node.inputs:
            position = at[axis] - start
            inside = position.within(part.shape[axis])
            value = yield part, _replaced(at, [axis], [position]), tl.all_of(guard, inside)
            result = value if result is None else tl.where(inside, value, result)
            start += part.shape[axis]
        assert result is not None
        return result

    def _patches(
        self, node: Node, op: ops.Patches, at: Coordinates, guard: tl.Condition
    ) -> Computing:
        (x,), window = node.inputs, op.window
        tap = tl.unravel(at[4], window.size)
        h, w = (
            at[2 + axis] * window.stride[axis]
            + tap[axis] * window.dilation[axis]
            - window.padding[axis]
            for axis in range(2)
        )
        inside = tl.all_of(h.within(x.shape[2]), w.within(x.shape[3]))
        value = yield x, (at[0], at[1], h, w), tl.all_of(guard, inside)
        return tl.where(inside, value, _number(op.fill, node.dtype))

    def _fold(
        self, node: Node, window: ops.Window, at: Coordinates, guard: tl.Condition
    ) -> tl.Value:
        """Each pixel gathers from the windows that cover it, so no two threads write one place."""
        covers = [Cover(window, axis, at[2 + axis]) for axis in range(2)]
        counts = [cover.count for cover in covers]

        def term(number: tl.Integer) -> tl.Value:
            turns = tl.unravel(number, counts)
            (p, r, row_hit), (q, s, column_hit) = map(Cover.candidate, covers, turns)
            hit = tl.all_of(row_hit, column_hit)
            inner = at[0], at[1], p, q, r * window.size[1] + s
            return tl.where(hit, self.at(node.inputs[0], inner, tl.all_of(guard, hit)), 0)

        count, lanes = math.prod(counts), max(each.lanes for each in at)
        (total,) = tl.fold(count, lambda: [term(0)], lambda s, n: [s[0] + term(n)], lanes=lanes)
        return narrowed(total, node.dtype) if count > 1 else total

    def _take(self, node: Node, at: Coordinates, guard: tl.Condition) -> Computing:
        table, indices = node.inputs
        rows = table.shape[0]
        row = maths.clamp((yield indices, at[: indices.rank], guard), 0, rows - 1)
        return (yield table, (tl.symbol(row, rows), *at[indices.rank :]), guard)

    def _lane_by_lane(self, node: Node, at: Coordinates, guard: tl.Condition) -> tl.Value:
        lanes = range(max(at[0].lanes, 1 if isinstance(guard, bool) else guard.lanes))
        places = [tuple(index.at_lane(each) for index in at) for each in lanes]
        guards = [guard if isinstance(guard, bool) else guard[each] for each in lanes]
        return tl.pack([self.at(node, *each) for each in zip(places, guards, strict=True)])

    def _reduce_segment(
        self, node: Node, kind: str, at: Coordinates, guard: tl.Condition
    ) -> tl.Value:
        (values, *bounds), (segment, column) = node.inputs, at
        start, length = (tl.where(guard, self.at(each, (segment,), guard), 0) for each in bounds)
        rows = values.shape[0]
        first, stop = (tl.symbol(x, rows + 1) for x in (start, start + length))
        swept = ops.Sum if kind == "sum" else ops.ArgMax  # One sweep finds a maximum and its place.

        def sweep() -> State:
            reduction = Node(swept((0,)), (values,), (), node.dtype)
            running = Running(Totals([reduction]), column.lanes)
            with tl.loop("row", stop, start=first, unroll=SEGMENT_LOADS) as row:
                running.add([self.at(values, (row, column))], row)
            return running.get()

        state = tl.memoize((swept, *node.inputs, at, guard), sweep)
        return tl.where(length > 0, *((state[1], -1) if kind == "argmax" else (state[0], 0)))

    def _sum_rows(self, node: Node, loads: int, at: Coordinates, guard: tl.Condition) -> tl.Value:
        (values, table), (row, column) = node.inputs, at
        return scatter.sum_row(
            row,
            (node.shape[0], values.shape[0]),
            lambda place: tl.where(guard, self.at(table, (place,), guard), 0),
            lambda position: self.at(values, (position, column)),
            tl.zeros(column.lanes, "total", tl.REGISTER[node.dtype]),
            loads,
        )

    def _reduce(
        self, node: Node, axes: ops.Shape, at: Coordinates, guard: tl.Condition
    ) -> tl.Value:
        (x,), totals = node.inputs, Totals([node])
        shape = [x.shape[axis] for axis in axes]

        def terms(position: tl.Index) -> list[tl.Value]:
            return [self.at(x, _replaced(at, axes, tl.unravel(position, shape)), guard)]

        def advance(state: State, position: tl.Index) -> State:
            return totals.add(state, terms(position), position)

        def start() -> State:
            return totals.start(terms(tl.ZERO), tl.ZERO)

        behind = toposort([x], lambda each: () if each in self.sources else each.inputs)
        costs = (getattr(each.op, "cost", 1) - 1 for each in behind if each not in self.sources)
        lanes = max(each.lanes for each in at)
        gathers = lanes if axes[-1] == x.rank - 1 and x.rank < 5 else 1  # Each lane has a row.
        unrolled = min(32, UNROLLED_COST // max(gathers, sum(costs)))
        state = tl.fold(math.prod(shape), start, advance, lanes=lanes, unrolled=unrolled)
        return totals.results(state)[node]


class Prefetcher(Evaluator):
    """Asks for the lines that an element is computed from. Its value is then left unused."""

    def _read(self, node: Node, at: Coordinates, guard: tl.Condition) -> tl.Value:
        tl.prefetch(self.sources[node].buffer, self.sources[node].locate(at))
        return super()._read(node, at, guard)


class Cover:
    """The windows that may cover one pixel, along one axis."""

    def __init__(self, window: ops.Window, axis: int, pixel: tl.Index) -> None:
        self.size, self.stride = window.size[axis], window.stride[axis]
        self.dilation, self.positions = window.dilation[axis], window.positions[axis]
        self.pixel = pixel + window.padding[axis]
        self.count = self.size if self.dilation > 1 else -(-self.size // self.stride)

    def candidate(self, turn: tl.Index) -> tuple[tl.Index, tl.Index, tl.Condition]:
        """(the window's position, the tap that lies on the pixel, whether both exist)"""
        if self.dilation > 1:
            position, gap = divmod(self.pixel - turn * self.dilation, self.stride)
            return position, turn, tl.all_of(gap.equals(0), position.within(self.positions))
        last, first_tap = divmod(self.pixel, self.stride)
        position, tap = last - turn, first_tap + turn * self.stride
        return position, tap, tl.all_of(tap < self.size, position.within(self.positions))
