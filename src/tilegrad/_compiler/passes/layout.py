"""Chooses the order of each node's axes in memory, and copies operands that lie the wrong way.

Convolutions give channels-last images, and nearly everything else follows its inputs. So a network
of convolutions never transposes.
"""

from collections.abc import Iterable
from dataclasses import replace

from tilegrad._backends.interface import Target
from tilegrad._compiler.layouts import Layouts
from tilegrad._compiler.rebuild import Graph, Rebuilder
from tilegrad._compiler.rules.operands import Arranger
from tilegrad._compiler.table import order_of, rule_for
from tilegrad._graph import ops
from tilegrad._graph.node import Node


def arrange_operands(graph: Graph, target: Target) -> Graph:
    layouts = Layouts(order_of)
    rebuilder = Rebuilder(lambda node: rule_for(node).arrange(node, arranger), on_new=layouts.add)
    arranger: Arranger = Arranger(target, layouts, rebuilder.intern)
    graph = rebuilder.run(graph)

    def computed(node: Node) -> Node:
        """A result needs memory of its own, even if it is just an input."""
        return arranger.copied(node, node.op.order) if isinstance(node.op, ops.Input) else node

    writes = [
        replace(write, value=computed(write.value))
        for write in graph.writes
        if write.value is not write.target and write.value.size
    ]
    return replace(graph, outputs=[computed(each) for each in graph.outputs], writes=writes)


def layouts_of(nodes: Iterable[Node]) -> Layouts:
    """The layouts of a graph whose operands have been arranged, given its nodes in order."""
    layouts = Layouts(order_of)
    for node in nodes:
        layouts.add(node)
    return layouts
