"""The graph's upper level: whole operations, such as a norm, that can be spelled in primitives.

They stay whole through recording and differentiation. The compiler then either has a kernel for
one, or replaces it with its decomposition.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilegrad._graph import reference
from tilegrad._graph.dtypes import Array
from tilegrad._graph.gradients import vjp
from tilegrad._graph.node import Alias, Constant, Gradients, Input, Node, Op


@dataclass(frozen=True)
class Composite(Op):
    """An operation with a decomposition, from which its gradient and reference come by default."""

    def decompose(self, node: Node) -> Node | Sequence[Node]:
        """The node's value in simpler operations; or, if it has several outputs, theirs."""
        raise NotImplementedError

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        inputs = [x.over([x], Alias()) if x.tracked else x for x in node.inputs]
        pairs = zip(_listed(self.decompose(node.over(inputs))), given, strict=True)
        seeds = [(y, g) for y, g in pairs if g is not None and y.tracked]
        found = vjp(seeds, set(inputs).__contains__)
        return [found.get(x) for x in inputs]

    def reference(self, node: Node, *inputs: Array) -> Any:
        nodes = [x if isinstance(x.op, Constant) else x.over([], Input()) for x in node.inputs]
        given = {x: array for x, array in zip(nodes, inputs, strict=True) if x.op == Input()}
        results = self.decompose(node.over(nodes))
        values = reference.evaluate(_listed(results), given)
        return values[0] if isinstance(results, Node) else values


@dataclass(frozen=True)
class MaxBackward(Composite):
    """The gradient behind a maximum: zeros, except where the largest elements were."""

    def density(self, node: Node) -> float:
        """An upper bound on the share of elements that are not zero, if no maxima are tied."""
        return node.inputs[0].size / max(node.size, 1)


def _listed(results: Node | Sequence[Node]) -> Sequence[Node]:
    return [results] if isinstance(results, Node) else results
