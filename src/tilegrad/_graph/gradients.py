"""Reverse-mode differentiation: walks a graph backwards, and applies each operation's rule."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from tilegrad._graph.node import Node, RequiresGrad, cast, detach, toposort
from tilegrad._graph.outputs import MultiOutput, Output


def _requires_grad(node: Node) -> bool:
    return isinstance(node.op, RequiresGrad)


def backward(output: Node, gradient: Node, *, create_graph: bool = False) -> dict[Node, Node]:
    """The gradient of every `RequiresGrad` node that `output` comes from.

    With `create_graph` the gradients stay tracked, and can be differentiated in their turn.
    """
    found = vjp([(output, gradient)], _requires_grad)
    return found if create_graph else {node: detach(each) for node, each in found.items()}


def history(output: Node) -> list[Node]:
    """The nodes that a gradient passes on its way back from `output`, oldest first."""
    return _tracked_ancestors([output], _requires_grad)


def _tracked_ancestors(outputs: Iterable[Node], is_wanted: Callable[[Node], bool]) -> list[Node]:
    return toposort(
        outputs, lambda node: () if is_wanted(node) else (x for x in node.inputs if x.tracked)
    )


def vjp(seeds: Iterable[tuple[Node, Node]], is_wanted: Callable[[Node], bool]) -> dict[Node, Node]:
    """The gradients of the nodes that `is_wanted`, from pairs (output, its gradient).

    The walk back stops at each wanted node.
    """
    totals: dict[Node, Node] = {}
    by_output: defaultdict[Node, dict[int, Node]] = defaultdict(dict)

    def add(node: Node, part: Node) -> None:
        part = cast(part, node.dtype)
        totals[node] = totals[node] + part if node in totals else part

    for node, gradient in seeds:
        add(node, gradient)
    found = {}
    for node in reversed(_tracked_ancestors(list(totals), is_wanted)):
        if node in by_output:
            assert isinstance(node.op, MultiOutput)
            own = by_output.pop(node)
            given = [own.get(index) for index in range(len(node.op.types(*node.inputs)))]
        elif node not in totals:
            continue
        elif is_wanted(node):
            found[node] = totals.pop(node)
            continue
        elif isinstance(node.op, Output):
            own, index = by_output[node.inputs[0]], node.op.index
            own[index] = own[index] + totals.pop(node) if index in own else totals.pop(node)
            continue
        else:
            given = [totals.pop(node)]
        for source, part in zip(node.inputs, node.op.gradients(node, given), strict=True):
            if part is not None and source.tracked:
                add(source, part)
    return found
