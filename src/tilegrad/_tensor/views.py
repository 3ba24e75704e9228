"""Views: the same elements in another shape, or a part of them.

A tensor is a cell seen through a chain of views. A read replays the chain and a write inverts it,
so the compiler only ever sees values that never change. Views are made once for each shape and
setting, and compare by identity. A slice's starts are kept beside it, since they may vary.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Shape, constant, expand, reshape, where
from tilegrad._runtime import effects
from tilegrad._runtime.operations import TensorType, type_of
from tilegrad._tensor.arguments import axis_of
from tilegrad._tensor.axis_orders import Strided
from tilegrad._tensor.operations.indexing import selected

Starts = Sequence[Any]
"""An integer, or a scalar node, for each axis that a slice cuts."""
_cached = functools.lru_cache(maxsize=8192)


@dataclass(frozen=True, eq=False)
class TensorView(ABC):
    source: TensorType
    type: TensorType

    @abstractmethod
    def read(self, x: Node, starts: Starts) -> Node: ...

    @abstractmethod
    def write(self, x: Node, part: Node, starts: Starts) -> Node:
        """`x`, with `part` in place of what this view shows of it."""

    @abstractmethod
    def on_host(self, array: Array, starts: Starts) -> Array: ...

    @abstractmethod
    def strides(self, before: Shape) -> Shape | None:
        """PyTorch's strides after this view, given those `before`, or None if it would copy."""

    @property
    def start_count(self) -> int:
        return 0


class ViewStep(NamedTuple):
    view: TensorView
    starts: tuple[int, ...] = ()


def _reshaped_strides(source: Shape, before: Shape, shape: Shape) -> Shape | None:
    """Each new axis must lie within a run of old axes that is evenly spaced."""
    if not math.prod(shape):
        return ops.dense_strides(shape, range(len(shape)))
    old = [pair for pair in zip(source, before, strict=True) if pair[0] != 1]
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, stride = old.pop()
        while left % size:
            outer, outer_stride = old.pop()
            if outer_stride != left * stride:
                return None
            left *= outer
        strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(strides))


@dataclass(frozen=True, eq=False)
class ReshapeView(TensorView):
    def read(self, x: Node, starts: Starts) -> Node:
        return reshape(x, self.type.shape)

    def write(self, x: Node, part: Node, starts: Starts) -> Node:
        return reshape(part, x.shape)

    def on_host(self, array: Array, starts: Starts) -> Array:
        return array.reshape(self.type.shape)

    def strides(self, before: Shape) -> Shape | None:
        return _reshaped_strides(self.source.shape, before, self.type.shape)


@dataclass(frozen=True, eq=False)
class PermuteView(TensorView):
    axes: Shape

    def read(self, x: Node, starts: Starts) -> Node:
        return ops.permute(x, self.axes)

    def write(self, x: Node, part: Node, starts: Starts) -> Node:
        return ops.permute(part, ops.inverse(self.axes))

    def on_host(self, array: Array, starts: Starts) -> Array:
        return array.transpose(self.axes)

    def strides(self, before: Shape) -> Shape:
        return tuple(before[axis] for axis in self.axes)


@dataclass(frozen=True, eq=False)
class ExpandView(TensorView):
    def read(self, x: Node, starts: Starts) -> Node:
        return expand(x, self.type.shape)

    def write(self, x: Node, part: Node, starts: Starts) -> Node:
        raise RuntimeError(
            f"a tensor that was expanded to {list(self.type.shape)} cannot be written to, since "
            "its elements share memory; clone it first"
        )

    def on_host(self, array: Array, starts: Starts) -> Array:
        return np.broadcast_to(array, self.type.shape)

    def strides(self, before: Shape) -> Shape:
        return Strided(self.source.shape, before).broadcast(self.type.shape)


