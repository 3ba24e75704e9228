"""Keeps rounded copies of weights from step to step, written by the kernel that updates them.

Without this, each step would begin by reading all the float32 weights just to round them.
"""

from tilegrad._compiler.frozen import FrozenGraph, FrozenNode
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType


def with_low_precision_weights(graph: FrozenGraph) -> tuple[FrozenGraph, list[int]]:
    """The graph with one more bfloat16 input for each copy, and the slots of their originals."""
    updates = {target: (value, flag) for target, value, flag in graph.writes}
    slots = sum(isinstance(node.op, ops.Input) for node in graph.nodes)
    nodes: list[FrozenNode] = []
    moved: list[int] = []
    copies: dict[int, int] = {}

    def add(node: FrozenNode) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def operand(wanted: int) -> int:
        """Node `wanted` or, if it is a view of a weight that is updated, that view of its copy."""
        views, base = [], wanted
        while isinstance(graph.nodes[base].op, ops.View):
            views.append(graph.nodes[base])
            (base,) = views[-1].inputs
        op, _, shape, dtype = graph.nodes[base]
        if not isinstance(op, ops.Input) or base not in updates or dtype is not DType.float32:
            return moved[wanted]
        if base not in copies:
            own = ops.Input(slots + len(copies), op.order)
            copies[base] = add(FrozenNode(own, (), shape, DType.bfloat16))
        number = copies[base]
        for view in reversed(views):
            number = add(view._replace(inputs=(number,), dtype=DType.bfloat16))
        return number

    for node in graph.nodes:
        rounds = (
            isinstance(node.op, ops.Contraction) and node.op.precision.operands is DType.bfloat16
        )
        inputs = [operand(x) if rounds else moved[x] for x in node.inputs]
        moved.append(add(node._replace(inputs=tuple(inputs))))

    def follow(number: int | None) -> int | None:
        return None if number is None else moved[number]

    writes = [(moved[target], moved[value], follow(flag)) for target, value, flag in graph.writes]
    originals = []
    for number, copy in copies.items():
        (value, flag), (op, _, shape, _) = updates[number], graph.nodes[number]
        rounded = add(FrozenNode(ops.CAST, (moved[value],), shape, DType.bfloat16))
        writes.append((copy, rounded, follow(flag)))
        assert isinstance(op, ops.Input)
        originals.append(op.slot)
    outputs = tuple(moved[each] for each in graph.outputs)
    return graph._replace(nodes=tuple(nodes), outputs=outputs, writes=tuple(writes)), originals
