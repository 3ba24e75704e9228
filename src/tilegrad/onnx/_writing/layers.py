"""Whole operations as ONNX's own layers, on which other runtimes are fastest."""

from collections.abc import Sequence

from tilegrad._graph import ops
from tilegrad._graph.node import Node, is_constant, reshape
from tilegrad.onnx._writing.graph import Call, call, scalar
from tilegrad.onnx._writing.windows import convolution, sliding


def as_layer(y: Node) -> Call | None:
    """None, if ONNX has no operator that does just what `y`'s does."""
    if not y.dtype.is_floating_point or not y.inputs:
        return None
    x = y.inputs[0]
    match y.op:
        case ops.Activation(name):
            return _activation(name, x, y.inputs[1:])
        case ops.BiasAdd():
            return _biased(*y.inputs)
        case ops.MatMul() if y.rank == 2 and isinstance(y.inputs[1].op, ops.Permute):
            return _gemm(y)
        case ops.BatchNormInference(epsilon):
            vectors = [reshape(each, [each.size]) for each in y.inputs[1:]]
            return call("BatchNormalization", x, *vectors, epsilon=epsilon)
        case ops.Output(0) if isinstance(x.op, ops.MaxPool):
            return _pooling("MaxPool", x.inputs[0], x.op.window)
        case ops.AvgPool(window):
            return _average_pool(x, window, y.inputs[1])
        case ops.Mean(axes) if axes == tuple(range(2, x.rank)):
            return call("GlobalAveragePool", x)
        case ops.Mean(axes):
            return call("ReduceMean", x, axes)
        case ops.Softmax(axis) | ops.LogSoftmax(axis) if x.dtype is y.dtype:
            return call(type(y.op).__name__, x, axis=axis)
    return None


def _activation(name: str, x: Node, settings: Sequence[Node]) -> Call | None:
    numbers = [each.op.value for each in settings if isinstance(each.op, ops.Constant)]
    if len(numbers) < len(settings):
        return None
    match name:
        case "leaky_relu":
            return call("LeakyRelu", x, alpha=numbers[0])
        case "elu":
            return call("Elu", x, alpha=numbers[0])
        case "relu6":
            return call("Clip", x, scalar(0), scalar(6))
        case "clamp":
            return call("Clip", x, *map(scalar, numbers))
        case "gelu":
            below = call(
                "Add", call("Erf", call("Mul", x, scalar(0.5**0.5, x.dtype))), scalar(1, x.dtype)
            )
            return call("Mul", x, call("Mul", below, scalar(0.5, x.dtype)))
        case "mish":
            return call("Mul", x, call("Tanh", call("Softplus", x)))
        case "softplus" if numbers[0] == 1 and numbers[1] >= 20:  # From there on, it rounds to x.
            return call("Softplus", x)
    return None


def _biased(product: Node, bias: Node) -> Call | None:
    """The bias goes into its product's operator, if it has one value for each channel."""
    shape = (1,) * (product.rank - bias.rank) + bias.shape
    if product.data is not None or product.rank < 2:
        return None
    if shape != (1, product.shape[1]) + (1,) * (product.rank - 2):
        return None
    vector = reshape(bias, [bias.size])
    if isinstance(product.op, ops.Conv | ops.ConvInputGrad):
        return convolution(product, vector)
    is_dense = isinstance(product.op, ops.MatMul) and product.rank == 2
    return _gemm(product, vector) if is_dense else None


def _gemm(y: Node, *bias: Node) -> Call:
    a, b = y.inputs
    turned = isinstance(b.op, ops.Permute) and b.data is None
    return call("Gemm", a, b.inputs[0] if turned else b, *bias, transB=int(turned))


def _pooling(operator: str, x: Node, window: ops.Window, **more: int) -> Call | None:
    """ONNX's pooling takes no padding that is as wide as its window."""
    attributes = sliding(window, x.shape[2:])
    if any(pad >= size for pad, size in zip(attributes["pads"], window.size * 2, strict=True)):
        return None
    return call(operator, x, kernel_shape=window.size, **attributes, **more)


def _average_pool(x: Node, window: ops.Window, divisor: Node) -> Call | None:
    if window.dilation != (1, 1):
        return None
    means = _pooling("AveragePool", x, window, count_include_pad=1)
    if means is None or is_constant(divisor, window.taps):
        return means
    return call("Mul", means, call("Div", scalar(window.taps), divisor))
