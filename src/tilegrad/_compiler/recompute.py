"""Frees activations that are cheap to make again, instead of keeping them for the backward pass.

A weight gradient needs its layer's input. Often that is a simple function of something which is
kept anyway: a convolution's result, normalised and activated, or the step's own input, rearranged.
It is then made again just before it is needed, if possible in the input gradient's epilogue.
"""

from tilegrad._graph import ops
from tilegrad._graph.node import Node, ancestry

WORTH_BYTES = 4 << 20
_CHEAP = ops.Elementwise, ops.Arrange, ops.View, ops.Pad


def recomputed(x: Node, after: Node, normalised: set[Node]) -> Node:
    """`x`, computed afresh once `after` has been; or `x` itself, if that would free nothing.

    `normalised` are the tensors whose moments are taken. Their gradients read them again.
    """

    def is_large(node: Node) -> bool:
        return 8 * node.size >= x.size and not isinstance(node.op, ops.Constant | ops.Expand)

    def is_made_again(node: Node) -> bool:
        return isinstance(node.op, _CHEAP) and is_large(node) and node not in normalised

    if x.nbytes < WORTH_BYTES or isinstance(x.op, ops.View) or not is_made_again(x):
        return x
    nodes = ancestry([x], lambda node: node.inputs if is_made_again(node) else ())
    sources = [node for node in nodes if is_large(node) and not is_made_again(node)]
    kept = all(node in normalised or isinstance(node.op, ops.Input) for node in sources)
    if not kept or len(sources) not in (1, 2) or len(nodes) > 32:
        return x
    copies = {node: Node(ops.After(), (node, after), node.shape, node.dtype) for node in sources}
    for node in filter(is_made_again, nodes):
        inputs = [copies.get(each, each) for each in node.inputs]
        copies[node] = Node(node.op, inputs, node.shape, node.dtype)
    return copies[x]