@dataclass(frozen=True, eq=False)
class SliceView(TensorView):
    """It cuts `axes` of the shape `whole` down to `sizes`, by `steps`, and then drops or adds ones.

    `whole` is its source's shape or, for the first view of a chain, any with as many elements.
    """

    whole: Shape
    axes: Shape
    steps: Shape
    sizes: Shape

    @property
    def start_count(self) -> int:
        return len(self.axes)

    @property
    def takes_rows(self) -> bool:
        return self.axes == (0,) and self.steps[0] == 1 and self.type.nbytes > 0

    def _fixed(self, starts: Starts) -> tuple[list[int], list[int], dict[int, Node]]:
        """The starts and steps with the varying axes left whole, and those axes' starts."""
        given = dict(zip(self.axes, starts, strict=True))
        varying = {axis: x for axis, x in given.items() if isinstance(x, Node)}
        own = range(len(self.sizes))
        firsts = [0 if axis in varying else given.get(axis, 0) for axis in own]
        return firsts, [1 if axis in varying else self.steps[axis] for axis in own], varying

    def read(self, x: Node, starts: Starts) -> Node:
        firsts, steps, varying = self._fixed(starts)
        x = reshape(x, self.whole)
        for axis, start in varying.items():
            x = selected(x, axis, ops.iota((self.sizes[axis],), 0) * self.steps[axis] + start)
        return reshape(ops.strided(x, firsts, steps, self.sizes), self.type.shape)

    def write(self, x: Node, part: Node, starts: Starts) -> Node:
        firsts, steps, varying = self._fixed(starts)
        x, part, inside = (
            reshape(x, self.whole),
            reshape(part, self.sizes),
            constant(True, (), DType.bool),
        )
        for axis, start in varying.items():
            offsets = ops.iota((x.shape[axis],), 0) - start
            places = ops.apply("floordiv", offsets, self.steps[axis])
            hit = ops.apply("eq", places * self.steps[axis], offsets)
            hit = hit & (offsets >= 0) & (places < self.sizes[axis])
            inside = inside & reshape(hit, (hit.size,) + (1,) * (x.rank - 1 - axis))
            part = selected(part, axis, places)
        inside = ops.pad(expand(inside, part.shape), firsts, x.shape, steps=steps)
        changed = where(inside, ops.pad(part, firsts, x.shape, steps=steps), x)
        return reshape(changed, self.source.shape)

    def on_host(self, array: Array, starts: Starts) -> Array:
        key: list[Any] = [slice(None)] * len(self.whole)
        for axis, start in zip(self.axes, starts, strict=True):
            key[axis] = slice(start, start + self.sizes[axis] * self.steps[axis], self.steps[axis])
        part: Array = array.reshape(self.whole)[(*key, ...)].reshape(self.type.shape)
        return part

    def strides(self, before: Shape) -> Shape | None:
        if self.whole != self.source.shape:
            before = ops.dense_strides(self.whole, range(len(self.whole)))
        strides = tuple(stride * step for stride, step in zip(before, self.steps, strict=True))
        if self.sizes == self.type.shape:
            return strides
        return _reshaped_strides(self.sizes, strides, self.type.shape)


@dataclass(frozen=True, eq=False)
class UnfoldView(TensorView):
    """Windows that are `step` apart along `axis`. Their elements make a new last axis."""

    axis: int
    step: int

    def read(self, x: Node, starts: Starts) -> Node:
        axis, shape = self.axis, (self.type.shape[self.axis], self.type.shape[-1])
        windows = selected(x, axis, ops.iota(shape, 0) * self.step + ops.iota(shape, 1))
        return ops.permute(windows, [*range(axis + 1), *range(axis + 2, windows.rank), axis + 1])

    def write(self, x: Node, part: Node, starts: Starts) -> Node:
        raise RuntimeError("the windows from unfold cannot be written to; clone them first")

    def on_host(self, array: Array, starts: Starts) -> Array:
        windows = np.lib.stride_tricks.sliding_window_view(array, self.type.shape[-1], self.axis)
        return windows[(*[slice(None)] * self.axis, slice(None, None, self.step))]

    def strides(self, before: Shape) -> Shape:
        own = before[self.axis]
        return (*before[: self.axis], own * self.step, *before[self.axis + 1 :], own)


