"""Brings sequences and images, batched or not, to the one form that windows slide over."""

import operator
from collections.abc import Sequence

from tilegrad._graph.node import Node, reshape
from tilegrad._graph.ops import Pair
from tilegrad._tensor.core import read, result
from tilegrad._tensor.tensor import Tensor

Size = int | Sequence[int]


def per_axis(value: Size, dimensions: int, name: str) -> tuple[int, ...]:
    """One integer for each spatial dimension."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, dimensions):
        raise ValueError(f"{name} must be one integer or {dimensions}, not {value!r}")
    return tuple(map(operator.index, values)) * (dimensions // len(values))


class Images:
    """`node` is the input as [n, c, h, w]. A sequence is an image of height one."""

    def __init__(self, input: Tensor, dimensions: int, what: str) -> None:
        x = read(input)
        if x.rank not in (dimensions + 1, dimensions + 2):
            axes = "channels, length" if dimensions == 1 else "channels, height, width"
            raise ValueError(
                f"{what} takes [batch, {axes}] or [{axes}], not shape {list(x.shape)}; "
                "add a missing dimension with unsqueeze"
            )
        self.input, self.dimensions = input, dimensions
        self.batch = x.shape[: -dimensions - 1]
        channels, *image = x.shape[-dimensions - 1 :]
        self.size: Pair = (1, image[0]) if dimensions == 1 else (image[0], image[1])
        self.node = reshape(x, (*(self.batch or (1,)), channels, *self.size))

    def pair(self, value: Size, name: str, *, neutral: int = 1) -> Pair:
        """A setting for height and width. For a sequence, the height's is `neutral`."""
        values = (neutral, *per_axis(value, self.dimensions, name))
        return values[-2], values[-1]

    def restored(self, y: Node, *others: object) -> Tensor:
        """The result, with as many dimensions as the input."""
        shape = (*self.batch, y.shape[1], *y.shape[-self.dimensions :])
        return result(reshape(y, shape), self.input, *others)
