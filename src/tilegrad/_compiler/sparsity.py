"""Finds gradients that are mostly zeros, because they have come back through a maximum."""

import math

from tilegrad._compiler.unpooling import unpooled
from tilegrad._graph import ops
from tilegrad._graph.node import Node, is_constant
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.sparse.teams import TEAM


def density(x: Node) -> float:
    """The share of elements that are not zero, at most, unless maxima are tied."""
    match x.op:
        case ops.Reshape() | ops.Permute() | ops.Arrange() | ops.Elementwise("cast" | "neg"):
            return density(x.inputs[0])
        case ops.Elementwise("mul"):
            return density(x.inputs[0])
        case ops.Elementwise("where") if is_constant(x.inputs[1], 0):
            return density(x.inputs[2])
        case ops.Elementwise("where") if is_constant(x.inputs[2], 0):
            return min(_share_of_maxima(x.inputs[0]), density(x.inputs[1]))
        case ops.Fold(window) if unpooled(x):
            return 1 / math.prod(window.stride)
    return 1


def _share_of_maxima(condition: Node) -> float:
    if condition.op != ops.Elementwise("eq"):
        return 1
    spread = condition.inputs[1]
    if not isinstance(spread.op, ops.Expand | ops.Take):
        return 1
    op = (winners := spread.inputs[0]).op
    is_maximum = isinstance(op, ops.Reduce | ops.ReduceRuns) and op.kind in ("max", "argmax")
    return winners.size / condition.size if is_maximum else 1


def _gradient_density(node: Node) -> float:
    return density(node.inputs[isinstance(node.op, ops.ConvWeightGrad)])


def is_rare(node: Node) -> bool:
    return _gradient_density(node) <= 1 / 8


def is_worth_skipping_zeros(node: Node, op: ops.ConvPass, machine: Machine) -> bool:
    """A term costs a CPU about twice what it does in a dense product, if a window's rows are long.

    It costs a GPU some twenty times as much, since nothing that it loads is used again.
    """
    if isinstance(op, ops.Conv) or op.groups > 1 or op.window.dilation != (1, 1):
        return False
    run = op.window.size[1] * node.shape[1]
    long = run * op.window.size[0] >= 128
    if machine.gpu:
        wide = isinstance(op, ops.ConvWeightGrad) or node.shape[1] >= TEAM
        return long and wide and _gradient_density(node) <= 1 / 48
    return long and (is_rare(node) or (run % 8 == 0 and _gradient_density(node) <= 1 / 4))
