"""Brings a scan to the form that its kernel takes."""

from tilegrad._compiler.rules.choices import Choices
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape, where
from tilegrad._graph.ops import apply
from tilegrad._kernels.machine import round_up
from tilegrad._kernels.scan.scanner import ScanProblem, TiledScan

MOST_SORTED = 2048
"""Sorting compares every segment with every other, so larger batches are taken as they come."""


def _longest_first(lengths: Node) -> Node:
    count = lengths.size
    if isinstance(lengths.op, ops.Constant) or count > MOST_SORTED:
        return ops.iota((count,), 0)
    own, other = reshape(lengths, (count, 1)), reshape(lengths, (1, count))
    row, column = ops.iota((count, count), 0), ops.iota((count, count), 1)
    ahead = (other > own) | (apply("eq", other, own) & (column < row))
    ranks = cast(reshape(ops.reduce("sum", ahead, [1]), (1, count)), DType.int32)
    return reshape(ops.reduce("max", where(apply("eq", ranks, row), column, 0), [1]), (count,))


def select_scan(node: Node, options: Choices) -> Node:
    op = node.op
    assert isinstance(op, ops.Scan)
    if node.dtype is not DType.float32:
        raise TypeError(f"recurrent layers take float32, not {node.dtype}; convert with .float()")
    *operands, starts, lengths = node.inputs
    depth, gates, hidden = operands[0].shape
    problem = ScanProblem(
        count=starts.size,
        hidden=hidden,
        multiplied=depth // hidden,
        gates=gates,
        length=int(lengths.op.value) if isinstance(lengths.op, ops.Constant) else None,
        precision=op.precision,
    )
    plan = options.target.scan_plan(problem)
    width = round_up(hidden, plan.width)
    weights, *others = (ops.pad(x, [0] * x.rank, (*x.shape[:-1], width)) for x in operands)
    packed = plan.arranged(reshape(weights, (depth // hidden, hidden, gates, width)))
    inputs = [packed, *others, starts, lengths, _longest_first(lengths)]
    wide = Node(TiledScan(op, plan), inputs, (*node.shape[:2], width), node.dtype)
    return ops.narrow(wide, 2, 0, hidden)
