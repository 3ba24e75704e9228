"""Windows over images or volumes, in terms of the graph's windows, which have two axes.

A volume [n, c, d, h, w] is an image in two ways: as its planes [n * d, c, h, w], and as its columns
[n, c, d, h * w]. With channels last in memory, neither needs a copy. A window of three axes is one
over the planes and then one down the columns.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from tilegrad._graph import ops
from tilegrad._graph.node import Node, Operand, Shape, cast, reshape, where
from tilegrad._graph.ops import Pair, apply

_SWAP = 0, 2, 1, 3, 4


def _last_two(values: Sequence[int]) -> Pair:
    return values[-2], values[-1]


@dataclass(frozen=True)
class Sliding:
    """As `ops.Window`, with two axes or three."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    positions: Shape

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def plane(self) -> ops.Window:
        """The window over the last two axes."""
        return ops.Window(*map(_last_two, astuple(self)))

    def down(self, columns: int) -> ops.Window:
        """The window along the depth, for the volume seen as an image of `columns` columns."""
        size, stride, padding, dilation, positions = (each[0] for each in astuple(self))
        return ops.Window((size, 1), (stride, 1), (padding, 0), (dilation, 1), (positions, columns))

    def keeps(self, axis: int, length: int) -> bool:
        """Whether the window is the identity along `axis`, whose size is `length`."""
        settings = self.size[axis], self.stride[axis], self.padding[axis], self.positions[axis]
        return settings == (1, 1, 0, length)


def slide(
    image: Shape,
    size: Shape,
    stride: Shape,
    before: Shape,
    after: Shape,
    dilation: Shape,
    *,
    ceil_mode: bool = False,
) -> Sliding:
    """The window of `size` over an image or a volume that is padded with `before` and `after`."""
    settings = size, stride, before, after, dilation
    positions: Shape = ops.slide(
        image[-2:], *map(_last_two, settings), ceil_mode=ceil_mode
    ).positions
    if len(image) == 3:
        pairs = [(each[0], n) for each, n in zip(settings, (1, 1, 0, 0, 1), strict=True)]
        try:
            down = ops.slide((image[0], 1), *pairs, ceil_mode=ceil_mode)
        except ValueError as error:
            raise ValueError(f"along the depth of {list(image)}, {error}") from None
        positions = (down.positions[0], *positions)
    return Sliding(size, stride, before, dilation, positions)


def planes(x: Node) -> Node:
    n, c, d, h, w = x.shape
    return reshape(ops.permute(x, _SWAP), (n * d, c, h, w))


def from_planes(y: Node, count: int, depth: int) -> Node:
    return ops.permute(reshape(y, (count, depth, *y.shape[1:])), _SWAP)


def columns(x: Node) -> Node:
    return reshape(x, (*x.shape[:3], math.prod(x.shape[3:])))


def from_columns(y: Node, plane: Sequence[int]) -> Node:
    return reshape(y, (*y.shape[:3], *plane))


def stacked(x: Node, window: Sliding) -> Node:
    """For each position along the depth, the planes that it sees: [n, positions, taps, c, h, w]."""
    seen = ops.patches(columns(x), window.down(math.prod(x.shape[3:])))
    seen = ops.permute(seen, (0, 2, 4, 1, 3))
    return reshape(seen, (*seen.shape[:4], *x.shape[3:]))


def unstacked(x: Node, window: Sliding, depth: int) -> Node:
    """The transpose of `stacked`, which adds up the planes that fall on one another."""
    count = math.prod(x.shape[4:])
    terms = ops.permute(reshape(x, (*x.shape[:4], count)), (0, 3, 1, 4, 2))
    return from_columns(ops.fold(terms, window.down(count), (depth, count)), x.shape[4:])


def patches(x: Node, window: Sliding) -> Node:
    """[n, c, *positions, taps]: what each position sees, with zeros for padding."""
    if x.rank == 4:
        return ops.patches(x, window.plane)
    seen = stacked(x, window)
    n, positions, taps, c, h, w = seen.shape
    seen = ops.patches(reshape(seen, (n * positions * taps, c, h, w)), window.plane)
    seen = ops.permute(reshape(seen, (n, positions, taps, *seen.shape[1:])), (0, 3, 1, 4, 5, 2, 6))
    return reshape(seen, (n, c, *window.positions, window.taps))


def fold(x: Node, window: Sliding, image: Shape) -> Node:
    """The transpose of `patches`."""
    if len(image) == 2:
        return ops.fold(x, window.plane, image)
    (n, c, positions, p, q, _), taps, inner = x.shape, window.size[0], window.plane.taps
    terms = ops.permute(reshape(x, (n, c, positions, p, q, taps, inner)), (0, 2, 5, 1, 3, 4, 6))
    y = ops.fold(reshape(terms, (n * positions * taps, c, p, q, inner)), window.plane, image[1:])
    return unstacked(reshape(y, (n, positions, taps, *y.shape[1:])), window, image[0])


def avg_pool(x: Node, window: Sliding, divisor: Operand) -> Node:
    """Each window's sum, widened, over a divisor that broadcasts to the positions."""
    if x.rank == 4:
        return ops.avg_pool(x, window.plane, divisor)
    sums = from_planes(ops.avg_pool(planes(x), window.plane, 1), x.shape[0], x.shape[2])
    plane = sums.shape[3:]
    if not window.keeps(0, x.shape[2]):
        sums = from_columns(ops.avg_pool(columns(sums), window.down(math.prod(plane)), 1), plane)
    return sums / divisor


def max_pool(x: Node, window: Sliding) -> Node:
    if x.rank == 4:
        return ops.max_pool(x, window.plane)
    y = from_planes(ops.max_pool(planes(x), window.plane), x.shape[0], x.shape[2])
    if window.keeps(0, x.shape[2]):
        return y
    return from_columns(ops.max_pool(columns(y), window.down(math.prod(y.shape[3:]))), y.shape[3:])


def _max_pool_plane(x: Node, window: ops.Window, indices: Node) -> tuple[Node, Node]:
    """`max_pool_with_indices` for a window of two axes."""
    largest, winners = ops.MaxPool(window)(x)
    seen = ops.patches(ops.expand(indices, x.shape), window)
    chosen = where(apply("eq", ops.iota(seen.shape, 4, winners.dtype), winners), seen, 0)
    return largest, cast(reshape(ops.reduce("max", chosen, [4]), largest.shape), indices.dtype)


def max_pool_with_indices(x: Node, window: Sliding, indices: Node) -> tuple[Node, Node]:
    """The maxima, and the element of `indices` at each maximum.

    `indices` broadcasts to `x`, and is not negative.
    """
    if x.rank == 4:
        return _max_pool_plane(x, window.plane, indices)
    flat = _max_pool_plane(planes(x), window.plane, planes(ops.expand(indices, x.shape)))
    y, indices = (columns(from_planes(each, x.shape[0], x.shape[2])) for each in flat)
    y, indices = _max_pool_plane(y, window.down(y.shape[3]), indices)
    return from_columns(y, window.positions[1:]), from_columns(indices, window.positions[1:])


def pixel_numbers(image: Shape) -> Node:
    """Each pixel's row-major index, as [1, 1, *image]."""
    return reshape(ops.iota([math.prod(image)], 0), (1, 1, *image))
