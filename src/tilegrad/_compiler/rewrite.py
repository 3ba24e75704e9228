"""Rebuilds a request's graph in the form that a target's kernels take.

Contractions get operands of the right precision and layout, or become cheaper operations.
"""

from dataclasses import replace

from tilegrad._backends.interface import Target
from tilegrad._compiler.convolutions import depthwise, in_float32, is_stem, space_to_depth
from tilegrad._compiler.layout import CHANNELS_LAST, Layouts
from tilegrad._compiler.recompute import recomputed
from tilegrad._compiler.request import Entry, Request, Write, unpack
from tilegrad._compiler.roots import MOST_READS
from tilegrad._compiler.scans import tiled
from tilegrad._compiler.sparsity import is_rare, is_worth_skipping_zeros
from tilegrad._compiler.unpooling import sum_over_winners
from tilegrad._compiler.winograd import choose_tile, winograd
from tilegrad._graph import ops, shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, ancestry, cast, constant, reshape, widen
from tilegrad._graph.ops import Pair
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.matmul.problem import Phase, overhang, phase_window
from tilegrad._kernels.scatter import SortByRow, SumRows
from tilegrad._kernels.sparse.passes import SparseInputGrad, SparseWeightGrad
from tilegrad._kernels.sparse.teams import pieces_for


