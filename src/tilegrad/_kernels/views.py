"""Where a tensor's elements lie in a buffer, and how view operations move coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Shape, dense_strides, squeezed

Coordinates = tuple[tl.Index, ...]


@dataclass(frozen=True)
class BufferView:
    """With several `copies`, which fill the buffer one after another, an element is their sum."""

    buffer: tl.Buffer
    strides: Shape
    offset: int = 0
    copies: int = 1

    def locate(self, at: Sequence[tl.Integer], copy: tl.Integer = 0) -> tl.Index:
        return tl.dot(at, self.strides) + self.offset + copy * (self.buffer.size // self.copies)


def unsqueeze(at: Sequence[tl.Index], shape: Shape) -> Coordinates:
    """Coordinates in `shape`, from those along its axes that are not ones."""
    remaining = iter(at)
    return tuple(tl.ZERO if size == 1 else next(remaining) for size in shape)


def squeeze(at: Sequence[tl.Index], shape: Shape) -> Coordinates:
    return tuple(index for index, size in zip(at, shape, strict=True) if size != 1)


def behind_view(node: Node, at: Coordinates) -> Coordinates:
    """The coordinates in a view's input of its element `at`."""
    shape = node.inputs[0].shape
    match node.op:
        case ops.Permute(axes):
            return tuple(at[axes.index(axis)] for axis in range(len(axes)))
        case ops.Expand():
            return tuple(tl.ZERO if size == 1 else i for i, size in zip(at, shape, strict=True))
        case ops.Slice(starts, steps):
            return tuple(i * step + start for i, start, step in zip(at, starts, steps, strict=True))
    assert isinstance(node.op, ops.Reshape)
    return reshaped(at, node.shape, shape)


def reshaped(at: Coordinates, source: Shape, shape: Shape) -> Coordinates:
    """The coordinates in `shape` of the element that is `at` in `source`, in row-major order."""
    if squeezed(source) == squeezed(shape):
        return unsqueeze(squeeze(at, source), shape)
    result: list[tl.Index] = []
    remaining = list(squeeze(at, source))
    for old, new in regrouped(squeezed(shape), squeezed(source)):
        run, remaining = remaining[: len(new)], remaining[len(new) :]
        result += tl.unravel(tl.dot(run, dense_strides(new, range(len(new)))), old)
    return unsqueeze(result, shape)


def regrouped(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """Two shapes of one size, without ones, cut into the shortest runs of equal size."""
    runs, old_start, new_start = [], 0, 0
    while old_start < len(old):
        i, j, left, right = old_start + 1, new_start + 1, old[old_start], new[new_start]
        while left != right:
            if left < right:
                left, i = left * old[i], i + 1
            else:
                right, j = right * new[j], j + 1
        runs.append((old[old_start:i], new[new_start:j]))
        old_start, new_start = i, j
    return runs
