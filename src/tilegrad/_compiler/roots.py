"""Chooses the roots: nodes that are computed once, rather than wherever they are read.

Memory traffic decides. A value that several kernels read is recomputed by each of them, unless
that would read clearly more bytes than the value has.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Shape
from tilegrad._graph.shapes import squeezed
from tilegrad._kernels.scan import TiledScan
from tilegrad._kernels.scatter import SortByRow, SumRows
from tilegrad._kernels.sparse.passes import SparsePass
from tilegrad._kernels.tiles import Tile, TileTransform

SHORT_SUM = 32
"""A reduction of so few terms, or over a window's taps, is a loop within one thread."""

MOST_READS = 32
"""Every OpenCL device has room for a kernel's arguments, if it reads no more buffers than this."""

REDUCTIONS = ops.Reduce, ops.ReduceRuns, SumRows

# The most instructions that an element may take, and still be computed again rather than stored:
_REVISITED_COST = 24  # over all the visits of one reader
_SHARED_COST = 72  # for each of several readers
_MOST_COST = 400  # in any case, which bounds the length of a kernel
_TINY, _TINY_COST = 8192, 4000  # after a row's sum, if there are only _TINY visits in all
_ROW_SUMS = ops.Reduce("max", (1,)), ops.Reduce("sum", (1,))
_SLOW = {"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "pow"}


def is_long_reduction(node: Node) -> bool:
    if not isinstance(node.op, ops.Reduce):
        return False
    (x,) = node.inputs
    over_taps = x.rank == 5 and node.op.axes == (4,) and x.shape[4] <= 4 * SHORT_SUM
    return x.size > SHORT_SUM * node.size and not over_taps


def reads_in_place(node: Node) -> bool:
    """Whether its operands must be in memory, as strided views of roots."""
    return isinstance(node.op, ops.Contraction | SparsePass | ops.Message)


def has_own_kernel(node: Node) -> bool:
    return reads_in_place(node) or isinstance(node.op, SortByRow | TileTransform | TiledScan)


def base_of(node: Node) -> Node:
    while isinstance(node.op, ops.View):
        (node,) = node.inputs
    return node


def operand_bases(nodes: Iterable[Node]) -> set[Node]:
    """What must be stored, since a kernel's inner loop reads it."""
    return {base_of(x) for node in nodes for x in _operands(node)}


def _operands(node: Node) -> Sequence[Node]:
    return node.inputs if reads_in_place(node) else node.inputs[: isinstance(node.op, TiledScan)]


def _is_free(node: Node) -> bool:
    """Storing such a node could only cost more than storing its input."""
    widens = node.op == ops.Elementwise("cast") and node.nbytes > node.inputs[0].nbytes
    return widens or isinstance(node.op, ops.View | ops.Patches)


def _visits(node: Node, x: Node) -> float:
    """How often each element of the input `x` is computed, to give each of `node` once."""
    if isinstance(node.op, ops.Expand | ops.Patches | ops.Take):
        return node.size / x.size
    if isinstance(node.op, Tile):
        return node.op.window.taps * math.prod(node.shape[2:]) / math.prod(x.shape[2:])
    return node.size if isinstance(node.op, ops.Random) else 1


def _cost(node: Node, inputs: Sequence[float]) -> float:
    """Roughly, the instructions for one element."""
    match node.op:
        case ops.Elementwise(name):
            return sum(inputs) + (16 if name in _SLOW else 1)
        case ops.Fold(window):
            covering = (math.ceil(window.size[a] / window.stride[a]) for a in range(2))
            return (inputs[0] + 2) * math.prod(covering)
        case ops.Random():
            return 60
    return sum(inputs) + (not _is_free(node) and bool(inputs))


def choose_roots(
    nodes: Sequence[Node], wanted: Iterable[Node], *, spare_threads: bool
) -> set[Node]:
    """With `spare_threads`, a tiny softmax is cheaper to repeat for each element than to launch."""
    chooser = _Chooser(nodes, set(wanted) | operand_bases(nodes), spare_threads=spare_threads)
    for node in nodes:
        chooser.decide(node)
    return chooser.roots


def _is_short_reduction(node: Node) -> bool:
    return isinstance(node.op, ops.Reduce) and not is_long_reduction(node)


class _Chooser:
    """For a node that is no root, `costs` and `reads` say what computing an element takes."""

    def __init__(self, nodes: Sequence[Node], needed: set[Node], *, spare_threads: bool) -> None:
        self.needed, self.spare_threads = needed, spare_threads
        self.roots = needed | {x for x in nodes if has_own_kernel(x)}
        self.roots |= {x for x in nodes if isinstance(x.op, (ops.Input, *REDUCTIONS))}
        self.costs: dict[Node, float] = {}
        self.reads: dict[Node, frozenset[Node]] = {}
        self.repeated_sums: set[Node] = set()
        self.readers: Counter[Node] = Counter()
        self.visits = dict.fromkeys(nodes, 1.0)
        for node in reversed(nodes):
            self._count_uses_by(node)
        for node in nodes:
            self._store_rounded(node)

    def _count_uses_by(self, node: Node) -> None:
        """A free node hands its own uses on to its input."""
        passes_on = _is_free(node) and node not in self.roots
        readers, visits = (self.readers[node], self.visits[node]) if passes_on else (1, 1)
        for x in set(node.inputs):
            self.readers[x] += readers
            self.visits[x] = max(self.visits[x], _visits(node, x) * visits)

    def _store_rounded(self, node: Node) -> None:
        """A short sum that is only ever narrowed is stored that way."""
        if node.op != ops.Elementwise("cast") or node.nbytes >= (x := node.inputs[0]).nbytes:
            return
        if _is_short_reduction(x) and self.readers[x] == 1 and x not in self.needed:
            self.roots.discard(x)
            self.roots.add(node)

    def decide(self, node: Node) -> None:
        self._measure(node)
        if len(self.reads[node]) > MOST_READS:
            for x in node.inputs:
                if len(self.reads[x]) > 1:
                    self._make_root(x)
            self._measure(node)
        if self._is_tiny_softmax(node):
            self.repeated_sums.add(node)
            self.roots.discard(node)
        elif node in self.roots or self._is_worth_storing(node):
            self._make_root(node)

    def _measure(self, node: Node) -> None:
        terms = node.inputs[0].size / node.size if _is_short_reduction(node) else 1
        self.costs[node] = terms * _cost(node, [self.costs[x] for x in set(node.inputs)])
        self.reads[node] = frozenset().union(*(self.reads[x] for x in node.inputs))

    def _make_root(self, node: Node) -> None:
        self.roots.add(node)
        self.costs[node], self.reads[node] = 0, frozenset([node])

    def _is_tiny_softmax(self, node: Node) -> bool:
        tiny = node.size * self.visits[node] <= _TINY and self.costs[node] <= _TINY_COST
        if not (self.spare_threads and tiny) or node in self.needed:
            return False
        if _is_short_reduction(node) and node.rank == 2 and node.op in _ROW_SUMS:
            return True
        return node not in self.roots and not self.repeated_sums.isdisjoint(node.inputs)

    def _is_worth_storing(self, node: Node) -> bool:
        cost, reads, visits = self.costs[node], self.reads[node], self.visits[node]
        if _is_free(node) or not cost:
            return False
        itemsize = max(x.dtype.itemsize for x in (node, *reads) if x.size >= node.size)
        heavy = sum(x.nbytes for x in reads) > 1.5 * node.size * itemsize
        revisited = visits > 1 and (heavy or cost * visits > _REVISITED_COST)
        shared = self.readers[node] > 1 and (heavy or cost > _SHARED_COST)
        return (revisited and (bool(reads) or cost > 8)) or shared or cost > _MOST_COST


Labels = tuple[int | None, ...]
"""For each axis of a node, the axis of the kernel's domain that it follows. None is a unit axis."""
_ELSEWHERE = -1


def _own_labels(shape: Shape) -> Labels:
    numbers = iter(range(len(shape)))
    return tuple(None if size == 1 else next(numbers) for size in shape)


def _labels_behind(node: Node, labels: Labels, x: Node) -> Labels:
    behind: Sequence[int | None] = [_ELSEWHERE] * x.rank
    match node.op:
        case ops.Elementwise() | ops.Arrange() | ops.Expand():
            behind = labels
        case ops.After() if x.shape == node.shape:
            behind = labels
        case ops.Reduce(_, axes):
            behind = [_ELSEWHERE if axis in axes else each for axis, each in enumerate(labels)]
        case ops.Permute(axes):
            behind = [labels[axes.index(axis)] for axis in range(x.rank)]
        case ops.Reshape() if squeezed(node.shape) == squeezed(x.shape):
            remaining = (each for each in labels if each is not None)
            behind = [None if size == 1 else next(remaining) for size in x.shape]
    return tuple(None if size == 1 else each for each, size in zip(behind, x.shape, strict=True))


def reads_of(root: Node, roots: set[Node]) -> dict[Node, bool]:
    """The roots that `root` reads, and for each whether it is read only at the element in hand."""
    if reads_in_place(root):
        return {base_of(x): False for x in root.inputs}
    domain = root.inputs[0].shape if is_long_reduction(root) else root.shape
    whole = _own_labels(squeezed(domain))
    if is_long_reduction(root):
        waiting = [(root.inputs[0], _own_labels(domain))]
    else:
        waiting = [(x, _labels_behind(root, _own_labels(domain), x)) for x in root.inputs]
    reads: dict[Node, bool] = {}
    seen = set()
    while waiting:
        node, labels = visit = waiting.pop()
        if node in roots:
            in_hand = tuple(each for each in labels if each is not None) == whole
            reads[node] = reads.get(node, True) and in_hand and not has_own_kernel(root)
        elif visit not in seen:
            seen.add(visit)
            waiting += [(x, _labels_behind(node, labels, x)) for x in node.inputs]
    return reads
