"""Work that shares one pass over a domain: what to store, and what to add up, at each element."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tilegrad import _lang as tl
from tilegrad._graph.node import WHERE, Node, toposort
from tilegrad._graph.ops import Concat, Shape, squeezed
from tilegrad._kernels.accumulators import Totals
from tilegrad._kernels.machine import Machine, power_of_two_below
from tilegrad._kernels.pointwise import Evaluator, narrowed
from tilegrad._kernels.vectors import Vectors
from tilegrad._kernels.views import BufferView, Coordinates, reshaped

COSTLY = 4
"""The cost of the cheapest exponential."""

Store = tuple[tl.Buffer, tl.Index, tl.Value, tl.Condition]


@dataclass(frozen=True)
class Destination:
    """With a `error_flag`, the store happens only while that scalar is zero."""

    node: Node
    view: BufferView
    error_flag: Node | None = None


@dataclass(frozen=True)
class Element:
    """One element's results, still in registers. A kernel reads several before it stores any."""

    stores: Sequence[Store]
    terms: Sequence[tl.Value] = ()

    def store(self) -> None:
        for buffer, offset, value, allowed in self.stores:
            tl.store(buffer, offset, value, allowed)


def _changes(
    evaluator: Evaluator, output: Destination, at: Coordinates, guard: tl.Condition
) -> tuple[tl.Value, tl.Condition]:
    """An element's value, and whether it needs storing.

    An update in place of some rows, such as a cache's, neither reads nor writes the others.
    """
    node, sources = output.node, evaluator.sources
    if node.op == WHERE and node not in sources and sources.get(node.inputs[2]) == output.view:
        is_new = evaluator.at(node.inputs[0], at, guard)
        if is_new.lanes == 1:
            value = evaluator.at(node.inputs[1], at, tl.all_of(guard, is_new))
            return narrowed(value, node.dtype), is_new
    return evaluator.at(node, at, guard), True


@dataclass(frozen=True)
class Fused:
    """`order` lists the axes of `shape` from outermost to innermost.

    All `reductions` run over the axes `reduced`. The `tail` covers the other axes, and uses their
    results.
    """

    name: str
    shape: Shape
    order: Shape
    sources: Mapping[Node, BufferView]
    outputs: Sequence[Destination]
    reductions: Sequence[Node] = ()
    reduced: Shape = ()
    tail: "Fused | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inner(self) -> int:
        return self.shape[self.order[-1]] if self.order else 1

    @cached_property
    def totals(self) -> Totals:
        return Totals(self.reductions)

    def _nodes(self, given: Node | None = None) -> list[Node]:
        """All that the results depend on, back to the sources and to `given`."""
        ends = [*(each.node for each in self.outputs), *self.reductions]
        return toposort(ends, lambda x: () if x in self.sources or x is given else x.inputs)

    @cached_property
    def computed(self) -> list[Node]:
        """The nodes that are worked out here, rather than read."""
        return [each for each in self._nodes() if each not in self.sources]

    @cached_property
    def is_costly(self) -> bool:
        """Whether an element takes so long a chain of instructions that a CPU would wait for each.

        It then takes four registers of elements at a time, whose chains run side by side.
        """
        return any(getattr(each.op, "cost", 1) >= COSTLY for each in self.computed)

    @cached_property
    def seams(self) -> set[int]:
        """Where the parts of concatenations end, along the innermost axis."""
        joined = ((x, x.op.axis) for x in self.computed if isinstance(x.op, Concat))
        return {
            end
            for x, axis in joined
            if x.shape[axis] == self.inner
            for end in itertools.accumulate(part.shape[axis] for part in x.inputs)
        }

    @cached_property
    def seam(self) -> int:
        """The most lanes, from 4 to 64, that never span a seam."""
        return common if (common := math.gcd(64, *self.seams)) >= 4 else 64

    def vectors(self, lanes: int, axes: Sequence[int], machine: Machine) -> Vectors:
        """A CPU's vectors along the innermost axis, which is one of `axes`.

        If that leaves a narrow one, they may instead run through all of `axes` as one flat row.
        """
        others = [axis for axis in self.order if axis not in axes]
        length = math.prod(self.shape[axis] for axis in axes)

        def visit(size: int, row: tl.Index, at: tl.Index) -> None:
            outer, part = divmod(row, length // size)
            self.evaluate(self.coordinates((outer, others), (part * size + at, axes))).store()

        def cost(each: Vectors) -> float:
            return each.cost(self.size // each.length, partial(visit, each.length), machine)

        inner = Vectors(self.inner, lanes, self.seams).or_narrower(
            self.seam, self.size // self.inner, partial(visit, self.inner), machine
        )
        if length == self.inner or all(run.lanes >= machine.lanes for run in inner.runs):
            return inner
        return min(inner, Vectors(length, lanes), key=cost)

    def most_lanes(self, machine: Machine) -> int:
        """A GPU's thread takes 16 bytes of the narrowest floats, if threads are left."""
        views = [*self.sources.values(), *(each.view for each in self.outputs)]
        most = 8 if any(view.buffer.dtype.itemsize == 2 for view in views) else 4
        return min(
            most, self.seam, power_of_two_below(4 * self.size // (machine.units * machine.threads))
        )

    def coordinates(self, *positions: tuple[tl.Index, Sequence[int]]) -> Coordinates:
        """Coordinates from flat positions, each of which runs over some axes in memory order."""
        found: dict[int, tl.Index] = {}
        for position, axes in positions:
            ordered = [axis for axis in self.order if axis in axes]
            digits = tl.unravel(position, [self.shape[axis] for axis in ordered])
            found.update(zip(ordered, digits, strict=True))
        return tuple(found[axis] for axis in range(len(self.shape)))

    def place(self, node: Node, at: Coordinates) -> Coordinates:
        """The coordinates in a node that has the domain's elements, perhaps in another shape."""
        return reshaped(at, self.shape, node.shape)

    def evaluate(
        self, at: Coordinates, guard: tl.Condition = True, given: Mapping[Node, tl.Value] = {}
    ) -> Element:
        evaluator = Evaluator(self.sources, given)
        stores = []
        for output in self.outputs:
            own = self.place(output.node, at)
            value, allowed = _changes(evaluator, output, own, guard)
            if output.error_flag is not None:
                allowed = tl.all_of(allowed, evaluator.at(output.error_flag, ()).equals(0))
            stores.append((output.view.buffer, output.view.locate(own), value, allowed))
        terms = [evaluator.at(x, self.place(x, at), guard) for x in self.totals.terms]
        return Element(stores, terms)

    def read_beside(self, head: Node) -> list[Node]:
        """The sources that cover the whole domain, other than the operands of `head`."""
        return [
            x
            for x in self._nodes(head)
            if x in self.sources and x.size == self.size
            if squeezed(x.shape)[-1:] == self.shape[-1:]
        ]

    def evaluate_flat(
        self, position: tl.Index, guard: tl.Condition = True, given: Mapping[Node, tl.Value] = {}
    ) -> Element:
        return self.evaluate(self.coordinates((position, self.order)), guard, given)
