"""Nodes and operations, with the few operations that all others are differentiated in terms of.

Those are constants, arithmetic, broadcasting and its transpose, the sum. The other families are in
`ops`. Shapes are logical and images are NCHW: memory order is the compiler's business.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Union

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType

Pair = tuple[int, int]
Shape = tuple[int, ...]
Operand = Union["Node", float]
Gradients = Sequence[Union["Node", None]]
"""One for each input, or for each output. None stands for zeros, or for one that is not wanted."""

MOST_ELEMENTS = 2**31 - 2**20
"""Kernels index with 32 bits, and a tile may reach past the end of its tensor."""

_serials = itertools.count()


@dataclass(frozen=True)
class Op:
    """An operation's settings, as hashable data. A node adds its inputs, shape and type.

    Gradient rules build more graph from the node and its inputs as they are, tracked, so that a
    gradient can be differentiated again.
    """

    def gradient(self, node: "Node", position: int, g: "Node") -> "Node":
        """The gradient of the input at `position`, given that of the result."""
        raise NotImplementedError(f"{type(self).__name__} has no gradient")

    def gradients(self, node: "Node", given: Gradients) -> Gradients:
        """The gradients of all tracked inputs, given those of the outputs."""
        (g,) = given
        assert g is not None
        return [self.gradient(node, n, g) if x.tracked else None for n, x in enumerate(node.inputs)]

    def reference(self, node: "Node", *inputs: Array) -> Any:
        """The result in NumPy, where floats are float64. It is not meant to be fast."""
        raise ValueError(f"{node} has no value of its own: it must be given")


class Node:
    """The result of one operation.

    `tracked` says that a gradient can flow from here to a tensor that requires one. `data` is
    where the value can be had without computing it; the graph itself never looks inside.
    """

    __slots__ = ("__weakref__", "data", "dtype", "inputs", "op", "serial", "shape", "tracked")

    def __init__(self, op: Op, inputs: Sequence["Node"], shape: Sequence[int], dtype: DType):
        self.op = op
        self.inputs = tuple(inputs)
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.serial = next(_serials)
        self.data: Any = None
        self.tracked: bool = isinstance(op, RequiresGrad) or (
            dtype.is_floating_point
            and not isinstance(op, Detach)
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

    def over(self, inputs: Sequence["Node"], op: Op | None = None) -> "Node":
        """A node of this shape and type, with other inputs and perhaps another operation."""
        return Node(op or self.op, inputs, self.shape, self.dtype)

    def __neg__(self) -> "Node":
        return NEG(self)

    def __add__(self, other: Operand) -> "Node":
        return ADD(self, other)

    def __sub__(self, other: Operand) -> "Node":
        return SUB(self, other)

    def __mul__(self, other: Operand) -> "Node":
        return MUL(self, other)

    def __truediv__(self, other: Operand) -> "Node":
        return DIV(self, other)

    def __radd__(self, other: float) -> "Node":
        return ADD(other, self)

    def __rsub__(self, other: float) -> "Node":
        return SUB(other, self)

    def __rmul__(self, other: float) -> "Node":
        return MUL(other, self)

    def __rtruediv__(self, other: float) -> "Node":
        return DIV(other, self)

    def __and__(self, other: Operand) -> "Node":
        return AND(self, other)

    def __or__(self, other: Operand) -> "Node":
        return OR(self, other)

    def __lt__(self, other: Operand) -> "Node":
        return LT(self, other)

    def __le__(self, other: Operand) -> "Node":
        return LE(self, other)

    def __gt__(self, other: Operand) -> "Node":
        return LT(other, self)

    def __ge__(self, other: Operand) -> "Node":
        return LE(other, self)


def toposort(
    nodes: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] = lambda node: node.inputs
) -> list[Node]:
    """`nodes` and all their ancestors, oldest first."""
    found = set(nodes)
    waiting = list(found)
    while waiting:
        for each in inputs(waiting.pop()):
            if each not in found:
                found.add(each)
                waiting.append(each)
    return sorted(found, key=lambda node: node.serial)


# Leaves


@dataclass(frozen=True)
class Input(Op):
    """A value from outside the graph, held with its axes in `order`, outermost first."""

    slot: int = -1
    order: Shape = ()


@dataclass(frozen=True)
class Constant(Op):
    """One number everywhere. It is kept as text so that NaN equals NaN and -0.0 is not 0.0."""

    text: str

    @property
    def value(self) -> float:
        return int(self.text) if self.text.lstrip("-").isdigit() else float(self.text)

    def reference(self, node: Node, *inputs: Array) -> Array:
        return np.full(node.shape, self.value)


def number(value: float, dtype: DType) -> Constant:
    if dtype.is_floating_point:
        return Constant(repr(float(value)))
    if dtype is DType.bool:
        return Constant(str(int(bool(value))))
    half = 2 ** (8 * dtype.itemsize - 1)
    low, high = (0, 2 * half) if dtype is DType.uint8 else (-half, half)
    if not low <= value < high:
        raise OverflowError(f"{value} does not fit in {dtype}; convert the tensor to a wider type")
    return Constant(str(int(value)))


def constant(value: float, shape: Sequence[int] = (), dtype: DType = DType.float32) -> Node:
    """`value` everywhere. A 16-bit float keeps float32's digits until it is stored."""
    return Node(number(value, dtype), (), shape, dtype)


