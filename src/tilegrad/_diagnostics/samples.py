"""Test operands for a product of any size, and its exact result at sampled positions.

Operands are small integers, so every order of summing gives the same float32. They repeat with a
prime period, which no stride shares. So an element follows from its offset, and no copy is kept.
"""

import functools

import numpy as np

from tilegrad import _lang as tl
from tilegrad._graph import dtypes, reference
from tilegrad._graph.dtypes import Array
from tilegrad._kernels.matmul.problem import Axes, Product
from tilegrad._kernels.views import BufferView

PERIOD = 1_000_003
MOST_TERMS = 1 << 21
"""About so many elements of each operand are read for one sample."""


@functools.cache
def _period() -> Array:
    return np.random.default_rng(0).integers(-2, 3, PERIOD).astype(np.float64)


def fill_values(buffer: tl.Buffer, *, operand: bool) -> Array:
    """A buffer's test data: the periodic integers for an operand, else 1 or 2, or integer zeros.

    Other floats are positive because they may be variances, and integers may be error flags.
    """
    values = _period()[: buffer.size]
    if not operand:
        values = np.where(values > 0, 2, 1) if buffer.dtype.is_floating_point else np.zeros(1)
    return np.resize(values.astype(dtypes.to_numpy(buffer.dtype)), buffer.size)


def _offsets(axes: Axes, positions: Array) -> Array:
    offsets: Array = np.dot(axes.strides, np.unravel_index(positions, axes.shape))
    return offsets


def _windows(product: Product, start: int, rows: Array, columns: Array) -> Array:
    """Those rows and columns of the matrix of windows."""
    a, window = product.a, product.a.window
    offsets = start + a.corner + _offsets(a.rows, rows)[:, None] + _offsets(a.columns, columns)
    values: Array = _period()[offsets % PERIOD]
    _, *positions = np.unravel_index(rows, a.rows.shape)
    taps = np.unravel_index(columns, a.columns.shape)
    for axis in range(2):
        pixels = positions[axis][:, None] * window.stride[axis] + taps[axis] * window.dilation[axis]
        pixels -= window.padding[axis]
        values *= (pixels >= 0) & (pixels < a.shape[2 + axis])
    return values


def _sampled_positions(size: int, count: int) -> Array:
    """Sorted positions below `size`: the first, the last, and up to `count` random ones."""
    return np.unique([0, size - 1, *np.random.default_rng(size).integers(0, size, count)])


def sample(product: Product, result: BufferView) -> tuple[Array, Array]:
    """Some offsets in the result's buffer, and the exact value at each, in float64."""
    groups = _sampled_positions(product.groups, 1)
    count = int(np.clip(MOST_TERMS // (len(groups) * max(product.k, 1)), 2, 64))
    rows, columns = _sampled_positions(product.m, count), _sampled_positions(product.n, count)
    depth = np.arange(product.k)

    def locate(*site: int) -> int:
        return result.locate(product.place(*(tl.Index(int(each)) for each in site))).constant

    offsets, values = [], []
    for group in groups:
        down = np.array([locate(group, row, 0) for row in rows])
        across = np.array([locate(group, 0, column) for column in columns]) - locate(group, 0, 0)
        offsets.append(down[:, None] + across)
        start, b = product.a.groups.locate(int(group)).constant, product.b
        if product.transposed:
            left = _windows(product, start, depth, rows).T
        else:
            left = _windows(product, start, rows, depth)
        start = b.offset + b.groups.locate(int(group)).constant
        places = start + _offsets(b.rows, depth)[:, None] + _offsets(b.columns, columns)
        values.append(left @ _period()[places % PERIOD])
    return np.ravel(offsets), reference.held_as(np.ravel(values), product.dtype)
