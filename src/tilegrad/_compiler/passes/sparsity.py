"""Tells each convolution's backward passes how much of their gradient is zeros.

A maximum passes its gradient to the winners alone. Elementwise work keeps those zeros wherever it
is linear in the gradient, as every activation's backward pass is.
"""

from dataclasses import replace

from tilegrad._compiler.rebuild import Graph, Rebuilder
from tilegrad._graph import ops
from tilegrad._graph.node import Node, is_constant


def mark_sparse_gradients(graph: Graph) -> Graph:
    supports = _Supports()

    def rewrite(node: Node) -> Node:
        if not isinstance(node.op, ops.ConvInputGrad | ops.ConvWeightGrad):
            return node
        gradient = node.inputs[node.op.roles.index("outputs") - 1]
        return node.over(node.inputs, replace(node.op, density=supports.density(gradient)))

    return Rebuilder(rewrite, on_new=supports.add).run(graph)


Support = frozenset[Node]
"""Gradients of maxima. A node is zero wherever all of its support are."""


class _Supports:
    MOST = 4

    def __init__(self) -> None:
        self._known: dict[Node, Support] = {}

    def density(self, x: Node) -> float:
        if x not in self._known:
            return 1
        parts = (y.op.density(y) for y in self._known[x] if isinstance(y.op, ops.MaxBackward))
        return min(1, sum(parts))

    def add(self, node: Node) -> None:
        support = self._of(node)
        if support is not None and len(support) <= self.MOST:
            self._known[node] = support

    def _of(self, node: Node) -> Support | None:
        if isinstance(node.op, ops.MaxBackward):
            return frozenset([node])
        if is_constant(node, 0):
            return frozenset()
        inputs = [self._known.get(each) for each in node.inputs]
        match node.op:
            case ops.Reshape() | ops.Permute() | ops.Elementwise("cast" | "neg" | "div"):
                return inputs[0]
            case ops.Elementwise("mul"):
                return inputs[1] if inputs[0] is None else inputs[0]
            case ops.Elementwise("add" | "sub" | "where"):
                a, b = inputs[-2:]
                return None if a is None or b is None else a | b
        return None
