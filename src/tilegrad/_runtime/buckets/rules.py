"""Each operation on padded tensors. A rule gives a result with at least its true elements."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, expand, where
from tilegrad._graph.ops import apply
from tilegrad._runtime.buckets.extents import (
    Extent,
    Integer,
    capacities,
    masked,
    merged,
    positions,
    reshaped,
    resized,
    taken,
)


class CannotPad(Exception):
    """The graph has to be compiled at its own sizes."""


class Padded(NamedTuple):
    node: Node
    extents: Sequence[Extent]

    def fitted(self, shape: Sequence[int], axes: Iterable[int] = (), fill: float = 0) -> Node:
        """In `shape`, with `fill` beyond the sizes of `axes`."""
        return resized(masked(self.node, self.extents, axes, fill), shape, fill)

    def clean(self, shape: Sequence[int], fill: float = 0) -> Node:
        """In `shape`, with `fill` in all its padding."""
        return self.fitted(shape, range(len(shape)), fill)

    def require_fixed(self, *axes: int) -> None:
        if any(self.extents[axis].varies for axis in axes):
            raise CannotPad


class Site(NamedTuple):
    """An operation with its padded `inputs`, and the `extents` and `dtype` of its result.

    `settings` stand for the op's starts, or its value.
    """

    op: Any
    inputs: Sequence[Padded]
    extents: Sequence[Extent]
    dtype: DType
    settings: Sequence[Any]

    @property
    def shape(self) -> ops.Shape:
        return capacities(self.extents)

    def node(self, inputs: Sequence[Node], shape: Sequence[int] | None = None) -> Node:
        return Node(self.op, inputs, self.shape if shape is None else shape, self.dtype)


def _pointwise(site: Site) -> Node:
    return site.node([x.fitted(site.shape) for x in site.inputs])


def _constant(site: Site) -> Node:
    is_given = site.settings and isinstance(site.settings[0], Node)
    return expand(site.settings[0], site.shape) if is_given else site.node([])


def _random(site: Site) -> Node:
    """An element's number depends on its true position, so padding changes no draw."""
    cut = len(site.extents) - (2 if site.op.kind == "scores" else 0)
    flat = [merged(site.extents[:cut]), *site.extents[cut:]]
    return reshaped(site.node([site.inputs[0].fitted([2])], capacities(flat)), flat, site.extents)


def _expand(site: Site) -> Node:
    (x,) = site.inputs
    kept = [1 if own == 1 else size for own, size in zip(x.node.shape, site.shape, strict=True)]
    return expand(x.fitted(kept), site.shape)


def _slice(site: Site) -> Node:
    x, starts, steps = site.inputs[0].node, list(site.settings), list(site.op.steps)
    room = list(x.shape)
    for axis, extent in enumerate(site.extents):
        if isinstance(starts[axis], Node) or (steps[axis] < 0 and extent.varies):
            x = taken(x, axis, ops.iota((extent.capacity,), 0) * steps[axis] + starts[axis])
            starts[axis], steps[axis], room[axis] = 0, 1, extent.capacity
        room[axis] = max(room[axis], starts[axis] + steps[axis] * (extent.capacity - 1) + 1)
    return ops.strided(resized(x, room), starts, steps, site.shape)


def _pad(site: Site) -> Node:
    (given,), starts, steps = site.inputs, list(site.settings), list(site.op.steps)
    fill, room = site.op.fill.value, list(site.shape)
    x = given.clean(given.node.shape, fill)
    for axis, extent in enumerate(given.extents):
        if isinstance(starts[axis], Node) or (steps[axis] < 0 and extent.varies):
            offsets = ops.iota((room[axis],), 0) - starts[axis]
            places = offsets if steps[axis] == 1 else apply("floordiv", offsets, steps[axis])
            hit = apply("eq", places * steps[axis], offsets) & (places >= 0)
            hit = ops.by_row(hit & (places < extent.capacity), x.rank - axis)
            x = taken(x, axis, places)
            x = where(hit, x, ops.constant(fill, x.shape, x.dtype))
            starts[axis], steps[axis] = 0, 1
        room[axis] = max(room[axis], starts[axis] + steps[axis] * (x.shape[axis] - 1) + 1)
    return ops.pad(x, starts, room, steps=steps, fill=fill)


