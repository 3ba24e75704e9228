"""Frees activations that are cheap to make again, instead of keeping them for the backward pass.

A weight gradient needs its layer's input. Often that is a simple function of something which is
kept anyway: a convolution's result, normalised and activated, the activation or gate between two
products, or the step's own input, rearranged.
It is then made again just before it is needed, if possible in the input gradient's epilogue.

That can cost a CPU 5% of a step, so there it is done only for the padded images of Winograd's
kernel, where it costs about 1%.
"""

from collections.abc import Collection
from dataclasses import replace

from tilegrad._compiler.passes.materialize import operand_bases
from tilegrad._compiler.rebuild import Graph, Rebuilder
from tilegrad._graph import ops
from tilegrad._graph.node import Node, toposort
from tilegrad._kernels.machine import Machine

WORTH_BYTES = 4 << 20
MOST_NODES = 96
_CHEAP = ops.Elementwise, ops.Relayout, ops.View, ops.Pad


def recompute_activations(graph: Graph, machine: Machine) -> Graph:
    def is_eligible(node: Node) -> bool:
        return machine.gpu or (isinstance(node.op, ops.ConvWeightGrad) and bool(node.op.winograd))

    if not any(map(is_eligible, graph.nodes())):
        return graph
    input_gradients: dict[Node, Node] = {}

    def rewrite(node: Node) -> Node:
        if not is_eligible(node):
            return node
        if isinstance(node.op, ops.MatMul) and _is_transposed(node.inputs[0]):
            (gradient,), x = node.inputs[0].inputs, node.inputs[1]
            if after := input_gradients.get(gradient):
                return node.over([node.inputs[0], _between_products(x, after, rebuilder.saved)])
        if not isinstance(node.op, ops.ConvWeightGrad) or node.op.groups > 1:
            return node  # The passes of groups wait for memory, so one more store would show.
        images, gradient = node.inputs
        after = input_gradients.get(gradient, gradient)
        return node.over([_recomputed(images, after, rebuilder.saved), gradient])

    def note(node: Node) -> None:
        if isinstance(node.op, ops.ConvInputGrad | ops.MatMul):
            input_gradients[node.inputs[0]] = node

    rebuilder = Rebuilder(rewrite, on_new=note)
    return rebuilder.run(replace(graph, saved=[*graph.saved, *_read_by_gradients(graph)]))


def _is_transposed(x: Node) -> bool:
    return x.op == ops.Permute((1, 0))


def _read_by_gradients(graph: Graph) -> set[Node]:
    """The products whose elements meet those of an input gradient, as in a GELU's or a gate's.

    An operand counts as stored, so that what a ReLU's gradient reads is its output.
    """
    nodes = graph.nodes()
    products = [node for node in nodes if isinstance(node.op, ops.MatMul)]
    gradients = {x.inputs[0].inputs[0] for x in products if _is_transposed(x.inputs[0])}
    input_gradients = {x for x in products if x.inputs[0] in gradients}
    operands, behind, found = operand_bases(products), {x: {x} for x in products}, set[Node]()
    for node in nodes:
        if isinstance(node.op, ops.Elementwise | ops.Reshape):
            met = set[Node]().union(*(behind.get(x, ()) for x in node.inputs))
            if met & input_gradients:
                found |= met - input_gradients
            if node not in operands and len(met) <= 3:
                behind[node] = met
    return found


def _between_products(x: Node, after: Node, saved: Collection[Node]) -> Node:
    if isinstance(x.op, ops.Reshape):
        return x.over([_between_products(x.inputs[0], after, saved)])
    products = {each for each in saved if isinstance(each.op, ops.MatMul)}
    return _recomputed(x, after, products)


def _recomputed(x: Node, after: Node, saved: Collection[Node]) -> Node:
    """`x`, computed afresh once `after` has been; or `x` itself, if that would free nothing."""

    def is_large(node: Node) -> bool:
        return 8 * node.size >= x.size and not isinstance(node.op, ops.Constant | ops.Expand)

    def is_made_again(node: Node) -> bool:
        return isinstance(node.op, _CHEAP) and is_large(node) and node not in saved

    if x.nbytes < WORTH_BYTES or isinstance(x.op, ops.View) or not is_made_again(x):
        return x
    found = [x]
    for node in found:
        if len(found) > MOST_NODES:
            return x
        if is_made_again(node):
            found += [each for each in dict.fromkeys(node.inputs) if each not in found]
    sources = [node for node in found if is_large(node) and not is_made_again(node)]
    kept = all(node in saved or isinstance(node.op, ops.Input) for node in sources)
    if not kept or len(sources) not in (1, 2):
        return x
    copies = {node: node.over([node, after], ops.After()) for node in sources}
    for node in toposort([x], lambda node: node.inputs if is_made_again(node) else ()):
        if is_made_again(node):
            copies[node] = node.over([copies.get(each, each) for each in node.inputs])
    return copies[x]
