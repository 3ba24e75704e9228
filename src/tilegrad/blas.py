"""BLAS's routines, on any device and with gradients.

They take slices of larger matrices, and return new tensors instead of overwriting an argument.
"""

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Node,
    Operand,
    cast,
    constant,
    custom_vjp,
    detach,
    reshape,
    result_type,
    where,
    widen,
)
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.tensor import recorded

__all__ = ["axpy", "dot", "gemm", "gemv", "nrm2", "scal"]


def _floats(tensor: Node, name: str, rank: int | None = None) -> Node:
    x = operand(tensor)
    if not x.dtype.is_floating_point:
        raise TypeError(f"{name} must hold floats, not {x.dtype}; convert it with .float()")
    if rank not in (None, x.rank):
        kind = "vector" if rank == 1 else "matrix"
        raise ValueError(f"{name} must be a {kind}, and has shape {list(x.shape)}")
    return x


def _scalar(factor: float | Node) -> Operand:
    if not isinstance(factor, Node):
        return float(factor)
    if factor.size != 1:
        raise ValueError(f"alpha and beta are single numbers, not of shape {list(factor.shape)}")
    return widen(reshape(operand(factor), ()))


def _check_alike(x: Node, y: Node, what: str) -> None:
    if x.shape != y.shape:
        raise ValueError(f"{what} must have one shape, not {list(x.shape)} and {list(y.shape)}")


def _combined(alpha: float | Node, x: Node, beta: float | Node, y: Node | None, name: str) -> Node:
    """alpha * x + beta * y, widened. A term whose factor is zero is zero, even if it holds NaN."""

    def scaled(factor: Operand, term: Node) -> Node:
        if isinstance(factor, Node):
            return where(apply("eq", factor, 0) & apply("ne", term * 0, 0), 0, term) * factor
        return term * factor if factor else where(constant(False, (), DType.bool), term, 0)

    total = scaled(_scalar(alpha), widen(x))
    if y is None:
        return total
    _check_alike(x, other := _floats(y, name), f"the product and {name}")
    return total + scaled(_scalar(beta), widen(other))


@recorded
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float | Node = 1,
    beta: float | Node = 1,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Node:
    """alpha * a @ b + beta * c, with `a` or `b` transposed if asked. Beta 0 ignores c's values."""
    left, right = _floats(a, "a", 2), _floats(b, "b", 2)
    left = ops.transposed(left) if trans_a else left
    right = ops.transposed(right) if trans_b else right
    product = ops.matmul(left, right, effects.precision())
    return cast(_combined(alpha, product, beta, c, "c"), product.dtype)


@recorded
def gemv(
    a: Node,
    x: Node,
    y: Node | None = None,
    *,
    alpha: float | Node = 1,
    beta: float | Node = 1,
    trans: bool = False,
) -> Node:
    """alpha * a @ x + beta * y, with `a` transposed if asked. Beta 0 ignores y's values."""
    matrix, vector, axis = _floats(a, "a", 2), _floats(x, "x", 1), 0 if trans else 1
    if matrix.shape[axis] != vector.size:
        raise ValueError(
            f"with trans={trans}, the matrix {list(matrix.shape)} takes a vector of "
            f"{matrix.shape[axis]}, not {vector.size}"
        )
    # Each element is used once, so this is a reduction at the speed of memory, not a product.
    along = reshape(widen(vector), (vector.size, 1) if trans else (1, vector.size))
    sums = reshape(ops.reduce("sum", widen(matrix) * along, [axis]), (matrix.shape[1 - axis],))
    total = _combined(alpha, sums, beta, y, "y")
    return cast(total, result_type(matrix, vector))


@recorded
def dot(x: Node, y: Node) -> Node:
    """The sum of x * y, in float32."""
    first, second = _floats(x, "x", 1), _floats(y, "y", 1)
    _check_alike(first, second, "x and y")
    return ops.total(widen(first) * widen(second))


@recorded
def axpy(alpha: float | Node, x: Node, y: Node) -> Node:
    """alpha * x + y."""
    first, second = _floats(x, "x"), _floats(y, "y")
    _check_alike(first, second, "x and y")
    total = apply("fma", widen(first), _scalar(alpha), widen(second))
    return cast(total, result_type(first, second))


@recorded
def scal(alpha: float | Node, x: Node) -> Node:
    """alpha * x."""
    values = _floats(x, "x")
    return cast(widen(values) * _scalar(alpha), values.dtype)


@recorded
def nrm2(x: Node) -> Node:
    """The Euclidean norm, in float32. It is right even where the squares would not fit."""
    source = _floats(x, "x")
    values = widen(detach(source))
    # One pass sums the squares at three scales, and the sum in the middle tells which to trust.
    small, plain, large = (
        apply("sqrt", ops.total((scaled := values * 2.0**power) * scaled)) * 2.0**-power
        for power in (90, 0, -90)
    )
    norm = where(plain < 2.0**-40, small, where(plain > 2.0**60, large, plain))
    return custom_vjp(norm, [source], lambda g, y, v: [where(y > 0, widen(v) / y * g, 0)])
