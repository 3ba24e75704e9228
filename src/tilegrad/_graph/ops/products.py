"""Matrix products."""

import math
from dataclasses import dataclass

from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Op, broadcast_shapes, cast, expand, reshape
from tilegrad._graph.ops.movement import Permute, transposed
from tilegrad._graph.precision import Precision, for_operands
from tilegrad._graph.reference import held_as


@dataclass(frozen=True)
class Contraction(Op):
    """Sums of products of two inputs, computed in `precision`."""

    precision: Precision

    def rounded(self, operand: Array) -> Array:
        return held_as(operand, self.precision.operands)


@dataclass(frozen=True)
class MatMul(Contraction):
    """[..., m, k] times [..., k, n], with equal leading axes."""

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        """A weight's gradient keeps its type. An activation's is rounded as the product was."""
        (a, b), x = node.inputs, node.inputs[position]
        left, right = (transposed(a), g) if position else (g, transposed(b))
        is_activation = position == 0 and bool(x.inputs)
        dtype = node.dtype if is_activation and node.dtype.itemsize < x.dtype.itemsize else x.dtype
        if isinstance(x.op, Permute):  # Compute it in the layout of the tensor that x transposes.
            right, left = transposed(left), transposed(right)
            return cast(transposed(bmm(left, right, self.precision, dtype)), x.dtype)
        return cast(bmm(left, right, self.precision, dtype), x.dtype)

    def reference(self, node: Node, *inputs: Array) -> Array:
        return self.rounded(inputs[0]) @ self.rounded(inputs[1])


def bmm(a: Node, b: Node, precision: Precision, dtype: DType) -> Node:
    """The product, as `dtype`, of two tensors whose leading axes are already equal."""
    return Node(MatMul(precision), (a, b), (*a.shape[:-1], b.shape[-1]), dtype)


def matmul(a: Node, b: Node, precision: Precision) -> Node:
    """NumPy's matmul: vectors count as one row or column, and leading axes broadcast."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(2, b.rank)]:
        raise ValueError(
            f"cannot multiply matrices {list(a.shape)} and {list(b.shape)}: "
            "the columns of the first must be as many as the rows of the second"
        )
    precision = for_operands(precision, "a matrix product", a.dtype, b.dtype)
    dtype = precision.operands
    if b.rank == 1:
        return reshape(matmul(a, reshape(b, (b.size, 1)), precision), a.shape[:-1])
    if b.rank == 2:
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(bmm(rows, b, precision, dtype), (*a.shape[:-1], b.shape[1]))
    if a.rank == 1:
        return reshape(matmul(reshape(a, (1, a.size)), b, precision), b.shape[:-2] + b.shape[-1:])
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = expand(a, batch + a.shape[-2:]), expand(b, batch + b.shape[-2:])
    return bmm(a, b, precision, dtype)
