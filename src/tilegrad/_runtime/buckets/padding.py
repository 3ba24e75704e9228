"""A graph as a skeleton and its numbers, and the same graph with some numbers left to run time."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tilegrad._compiler.frozen import FrozenGraph, Write
from tilegrad._compiler.rebuild import Graph, Rebuilder
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import MOST_ELEMENTS, Node, reshape
from tilegrad._runtime.buckets.extents import (
    Extent,
    capacities,
    fixed,
    masked,
    merged,
    reshaped,
    resized,
)
from tilegrad._runtime.buckets.rules import RULES, CannotPad, Padded, Site
from tilegrad._runtime.effects import Table
from tilegrad._runtime.storage import leaf

_WIDE = DType.float32, DType.float64, DType.int32, DType.int64
"""A constant of another type keeps more digits than an input could, or has few values."""


def _decomposed(node: Node) -> Node | Sequence[Node]:
    is_whole = isinstance(node.op, ops.Composite) and type(node.op) not in RULES
    return node.op.decompose(node) if is_whole else node  # type: ignore[attr-defined]


def _parted(node: Node) -> tuple[Hashable, Sequence[Any]]:
    """The node's operation without the numbers that may vary, and those numbers."""
    op = node.op
    if isinstance(op, ops.Constant) and node.dtype in _WIDE:
        return ops.Constant, [op]
    if isinstance(op, ops.Slice | ops.Pad):
        return replace(op, starts=()), op.starts
    if isinstance(op, ops.ConvPass | ops.Patches | ops.Fold):
        op = replace(op, window=replace(op.window, positions=(0, 0)))
        return replace(op, density=1) if isinstance(op, ops.ConvPass) else op, ()
    return op, ()


class Outline:
    """`numbers` are each node's sizes and then its settings, in turn. `sizes` are the places of
    the former. The `skeleton` is all the rest, and the shapes of the inputs in `exact` slots.
    """

    def __init__(self, frozen: FrozenGraph, exact: Collection[int]) -> None:
        self.graph = Rebuilder(_decomposed, again=True).run(Graph.thaw(frozen))
        self.nodes = self.graph.nodes()
        self.numbers: list[Any] = []
        self.sizes: list[int] = []
        self.places: list[tuple[range, range]] = []
        index, parts = {node: n for n, node in enumerate(self.nodes)}, []
        for node in self.nodes:
            op, settings = _parted(node)
            is_exact = isinstance(op, ops.Input) and op.slot in exact
            shape = node.shape if is_exact else tuple(min(size, 2) for size in node.shape)
            parts.append((op, shape, node.dtype, *(index[x] for x in node.inputs)))
            middle = len(self.numbers) + node.rank
            sizes = range(len(self.numbers), middle)
            self.places.append((sizes, range(middle, middle + len(settings))))
            self.sizes += sizes
            self.numbers += *node.shape, *settings
        self.skeleton = tuple(parts), len(frozen.outputs), *(index[x] for x in self.graph.ends)

    def elements(self, room: Mapping[int, int]) -> int:
        """How many all its nodes have, if the sizes at these places have so much room."""
        numbers = self.numbers
        return sum(math.prod(room.get(n, numbers[n]) for n in sizes) for sizes, _ in self.places)


@dataclass(frozen=True, eq=False)
class Grown:
    """The data of an input that holds the packed elements of `data`, and then padding."""

    data: Any
    shape: ops.Shape
    dtype: DType
    order: ops.Shape = (0,)


class PaddedGraph(NamedTuple):
    """Outputs whose sizes vary are flat, with their true elements first. `shapes` has theirs."""

    outputs: list[Node]
    writes: list[Write]
    shapes: dict[int, ops.Shape]