def _concat(site: Site) -> Node:
    axis, shape = site.op.axis, site.shape
    parts = [x.fitted((*shape[:axis], x.node.shape[axis], *shape[axis + 1 :])) for x in site.inputs]
    leading = [x.extents[axis] for x in site.inputs[:-1]]
    joined = ops.concat(parts, axis)
    if not any(each.varies for each in leading):
        return joined
    place = number = ops.iota((shape[axis],), 0)
    end: Integer = 0
    for each in leading:
        end = end + each.size
        if each.varies:
            place += where(number >= end, each.capacity - each.size, 0)
    return taken(joined, axis, place)


def _lowest(dtype: DType) -> float:
    if dtype.is_floating_point:
        return -math.inf
    return 0 if dtype.itemsize == 1 else -(1 << (8 * dtype.itemsize - 1))


def _reduce(site: Site) -> Node:
    (x,), axes = site.inputs, site.op.axes
    fill = 0 if site.op.kind == "sum" else _lowest(x.node.dtype)
    return site.node([x.fitted(x.node.shape, axes, fill)], ops.reduced_shape(x.node, axes)[1])


def _moment(site: Site) -> Node:
    (x,), axes = site.inputs, site.op.axes
    count = merged([x.extents[axis] for axis in axes]).size
    if isinstance(count, int):
        return _reduce(site)

    def mean(values: Node) -> Node:
        return ops.sum_over(masked(values, x.extents, axes), axes) / cast(count, site.dtype)

    centred = x.node - mean(x.node)
    return mean(x.node) if site.op.kind == "mean" else mean(centred * centred)


def _matmul(site: Site) -> Node:
    (a, b), (*batch, rows, columns) = site.inputs, site.shape
    depth, last = min(a.node.shape[-1], b.node.shape[-2]), len(batch) + 1
    return site.node(
        [a.fitted((*batch, rows, depth), [last]), b.fitted((*batch, depth, columns), [last - 1])]
    )


def _windowed(
    window: ops.Window, images: Sequence[Extent], outputs: Sequence[Extent]
) -> tuple[ops.Window, ops.Shape]:
    """The window for the padded outputs, and the height and width that it then reaches."""
    window, image = replace(window, positions=capacities(outputs[2:4])), []  # type: ignore[arg-type]
    for axis in range(2):
        last = (window.positions[axis] - 1) * window.stride[axis] - window.padding[axis]
        reach = max(last + window.dilation[axis] * (window.size[axis] - 1) + 1, 1)
        varies = images[2 + axis].varies or outputs[2 + axis].varies
        image.append(reach if varies else images[2 + axis].capacity)
    return window, tuple(image)


def _convolution(site: Site) -> Node:
    op, all_extents = site.op, [site.extents, *(x.extents for x in site.inputs)]
    extents = dict(zip(op.roles, all_extents, strict=True))
    images, outputs, weights = extents["images"], extents["outputs"], extents["weights"]
    if any(each.varies for each in (*weights, images[1], outputs[1])):
        raise CannotPad
    window, image = _windowed(op.window, images, outputs)
    batch = min(images[0].capacity, outputs[0].capacity)
    shapes = {
        "images": (batch, images[1].capacity, *image),
        "outputs": (batch, *capacities(outputs[1:])),
        "weights": capacities(weights),
    }
    inputs = [x.clean(shapes[role]) for role, x in zip(op.roles[1:], site.inputs, strict=True)]
    return Node(replace(op, window=window), inputs, shapes[op.roles[0]], site.dtype)


def _patches(site: Site) -> Node:
    (x,), fill = site.inputs, site.op.fill.value
    window, image = _windowed(site.op.window, x.extents, site.extents)
    return ops.patches(x.fitted((*site.shape[:2], *image), [2, 3], fill), window, fill)


