"""Reverse-mode differentiation: one rule for each operation, which builds more graph."""

import math
from collections.abc import Callable

from tilegrad._graph import ops, shapes
from tilegrad._graph.node import Node, ancestry, apply, cast, detach, expand, reshape, where, widen


def backward(output: Node, gradient: Node) -> dict[Node, Node]:
    """The gradient of every variable that `output` comes from."""
    gradients = {output: gradient}
    variables = {}
    for node in reversed(history(output)):
        if node not in gradients:
            continue
        gradient = gradients.pop(node)
        if isinstance(node.op, ops.Variable):
            variables[node] = detach(gradient)
            continue
        for source, part in _parts(node, gradient):
            part = cast(part, source.dtype)
            gradients[source] = gradients[source] + part if source in gradients else part
    return variables


def history(output: Node) -> list[Node]:
    """The nodes that a gradient passes on its way back from `output`, oldest first."""
    return ancestry([output], lambda node: (each for each in node.inputs if each.tracked))


def _parts(node: Node, gradient: Node) -> list[tuple[Node, Node]]:
    if isinstance(node.op, ops.Released):
        raise RuntimeError(
            "an earlier backward() freed this graph; give that call retain_graph=True"
        )
    if isinstance(node.op, ops.Derivative):
        pairs = zip(node.inputs[1:], node.op.rule(gradient), strict=True)
        return [(source, part) for source, part in pairs if source.tracked]
    return [
        (source, _gradient(node, position, gradient))
        for position, source in enumerate(node.inputs)
        if source.tracked
    ]


def _gradient(node: Node, position: int, g: Node) -> Node:
    x = node.inputs[position]
    match node.op:
        case ops.Elementwise("cast"):
            return g
        case ops.Elementwise("relu"):
            return where(_relu_witness(node) <= 0, 0, g)
        case ops.Elementwise(name):
            return _ELEMENTWISE[name][position](g, node, *node.inputs)
        case ops.Reshape():
            return reshape(g, x.shape)
        case ops.Permute(axes):
            return shapes.permute(g, shapes.inverse(axes))
        case ops.Expand():
            return shapes.reduce("sum", g, (a for a, size in enumerate(x.shape) if size == 1))
        case ops.Slice(starts, steps):
            return shapes.pad(g, starts, x.shape, steps=steps)
        case ops.Pad(starts, steps):
            return shapes.strided(g, starts, steps, x.shape)
        case ops.Concat(axis):
            start = sum(part.shape[axis] for part in node.inputs[:position])
            return shapes.narrow(g, axis, start, x.shape[axis])
        case ops.Patches(window):
            return shapes.fold(g, window, x.shape[2:])
        case ops.Fold(window):
            return shapes.patches(g, window)
        case ops.Take():
            return shapes.scatter_add(g, node.inputs[1], x.shape)
        case ops.ScatterAdd():
            return shapes.take(g, node.inputs[1])
        case ops.Reduce():
            return _reduce_gradient(node, node.op, g)
        case ops.MatMul():
            return _matmul_gradient(node, node.op, position, g)
        case ops.ConvPass():
            return _conv_gradient(node, node.op, position, g)
    raise NotImplementedError(f"{node.op} has no gradient")


def _relu_witness(node: Node) -> Node:
    """Input or output, whichever the backward pass has at hand: they have the same sign.

    The output is usually kept for the next layer. After a normalisation, the input follows from
    values that the same kernel reads anyway.
    """
    (x,) = node.inputs

    def is_normalised(y: Node) -> bool:
        return isinstance(y.op, ops.Derivative) and y.inputs[1].shape == y.shape

    if x.op == ops.Elementwise("add") and all(map(is_normalised, x.inputs)):
        return x.inputs[1] + x.inputs[0]  # The other way round, or it would be shared and stored.
    return x if is_normalised(x) else node


def _reduce_gradient(node: Node, op: ops.Reduce, g: Node) -> Node:
    (x,) = node.inputs
    count = x.size // max(node.size, 1)
    if op.kind == "max":
        winners = apply("eq", x, node)
        return where(winners, widen(g) / shapes.reduce("sum", widen(winners), op.axes), 0)
    if op.kind == "variance":
        return (x - shapes.reduce("mean", x, op.axes)) * (g * (2 / count))
    return expand(g, x.shape)


def _matmul_gradient(node: Node, op: ops.MatMul, position: int, g: Node) -> Node:
    a, b = node.inputs
    x, flip = node.inputs[position], shapes.transposed
    left, right = (flip(a), g) if position else (g, flip(b))
    if isinstance(x.op, ops.Permute):  # Produce the gradient the way round that its owner is.
        return flip(shapes.matmul(flip(right), flip(left), op.precision, x.dtype))
    return shapes.matmul(left, right, op.precision, x.dtype)


def _conv_gradient(node: Node, op: ops.ConvPass, position: int, g: Node) -> Node:
    """The three passes are the derivatives of one form in images, weights and outputs."""
    roles = {
        ops.Conv: ("outputs", "images", "weights"),
        ops.ConvInputGrad: ("images", "outputs", "weights"),
        ops.ConvWeightGrad: ("weights", "images", "outputs"),
    }
    own = roles[type(op)]
    known = dict(zip(own, (g, *node.inputs), strict=True))
    kind, (_, *needs) = next(item for item in roles.items() if item[1][0] == own[1 + position])
    x = node.inputs[position]
    inputs = [known[role] for role in needs]
    return Node(kind(op.precision, op.window, op.groups), inputs, x.shape, x.dtype)


def _share(g: Node, wins: Node, a: Node, b: Node) -> Node:
    return where(apply("eq", a, b), g * 0.5, where(wins, g, 0))


def _power_base(g: Node, _: Node, base: Node, exponent: Node) -> Node:
    return where(apply("eq", exponent, 0), 0, g * exponent * apply("pow", base, exponent - 1))


def _power_exponent(g: Node, y: Node, base: Node, exponent: Node) -> Node:
    return where(apply("eq", base, 0) & (exponent >= 0), 0, g * y * apply("log", base))


# For each input: (gradient, result, *inputs) -> that input's gradient.
_ELEMENTWISE: dict[str, tuple[Callable[..., Node], ...]] = {
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: where(x > 0, g, where(x < 0, -g, 0)),),
    "floor": (lambda g, y, x: g * 0,),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sqrt": (lambda g, y, x: g / (y * 2),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    "erf": (lambda g, y, x: g * apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)),),
    "sin": (lambda g, y, x: g * apply("cos", x),),
    "cos": (lambda g, y, x: -g * apply("sin", x),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "floordiv": (lambda g, y, a, b: g * 0, lambda g, y, a, b: g * 0),
    "pow": (_power_base, _power_exponent),
    "maximum": (
        lambda g, y, a, b: _share(g, a > b, a, b),
        lambda g, y, a, b: _share(g, b > a, a, b),
    ),
    "minimum": (
        lambda g, y, a, b: _share(g, a < b, a, b),
        lambda g, y, a, b: _share(g, b < a, a, b),
    ),
    "fma": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, y, a, b, c: g),
    "where": (
        lambda g, y, c, a, b: g * 0,
        lambda g, y, c, a, b: where(c, g, 0),
        lambda g, y, c, a, b: where(c, 0, g),
    ),
}
