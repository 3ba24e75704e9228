"""Constants, and the operators that rearrange, pick or pad elements."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, broadcast_shapes, constant, expand, reshape, where
from tilegrad._tensor.arguments import axes_of, axis_of
from tilegrad._tensor.operations.indexing import checked_indices, gathered, selected
from tilegrad._tensor.operations.rearranging import repeated
from tilegrad._tensor.views import completed
from tilegrad.nn._windows.padding import padded
from tilegrad.onnx._scope import Scope

Ints = Sequence[int]
_BORDERS = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def literal(
    scope: Scope,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Node:
    integers = None if value_ints is None else np.array(value_ints, np.int64)
    (given,) = (x for x in (value, value_float, value_floats, value_int, integers) if x is not None)
    return scope.constant(given)


def constant_of_shape(shape: Ints, *, value: Array | None = None) -> Node:
    value = np.zeros(1, np.float32) if value is None else value
    return expand(constant(value.item(), (), dtypes.from_numpy(value.dtype)), shape)


def range_of(scope: Scope, start: Node, limit: float, delta: float, *, stash_type: int = 1) -> Node:
    length = max(math.ceil((limit - scope.value(start)) / delta), 0)
    return ops.iota([length], 0, start.dtype) * delta + start


def shape_of(scope: Scope, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return scope.constant(np.array(x.shape[start:end], np.int64))


def size_of(scope: Scope, x: Node) -> Node:
    return scope.constant(np.int64(x.size))


def reshape_to(scope: Scope, x: Node, shape: Ints, *, allowzero: int = 0) -> Node:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)]
    return reshape(x, completed(scope.rebatched(x, sizes), x.shape))


def flatten(x: Node, *, axis: int = 1) -> Node:
    if abs(axis) > x.rank:
        raise IndexError(f"{list(x.shape)} cannot be flattened at axis {axis}")
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(x: Node, axes: Ints | None = None) -> Node:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = axes_of(axes, x.shape) if axes else ones
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Node, axes: Ints) -> Node:
    shape = list(x.shape)
    for axis in sorted(axis_of(each, x.shape + (1,) * len(axes)) for each in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def expand_to(x: Node, shape: Ints) -> Node:
    return expand(x, broadcast_shapes(x.shape, tuple(shape)))


def tile(x: Node, repeats: Ints) -> Node:
    if len(repeats) != x.rank:
        raise ValueError(f"{list(repeats)} is not one count for each axis of {list(x.shape)}")
    return repeated(x, repeats)


def split(
    scope: Scope, x: Node, split: Ints = (), *, axis: int = 0, num_outputs: int | None = None
) -> list[Node]:
    axis = axis_of(axis, x.shape)
    size = x.shape[axis]
    share = -(-size // (num_outputs or scope.output_count))
    lengths = split or [max(0, min(share, size - share * n)) for n in range(scope.output_count)]
    if sum(lengths) != size or min(lengths) < 0:
        raise ValueError(f"parts of {lengths} do not add up to axis {axis} of {list(x.shape)}")
    parts = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return [ops.narrow(x, axis, start, length) for start, length in parts]


def slice_of(x: Node, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Node:
    ranges = [range(size) for size in x.shape]
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        ranges[axis] = ranges[axis][max(start, -x.shape[axis]) : end : step]
    starts = [each.start if each else 0 for each in ranges]
    steps = [each.step if len(each) > 1 else 1 for each in ranges]
    return ops.strided(x, starts, steps, [len(each) for each in ranges])


def _checked(scope: Scope, indices: Node, size: int) -> Node:
    if indices not in scope.known:
        return checked_indices(indices, size, negative=True)
    places = scope.known[indices]
    if ((places < -size) | (places >= size)).any():
        raise IndexError(f"an index is out of range for an axis of size {size}")
    return scope.constant(np.where(places < 0, places + size, places))


def gather(scope: Scope, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = axis_of(axis, x.shape, scalar=False)
    return selected(x, axis, _checked(scope, indices, x.shape[axis]))


def gather_elements(scope: Scope, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = axis_of(axis, x.shape, scalar=False)
    return gathered(x, axis, _checked(scope, indices, x.shape[axis]))


def pad(
    x: Node,
    pads: Ints,
    constant_value: float | list[float] | None = None,
    axes: Ints = (),
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0,
) -> Node:
    axes, widths = axes or range(x.rank), [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = before, after
    pads = [width for pair in widths[::-1] for width in pair]
    if mode == "constant":
        fill = value if constant_value is None else np.ravel(constant_value).item()
        return padded(x, pads, mode, fill)
    cropped = padded(x, [min(width, 0) for width in pads], "constant")
    return padded(cropped, [max(width, 0) for width in pads], _BORDERS[mode])


def triangle(x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    offset = ops.iota(x.shape, x.rank - 1, DType.int64) - ops.iota(x.shape, x.rank - 2)
    return where(offset >= (k or 0) if upper else offset <= (k or 0), x, False)


def depth_to_space(x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Node:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        y = ops.permute(reshape(x, (n, b, b, c // b**2, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        y = ops.permute(reshape(x, (n, c // b**2, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return reshape(y, (n, c // b**2, h * b, w * b))


def space_to_depth(x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Node:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    y = ops.permute(reshape(x, (n, c, h // b, b, w // b, b)), order)
    return reshape(y, (n, c * b**2, h // b, w // b))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: ops.concat(parts, axis_of(axis, parts[0].shape)),
    "Constant": literal,
    "ConstantOfShape": constant_of_shape,
    "DepthToSpace": depth_to_space,
    "Expand": expand_to,
    "Flatten": flatten,
    "Gather": gather,
    "GatherElements": gather_elements,
    "Pad": pad,
    "Range": range_of,
    "Reshape": reshape_to,
    "Shape": shape_of,
    "Size": size_of,
    "Slice": slice_of,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": lambda x, *, perm=(): ops.permute(x, perm or range(x.rank)[::-1]),
    "Trilu": triangle,
    "Unsqueeze": unsqueeze,
}
