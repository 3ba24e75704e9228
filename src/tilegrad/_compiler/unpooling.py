"""Sums over a gradient that has come back through max pooling, taken over the winners alone.

Such a gradient is zero except at each window's winner, so for any f

    sum over pixels of unpool(g) * f  =  sum over windows of g * f[winner]

The right side is as small as the pooled image. It joins the epilogue that produces g, and
f[winner] is picked out by the pooling kernel, which has the window in registers anyway.
"""

import math

from tilegrad._graph import ops, shapes
from tilegrad._graph.node import Node, cast, expand, is_constant, reshape, where

_CAST, _MULTIPLY, _SUBTRACT = (ops.Elementwise(name) for name in ("cast", "mul", "sub"))


def unpooled(x: Node) -> tuple[Node, Node, ops.Window] | None:
    """(the pooled gradient, which taps won, the window), if `x` is max pooling's gradient."""
    widened = x.op == _CAST and x.nbytes > x.inputs[0].nbytes
    fold = x.inputs[0] if widened else x
    if not isinstance(fold.op, ops.Fold) or fold.inputs[0].op != ops.Elementwise("where"):
        return None
    chosen, spread, otherwise = fold.inputs[0].inputs
    if not (_marks_winners(chosen) and is_constant(otherwise, 0) and _is_per_window(spread)):
        return None
    return cast(reshape(spread.inputs[0], spread.shape[:4]), x.dtype), chosen, fold.op.window


def _marks_winners(chosen: Node) -> bool:
    """Only pooling compares the number of a tap with something of the window's."""
    compares = chosen.op == ops.Elementwise("eq") and chosen.inputs[0].op == ops.Iota(4)
    return compares and _is_per_window(chosen.inputs[1])


def _is_per_window(x: Node) -> bool:
    return isinstance(x.op, ops.Expand) and x.inputs[0].shape == (*x.shape[:4], 1)


def _at_winners(x: Node, chosen: Node, window: ops.Window) -> Node:
    shape = chosen.shape[:4]
    if isinstance(x.op, ops.Expand) and x.inputs[0].shape[2:] == (1, 1):
        return expand(x.inputs[0], shape)
    if x.op == _SUBTRACT or (x.op == _CAST and x.nbytes > x.inputs[0].nbytes):
        return Node(x.op, [_at_winners(each, chosen, window) for each in x.inputs], shape, x.dtype)
    candidates = where(chosen, shapes.patches(x, window), -math.inf)
    return reshape(shapes.reduce("max", candidates, [4]), shape)


def sum_over_winners(node: Node, *, thrifty: bool) -> Node:
    """The reduction `node`, restated if it has that form.

    f[winner] is kept through the whole step. Behind overlapping windows it saves only about 2% of a
    GPU's time, so a `thrifty` plan does without.
    """
    (term,) = node.inputs
    if node.op != ops.Reduce("sum", (0, 2, 3)) or term.rank != 4:
        return node
    factors = term.inputs if term.op == _MULTIPLY else (term,)
    if (found := unpooled(factors[0])) is None:
        return node
    term, chosen, window = found
    if thrifty and factors[1:] and window.taps > math.prod(window.stride):
        return node
    for other in factors[1:]:
        term = term * _at_winners(other, chosen, window)
    return shapes.reduce("sum", term, (0, 2, 3))