def is_constant(x: Node, value: float) -> bool:
    return isinstance(x.op, Constant) and x.op.value == value


# Operations that only steer differentiation


@dataclass(frozen=True)
class Alias(Op):
    """The value of the first input."""

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return g

    def reference(self, node: Node, *inputs: Array) -> Array:
        return inputs[0]


@dataclass(frozen=True)
class Detach(Alias):
    """No gradient passes."""


@dataclass(frozen=True, eq=False)
class RequiresGrad(Alias):
    """A value whose gradient `owner` wants."""

    owner: Any


@dataclass(frozen=True, eq=False)
class CustomVjp(Alias):
    """The gradients of the further inputs are `rule(gradient, result, *those inputs)`."""

    rule: Callable[..., Gradients]

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        return [None, *self.rule(*given, node, *node.inputs[1:])]


def detach(x: Node) -> Node:
    return x.over([x], Detach()) if x.tracked else x


def custom_vjp(value: Node, inputs: Sequence[Node], rule: Callable[..., Gradients]) -> Node:
    """`value`, whose gradient `rule(gradient, result, *inputs)` turns into those of `inputs`."""
    return value.over([detach(value), *inputs], CustomVjp(rule))


# Broadcasting and sums


@dataclass(frozen=True)
class View(Op):
    """Every element of the result is an element of the input."""


@dataclass(frozen=True)
class Reshape(View):
    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return reshape(g, node.inputs[0].shape)

    def reference(self, node: Node, *inputs: Array) -> Array:
        return inputs[0].reshape(node.shape)


@dataclass(frozen=True)
class Expand(View):
    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return sum_to(g, node.inputs[0].shape)

    def reference(self, node: Node, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], node.shape)


@dataclass(frozen=True)
class Reduce(Op):
    """Combines the elements along `axes`, which stay with size 1. `kind` names its accumulator."""

    kind: ClassVar[str]
    axes: Shape


@dataclass(frozen=True)
class Sum(Reduce):
    kind = "sum"

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return expand(g, node.inputs[0].shape)

    def reference(self, node: Node, *inputs: Array) -> Any:
        return inputs[0].sum(self.axes, keepdims=True)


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
    if isinstance(x.op, Constant):
        return Node(x.op, (), shape, x.dtype)
    if isinstance(x.op, Reshape) and x.data is None:
        return reshape(x.inputs[0], shape)
    return Node(Reshape(), (x,), shape, x.dtype)


