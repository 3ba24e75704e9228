"""Finds the layers that tracing took apart, since other runtimes are fastest on whole ones.

A pattern is a tuple of an operation's name and its inputs' patterns, a number for that constant,
or a name for any node, the same one wherever it stands. Operations other than elementwise ones
name their nodes too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.node import Node, is_constant, reshape
from tilegrad.onnx._writing.graph import Call, call, scalar
from tilegrad.onnx._writing.operations import unexpanded
from tilegrad.onnx._writing.windows import convolution, sliding

Pattern = tuple[Any, ...] | str | float
_LAYERS: list[tuple[Pattern, Callable[..., Call | None]]] = []


def _name(op: ops.Op) -> str:
    """An elementwise function's name, a reduction's kind, or else the operation's class."""
    return str(getattr(op, "name", None) or getattr(op, "kind", type(op).__name__))


def _matches(pattern: Pattern, node: Node, found: dict[str, Node]) -> bool:
    while isinstance(node.op, ops.Alias | ops.Expand) and node.data is None:
        node = node.inputs[0]
    if isinstance(pattern, str):
        first = found.setdefault(pattern, node)
        return first is node or (isinstance(node.op, ops.Constant) and first.op == node.op)
    if not isinstance(pattern, tuple):
        return is_constant(node, pattern)
    name, *inputs = pattern
    if _name(node.op) != name or node.data is not None:
        return False
    if not isinstance(node.op, ops.Elementwise) and found.setdefault(name, node) is not node:
        return False
    return all(_matches(*pair, found) for pair in zip(inputs, node.inputs, strict=True))


def _layer(pattern: Pattern) -> Callable[[Callable[..., Call | None]], None]:
    """The function gets the result as `y`, and the pattern's nodes by their names."""
    return lambda function: _LAYERS.append((pattern, function))


def recognised(y: Node) -> Call | None:
    if not y.dtype.is_floating_point or isinstance(y.op, ops.Alias | ops.Expand):
        return None
    for pattern, function in _LAYERS:
        found: dict[str, Node] = {}
        if _matches(pattern, y, found) and (form := function(y, found)):
            return form
    return None


def _number(x: Node) -> float | None:
    return x.op.value if isinstance(x.op, ops.Constant) else None


def _axes(reduction: Node) -> ops.Shape:
    assert isinstance(reduction.op, ops.Reduce)
    return reduction.op.axes


def _vector(x: Node, y: Node) -> Node | None:
    """`x` as a vector, if it holds one value for each of `y`'s channels."""
    if y.rank < 2:
        return None
    channels = y.shape[1]
    if isinstance(x.op, ops.Constant):
        return Node(x.op, (), [channels], x.dtype)
    return reshape(x, [channels]) if x.shape == (1, channels) + (1,) * (y.rank - 2) else None


@_layer(("add", "product", "bias"))
def _biased(y: Node, found: dict[str, Node]) -> Call | None:
    product, bias = found["product"], _vector(found["bias"], y)
    if not bias or product.shape != y.shape or product.data is not None:
        return None
    if isinstance(product.op, ops.Conv | ops.ConvInputGrad):
        return convolution(product, bias)
    return _gemm(product, bias) if isinstance(product.op, ops.MatMul) and y.rank == 2 else None


def _gemm(y: Node, *bias: Node) -> Call:
    a, b = y.inputs
    turned = isinstance(b.op, ops.Permute) and b.data is None
    return call("Gemm", a, b.inputs[0] if turned else b, *bias, transB=int(turned))


@_layer(("MatMul", "a", ("Permute", "b")))
def _linear(y: Node, found: dict[str, Node]) -> Call | None:
    return _gemm(y) if y.rank == 2 else None


_SCALE = ("div", "weight", ("sqrt", ("add", "variance", "epsilon")))


@_layer(("fma", "x", _SCALE, ("sub", "bias", ("mul", "mean", _SCALE))))
def _batch_norm(y: Node, found: dict[str, Node]) -> Call | None:
    names = "weight", "bias", "mean", "variance"
    vectors = [vector for name in names if (vector := _vector(found[name], y))]
    if len(vectors) < len(names) or (epsilon := _number(found["epsilon"])) is None:
        return None
    return call("BatchNormalization", y.inputs[0], *vectors, epsilon=epsilon)


