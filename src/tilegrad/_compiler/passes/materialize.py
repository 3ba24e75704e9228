"""Chooses the nodes to materialize: those computed once, rather than wherever they are read.

Memory traffic decides. A value that several kernels read is recomputed by each of them, unless
that would read clearly more bytes than the value has.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from tilegrad._compiler.rules.choices import MOST_READS
from tilegrad._compiler.table import rule_for
from tilegrad._graph import ops
from tilegrad._graph.node import Node

SHORT_SUM = 32
"""A reduction of so few terms, or over a window's taps, is a loop within one thread."""

# The most instructions that an element may take, and still be computed again rather than stored:
_REVISITED_COST = 24  # over all the visits of one reader
_SHARED_COST = 72  # for each of several readers
_MOST_COST = 400  # in any case, which bounds the length of a kernel


def _is_over_taps(node: Node) -> bool:
    x = node.inputs[0]
    return x.rank == 5 and getattr(node.op, "axes", ()) == (4,) and x.shape[4] <= 4 * SHORT_SUM


def is_long_reduction(node: Node) -> bool:
    if not isinstance(node.op, ops.Reduce):
        return False
    return node.inputs[0].size > SHORT_SUM * node.size and not _is_over_taps(node)


def is_along_short_rows(node: Node) -> bool:
    if not isinstance(node.op, ops.Reduce) or is_long_reduction(node):
        return False
    return node.op.axes[-1] == node.rank - 1 and not _is_over_taps(node)


def has_own_kernel(node: Node) -> bool:
    return rule_for(node).kernels is not None


def operand_bases(nodes: Iterable[Node]) -> set[Node]:
    """What must be stored, since a kernel's inner loop reads it."""
    return {_base_of(node.inputs[n]) for node in nodes for n in rule_for(node).operands}


def _base_of(node: Node) -> Node:
    while isinstance(node.op, ops.View):
        (node,) = node.inputs
    return node


def _is_free(node: Node) -> bool:
    """Storing such a node could only cost more than storing its input."""
    widens = node.op == ops.CAST and node.nbytes > node.inputs[0].nbytes
    return widens or isinstance(node.op, ops.View | ops.Patches)


def _is_short_reduction(node: Node) -> bool:
    return isinstance(node.op, ops.Reduce) and not is_long_reduction(node)


def materialize(nodes: Sequence[Node], wanted: Iterable[Node]) -> set[Node]:
    """Of `nodes`, oldest first, those to compute once. The `wanted` ones are among them."""
    chooser = _Chooser(nodes, set(wanted) | operand_bases(nodes))
    for node in nodes:
        chooser.decide(node)
    return chooser.chosen


class _Chooser:
    """For a node that is not chosen, `shares` and `reads` say what computing an element takes.

    The cost is kept in shares, by node, so that a value which a formula uses twice counts once.
    """

    def __init__(self, nodes: Sequence[Node], needed: set[Node]) -> None:
        self.needed = needed
        self.chosen = needed | {x for x in nodes if has_own_kernel(x) or rule_for(x).stored}
        self.shares: dict[Node, dict[Node, float]] = {}
        self.reads: dict[Node, frozenset[Node]] = {}
        self.readers: Counter[Node] = Counter()
        self.visits = dict.fromkeys(nodes, 1.0)
        for node in reversed(nodes):
            self._count_uses_by(node)
        for node in nodes:
            self._store_rounded(node)

    def _count_uses_by(self, node: Node) -> None:
        """A free node hands its own uses on to its input."""
        passes_on = _is_free(node) and node not in self.chosen
        readers, visits = (self.readers[node], self.visits[node]) if passes_on else (1, 1)
        for x in set(node.inputs):
            self.readers[x] += readers
            self.visits[x] = max(self.visits[x], rule_for(node).visits(node, x) * visits)

    def _store_rounded(self, node: Node) -> None:
        """A short reduction that is only ever narrowed, perhaps a step later, is stored narrow."""
        if node.op != ops.CAST or node.nbytes >= (x := node.inputs[0]).nbytes:
            return
        is_a_step = isinstance(x.op, ops.Elementwise) and self._has_one_use(x)
        for each in x.inputs if is_a_step else [x]:
            if _is_short_reduction(each) and self._has_one_use(each):
                self.chosen.discard(each)
                self.chosen.add(node)

    def _has_one_use(self, node: Node) -> bool:
        return self.readers[node] == 1 and node not in self.needed

    def decide(self, node: Node) -> None:
        self._measure(node)
        if len(self.reads[node]) > MOST_READS:
            for x in node.inputs:
                if len(self.reads[x]) > 1:
                    self._choose(x)
            self._measure(node)
        if node in self.chosen or self._is_worth_storing(node):
            self._choose(node)

    def _measure(self, node: Node) -> None:
        terms = node.inputs[0].size / node.size if _is_short_reduction(node) else 1
        shares = {each: cost for x in node.inputs for each, cost in self.shares[x].items()}
        inputs = sum(shares.values())
        cost = inputs if _is_free(node) else terms * rule_for(node).cost(node, inputs)
        in_hand = isinstance(node.op, ops.Elementwise)
        own = shares | {node: cost - inputs} if in_hand else {node: cost}
        self.shares[node] = {each: share for each, share in own.items() if share}
        self.reads[node] = frozenset().union(*(self.reads[x] for x in node.inputs))

    def _choose(self, node: Node) -> None:
        self.chosen.add(node)
        self.shares[node], self.reads[node] = {}, frozenset([node])

    def _is_worth_storing(self, node: Node) -> bool:
        cost, reads, visits = sum(self.shares[node].values()), self.reads[node], self.visits[node]
        if _is_free(node) or not cost:
            return False
        itemsize = max(x.dtype.itemsize for x in (node, *reads) if x.size >= node.size)
        read = sum(min(x.size, node.size) * x.dtype.itemsize for x in reads)
        heavy = read > 1.55 * node.size * itemsize
        revisited = visits > 1 and (heavy or cost * visits > _REVISITED_COST)
        shared = self.readers[node] > 1 and (heavy or cost > _SHARED_COST)
        return (revisited and (bool(reads) or cost > 8)) or shared or cost > _MOST_COST
