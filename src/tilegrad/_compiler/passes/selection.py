"""The target's choice for each operation: one of its kernels, or a decomposition."""

from collections.abc import Sequence

from tilegrad._backends.interface import DeviceError
from tilegrad._compiler.rebuild import Graph, Rebuilder
from tilegrad._compiler.rules.choices import Choices
from tilegrad._compiler.table import rule_for
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, constant, widen


def select_kernels(graph: Graph, options: Choices) -> Graph:
    """Afterwards only an output can be empty, and every whole operation left has a kernel."""

    def rewrite(node: Node) -> Node | Sequence[Node]:
        if node.dtype is DType.float64 and not options.target.machine.has_float64:
            raise DeviceError("this device has no float64; convert with .float(), or use the cpu")
        if node.op == ops.CAST and (same := _before_widening(node)):
            return same
        if isinstance(node.op, ops.Constant) or (node.size and all(x.size for x in node.inputs)):
            return rule_for(node).select(node, options)
        if isinstance(node.op, ops.Composite):
            return node.op.decompose(node)
        fill = node.op.fill.value if isinstance(node.op, ops.Pad | ops.Patches) else 0
        return constant(fill, node.shape, node.dtype)

    return Rebuilder(rewrite, again=True).run(graph)


def _before_widening(cast: Node) -> Node | None:
    """What a cast gives if it only undoes the widening that a decomposition put in."""
    x, views = cast.inputs[0], []
    while isinstance(x.op, ops.View):
        views.append(x)
        (x,) = x.inputs
    if (
        x.op != ops.CAST
        or x.inputs[0].dtype is not cast.dtype
        or widen(x.inputs[0]).dtype is not x.dtype
    ):
        return None
    (x,) = x.inputs
    for view in reversed(views):
        x = Node(view.op, (x,), view.shape, x.dtype)
    return x
