"""Rewrites of whole operations, which make a backward pass cheaper.

**Sums behind max pooling.** Its gradient is zero except at each window's winner, so for any f

    sum over pixels of unpool(g) * f  =  sum over windows of g * f[winner]

The right side is as small as the pooled image. It joins the epilogue that produces g, and
f[winner] is picked out by the pooling kernel, which has the window in registers anyway.

**The sign behind a ReLU.** Its output is usually kept for the next layer, so its gradient looks at
that. After a norm, its input follows from values that the same kernel reads anyway.

**The gradient of a split** is a sum of its parts' gradients, each padded with zeros. That is their
concatenation.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilegrad._compiler.rebuild import Graph, Rebuilder
from tilegrad._compiler.rules.choices import MOST_READS
from tilegrad._graph import ops
from tilegrad._graph.node import LT, Node, cast, is_constant

_OVER_PIXELS = 0, 2, 3


def simplify(graph: Graph) -> Graph:
    def rewrite(node: Node) -> Node | Sequence[Node]:
        if node.op == ops.Sum(_OVER_PIXELS):
            return _sum_over_windows(node)
        if isinstance(node.op, ops.NormBackward):
            return _norm_over_windows(node, node.op)
        if node.op == ops.ADD:
            return _joined(node)
        if node.op == LT:
            return _sign_before_leaky_relu(node)
        return _sign_before_relu(node) if node.op == ops.LE else node

    saved = [x.inputs[1] for x in graph.nodes() if isinstance(x.op, ops.NormBackward)]
    return Rebuilder(rewrite).run(replace(graph, saved=saved))


def _unpooling(x: Node) -> Node | None:
    """The gradient of max pooling that `x` is, perhaps widened."""
    if x.op == ops.CAST and x.nbytes > x.inputs[0].nbytes:
        (x,) = x.inputs
    return x if isinstance(x.op, ops.MaxPoolBackward) else None


def _sum_over_windows(node: Node) -> Node:
    if (unpooling := _unpooling(node.inputs[0])) is None:
        return node
    return ops.sum_over(cast(unpooling.inputs[0], node.dtype), _OVER_PIXELS)


def _norm_over_windows(node: Node, op: ops.NormBackward) -> Node | Sequence[Node]:
    g, x, _, _, weight = node.inputs
    unpooling = _unpooling(g)
    if unpooling is None or not {2, 3} <= set(op.axes) or weight.shape[2:] != (1, 1):
        return node
    assert isinstance(unpooling.op, ops.MaxPoolBackward)
    (pooled, winners), window = unpooling.inputs, unpooling.op.window
    return op.with_terms(node, pooled, ops.at_winners(x, winners, window))


def _joined(node: Node) -> Node:
    """The sum of two neighbouring parts, each padded with zeros, as their concatenation."""
    if not all(_is_padded_with_zeros(each) for each in node.inputs):
        return node
    pairs = ((x.op.starts, x.inputs[0]) for x in node.inputs if isinstance(x.op, ops.Pad))
    (start, first), (then, second) = sorted(pairs, key=lambda pair: pair[0])
    for axis in range(node.rank):
        end = (*start[:axis], start[axis] + first.shape[axis], *start[axis + 1 :])
        sides = {x.shape[:axis] + x.shape[axis + 1 :] for x in (first, second)}
        if end == then and len(sides) == 1:
            parts = [y for x in (first, second) for y in _parts(x, axis)]
            return ops.pad(ops.concat(parts, axis), start, node.shape)
    return node


def _is_padded_with_zeros(x: Node) -> bool:
    return isinstance(x.op, ops.Pad) and x.op.fill.value == 0 and set(x.op.steps) == {1}


def _parts(x: Node, axis: int) -> Sequence[Node]:
    return x.inputs if x.op == ops.Concat(axis) and len(x.inputs) < MOST_READS else [x]


def _sign_before_relu(node: Node) -> Node:
    y, bound = node.inputs
    if y.op != ops.RELU or not is_constant(bound, 0):
        return node
    (x,) = y.inputs
    if x.op == ops.ADD and all(ops.producer(each, ops.Norm) for each in x.inputs):
        return x.inputs[1] + x.inputs[0] <= 0  # The other way round, or it would be stored.
    return x <= 0 if ops.producer(x, ops.Norm) else node


def _sign_before_leaky_relu(node: Node) -> Node:
    bound, y = node.inputs
    is_leaky = y.op == ops.Activation("leaky_relu") and ops.keeps_order(y)
    if is_leaky and is_constant(bound, 0) and ops.producer(y.inputs[0], ops.Norm):
        return y.inputs[0] > 0
    return node
