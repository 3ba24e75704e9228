"""Keeps rounded copies of weights from step to step, written by the kernel that updates them.

Without this, each step would begin by reading all the float32 weights just to round them.
"""

from tilegrad._compiler.frozen import FrozenGraph, FrozenNode
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType


def with_low_precision_weights(graph: FrozenGraph) -> tuple[FrozenGraph, list[tuple[int, DType]]]:
    """The graph with one more input for each copy, and each one's original slot and its type."""
    updates = {target: (value, flag) for target, value, flag in graph.writes}
    slots = sum(isinstance(node.op, ops.Input) for node in graph.nodes)
    nodes: list[FrozenNode] = []
    moved: list[int] = []
    copies: dict[tuple[int, DType], int] = {}

    def add(node: FrozenNode) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def operand(wanted: int, half: DType) -> int:
        """Node `wanted` or, if it is a view of a weight that is updated, that view of its copy."""
        views, base = [], wanted
        while isinstance(graph.nodes[base].op, ops.View):
            views.append(graph.nodes[base])
            (base,) = views[-1].inputs
        op, _, shape, dtype = graph.nodes[base]
        if not isinstance(op, ops.Input) or base not in updates or dtype is not DType.float32:
            return moved[wanted]
        if (base, half) not in copies:
            own = ops.Input(slots + len(copies), op.order)
            copies[base, half] = add(FrozenNode(own, (), shape, half))
        number = copies[base, half]
        for view in reversed(views):
            number = add(view._replace(inputs=(number,), dtype=half))
        return number

    for node in graph.nodes:
        if isinstance(node.op, ops.Contraction) and node.op.precision.is_mixed:
            inputs = [operand(x, node.op.precision.operands) for x in node.inputs]
        else:
            inputs = [moved[x] for x in node.inputs]
        moved.append(add(node._replace(inputs=tuple(inputs))))

    def follow(number: int | None) -> int | None:
        return None if number is None else moved[number]

    writes = [(moved[target], moved[value], follow(flag)) for target, value, flag in graph.writes]
    originals = []
    for (number, half), copy in copies.items():
        (value, flag), (op, _, shape, _) = updates[number], graph.nodes[number]
        rounded = add(FrozenNode(ops.CAST, (moved[value],), shape, half))
        writes.append((copy, rounded, follow(flag)))
        assert isinstance(op, ops.Input)
        originals.append((op.slot, half))
    outputs = tuple(moved[each] for each in graph.outputs)
    return graph._replace(nodes=tuple(nodes), outputs=outputs, writes=tuple(writes)), originals
