"""How each node lies in memory, should it be stored, and how views stride over what is."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Shape, dense_strides, squeezed
from tilegrad._kernels.views import regrouped

CHANNELS_LAST = (0, 2, 3, 1)


class Need(IntEnum):
    """How much an order matters. Of a node's inputs, the neediest passes its order on."""

    ANY = 0
    WEAK = 1
    FIRM = 2


class Layout(NamedTuple):
    """`order` lists the axes from outermost to innermost."""

    order: Shape
    need: Need


@dataclass(frozen=True)
class Strided:
    """A view as strides over `base`, which is no view."""

    base: Node
    strides: Shape
    offset: int = 0


def _reshaped(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    remaining = [stride for size, stride in zip(old, strides, strict=True) if size != 1]
    found: list[int] = []
    for before, after in regrouped(squeezed(old), squeezed(new)):
        run, remaining = remaining[: len(before)], remaining[len(before) :]
        if run != [each * run[-1] for each in dense_strides(before, range(len(before)))]:
            return None
        found += [each * run[-1] for each in dense_strides(after, range(len(after)))]
    return tuple(0 if size == 1 else found.pop(0) for size in new)


def through_view(node: Node, source: Strided) -> Strided | None:
    old, strides, offset = node.inputs[0].shape, source.strides, source.offset
    match node.op:
        case ops.Permute(axes):
            strides = tuple(strides[axis] for axis in axes)
        case ops.Expand():
            strides = tuple(
                0 if size == 1 else each for each, size in zip(strides, old, strict=True)
            )
        case ops.Slice(starts, steps):
            offset += sum(each * start for each, start in zip(strides, starts, strict=True))
            strides = tuple(each * step for each, step in zip(strides, steps, strict=True))
        case _:
            if (reshaped := _reshaped(old, strides, node.shape)) is None:
                return None
            strides = reshaped
    return Strided(source.base, strides, offset)


class Layouts:
    """Nodes are added oldest first, and `choose` gives each its layout."""

    def __init__(self, choose: Callable[[Node, "Layouts"], Layout]) -> None:
        self._choose = choose
        self._layouts: dict[Node, Layout] = {}
        self._views: dict[Node, Strided | None] = {}

    def add(self, node: Node) -> None:
        self._layouts[node] = self._choose(node, self)
        if isinstance(node.op, ops.View):
            source = self.strided(node.inputs[0])
            self._views[node] = source and through_view(node, source)

    def __getitem__(self, node: Node) -> Layout:
        return self._layouts[node]

    def order(self, node: Node) -> Shape:
        return self._layouts[node].order

    def dense(self, node: Node) -> Strided:
        return Strided(node, dense_strides(node.shape, self.order(node)))

    def strided(self, node: Node) -> Strided | None:
        """`node` as a view of its base, if strides can express that."""
        return self._views[node] if isinstance(node.op, ops.View) else self.dense(node)

    def is_packed(self, node: Node, order: Shape) -> bool:
        """Whether `node` lies without gaps, its axes in `order`."""
        view, wanted = self.strided(node), dense_strides(node.shape, order)
        long = [axis for axis, size in enumerate(node.shape) if size > 1]
        return view is not None and all(view.strides[axis] == wanted[axis] for axis in long)