class Rewriter:
    def __init__(self, target: Target, *, winograd: bool) -> None:
        self.target, self.winograd = target, winograd
        self.layouts = Layouts()
        self._unique: dict[tuple[object, ...], Node] = {}
        self._settled: dict[Node, Node] = {}
        self._padded: dict[Node, Node] = {}
        self._normalised: set[Node] = set()
        self._input_gradients: dict[Node, Node] = {}

    def run(self, request: Request) -> tuple[list[Node], list[Write]]:
        made: dict[int, Node] = {}
        for number, entry in enumerate(request.entries):
            made[number] = self._settle(self._node(entry, [made[each] for each in entry.inputs]))
        outputs, writes = unpack(request, made)
        writes = [
            replace(w, value=self._computed(w.value)) for w in writes if w.value is not w.target
        ]
        return [self._computed(each) for each in outputs], [w for w in writes if w.value.size]

    def _settle(self, node: Node) -> Node:
        """The one node of the new graph that equals `node`."""
        for each in ancestry([node], lambda x: () if x in self._settled else x.inputs):
            if each not in self._settled:
                inputs = tuple(self._settled[source] for source in each.inputs)
                key = each.op, inputs, each.shape, each.dtype
                if key not in self._unique:
                    unique = self._unique[key] = Node(each.op, inputs, each.shape, each.dtype)
                    self._settled[unique] = unique
                    self.layouts.add(unique)
                self._settled[each] = self._unique[key]
        return self._settled[node]

    def _arranged(self, node: Node, order: ops.Shape) -> Node:
        return self._settle(Node(ops.Arrange(order), (node,), node.shape, node.dtype))

    def _computed(self, node: Node) -> Node:
        """A result needs memory of its own, even if it is just an input."""
        return self._arranged(node, node.op.order) if isinstance(node.op, ops.Input) else node

    def _node(self, entry: Entry, inputs: list[Node]) -> Node:
        node = Node(entry.op, inputs, entry.shape, entry.dtype)
        if not node.size or any(not each.size for each in inputs):
            fill = node.op.fill.value if isinstance(node.op, ops.Pad | ops.Patches) else 0
            return constant(fill, node.shape, node.dtype)
        if isinstance(node.op, ops.Reduce):
            if node.op.kind == "variance":
                self._normalised.add(inputs[0])
            return sum_over_winners(node, thrifty=self.target.machine.gpu)
        if isinstance(node.op, ops.Concat):
            return _in_stages(inputs, node.op.axis)
        if isinstance(node.op, ops.ScatterAdd):
            (values, indices), rows = inputs, node.shape[0]
            table = Node(SortByRow(rows), (indices,), (rows + 1 + 3 * indices.size,), DType.int32)
            return Node(SumRows(), (values, table), node.shape, node.dtype)
        if isinstance(node.op, ops.Scan):
            return tiled(node, node.op, self.target.machine)
        if isinstance(node.op, ops.MatMul):
            return self._product(node, node.op)
        return self._convolution(node, node.op) if isinstance(node.op, ops.ConvPass) else node

    def _product(self, node: Node, op: ops.MatMul) -> Node:
        a, b = (self._matrix(each, op.precision) for each in node.inputs)
        if not _is_better_turned(node, self.target.machine):
            return Node(op, (a, b), node.shape, node.dtype)
        turned = shapes.transposed(b), shapes.transposed(a)
        return shapes.transposed(Node(op, turned, node.shape[::-1], node.dtype))

    def _rounded(self, x: Node, precision: DType) -> Node:
        """`x` in `precision`. The cast goes below views, where all passes share it."""
        x = self._settle(x)
        if isinstance(x.op, ops.View) and x.size >= x.inputs[0].size:
            source = self._rounded(x.inputs[0], precision)
            return self._settle(Node(x.op, (source,), x.shape, source.dtype))
        x = cast(x, precision)
        return self._settle(widen(x) if self.target.pads_images else x)

    def _matrix(self, x: Node, precision: DType) -> Node:
        x = self._rounded(x, precision)
        view = self.layouts.strided(x)
        usable = view and (1 in view.strides[-2:] or 1 in x.shape[-2:]) and min(view.strides) >= 0
        if usable:
            return x
        if x.rank == 2 and isinstance(x.op, ops.Permute):  # Products take either way round.
            return self._settle(shapes.transposed(self._matrix(x.inputs[0], precision)))
        return self._arranged(x, tuple(range(x.rank)))

    def _images(self, x: Node, precision: DType) -> Node:
        x = self._rounded(x, precision)
        view = self.layouts.strided(x)
        usable = view and (view.strides[1] == 1 or x.shape[1] == 1) and min(view.strides) >= 0
        return x if usable else self._arranged(x, CHANNELS_LAST)

    def _weights(self, x: Node, precision: DType) -> Node:
        x = self._rounded(x, precision)
        return x if self.layouts.strided(x) else self._arranged(x, (2, 3, 1, 0))

    def _convolution(self, node: Node, op: ops.ConvPass) -> Node:
        weights = node.shape if isinstance(op, ops.ConvWeightGrad) else node.inputs[1].shape
        window = op.window
        if op.groups > 1 and weights[:2] == (op.groups, 1):
            return depthwise(node, op)
        pointwise = window.taps == 1 and window.padding == (0, 0) and window.stride != (1, 1)
        if isinstance(op, ops.ConvInputGrad) and pointwise:
            # Only every stride'th pixel has a gradient, and the zeros between need no product.
            dense_op = replace(op, window=replace(window, stride=(1, 1)))
            dense = Node(dense_op, node.inputs, node.shape[:2] + window.positions, node.dtype)
            inner = self._convolution(dense, dense_op)
            return shapes.pad(inner, (0, 0, 0, 0), node.shape, steps=(1, 1, *window.stride))
        if self.target.tensor_cores and op.precision is DType.bfloat16:
            if is_stem(node, op):
                return space_to_depth(node, op, self._convolution)
        elif is_worth_skipping_zeros(node, op, self.target.machine):
            return cast(self._skipping_zeros(in_float32(node, op), is_rare(node)), node.dtype)
        elif self.winograd and (side := choose_tile(node, op, self.target.machine)):
            return cast(winograd(in_float32(node, op), side, self._convolution), node.dtype)
        first, second = node.inputs
        if self.target.pads_images:
            first, op = self._with_borders(node, op)
        first = self._images(first, op.precision)
        if isinstance(op, ops.ConvWeightGrad):
            second = self._padded.get(second) or self._images(second, op.precision)
            if self.target.machine.gpu:
                after = self._input_gradients.get(second, second)
                first = recomputed(first, after, self._normalised)
        else:
            second = self._weights(second, op.precision)
        result = self._settle(Node(op, (first, second), node.shape, node.dtype))
        if isinstance(op, ops.ConvInputGrad):
            self._input_gradients[first] = result
        return result

    def _skipping_zeros(self, node: Node, rare: bool) -> Node:
        op, (first, second) = node.op, node.inputs
        assert isinstance(op, ops.ConvPass)
        window = replace(op.window, padding=(0, 0))

        def packed(x: Node) -> Node:
            x = self._settle(x)
            return (
                x if self.layouts.is_packed(x, CHANNELS_LAST) else self._arranged(x, CHANNELS_LAST)
            )

        if isinstance(op, ops.ConvWeightGrad):
            inputs = self._images(second, op.precision), packed(self._with_borders(node, op)[0])
            pieces = pieces_for(second.size // node.shape[0]) if self.target.machine.gpu else 1
            shape = pieces * node.shape[0], *node.shape[1:]
            sums = Node(SparseWeightGrad(window, rare), inputs, shape, node.dtype)
            if pieces == 1:
                return sums
            sums = shapes.reduce("sum", reshape(sums, (pieces, *node.shape)), [0])
            return reshape(sums, node.shape)
        rows, columns = overhang(op.window, node.shape[2:])
        shape = *node.shape[:2], node.shape[2] + sum(rows), node.shape[3] + sum(columns)
        inputs = self._images(first, op.precision), packed(second)
        padded = Node(SparseInputGrad(window, rare), inputs, shape, node.dtype)
        return shapes.strided(padded, (0, 0, rows[0], columns[0]), (1,) * 4, node.shape)

    def _with_borders(self, node: Node, op: ops.ConvPass) -> tuple[Node, ops.ConvPass]:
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
        padded = self._images(shapes.pad(x, starts, shape), op.precision)
        if isinstance(op, ops.ConvInputGrad):  # The weight gradient can read the same copy.
            self._padded[x] = self._settle(shapes.strided(padded, starts, (1,) * 4, x.shape))
        return padded, replace(op, window=window)


def _is_better_turned(product: Node, machine: Machine) -> bool:
    """A CPU packs the second operand and only streams the first, which had better be the larger.

    A weight gradient, whose first operand is transposed, must keep the layout of its weights.
    """
    a, (m, n) = product.inputs[0], product.shape[-2:]
    if machine.gpu or product.rank > 2 or isinstance(a.op, ops.Permute):
        return False
    return m >= 64 and m % machine.lanes == 0 and min(n, a.shape[1]) >= 4 * m


def _in_stages(parts: list[Node], axis: int) -> Node:
    """A concatenation as a tree, so that no kernel need read all the parts."""
    while len(parts) > MOST_READS:
        runs = (parts[start : start + MOST_READS] for start in range(0, len(parts), MOST_READS))
        parts = [shapes.concat(run, axis) for run in runs]
    return shapes.concat(parts, axis)


def _gradient_overhang(window: ops.Window, image: ops.Shape) -> list[Pair]:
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
