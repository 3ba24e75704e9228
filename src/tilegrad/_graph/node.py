"""Nodes, with the operations that Python's operators spell: elementwise work and broadcasting."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Union

from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.ops import Shape

Operand = Union["Node", float]

MOST_ELEMENTS = 2**31 - 2**20
"""Kernels index with 32 bits, and a tile may reach past the end of its tensor."""

_serials = itertools.count()
_COMPARISONS = {"lt", "le", "eq", "ne"}
_FLOAT_ONLY = {"div", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf"}
_FLOAT_ONLY |= {"sin", "cos", "pow", "fma"}
_INTEGER_ONLY = {"and", "or", "xor"}


class Node:
    """The result of one operation.

    `tracked` says that a gradient can flow from here to a variable. `data` is where the value
    can be had without computing it; the graph itself never looks inside.
    """

    __slots__ = ("__weakref__", "data", "dtype", "inputs", "op", "serial", "shape", "tracked")

    def __init__(self, op: ops.Op, inputs: Sequence["Node"], shape: Sequence[int], dtype: DType):
        self.op = op
        self.inputs = tuple(inputs)
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.serial = next(_serials)
        self.data: Any = None
        self.tracked: bool = isinstance(op, ops.Variable) or (
            dtype.is_floating_point
            and not isinstance(op, ops.Detach)
            and any(each.tracked for each in self.inputs)
        )

    def __repr__(self) -> str:
        return f"Node({self.op}, {list(self.shape)}, {self.dtype.value})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __add__(self, other: Operand) -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        return apply("div", self, other)

    def __radd__(self, other: float) -> "Node":
        return apply("add", other, self)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __rmul__(self, other: float) -> "Node":
        return apply("mul", other, self)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    def __and__(self, other: Operand) -> "Node":
        return apply("and", self, other)

    def __or__(self, other: Operand) -> "Node":
        return apply("or", self, other)

    def __lt__(self, other: Operand) -> "Node":
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> "Node":
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> "Node":
        return apply("le", other, self)


def number(value: float, dtype: DType) -> ops.Constant:
    if dtype.is_floating_point:
        return ops.Constant(repr(float(value)))
    if dtype is DType.bool:
        return ops.Constant(str(int(bool(value))))
    half = 2 ** (8 * dtype.itemsize - 1)
    low, high = (0, 2 * half) if dtype is DType.uint8 else (-half, half)
    if not low <= value < high:
        raise OverflowError(f"{value} does not fit in {dtype}; convert the tensor to a wider type")
    return ops.Constant(str(int(value)))


def constant(value: float, shape: Sequence[int] = (), dtype: DType = DType.float32) -> Node:
    """`value` everywhere. A bfloat16 constant keeps float32's digits until it is stored."""
    return Node(number(value, dtype), (), shape, dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = set(sizes) - {1}
        if len(others) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ValueError(
                f"shapes {listed} do not broadcast: from the right, sizes must be equal or 1"
            )
        result.append(others.pop() if others else 1)
    return tuple(reversed(result))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if math.prod(shape) != x.size or any(size < 0 for size in shape):
        raise ValueError(f"cannot reshape {list(x.shape)} ({x.size} elements) to {list(shape)}")
    if shape == x.shape:
        return x
    if isinstance(x.op, ops.Constant):
        return Node(x.op, (), shape, x.dtype)
    if isinstance(x.op, ops.Reshape) and x.data is None:
        return reshape(x.inputs[0], shape)
    return Node(ops.Reshape(), (x,), shape, x.dtype)


def expand(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if len(shape) < x.rank or broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot expand {list(x.shape)} to {list(shape)}: only ones can grow")
    if isinstance(x.op, ops.Constant):
        return Node(x.op, (), shape, x.dtype)
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return x if x.shape == shape else Node(ops.Expand(), (x,), shape, x.dtype)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node(ops.Elementwise("cast"), (x,), x.shape, dtype)


def widen(x: Node) -> Node:
    return cast(x, DType.float32)


def result_type(*operands: Operand) -> DType:
    """PyTorch's rule: scalars count only if they are of a higher category than the tensors."""
    nodes = [each for each in operands if isinstance(each, Node)]
    tiers = (
        [node.dtype for node in nodes if node.shape],
        [node.dtype for node in nodes if not node.shape],
        [dtypes.of_scalar(each) for each in operands if not isinstance(each, Node)],
    )
    return max((dtypes.promote(*tier) for tier in tiers if tier), key=dtypes.category)


def _conform(operands: Sequence[Operand], shape: Shape, dtype: DType) -> list[Node]:
    return [
        expand(cast(each, dtype), shape) if isinstance(each, Node) else constant(each, shape, dtype)
        for each in operands
    ]


def _common_shape(operands: Iterable[Operand]) -> Shape:
    return broadcast_shapes(*(each.shape for each in operands if isinstance(each, Node)))


def is_constant(x: Node, value: float) -> bool:
    return isinstance(x.op, ops.Constant) and x.op.value == value


def apply(name: str, *operands: Operand) -> Node:
    """The elementwise function `name`, with broadcasting and type promotion."""
    dtype = result_type(*operands)
    if name in _FLOAT_ONLY and not dtype.is_floating_point:
        dtype = DType.float32
    if name in _INTEGER_ONLY and dtype.is_floating_point:
        raise TypeError(f"bitwise {name} needs integers or truth values, not {dtype}")
    if name in ("sub", "neg") and dtype is DType.bool:
        raise TypeError("truth values cannot be subtracted or negated; use ^ or ~")
    if name in _COMPARISONS and not dtype.is_floating_point:
        scalars = [each for each in operands if not isinstance(each, Node)]
        dtype = dtype if all(0 <= each < 256 for each in scalars) else DType.int64
    shape = _common_shape(operands)
    inputs = _conform(operands, shape, dtype)
    if name in ("mul", "div") and is_constant(inputs[1], 1):
        return inputs[0]
    if name == "mul" and is_constant(inputs[0], 1):
        return inputs[1]
    return Node(ops.Elementwise(name), inputs, shape, DType.bool if name in _COMPARISONS else dtype)


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    if condition.dtype is not DType.bool:
        raise TypeError(f"a condition must hold truth values, not {condition.dtype}")
    shape = _common_shape((condition, chosen, otherwise))
    dtype = result_type(chosen, otherwise)
    inputs = expand(condition, shape), *_conform((chosen, otherwise), shape, dtype)
    return Node(ops.Elementwise("where"), inputs, shape, dtype)


def detach(x: Node) -> Node:
    return Node(ops.Detach(), (x,), x.shape, x.dtype) if x.tracked else x


def with_derivative(
    value: Node, inputs: Sequence[Node], rule: Callable[[Node], Sequence[Node]]
) -> Node:
    """`value`, with `rule` turning its gradient into those of `inputs`."""
    return Node(ops.Derivative(rule), (detach(value), *inputs), value.shape, value.dtype)


def ancestry(
    nodes: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] = lambda node: node.inputs
) -> list[Node]:
    """`nodes` and all that they come from, oldest first."""
    found = set(nodes)
    waiting = list(found)
    while waiting:
        for each in inputs(waiting.pop()):
            if each not in found:
                found.add(each)
                waiting.append(each)
    return sorted(found, key=lambda node: node.serial)