def expand(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if len(shape) < x.rank or broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot expand {list(x.shape)} to {list(shape)}: only ones can grow")
    if isinstance(x.op, Constant):
        return Node(x.op, (), shape, x.dtype)
    x = reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return x if x.shape == shape else Node(Expand(), (x,), shape, x.dtype)


def reduced_shape(x: Node, axes: Iterable[int]) -> tuple[Shape, Shape]:
    """Those of `axes` whose size is not 1, and `x`'s shape with size 1 along them."""
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    return axes, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def sum_over(x: Node, axes: Iterable[int]) -> Node:
    """Sum along `axes`, which stay with size 1. Floats are widened, and the rest become int64."""
    axes, shape = reduced_shape(x, axes)
    x = widen(x) if x.dtype.is_floating_point else cast(x, DType.int64)
    return Node(Sum(axes), (x,), shape, x.dtype) if axes else x


def sum_to(x: Node, shape: Shape) -> Node:
    """The transpose of broadcasting from `shape`, which has as many axes as `x`."""
    return sum_over(x, (axis for axis, size in enumerate(shape) if size == 1))


# Elementwise functions


@dataclass(frozen=True)
class Elementwise(Op):
    """A function that kernels compute by its `name`, of inputs that all have the result's shape.

    `numpy` is its reference. `rules` has a function (gradient, result, *inputs) for each input.
    It `takes` numbers, floats (to which integers are converted) or integers. A `comparison` gives
    truth values. `cost` is roughly its instructions. Calling it makes a node.
    """

    name: str
    numpy: Callable[..., Any] = field(compare=False, repr=False)
    rules: tuple[Callable[..., Node], ...] = field(default=(), compare=False, repr=False)
    takes: str = field(default="numbers", compare=False, repr=False)
    comparison: bool = field(default=False, compare=False, repr=False)
    cost: int = field(default=1, compare=False, repr=False)

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return self.rules[position](g, node, *node.inputs)

    def reference(self, node: Node, *inputs: Array) -> Any:
        return self.numpy(*inputs)

    def __call__(self, *operands: Operand) -> Node:
        """With broadcasting and type promotion."""
        shape, dtype = _common_shape(operands), self._operand_type(operands)
        inputs = _conform(operands, shape, dtype)
        if (self is MUL or self is DIV) and is_constant(inputs[1], 1):
            return inputs[0]
        if self is MUL and is_constant(inputs[0], 1):
            return inputs[1]
        return Node(self, inputs, shape, DType.bool if self.comparison else dtype)

    def _operand_type(self, operands: Sequence[Operand]) -> DType:
        dtype = result_type(*operands)
        if dtype.is_floating_point:
            if self.takes == "integers":
                raise TypeError(f"bitwise {self.name} needs integers or truth values, not {dtype}")
            return dtype
        if (self is SUB or self is NEG) and dtype is DType.bool:
            raise TypeError("truth values cannot be subtracted or negated; use ^ or ~")
        if self.comparison:
            scalars = [each for each in operands if not isinstance(each, Node)]
            return dtype if all(0 <= each < 256 for each in scalars) else DType.int64
        return DType.float32 if self.takes == "floats" else dtype


CAST = Elementwise("cast", lambda x: x, (lambda g, y, x: g,))
NEG = Elementwise("neg", np.negative, (lambda g, y, x: -g,))
ADD = Elementwise("add", np.add, (lambda g, y, a, b: g, lambda g, y, a, b: g))
SUB = Elementwise("sub", np.subtract, (lambda g, y, a, b: g, lambda g, y, a, b: -g))
MUL = Elementwise("mul", np.multiply, (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a))
DIV = Elementwise(
    "div", np.divide, (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b), "floats"
)
LT = Elementwise("lt", np.less, comparison=True)
LE = Elementwise("le", np.less_equal, comparison=True)
AND = Elementwise("and", np.bitwise_and, takes="integers")
OR = Elementwise("or", np.bitwise_or, takes="integers")
WHERE = Elementwise(
    "where",
    np.where,
    (
        lambda g, y, c, a, b: g * 0,
        lambda g, y, c, a, b: where(c, g, 0),
        lambda g, y, c, a, b: where(c, 0, g),
    ),
)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node(CAST, (x,), x.shape, dtype)


def widen(x: Node) -> Node:
    """`x` in the type that its sums and statistics have."""
    return cast(x, dtypes.accumulator(x.dtype))


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    if condition.dtype is not DType.bool:
        raise TypeError(f"a condition must hold truth values, not {condition.dtype}")
    shape = _common_shape((condition, chosen, otherwise))
    dtype = result_type(chosen, otherwise)
    inputs = expand(condition, shape), *_conform((chosen, otherwise), shape, dtype)
    return Node(WHERE, inputs, shape, dtype)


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
