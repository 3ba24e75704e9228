"""Reshapes sequences, images and volumes, batched or not, for windows to slide over."""

import operator
from collections.abc import Sequence
from typing import Any

from tilegrad._graph import ops
from tilegrad._graph.node import Node, Shape, reshape
from tilegrad._tensor.arguments import Sizes, operand
from tilegrad._tensor.axis_orders import Order, Strided, image_format
from tilegrad._tensor.ragged import RaggedNodes
from tilegrad.nn._windows.sliding import Sliding, slide

_SWAP = 0, 2, 1, 3
_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def per_axis(value: Sizes, dimensions: int, name: str) -> tuple[int, ...]:
    """One integer for each spatial dimension."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, dimensions):
        raise ValueError(f"{name} must be one integer or {dimensions}, not {value!r}")
    return tuple(map(operator.index, values)) * (dimensions // len(values))


def convolved_order(shape: Shape, dimensions: int, input: Strided, weight: Strided) -> Order:
    """PyTorch first makes a sequence contiguous."""
    is_copied = dimensions == 1 and not input.lies_in()
    return image_format(shape, dimensions, *([weight] if is_copied else [input, weight]))


def pooled_order(shape: Shape, input: Strided, dimensions: int, *_: Any) -> Order:
    """Most of PyTorch's pooling keeps channels last in sequences and images, but not in volumes."""
    return image_format(shape, dimensions, input) if dimensions < 3 else None


class Images:
    """`node` is the input as [n, c, h, w] or [n, c, d, h, w]. A sequence has a height of one."""

    def __init__(self, input: Node, dimensions: int, what: str) -> None:
        x = operand(input)
        if x.rank not in (dimensions + 1, dimensions + 2):
            axes = f"channels, {_AXES[dimensions]}"
            raise ValueError(
                f"{what} takes [batch, {axes}] or [{axes}], not shape {list(x.shape)}; "
                "add a missing dimension with unsqueeze"
            )
        self.input, self.dimensions = input, dimensions
        self.batch = x.shape[: -dimensions - 1]
        channels, *image = x.shape[-dimensions - 1 :]
        self.size: Shape = (1, *image) if dimensions == 1 else tuple(image)
        self.node = reshape(x, (*(self.batch or (1,)), channels, *self.size))

    def setting(self, value: Sizes, name: str, *, neutral: int = 1) -> Shape:
        """A value for each axis of `size`. For a sequence, the height's is `neutral`."""
        return (neutral, *per_axis(value, self.dimensions, name))[-len(self.size) :]

    @property
    def described(self) -> str:
        return str(list(self.input.shape))

    def slide(self, *settings: Shape) -> Sliding:
        """The window with a size, stride, padding before and after, and dilation."""
        return slide(self.size, *settings)

    def restored(self, y: Node) -> Node:
        """The result, with as many dimensions as the input."""
        shape = (*self.batch, y.shape[1], *y.shape[-self.dimensions :])
        return reshape(y, shape)

    def unfolded(self, seen: Node) -> Node:
        """[n, c, p, q, taps] as a column for each window."""
        _, channels, rows, columns, taps = seen.shape
        shape = (*self.batch, channels * taps, rows * columns)
        return reshape(ops.permute(seen, (0, 1, 4, 2, 3)), shape)


class RaggedImages:
    """A ragged batch as one tall image, with its sequences one below the other.

    `slide` inserts gaps between them, so that no kept window covers two sequences.
    """

    def __init__(self, input: RaggedNodes, dimensions: int, what: str) -> None:
        self.input, self.dimensions, self.described = input, dimensions, repr(input)
        self._values = input.items(what, *("channels", "height")[:dimensions])
        self._segments = input.segments

    @property
    def node(self) -> Node:
        rows, channels, *height = self._values.shape
        return ops.permute(reshape(self._values, (1, rows, channels, *(height or [1]))), _SWAP)

    def setting(self, value: Sizes, name: str, *, neutral: int = 1) -> Shape:
        values = (*per_axis(value, self.dimensions, name), neutral)
        return values[:2]

    def slide(self, *settings: Shape) -> Sliding:
        size, stride, before, after, dilation = settings
        reach = dilation[0] * (size[0] - 1) + 1
        slide((reach, self.node.shape[3]), *settings)  # For its checks.
        margins = before[0], after[0]
        self._values, self._segments = ops.spaced(
            self._values, self._segments, reach, stride[0], margins
        )
        image = self.node.shape[2:]
        return slide(image, size, stride, (0, before[1]), (0, after[1]), dilation)

    def restored(self, y: Node) -> RaggedNodes:
        y = ops.permute(y, _SWAP)
        return RaggedNodes(reshape(y, y.shape[1 : 2 + self.dimensions]), self._segments)

    def unfolded(self, seen: Node) -> RaggedNodes:
        """[1, c, p, q, taps] as sequences of windows."""
        _, channels, rows, columns, taps = seen.shape
        y = reshape(ops.permute(seen, (0, 2, 3, 1, 4)), (rows * columns, channels * taps))
        each = self._segments
        windows = ops.Segments(each.starts * columns, each.lengths * columns, each.steps * columns)
        return RaggedNodes(y, windows)


def as_images(input: Node | RaggedNodes, dimensions: int, what: str) -> Images | RaggedImages:
    if isinstance(input, RaggedNodes):
        if dimensions == 3:
            raise TypeError(f"{what} takes a tensor, and no ragged batch")
        return RaggedImages(input, dimensions, what)
    return Images(input, dimensions, what)