def _fold(site: Site) -> Node:
    (x,) = site.inputs
    window, image = _windowed(site.op.window, site.extents, x.extents)
    return ops.fold(x.fitted((*x.node.shape[:4], window.taps), [2, 3]), window, image)


def _clamped(indices: Node, rows: Extent) -> Node:
    if not isinstance(rows.size, Node):
        return indices
    indices = cast(indices, DType.int32) if indices.dtype is DType.uint8 else indices
    return apply("minimum", indices, cast(rows.size - 1, indices.dtype))


def _take(site: Site) -> Node:
    table, indices = site.inputs
    return ops.take(table.node, _clamped(indices.node, table.extents[0]))


def _scatter_add(site: Site) -> Node:
    values, indices = site.inputs
    count = values.node.shape[0]
    rows = _clamped(indices.clean([count]), site.extents[0])
    return site.node([values.fitted((count, site.shape[1]), [0]), rows])


def _attention(site: Site) -> list[Node]:
    """Padded keys get no weight, and padded queries no gradient."""
    q, k, v, bias, keep, *backward = site.inputs
    for each in q, k, v:
        each.require_fixed(1, 3)
    (batch, heads, queries, _), keys = q.node.shape, k.node.shape[2]
    scores = batch, heads, queries, keys
    inputs = [x.fitted((batch, x.node.shape[1], keys, x.node.shape[3]), [2]) for x in (k, v)]
    kept = keep.node
    is_finite = isinstance(kept.op, ops.Constant) and kept.shape == scores
    inputs += bias.fitted(scores, [2, 3], -math.inf), kept if is_finite else keep.clean(scores)
    for x, fill in zip(backward, [0, 0, 1, 0], strict=False):
        inputs.append(x.fitted((*scores[:3], x.node.shape[3]), [2], fill))
    results: list[Node] = site.op(q.fitted(q.node.shape, [2]), *inputs)
    return results


def _scan(site: Site) -> Node:
    """Added segments are empty. The initial rows move up, to follow the true rows of the steps."""
    weights, bias, given, initial, starts, lengths = site.inputs
    for each in weights, bias, given, initial:
        each.require_fixed(*range(1, each.node.rank))
    weights.require_fixed(0)
    bias.require_fixed(0)
    rows, count = given.extents[0], initial.node.shape[0]
    inputs = weights.node, bias.node, given.node, initial.node
    bounds = [x.clean([count]) for x in (starts, lengths)]
    scanned = site.node([*inputs, *bounds], (rows.capacity + count, *initial.node.shape[1:]))
    if not rows.varies:
        return scanned
    number = positions(site.shape[0], 0, 1)
    return ops.take(scanned, where(number < rows.size, number, number + rows.capacity - rows.size))


RULES: dict[type[ops.Op], Callable[[Site], Node | Sequence[Node]]] = {
    ops.Constant: _constant,
    ops.Iota: _pointwise,
    ops.Random: _random,
    ops.Elementwise: _pointwise,
    ops.Reshape: lambda site: reshaped(*site.inputs[0], site.extents),
    ops.Permute: lambda site: ops.permute(site.inputs[0].node, site.op.axes),
    ops.Expand: _expand,
    ops.Slice: _slice,
    ops.Pad: _pad,
    ops.Concat: _concat,
    ops.Sum: _reduce,
    ops.Max: _reduce,
    ops.ArgMax: _reduce,
    ops.Variance: _moment,
    ops.WelfordMean: _moment,
    ops.MatMul: _matmul,
    ops.Conv: _convolution,
    ops.ConvInputGrad: _convolution,
    ops.ConvWeightGrad: _convolution,
    ops.Patches: _patches,
    ops.Fold: _fold,
    ops.Take: _take,
    ops.ScatterAdd: _scatter_add,
    ops.Attention: _attention,
    ops.AttentionBackward: _attention,
    ops.Scan: _scan,
}
"""Any other whole operation is decomposed first. Any other primitive must keep its sizes."""