def completed(sizes: Sequence[int], shape: Sequence[int]) -> list[int]:
    """`sizes`, with its -1 replaced so that it has as many elements as `shape`."""
    total, known = math.prod(shape), math.prod(size for size in sizes if size != -1)
    if -1 in sizes and (sizes.count(-1) > 1 or known <= 0 or total % known):
        raise ValueError(
            f"cannot reshape {list(shape)} ({total} elements) to {list(sizes)}: "
            "one size may be -1, and the product of the others must divide the elements"
        )
    return [total // known if size == -1 else size for size in sizes]


@_cached
def reshaping(source: TensorType, sizes: Shape) -> ViewStep:
    shape = reshape(source.placeholder(), completed(sizes, source.shape)).shape
    return ViewStep(ReshapeView(source, type_of(shape, source.dtype)))


@_cached
def permuting(source: TensorType, dims: Shape) -> ViewStep:
    axes = tuple(axis_of(dim, source.shape) for dim in dims)
    shape = ops.permute(source.placeholder(), axes).shape
    return ViewStep(PermuteView(source, type_of(shape, source.dtype), axes))


@_cached
def transposing(source: TensorType, dim0: int, dim1: int) -> ViewStep:
    first, second = axis_of(dim0, source.shape), axis_of(dim1, source.shape)
    exchanged = {first: second, second: first}
    return permuting(source, tuple(exchanged.get(axis, axis) for axis in range(len(source.shape))))


@_cached
def expanding(source: TensorType, wanted: Shape) -> ViewStep:
    own = (-1,) * (len(wanted) - len(source.shape)) + source.shape
    sizes = [old if new == -1 else new for new, old in zip(wanted, own, strict=False)]
    if min(sizes, default=0) < 0:
        raise ValueError(
            f"cannot expand {list(source.shape)} to {list(wanted)}: -1 keeps a size, "
            "so a new dimension needs a size of its own"
        )
    shape = expand(source.placeholder(), sizes).shape
    if math.prod(shape) == math.prod(source.shape):
        return reshaping(source, shape)
    return ViewStep(ExpandView(source, type_of(shape, source.dtype)))


@_cached
def unfolding(source: TensorType, dim: int, size: int, step: int) -> ViewStep:
    axis, shape = axis_of(dim, source.shape, scalar=False), list(source.shape)
    if not (1 <= size <= shape[axis] and step >= 1):
        raise ValueError(f"windows of {size}, {step} apart, do not fit dimension {dim} of {shape}")
    shape[axis] = (shape[axis] - size) // step + 1
    return ViewStep(UnfoldView(source, type_of((*shape, size), source.dtype), axis, step))


@_cached
def _slice(source: TensorType, axes: Shape, steps: Shape, sizes: Shape, shape: Shape) -> SliceView:
    return SliceView(source, type_of(shape, source.dtype), source.shape, axes, steps, sizes)


@_cached
def after_reshape(source: TensorType, view: SliceView) -> SliceView:
    """A reshape of `source` and a slice as one view, so that its rows can be copied out."""
    return replace(view, source=source)


def slicing(source: TensorType, ranges: Sequence[range], shape: Sequence[int]) -> ViewStep:
    """A range for each axis. `shape` is their lengths, with ones dropped or added."""
    sizes = tuple(map(len, ranges))
    axes = tuple([axis for axis, size in enumerate(source.shape) if sizes[axis] != size])
    if not axes:
        return reshaping(source, tuple(shape))
    steps = tuple([each.step if len(each) > 1 else 1 for each in ranges])
    starts = tuple([ranges[axis].start if sizes[axis] else 0 for axis in axes])
    return ViewStep(_slice(source, axes, steps, sizes, tuple(shape)), starts)


def viewed(view: TensorView, x: Node, *starts: Any) -> Node:
    effects.saves_nothing()
    return view.read(x, starts)


def written(chain: tuple[TensorView, ...], x: Node, part: Node, *starts: Any) -> Node:
    """`x`, with `part` in place of what the chain shows of it. `starts` are all its slices'."""
    effects.saves_nothing()
    stages = []
    for view in chain:
        own, starts = starts[: view.start_count], starts[view.start_count :]
        stages.append((view, x, own))
        x = view.read(x, own)
    for view, whole, own in reversed(stages):
        part = view.write(whole, part, own)
    return part
