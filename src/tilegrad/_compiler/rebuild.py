"""A graph between two passes, and the walk by which a pass builds the next one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilegrad._compiler.frozen import FrozenGraph, Write
from tilegrad._graph import ops
from tilegrad._graph.node import Node, toposort

Rewrite = Callable[[Node], Node | Sequence[Node]]
"""Gives a node's replacement, or the node itself. For several outputs, it may give one each."""


@dataclass(frozen=True)
class Graph:
    """`saved` are values that the backward pass is known to read, so that they are kept anyway."""

    outputs: Sequence[Node]
    writes: Sequence[Write]
    saved: Sequence[Node] = ()

    @staticmethod
    def thaw(frozen: FrozenGraph) -> "Graph":
        made: list[Node] = []
        for op, inputs, shape, dtype in frozen.nodes:
            made.append(Node(op, [made[each] for each in inputs], shape, dtype))
        writes = [
            Write(made[target], made[value], None if flag is None else made[flag])
            for target, value, flag in frozen.writes
        ]
        return Graph([made[each] for each in frozen.outputs], writes)

    @property
    def ends(self) -> list[Node]:
        """The nodes that the outputs and the writes name."""
        return [*self.outputs, *(node for write in self.writes for node in write.nodes)]

    def nodes(self) -> list[Node]:
        return toposort(self.ends)


class Rebuilder:
    """Rebuilds a graph oldest node first, with `rewrite` applied to each. Equal nodes become one.

    With `again`, the new nodes of a replacement are rewritten in their turn. `on_new` hears of
    every node that joins the new graph. `saved` holds the new nodes for the graph's saved ones.
    """

    def __init__(
        self,
        rewrite: Rewrite,
        *,
        again: bool = False,
        on_new: Callable[[Node], None] = lambda node: None,
    ) -> None:
        self._rewrite, self._again, self._on_new = rewrite, again, on_new
        self.saved: dict[Node, None] = {}
        self._were_saved: set[Node] = set()
        self._unique: dict[tuple[object, ...], Node] = {}
        self._made: dict[Node, Node] = {}
        self._outputs: dict[Node, list[Node]] = {}

    def run(self, graph: Graph) -> Graph:
        self._were_saved = set(graph.saved)
        self._add(graph.ends, rewrite=True)
        made = self._made
        writes = [Write(*(made[x] for x in write.nodes)) for write in graph.writes]
        return Graph([made[x] for x in graph.outputs], writes, list(self.saved))

    def intern(self, node: Node) -> Node:
        """The one node of the new graph that stands for `node`."""
        self._add([node], rewrite=self._again)
        return self._made[node]

    def _add(self, ends: Sequence[Node], *, rewrite: bool) -> None:
        """This calls itself only for a replacement, so its depth does not grow with the graph's."""
        made, outputs = self._made, self._outputs
        for old in toposort(ends, lambda x: () if x in made or x in outputs else x.inputs):
            if old in made or old in outputs:
                continue
            if isinstance(old.op, ops.Output) and old.inputs[0] in outputs:
                made[old] = outputs[old.inputs[0]][old.op.index]
            elif isinstance(old.op, ops.Alias):
                made[old] = made[old.inputs[0]]
            else:
                self._replace(old, old.over([made[each] for each in old.inputs]), rewrite=rewrite)
            if old in self._were_saved:
                self.saved[made[old]] = None

    def _replace(self, old: Node, new: Node, *, rewrite: bool) -> None:
        result = self._rewrite(new) if rewrite else new
        if result is new:
            key = new.op, new.inputs, new.shape, new.dtype
            if key not in self._unique:
                self._unique[key] = self._made[new] = new
                self._on_new(new)
            self._made[old] = self._unique[key]
        elif isinstance(result, Node):
            self._made[old] = self.intern(result)
        else:
            self._add(result, rewrite=self._again)
            self._outputs[old] = [self._made[each] for each in result]
