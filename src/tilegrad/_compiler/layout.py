"""Chooses the order of each node's axes in memory, should it be stored.

Convolutions give channels-last images, and everything else follows its inputs. So a network of
convolutions never transposes.
"""

from dataclasses import dataclass

from tilegrad._compiler.request import cell_order
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Shape
from tilegrad._graph.shapes import dense_strides, squeezed
from tilegrad._kernels.scan import TiledScan
from tilegrad._kernels.scatter import SortByRow, SumRows
from tilegrad._kernels.sparse.passes import SparsePass
from tilegrad._kernels.tiles import TileTransform
from tilegrad._kernels.views import regrouped

CHANNELS_LAST = (0, 2, 3, 1)
_COLUMNS = (0, 1, 4, 2, 3)  # Windows as `F.fold` takes them, with the positions innermost.
_ANY, _WEAK, _FIRM = range(3)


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


def _through_view(node: Node, source: Strided) -> Strided | None:
    old, strides, offset = node.inputs[0].shape, source.strides, source.offset
    match node.op:
        case ops.Permute(axes):
            strides = tuple(strides[axis] for axis in axes)
        case ops.Expand():
            strides = tuple(each * (size > 1) for each, size in zip(strides, old, strict=True))
        case ops.Slice(starts, steps):
            offset += sum(each * start for each, start in zip(strides, starts, strict=True))
            strides = tuple(each * step for each, step in zip(strides, steps, strict=True))
        case _:
            if (reshaped := _reshaped(old, strides, node.shape)) is None:
                return None
            strides = reshaped
    return Strided(source.base, strides, offset)


class Layouts:
    """Nodes are added oldest first."""

    def __init__(self) -> None:
        self._known: dict[Node, tuple[Shape, int]] = {}

    def add(self, node: Node) -> None:
        self._known[node] = self._choose(node)

    def order(self, node: Node) -> Shape:
        return self._known[node][0]

    def dense(self, node: Node) -> Strided:
        return Strided(node, dense_strides(node.shape, self.order(node)))

    def strided(self, node: Node) -> Strided | None:
        """`node` as a view of its base, if strides can express that."""
        if not isinstance(node.op, ops.View):
            return self.dense(node)
        source = self.strided(node.inputs[0])
        return source and _through_view(node, source)

    def is_packed(self, node: Node, order: Shape) -> bool:
        """Whether `node` lies without gaps, its axes in `order`."""
        view, wanted = self.strided(node), dense_strides(node.shape, order)
        long = [axis for axis, size in enumerate(node.shape) if size > 1]
        return view is not None and all(view.strides[axis] == wanted[axis] for axis in long)

    def _choose(self, node: Node) -> tuple[Shape, int]:
        plain = tuple(range(node.rank))
        match node.op:
            case ops.Input(_, order):
                return order, _WEAK if order == plain else _FIRM
            case ops.Arrange(order):
                return order, _FIRM
            case ops.Conv() | ops.ConvInputGrad() | TileTransform() | SparsePass():
                return CHANNELS_LAST, _FIRM
            case ops.ConvWeightGrad():
                return cell_order(4), _FIRM
            case ops.After() | ops.Message():
                return self._known[node.inputs[0]]
            case ops.Patches():
                return (0, 2, 3, 4, 1), _FIRM
            case ops.Fold() if self._known[node.inputs[0]] == (_COLUMNS, _WEAK):
                return plain, _WEAK
            case ops.Fold():
                return CHANNELS_LAST, _FIRM
            case (
                ops.MatMul() | SortByRow() | SumRows() | TiledScan() | ops.Take() | ops.ReduceRuns()
            ):
                return plain, _WEAK
            case ops.Expand() | ops.Constant() | ops.Iota() | ops.Random():
                return plain, _ANY
            case ops.View():
                view = _through_view(node, self.dense(node.inputs[0]))
                if view is None:
                    return plain, _WEAK
                order = tuple(sorted(plain, key=lambda axis: -abs(view.strides[axis])))
                return order, self._known[node.inputs[0]][1]
        return max((self._known[each] for each in node.inputs), key=lambda choice: choice[1])
