"""A recorded operation: a pure function on nodes, with the types of its operands and its settings.

Making nodes is too slow to do at every call. So each such combination runs once on placeholders,
which gives its results' shapes and types, or raises its errors at the user's line.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsIndex, overload

from tilegrad._compiler.frozen import check_size
from tilegrad._graph import gradients, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import (
    Alias,
    Expand,
    Node,
    Operand,
    Reshape,
    Shape,
    cast,
    detach,
    toposort,
    widen,
)
from tilegrad._graph.precision import PRECISIONS
from tilegrad._runtime import effects
from tilegrad._runtime.storage import leaf

MOST_KNOWN = 1 << 15


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> "Size": ...
    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Size(found) if type(index) is slice else found


class TensorType:
    """A shape and a dtype. It compares by identity, for speed.

    Its twin `tracked` stands for an operand that a gradient flows back through.
    """

    __slots__ = ("dtype", "is_tracked", "nbytes", "shape", "tracked")

    def __init__(self, shape: Shape, dtype: DType, *, is_tracked: bool = False) -> None:
        self.shape, self.dtype, self.is_tracked = Size(shape), dtype, is_tracked
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.tracked: TensorType = self if is_tracked else TensorType(shape, dtype, is_tracked=True)

    def placeholder(self) -> Node:
        node = leaf(effects.Placeholder(self.shape, self.dtype, tuple(range(len(self.shape)))))
        return requiring_grad(node) if self.is_tracked else node


type_of = functools.lru_cache(maxsize=1 << 16)(TensorType)


def requiring_grad(x: Node) -> Node:
    return x.over([x], ops.RequiresGrad(None))


@dataclass(frozen=True, eq=False)
class NumberType:
    """How a Python number is held once it has become a program's input.

    The function then gets a scalar node in its place. With `widens`, it also gets its 16-bit floats
    widened, so that the number keeps its digits as a constant would.
    """

    dtype: DType
    example: float
    widens: bool = False


FLOAT = NumberType(DType.float32, 0.5)
FLOAT_BESIDE_NARROW = NumberType(DType.float32, 0.5, widens=True)
DOUBLE = NumberType(DType.float64, 0.5)
INTEGER = NumberType(DType.int32, 0)


class Number:
    """An argument that may differ from run to run of one program."""

    __slots__ = ("type", "value")

    def __init__(self, value: float, type: NumberType) -> None:
        self.value, self.type = value, type


class Literal(NamedTuple):
    """A setting for which 1, 1.0 and True differ, and so do 0.0 and -0.0."""

    text: str
    value: Any


def literal(value: float) -> Literal:
    return Literal(repr(value), math.nan if value != value else value)


class Operation:
    """`flows[n]` are the operands, counted from 1, that result n's gradient flows back to.

    Results without any are not tracked. `is_single` says that the function returns a bare node.
    Otherwise its nodes may be followed by `details`: plain values that come from the shapes.
    It `is_users` unless it only prepares an operand, as a view does. It `has_constants` if it is
    differentiated, but not by all of its tensors. `saved` goes by operand, counted from 0.
    It `is_elementwise` if it does nothing but broadcast its operands and combine their elements.
    It has an `order_rule` if the strides of its results in PyTorch depend on its operands'.
    """

    def __init__(self, key: Sequence[Any]) -> None:
        self.function: Callable[..., Any] = key[0]
        self.precision, self.arguments = PRECISIONS[key[1] or "float32"], key[2:]
        types = [each for each in self.arguments if isinstance(each, TensorType | NumberType)]
        self.operand_types = types
        operands = [x.placeholder() if isinstance(x, TensorType) else x.example for x in types]
        with effects.collecting(effects.Effects(self.precision)) as seen:
            returned = self._call(operands)
        self.is_single = isinstance(returned, Node)
        results = [returned] if self.is_single else [x for x in returned if isinstance(x, Node)]
        self.details = [] if self.is_single else list(returned[len(results) :])
        for each in results:
            check_size(each.shape, each.size)
        self.results = tuple(type_of(each.shape, each.dtype) for each in results)
        self.flows = tuple(_flows(each, operands) for each in results)
        self.is_elementwise = self.is_single and _is_elementwise(returned, operands)
        self.draws, self.saves, self.weight = seen.draws, seen.saves, seen.weight
        self.saved = {
            n: seen.saved[x]
            for n, x in enumerate(operands)
            if isinstance(x, Node) and x in seen.saved
        }
        self.saves_result = seen.saves_result
        untracked = any(isinstance(x, TensorType) and not x.is_tracked for x in types)
        self.has_constants = untracked and self.saves and any(self.flows)
        self.checks, self.was_compiled = bool(seen.checks), False
        self.is_users = False
        self.order_rule: Callable[..., Sequence[int] | None] | None = None
        self._widens = FLOAT_BESIDE_NARROW in types

    def _call(self, operands: Sequence[Operand]) -> Any:
        remaining = iter(operands)

        def argument(each: Any) -> Any:
            if isinstance(each, TensorType) and not each.is_tracked:
                return detach(next(remaining))  # type: ignore[arg-type]
            if isinstance(each, TensorType | NumberType):
                return next(remaining)
            return each.value if isinstance(each, Literal) else each

        return self.function(*map(argument, self.arguments))

    def build(self, operands: Sequence[Operand]) -> list[Node]:
        """The results' nodes, given a node for each tensor and a number or node for each number."""
        effects.current().precision = self.precision
        if self._widens and all(isinstance(each, Node) for each in operands):
            operands = [_widened(each) for each in operands]
        returned = self._call(operands)
        pairs = zip([returned] if self.is_single else returned, self.results, strict=False)
        return [cast(node, wanted.dtype) for node, wanted in pairs]


def _widened(x: Any) -> Node:
    node: Node = widen(x) if x.dtype.is_floating_point else x
    return node


_ELEMENTWISE = ops.Elementwise, ops.Activation, ops.Constant, ops.Input, ops.Random, Alias, Expand


def _is_elementwise(result: Node, operands: Sequence[Operand]) -> bool:
    def only_broadcasts(node: Node) -> bool:
        before = node.inputs[0].shape if isinstance(node.op, Reshape) else None
        return before is not None and node.shape == (1,) * (node.rank - len(before)) + before

    fits = all(x.rank <= result.rank for x in operands if isinstance(x, Node))
    nodes = toposort([result]) if fits else []
    return fits and all(isinstance(x.op, _ELEMENTWISE) or only_broadcasts(x) for x in nodes)


def _flows(result: Node, operands: Sequence[Operand]) -> tuple[int, ...]:
    behind = set(gradients.history(result)) if result.tracked else set()
    return tuple(
        n for n, each in enumerate(operands, 1) if isinstance(each, Node) and each in behind
    )


known: dict[tuple[Hashable, ...], Operation] = {}


def operation_for(key: tuple[Hashable, ...]) -> Operation:
    """`key` is (function, precision's name, *arguments), with types for tensors and numbers."""
    operation = known.get(key)
    if operation is None:
        if len(known) >= MOST_KNOWN:
            known.clear()
        operation = known[key] = Operation(key)
    return operation
