"""Brings a scan to the form that its kernel takes."""

from tilegrad._graph import ops, shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, apply, cast, reshape, where
from tilegrad._kernels.machine import Machine, round_up
from tilegrad._kernels.scan import Tile, TiledScan

MOST_SORTED = 2048
"""Sorting compares every run with every other, so larger batches are taken as they come."""


def _longest_first(lengths: Node) -> Node:
    count = lengths.size
    if isinstance(lengths.op, ops.Constant) or count > MOST_SORTED:
        return shapes.iota((count,), 0)
    own, other = reshape(lengths, (count, 1)), reshape(lengths, (1, count))
    row, column = shapes.iota((count, count), 0), shapes.iota((count, count), 1)
    ahead = (other > own) | (apply("eq", other, own) & (column < row))
    ranks = cast(reshape(shapes.reduce("sum", ahead, [1]), (1, count)), DType.int32)
    return reshape(shapes.reduce("max", where(apply("eq", ranks, row), column, 0), [1]), (count,))


def tiled(node: Node, op: ops.Scan, machine: Machine) -> Node:
    *operands, starts, lengths = node.inputs
    depth, gates, hidden = operands[0].shape
    ragged = not isinstance(lengths.op, ops.Constant)
    tile = Tile.choose(starts.size, gates, hidden, machine, ragged=ragged)
    width = round_up(hidden, tile.width)
    weights, *others = (shapes.pad(x, [0] * x.rank, (*x.shape[:-1], width)) for x in operands)
    blocked = reshape(weights, (depth // hidden, hidden, gates, width // tile.width, tile.width))
    blocked = shapes.permute(blocked, (3, 0, 1, 2, 4))
    packed = Node(ops.Arrange((0, 1, 2, 3, 4)), [blocked], blocked.shape, blocked.dtype)
    inputs = [packed, *others, starts, lengths, _longest_first(lengths)]
    wide = Node(TiledScan(op, tile), inputs, (*node.shape[:2], width), node.dtype)
    return shapes.narrow(wide, 2, 0, hidden)
