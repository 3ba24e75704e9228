"""Frees activations that are cheap to make again, instead of keeping them for the backward pass.

A weight gradient needs its layer's input. Often that is a simple function of something which is
kept anyway: a convolution's result, normalised and activated, or the step's own input, rearranged.
It is then made again just before it is needed, if possible in the input gradient's epilogue.
"""

from tilegrad._graph import ops
from tilegrad._graph.node import Node, ancestry

WORTH_BYTES = 4 << 20
_CHEAP = ops.Elementwise, ops.Arrange, ops.View, ops.Pad


def is_recomputable(x: Node, normalised: set[Node]) -> bool:
    """`normalised` are the tensors whose moments are taken. Their gradient reads them again."""

    def is_large(node: Node) -> bool:
        return 8 * node.size >= x.size

    def passes_on(node: Node) -> bool:
        return isinstance(node.op, _CHEAP) and is_large(node) and node not in normalised

    if x.nbytes < WORTH_BYTES or not isinstance(x.op, ops.Elementwise | ops.Arrange):
        return False
    nodes = ancestry([x], lambda node: node.inputs if passes_on(node) else ())
    sources = [n for n in nodes if n.inputs or isinstance(n.op, ops.Input)]
    sources = [n for n in sources if is_large(n) and not passes_on(n)]
    kept = [n for n in sources if n in normalised or isinstance(n.op, ops.Input)]
    return x not in normalised and len(sources) == len(kept) == 1 and len(nodes) <= 32


def again(x: Node, after: Node) -> Node:
    """`x`, computed afresh once `after` has been."""
    first, *others = x.inputs
    delayed = Node(ops.After(), (first, after), first.shape, first.dtype)
    return Node(x.op, (delayed, *others), x.shape, x.dtype)
