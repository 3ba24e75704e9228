"""What a choice of kernels may depend on, and the choices that need no file of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilegrad._backends.interface import Target
from tilegrad._compiler.rules.float64 import matmul_as_sums
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape
from tilegrad._graph.precision import FLOAT64
from tilegrad._kernels.machine import ceil_div
from tilegrad._kernels.scatter import SortByRow, SumRows

MOST_READS = 32
"""Every OpenCL device has room for a kernel's arguments, if it reads no more buffers than this."""
SHORTEST_PIECE, GPU_LOADS = 64, 8


@dataclass(frozen=True)
class Choices:
    target: Target
    winograd: bool


def keep(node: Node, _: object) -> Node:
    return node


def decompose(node: Node, _: Choices) -> Node | Sequence[Node]:
    assert isinstance(node.op, ops.Composite)
    return node.op.decompose(node)


def select_matmul(node: Node, _: Choices) -> Node:
    assert isinstance(node.op, ops.MatMul)
    return matmul_as_sums(node) if node.op.precision is FLOAT64 else node


def concat_in_stages(node: Node, _: Choices) -> Node:
    """A long concatenation becomes a tree, so that no kernel need read all the parts."""
    assert isinstance(node.op, ops.Concat)
    parts, axis = node.inputs, node.op.axis
    if len(parts) <= MOST_READS:
        return node
    starts = range(0, len(parts), MOST_READS)
    return ops.concat([ops.concat(parts[n : n + MOST_READS], axis) for n in starts], axis)


def moments_by_parts(node: Node, _: Choices) -> Node:
    """A concatenation's statistics are those of its parts, which are then found only once."""
    assert isinstance(node.op, ops.Reduce)
    (x,) = node.inputs
    whole = x.inputs[0] if x.op == ops.CAST else x
    if not isinstance(whole.op, ops.Concat) or whole.op.axis in node.op.axes:
        return node
    parts = [ops.moments(cast(part, x.dtype), node.op.axes) for part in whole.inputs]
    own = [variance if isinstance(node.op, ops.Variance) else mean for mean, variance in parts]
    return ops.concat(own, whole.op.axis)


def sort_and_gather(node: Node, options: Choices) -> Node:
    """A scatter without atomics.

    A GPU's thread adds up a row's terms one after another. So many terms for few rows, as of token
    types or characters, are cut into pieces that each have their own copy of the rows.
    """
    (values, indices), (rows, width), gpu = node.inputs, node.shape, options.target.machine.gpu

    def sum_rows(places: Node, count: int) -> Node:
        table = Node(SortByRow(count), (places,), (count + 1 + 3 * places.size,), DType.int32)
        return Node(SumRows(GPU_LOADS if gpu else 2), (values, table), (count, width), node.dtype)

    piece = max(SHORTEST_PIECE, 8 * rows)
    if not gpu or (pieces := ceil_div(indices.size, piece)) < 4:
        return sum_rows(indices, rows)
    row = ops.apply("minimum", ops.apply("maximum", cast(indices, DType.int64), 0), rows - 1)
    places = ops.apply("floordiv", ops.iota(indices.shape, 0), piece) * rows + row
    sums = sum_rows(cast(places, DType.int32), pieces * rows)
    return reshape(ops.sum_over(reshape(sums, (pieces, rows, width)), [0]), node.shape)
