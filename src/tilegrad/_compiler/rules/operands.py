"""How kernels that read their operands in place need those to lie."""

from collections.abc import Callable
from dataclasses import replace

from tilegrad._backends.interface import Target
from tilegrad._compiler.frozen import state_order
from tilegrad._compiler.layouts import CHANNELS_LAST, Layouts
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Pair, Shape
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.matmul.problem import Phase, overhang, phase_window


class Arranger:
    """Each method gives a node with the values of `x`: `x` itself if it will do, or else a copy.

    `bordered` maps a gradient to the same values inside a padded copy that some pass has made.
    """

    def __init__(self, target: Target, layouts: Layouts, intern: Callable[[Node], Node]) -> None:
        self.target, self.layouts, self.intern = target, layouts, intern
        self.bordered: dict[Node, Node] = {}

    def copied(self, x: Node, order: Shape) -> Node:
        return self.intern(x.over([x], ops.Relayout(order)))

    def packed(self, x: Node, order: Shape) -> Node:
        return x if self.layouts.is_packed(x, order) else self.copied(x, order)

    def matrix(self, x: Node) -> Node:
        """Contiguous along its rows or its columns."""
        view = self.layouts.strided(x)
        if view and (1 in view.strides[-2:] or 1 in x.shape[-2:]) and min(view.strides) >= 0:
            return x
        if x.rank == 2 and isinstance(x.op, ops.Permute):  # Products take either way round.
            return self.intern(ops.transposed(self.matrix(x.inputs[0])))
        return self.copied(x, tuple(range(x.rank)))

    def images(self, x: Node) -> Node:
        """Contiguous along its channels."""
        view = self.layouts.strided(x := self.intern(x))
        usable = view and (view.strides[1] == 1 or x.shape[1] == 1) and min(view.strides) >= 0
        return x if usable else self.copied(x, CHANNELS_LAST)

    def weights(self, x: Node) -> Node:
        return x if self.layouts.strided(x) else self.copied(x, state_order(4))


def for_matmul(node: Node, arranger: Arranger) -> Node:
    assert isinstance(node.op, ops.MatMul)
    a, b = map(arranger.matrix, node.inputs)
    if arranger.target.reads_along_k(node.op.precision) and _is_worth_turning(b, a, arranger):
        b = arranger.copied(b, (*range(b.rank - 2), b.rank - 1, b.rank - 2))
    if not _is_better_turned(node, arranger.target.machine):
        return node.over([a, b])
    turned = ops.transposed(b), ops.transposed(a)
    return ops.transposed(Node(node.op, turned, node.shape[::-1], node.dtype))


def _is_worth_turning(b: Node, a: Node, arranger: Arranger) -> bool:
    """Whether the second operand alone lies across k, and has many rows to serve."""
    left, right = (arranger.layouts.strided(each) for each in (a, b))
    assert left and right
    return left.strides[-1] == 1 and right.strides[-2] != 1 and a.shape[-2] >= 1024


def _is_better_turned(product: Node, machine: Machine) -> bool:
    """A CPU packs the second operand and only streams the first, which had better be the larger.

    A weight gradient, whose first operand is transposed, must keep the layout of its weights.
    """
    a, (m, n) = product.inputs[0], product.shape[-2:]
    if machine.gpu or product.rank > 2 or isinstance(a.op, ops.Permute):
        return False
    return m >= 64 and m % machine.lanes == 0 and min(n, a.shape[1]) >= 4 * m


def for_concat(node: Node, arranger: Arranger) -> Node:
    """Parts that already lie side by side, and fill one tensor, are just a view of that."""
    assert isinstance(node.op, ops.Concat)
    axis, views = node.op.axis, [arranger.layouts.strided(each) for each in node.inputs]
    first, second = views[:2]
    if not first or not second or first.offset or first.base.size != node.size:
        return node
    step = second.offset // node.inputs[0].shape[axis]
    strides, start = (*first.strides[:axis], step, *first.strides[axis + 1 :]), 0
    for part, view in zip(node.inputs, views, strict=True):
        if not view or (view.base, view.offset) != (first.base, start * step):
            return node
        if any(
            a != b for a, b, size in zip(view.strides, strides, part.shape, strict=True) if size > 1
        ):
            return node
        start += part.shape[axis]
    order = sorted(range(node.rank), key=lambda each: -strides[each])
    packed = ops.dense_strides(node.shape, order)
    if any(a != b for a, b, size in zip(packed, strides, node.shape, strict=True) if size > 1):
        return node
    in_memory = ops.permute(first.base, arranger.layouts.order(first.base))
    return ops.permute(ops.reshape(in_memory, [node.shape[n] for n in order]), ops.inverse(order))


def for_sparse_pass(node: Node, arranger: Arranger) -> Node:
    gradient, dense = node.inputs
    return node.over([arranger.images(gradient), arranger.packed(dense, CHANNELS_LAST)])


def for_convolution(node: Node, arranger: Arranger) -> Node:
    op, (first, second) = node.op, node.inputs
    assert isinstance(op, ops.ConvPass)
    if arranger.target.pads_images and not op.is_depthwise(node):
        first, op = _with_borders(node, op, arranger)
    first = arranger.images(first)
    if isinstance(op, ops.ConvWeightGrad):
        return node.over([first, arranger.bordered.get(second) or arranger.images(second)], op)
    if isinstance(op, ops.Conv) and op.groups == 1 and arranger.target.reads_along_k(op.precision):
        return node.over([first, arranger.packed(second, CHANNELS_LAST)], op)
    return node.over([first, arranger.weights(second)], op)


def _with_borders(node: Node, op: ops.ConvPass, arranger: Arranger) -> tuple[Node, ops.ConvPass]:
    """The windowed operand with zeros around it, and the pass that needs no more of them."""
    x, window = node.inputs[0], op.window
    if isinstance(op, ops.ConvInputGrad):
        rows, columns = _gradient_overhang(window, node.shape[2:])
        window = replace(
            window,
            padding=(
                window.padding[0] + rows[0] * window.stride[0],
                window.padding[1] + columns[0] * window.stride[1],
            ),
            positions=(x.shape[2] + sum(rows), x.shape[3] + sum(columns)),
        )
    else:
        rows, columns = overhang(window, x.shape[2:])
        window = replace(window, padding=(0, 0))
    starts = 0, 0, rows[0], columns[0]
    shape = *x.shape[:2], x.shape[2] + sum(rows), x.shape[3] + sum(columns)
    padded = arranger.images(ops.pad(x, starts, shape))
    if isinstance(op, ops.ConvInputGrad):  # The weight gradient can read the same copy.
        arranger.bordered[x] = arranger.intern(ops.strided(padded, starts, (1,) * 4, x.shape))
    return padded, replace(op, window=window)


def _gradient_overhang(window: ops.Window, image: Shape) -> list[Pair]:
    """How far any phase of an input gradient reaches beyond the output gradient."""
    result = []
    for axis in range(2):
        count = min(window.stride[axis], image[axis])
        phases = [Phase.of(window, axis, image[axis], phase) for phase in range(count)]
        sizes = [window.positions[axis]]
        reaches = [overhang(phase_window(each, each), sizes)[0] for each in phases if each.size]
        before, after = zip((0, 0), *reaches, strict=True)
        result.append((max(before), max(after)))
    return result
