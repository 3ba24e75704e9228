"""Pads the rows of large matrix products, so that a GPU can move them 16 bytes at a time.

A vocabulary of 50,257 words leaves each row of the logits misaligned. The copy engine cannot fetch
such rows at all, and a thread takes them one element at a time. So the product is made wider, over
operands that are padded with zeros, and its result is the corner of that wider one.

To cut the corner out would cost a pass over memory, and to pad it for the next product another.
Instead the work in between, such as an activation or a loss, is done at the padded width too:

    x W^T  ->  bias, ReLU, mask  ->  next product          (all [rows, 704], for [rows, 650])

Padding may hold anything, even NaN. It is masked wherever it would enter a sum or a maximum.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilegrad._backends.interface import Target
from tilegrad._compiler.frozen import Write
from tilegrad._compiler.layouts import Layouts
from tilegrad._compiler.passes.layout import layouts_of
from tilegrad._compiler.passes.materialize import operand_bases
from tilegrad._compiler.rebuild import Graph, Rebuilder
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, constant, expand, toposort, where
from tilegrad._graph.ops import Shape
from tilegrad._kernels.machine import round_up

LEAST_OPERATIONS, LEAST_REUSE = 1 << 25, 32
"""Below these, the copies cost more than they gain. Reuse is multiply-adds for each element."""
LEAST_SIMT_OPERATIONS = 1 << 30
"""Without tensor cores the gain is a tenth, and not a half."""

_IDENTITIES = {ops.Sum: 0, ops.Max: -math.inf, ops.ArgMax: -math.inf}


def align_products(graph: Graph, target: Target) -> Graph:
    nodes = graph.nodes()
    large = [node for node in nodes if _is_worth_aligning(node, target)]
    if not large:
        return graph
    layouts = layouts_of(nodes)
    sizes = {x: found for x in large if (found := _aligned_sizes(x, layouts, target)) != _sizes(x)}
    if not sizes:
        return graph
    padder = _Padder(sizes)
    for node in nodes:
        padder.add(node)
    exact = padder.exact
    writes = [Write(*(exact[x] for x in write.nodes)) for write in graph.writes]
    saved = [padder.padded.get(x, exact[x]) for x in graph.saved if x in exact]
    return Rebuilder(lambda node: node).run(Graph([exact[x] for x in graph.outputs], writes, saved))


def _sizes(product: Node) -> Shape:
    """(m, k, n)"""
    return *product.inputs[0].shape[-2:], product.shape[-1]


def _is_worth_aligning(node: Node, target: Target) -> bool:
    if not isinstance(node.op, ops.MatMul) or not target.machine.gpu:
        return False
    m, k, n = _sizes(node)
    least = LEAST_OPERATIONS if node.op.precision in target.tensor_cores else LEAST_SIMT_OPERATIONS
    return 2 * node.size * k >= least and LEAST_REUSE * (1 / m + 1 / k + 1 / n) <= 1


def _aligned_sizes(product: Node, layouts: Layouts, target: Target) -> Shape:
    """Only a size along which one of the three matrices is contiguous needs padding.

    Tensor cores have time to spare, and gain from whole cache lines if those add a tenth at most.
    """
    assert isinstance(product.op, ops.MatMul)
    least, *wider = (8, 16, 32, 64) if product.op.precision in target.tensor_cores else (4,)

    def aligned(size: int) -> int:
        cheap = [each for each in wider if size % least and round_up(size, each) <= 1.1 * size]
        return round_up(size, max([least, *cheap]))

    m, k, n = _sizes(product)
    a_by_columns, b_by_columns = (layouts.order(x)[-1] == x.rank - 2 for x in product.inputs)
    along_k = b_by_columns or not a_by_columns
    return aligned(m) if a_by_columns else m, aligned(k) if along_k else k, aligned(n)


class _Padder:
    """Builds the new graph. `sizes` are the padded ones of the products.

    Every old node has an `exact` counterpart: the corner of a `padded` one, if there is one.
    A `generated` node reads no tensor of its own size, as a broadcast bias or a dropout mask.
    """

    def __init__(self, sizes: Mapping[Node, Shape]) -> None:
        self.sizes, self.operands = sizes, operand_bases(sizes)
        self.exact: dict[Node, Node] = {}
        self.padded: dict[Node, Node] = {}
        self.generated: set[Node] = set()
        self.besides: defaultdict[Shape, dict[Node, Node]] = defaultdict(dict)

    def add(self, node: Node) -> None:
        if isinstance(node.op, ops.Constant | ops.Iota | ops.Random | ops.Expand) or (
            isinstance(node.op, ops.Elementwise | ops.View) and self.generated >= {*node.inputs}
        ):
            self.generated.add(node)
        wide = self._product(node) if node in self.sizes else self._following(node)
        if wide is None:
            self.exact[node] = node.over([self.exact[x] for x in node.inputs])
            return
        if wide.shape != node.shape:
            wide = self.padded[node] = _masked(wide, node, 0) if node in self.operands else wide
        self.exact[node] = ops.strided(wide, (0,) * node.rank, (1,) * node.rank, node.shape)

    def _product(self, node: Node) -> Node:
        (a, b), batch, (m, k, n) = node.inputs, node.shape[:-2], self.sizes[node]
        inputs = self._widened(a, (*batch, m, k)), self._widened(b, (*batch, k, n))
        return Node(node.op, inputs, (*batch, m, n), node.dtype)

    def _following(self, node: Node) -> Node | None:
        """`node` over its padded inputs, unless that would take a large tensor with other rows."""
        x = next((each for each in node.inputs if each in self.padded), None)
        if x is None:
            return None
        wide = self.padded[x]
        if isinstance(node.op, ops.Elementwise):
            shapes = {self.padded.get(y, y).shape for y in node.inputs if y not in self.generated}
            if shapes - {wide.shape}:
                return None
            inputs = [self._beside(each, wide.shape) for each in node.inputs]
            return Node(node.op, inputs, wide.shape, node.dtype)
        padding = _padding(x.shape, wide.shape)
        if isinstance(node.op, ops.Reduce) and padding.keys() & node.op.axes:
            if type(node.op) not in _IDENTITIES or not x.dtype.is_floating_point:
                return None
            wide = _masked(wide, x, _IDENTITIES[type(node.op)])
            padding = {axis: size for axis, size in padding.items() if axis not in node.op.axes}
        kept = _kept_axes(node)
        if padding.keys() - kept.keys():
            return None
        shape = _with(node.shape, {kept[axis]: size for axis, size in padding.items()})
        return Node(node.op, [wide], shape, node.dtype)

    def _beside(self, x: Node, shape: Shape) -> Node:
        """An input of an elementwise function. A generated one is generated in `shape` instead."""
        made = self.besides[shape]

        def behind(node: Node) -> Sequence[Node]:
            is_formula = node in self.generated and isinstance(node.op, ops.Elementwise)
            return node.inputs if is_formula and node not in made else ()

        for node in toposort([x], behind):
            if node in made:
                continue
            if behind(node) or isinstance(node.op, ops.Constant | ops.Iota):
                made[node] = Node(node.op, [made[each] for each in node.inputs], shape, node.dtype)
            elif isinstance(node.op, ops.Expand):
                (source,) = node.inputs
                own = _with(source.shape, {axis: shape[axis] for axis in _kept_axes(node)})
                made[node] = expand(self._widened(source, own), shape)
            else:
                made[node] = self._widened(node, shape)
        return made[x]

    def _widened(self, x: Node, shape: Shape) -> Node:
        """`x` in a corner of `shape`. An operand has zeros around it.

        Padding goes below views, where all three passes share it.
        """
        views = []
        while self.padded.get(x, x).shape != shape and isinstance(x.op, ops.View):
            sources = {new: old for old, new in _kept_axes(x).items()}
            padding = _padding(x.shape, shape)
            if padding.keys() - sources.keys() or x.size < x.inputs[0].size:
                break
            views.append((x.op, shape))
            (x,) = x.inputs
            shape = _with(x.shape, {sources[axis]: size for axis, size in padding.items()})
        wide = self.padded.get(x)
        if wide is None or wide.shape != shape:
            wide = ops.pad(self.exact[x], (0,) * x.rank, shape)
        for op, own in reversed(views):
            wide = Node(op, (wide,), own, x.dtype)
        return wide


def _padding(shape: Shape, wide: Shape) -> dict[int, int]:
    """The padded axes, with their new sizes."""
    return {axis: size for axis, size in enumerate(wide) if size != shape[axis]}


def _with(shape: Shape, sizes: Mapping[int, int]) -> Shape:
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def _kept_axes(node: Node) -> dict[int, int]:
    """The axes of its input that an operation leaves whole, and which of its own they become."""
    old, new = node.inputs[0].shape, node.shape
    match node.op:
        case ops.Permute(axes):
            return {axis: place for place, axis in enumerate(axes)}
        case ops.Reshape():
            places = {(math.prod(new[:axis]), size): axis for axis, size in enumerate(new)}
            keys = ((math.prod(old[:axis]), size) for axis, size in enumerate(old))
            return {axis: places[key] for axis, key in enumerate(keys) if key in places}
        case ops.Slice(_, steps) | ops.Pad(_, steps):
            return {n: n for n, step in enumerate(steps) if old[n] == new[n] and step == 1}
        case ops.Expand() | ops.Reduce():
            return {axis: axis for axis, size in enumerate(old) if size == new[axis] > 1}
    return {}


def _masked(wide: Node, x: Node, fill: float) -> Node:
    """`wide`, which is `x` padded, with `fill` in its padding."""
    padding, ones = _padding(x.shape, wide.shape), (1,) * x.rank
    real = constant(True, _with(ones, {axis: x.shape[axis] for axis in padding}), DType.bool)
    return where(ops.pad(real, (0,) * x.rank, _with(ones, padding)), wide, fill)
