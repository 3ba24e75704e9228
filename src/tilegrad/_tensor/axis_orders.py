"""The order in which PyTorch, on a CPU, lays out the axes of an operation's results.

A rule takes a result's shape and then the operation's arguments, with a `Strided` for each tensor.
It returns the axes, outermost first, or None for row-major. Operations name theirs by `ordered`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tilegrad._graph import ops
from tilegrad._graph.node import Shape
from tilegrad._runtime.operations import NumberType

Order: TypeAlias = Sequence[int] | None
OrderRule: TypeAlias = Callable[..., Order]
Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Callable[..., Any], OrderRule] = {}


def ordered(rule: OrderRule) -> Callable[[Function], Function]:
    """Name the rule of a function on nodes. Row-major operands must give row-major results."""

    def register(function: Function) -> Function:
        RULES[function] = rule
        return function

    return register


def channels_last(rank: int) -> Shape:
    return 0, *range(2, rank), 1


class Strided(NamedTuple):
    shape: Shape
    strides: Shape
    is_tracked: bool = False

    def lies_in(self, order: Order = None) -> bool:
        """Whether its elements are packed in that order."""
        packed = ops.dense_strides(self.shape, order or range(len(self.shape)))
        triples = zip(self.shape, self.strides, packed, strict=True)
        return 0 in self.shape or all(size == 1 or a == b for size, a, b in triples)

    @property
    def is_channels_last(self) -> bool:
        """PyTorch's guess at the format of images or volumes. It allows gaps between elements, and
        goes by the strides of axes of size one too.
        """
        if len(self.shape) not in (4, 5) or 0 in self.shape or not self.strides[1]:
            return False
        least = 0
        for axis in reversed(channels_last(len(self.shape))):
            if self.strides[axis] < least or (axis == 0 and least == self.strides[1]):
                return False
            least = self.strides[axis] * self.shape[axis]
        return True

    def unsqueezed(self, axis: int) -> "Strided":
        shape, strides = self.shape, self.strides
        stride = shape[axis] * strides[axis] if shape else 1
        return Strided(
            (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:])
        )

    def broadcast(self, shape: Shape) -> Shape:
        """Its strides as an operand for a result of that shape."""
        extra = len(shape) - len(self.shape)
        triples = zip(self.shape, shape[extra:], self.strides, strict=True)
        return (0,) * extra + tuple(0 if own == 1 != size else n for own, size, n in triples)


def common_order(shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """The order of a result's axes, from its operands' strides after broadcasting.

    For each pair of axes, the first operand that has a stride along both decides.
    """

    def compared(inner: int, outer: int) -> int:
        for strides in operands:
            if strides[inner] and strides[outer]:
                if gap := strides[inner] - strides[outer]:
                    return gap
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    axes = list(reversed(range(len(shape))))
    for first in range(1, len(axes)):
        moving = first
        for place in reversed(range(first)):
            if (verdict := compared(axes[place], axes[moving])) < 0:
                break
            if verdict > 0:
                axes[place], axes[moving], moving = axes[moving], axes[place], place
    return axes[::-1]


def row_major(shape: Shape, *_: Any) -> Order:
    return None


def first_two_swapped(shape: Shape) -> Order:
    """As for [batch, length, ...] that PyTorch computes as [length, batch, ...]."""
    return 1, 0, *range(2, len(shape))


def elementwise(shape: Shape, *arguments: Any) -> Order:
    operands = [x for x in arguments if isinstance(x, Strided)]
    has_numbers = any(isinstance(x, NumberType) for x in arguments)
    if not has_numbers and all(x.shape == shape for x in operands):
        for order in [None, channels_last(4)] if len(shape) == 4 else [None]:
            if all(x.lies_in(order) for x in operands):
                return order
    return common_order(shape, [x.broadcast(shape) for x in operands])


def like_input(shape: Shape, input: Strided, *_: Any, **settings: Any) -> Order:
    """The order of a copy."""
    return common_order(shape, [input.broadcast(shape)])


def target_first(shape: Shape, input: Strided, target: Strided, *_: Any, **settings: Any) -> Order:
    """For a loss whose formula begins with its target."""
    return elementwise(shape, target, input) if shape else None


def input_format(shape: Shape, input: Strided, *_: Any, **settings: Any) -> Order:
    """Channels-last if the input is, and otherwise row-major."""
    return channels_last(len(shape)) if len(shape) > 3 and input.is_channels_last else None


def image_format(shape: Shape, dimensions: int, *operands: Strided) -> Order:
    """Channels-last if any operand is, once it has a batch and, if it is a sequence, a height."""

    def as_images(x: Strided) -> Strided:
        x = x.unsqueezed(0) if len(x.shape) == dimensions + 1 else x
        return x.unsqueezed(2) if dimensions == 1 else x

    if not any(as_images(x).is_channels_last for x in operands):
        return None
    return channels_last(len(shape)) if len(shape) > dimensions + 1 else (*range(1, len(shape)), 0)