def _pooling(
    operator: str, y: Node, found: dict[str, Node], fill: float, **more: int
) -> Call | None:
    seen, x = found["Patches"], found["Patches"].inputs[0]
    assert isinstance(seen.op, ops.Patches)
    window, attributes = seen.op.window, sliding(seen.op.window, x.shape[2:])
    whole = y.shape == seen.shape[:4] and _axes(found["Reshape"].inputs[0]) == (4,)
    fits = all(pad < size for pad, size in zip(attributes["pads"], window.size * 2, strict=True))
    if not (whole and fits and seen.op.fill.value == fill) or (more and "dilations" in attributes):
        return None
    return call(operator, x, kernel_shape=window.size, **attributes, **more)


@_layer(("Reshape", ("max", ("Patches", "x"))))
def _max_pool(y: Node, found: dict[str, Node]) -> Call | None:
    return _pooling("MaxPool", y, found, -np.inf)


@_layer(("div", ("Reshape", ("sum", ("Patches", "x"))), "divisor"))
def _average_pool(y: Node, found: dict[str, Node]) -> Call | None:
    taps, divisor = found["Patches"].shape[4], unexpanded(y.inputs[1])
    means = _pooling("AveragePool", y, found, 0, count_include_pad=1)
    if means is None or _number(divisor) == taps:
        return means
    return call("Mul", means, call("Div", scalar(taps), divisor))


@_layer(("div", ("sum", "x"), "count"))
def _mean(y: Node, found: dict[str, Node]) -> Call | None:
    total, (x,) = found["sum"], found["sum"].inputs
    if total.shape != y.shape or _number(found["count"]) != x.size // max(y.size, 1):
        return None
    if _axes(total) == tuple(range(2, x.rank)):
        return call("GlobalAveragePool", x)
    return call("ReduceMean", x, _axes(total))


_SHIFTED = ("sub", "x", ("max", "x"))


def _along(operator: str, y: Node, found: dict[str, Node]) -> Call | None:
    axes = _axes(found["max"])
    whole = found["x"].shape == y.shape and len(axes) == 1 and axes == _axes(found["sum"])
    return call(operator, found["x"], axis=axes[0]) if whole else None


@_layer(("div", ("exp", _SHIFTED), ("sum", ("exp", _SHIFTED))))
def _softmax(y: Node, found: dict[str, Node]) -> Call | None:
    return _along("Softmax", y, found)


@_layer(("sub", _SHIFTED, ("log", ("sum", ("exp", _SHIFTED)))))
def _log_softmax(y: Node, found: dict[str, Node]) -> Call | None:
    return _along("LogSoftmax", y, found)


_POSITIVE = ("lt", 0, "x")


def _activation(operator: str, y: Node, found: dict[str, Node], *settings: str) -> Call | None:
    attributes = {name: _number(found[name]) for name in settings}
    whole = found["x"].shape == y.shape and None not in attributes.values()
    return call(operator, found["x"], **attributes) if whole else None


@_layer(("where", _POSITIVE, "x", ("mul", "x", "alpha")))
def _leaky_relu(y: Node, found: dict[str, Node]) -> Call | None:
    return _activation("LeakyRelu", y, found, "alpha")


@_layer(("where", _POSITIVE, "x", ("expm1", ("where", _POSITIVE, 0, "x"))))
def _elu(y: Node, found: dict[str, Node]) -> Call | None:
    return _activation("Elu", y, found)


_NEGATIVE_SIZE = ("where", _POSITIVE, ("neg", "x"), "x")


@_layer(("add", ("where", _POSITIVE, "x", 0), ("log1p", ("exp", _NEGATIVE_SIZE))))
def _softplus(y: Node, found: dict[str, Node]) -> Call | None:
    return _activation("Softplus", y, found)


@_layer(("where", ("le", "x", 0), 0, ("where", ("le", 6, "x"), 6, "x")))
def _relu6(y: Node, found: dict[str, Node]) -> Call | None:
    return call("Clip", found["x"], scalar(0), scalar(6)) if found["x"].shape == y.shape else None


_RAISED = ("where", ("lt", "x", "low"), "low", "x")


@_layer(("where", ("lt", "high", _RAISED), "high", _RAISED))
def _clamp(y: Node, found: dict[str, Node]) -> Call | None:
    x, low, high = found["x"], _number(found["low"]), _number(found["high"])
    if x.shape != y.shape or low is None or high is None:
        return None
    return call("Clip", x, scalar(low), scalar(high))