class Padder:
    """`names` has the places of the numbers that vary, and is equal for those that vary alike.

    `room` has a capacity for each of those that is a size. `inputs` are the data of the slots.
    """

    def __init__(
        self,
        outline: Outline,
        names: Mapping[int, Hashable],
        room: Mapping[int, int],
        inputs: Sequence[Any],
    ) -> None:
        self._outline, self._room, self._inputs = outline, room, inputs
        self._scalars = self._given(names)
        self._made: dict[Node, Padded] = {}
        self._results: dict[Node, Sequence[Node]] = {}

    def _given(self, names: Mapping[int, Hashable]) -> dict[int, Node]:
        """A scalar for each number that varies, from one input for each type."""
        keys: dict[int, tuple[DType, Hashable]] = {}
        values: dict[DType, dict[Hashable, float]] = {}
        for node, places in zip(self._outline.nodes, self._outline.places, strict=True):
            for place in (n for part in places for n in part if n in names):
                number = self._outline.numbers[place]
                is_constant = isinstance(number, ops.Constant)
                dtype, name = keys[place] = node.dtype if is_constant else DType.int32, names[place]
                values.setdefault(dtype, {})[name] = number.value if is_constant else number
        scalars = {}
        for dtype, own in values.items():
            with np.errstate(over="ignore"):
                array = np.array(list(own.values()), dtypes.to_numpy(dtype))
            vector = leaf(Table(array.shape, dtype, (0,), array))
            for n, name in enumerate(own):
                scalars[dtype, name] = reshape(ops.narrow(vector, 0, n, 1), ())
        return {place: scalars[key] for place, key in keys.items()}

    def run(self) -> PaddedGraph:
        outline, made = self._outline, self._made
        for node, (sizes, settings) in zip(outline.nodes, outline.places, strict=True):
            extents = [
                Extent(self._room[n], self._scalars[n]) if n in self._scalars else fixed(size)
                for n, size in zip(sizes, node.shape, strict=True)
            ]
            if not 0 < math.prod(capacities(extents)) <= MOST_ELEMENTS:
                raise CannotPad
            own = [self._scalars.get(n, outline.numbers[n]) for n in settings]
            result = self._padded(node, extents, own)
            if isinstance(result, Node):
                made[node] = Padded(resized(result, capacities(extents)), extents)
            else:
                self._results[node] = result
        outputs, shapes = [], {}
        for number, node in enumerate(outline.graph.outputs):
            x, axes = made[node]
            if (flat := merged(axes)).varies:
                x, shapes[number] = reshaped(x, axes, [flat]), node.shape
            outputs.append(x)
        writes = [Write(*(made[x].fitted(x.shape) for x in w.nodes)) for w in outline.graph.writes]
        return PaddedGraph(outputs, writes, shapes)

    def _padded(
        self, node: Node, extents: Sequence[Extent], settings: Sequence[Any]
    ) -> Node | Sequence[Node]:
        if isinstance(node.op, ops.Input):
            return self._input(node.op, node.dtype, extents)
        if isinstance(node.op, ops.Output):
            return self._results[node.inputs[0]][node.op.index]
        inputs = [self._made[x] for x in node.inputs]
        all_extents = [*extents, *(each for x in inputs for each in x.extents)]
        if not any(isinstance(x, Node) for x in (*settings, *(x.size for x in all_extents))):
            same = node.over([x.node for x in inputs])
            return ops.outputs_of(same) if isinstance(node.op, ops.MultiOutput) else same
        if type(node.op) not in RULES:
            raise CannotPad
        return RULES[type(node.op)](Site(node.op, inputs, extents, node.dtype, settings))

    def _input(self, op: ops.Input, dtype: DType, extents: Sequence[Extent]) -> Node:
        data, packed = self._inputs[op.slot], [extents[axis] for axis in op.order]
        if not (flat := merged(packed)).varies:
            return leaf(data)
        x = masked(leaf(Grown(data, (flat.capacity,), dtype)), [flat], [0])
        return ops.permute(reshaped(x, [flat], packed), ops.inverse(op.order))
