"""Rounds the operands of products to their precision."""

from tilegrad._backends.interface import Target
from tilegrad._compiler.rebuild import Graph, Rebuilder
from tilegrad._compiler.table import rule_for
from tilegrad._graph import ops
from tilegrad._graph.node import Node, cast, widen
from tilegrad._graph.precision import Precision


def round_operands(graph: Graph, target: Target) -> Graph:
    def rewrite(node: Node) -> Node:
        precision, operands = getattr(node.op, "precision", None), rule_for(node).operands
        if precision is None:
            return node
        inputs = enumerate(node.inputs)
        return node.over(
            [_rounded(x, precision, target) if n in operands else x for n, x in inputs]
        )

    return Rebuilder(rewrite).run(graph)


def _rounded(x: Node, precision: Precision, target: Target) -> Node:
    """The cast goes below views, where all passes share it."""
    views = []
    while isinstance(x.op, ops.View) and x.size >= x.inputs[0].size:
        views.append(x)
        (x,) = x.inputs
    x = cast(x, precision.operands)
    x = widen(x) if target.pads_images else x
    for view in reversed(views):
        x = Node(view.op, (x,), view.shape, x.dtype)
    return x
