"""The self-test cases: a small graph for each family of kernels, with part-filled tiles."""

import functools
import typing
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._compiler.frozen import FrozenGraph, freeze, state_order
from tilegrad._compiler.layouts import CHANNELS_LAST
from tilegrad._compiler.rules.winograd import winograd
from tilegrad._diagnostics.choices import main_loop, products_of
from tilegrad._graph import dtypes, gradients, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, cast, detach, where
from tilegrad._graph.ops import apply
from tilegrad._graph.precision import BFLOAT16, FLOAT32, Precision
from tilegrad._runtime.storage import Storage, leaf


class RandomInputs:
    """Makes random inputs on a device. `reference_of` maps an output to the node it must equal.

    In lower precisions the numbers are small integers, whose sums round alike in any order.
    """

    def __init__(self, device: Device, precision: Precision, seed: int) -> None:
        self.device, self.precision, self.random = device, precision, np.random.default_rng(seed)
        self.given: dict[Node, Array] = {}
        self.reference_of: dict[Node, Node] = {}

    def fixed(self, values: Array, dtype: DType, order: ops.Shape | None = None) -> Node:
        array = values.astype(dtypes.to_numpy(dtype))
        node = leaf(Storage.of(array, self.device, order))
        self.given[node] = array
        return node

    def new(self, *shape: int, order: ops.Shape | None = None) -> Node:
        """A float32 input that gets a gradient."""
        use_integers = self.precision is not FLOAT32
        values = (
            self.random.integers(-2, 3, shape) if use_integers else self.random.normal(size=shape)
        )
        if order is None and len(shape) == 4:
            order = CHANNELS_LAST
        node = self.fixed(values, DType.float32, order)
        return Node(ops.RequiresGrad(None), (node,), shape, node.dtype)

    def with_gradients(self, result: Node) -> list[Node]:
        """The result, then its inputs' gradients from a random upstream gradient."""
        found = gradients.backward(result, cast(detach(self.new(*result.shape)), result.dtype))
        return [result, *(found[x] for x in sorted(found, key=lambda node: node.serial))]


def frozen_graph(outputs: list[Node]) -> tuple[FrozenGraph, list[Storage]]:
    return freeze(outputs, [], lambda data: data.order)


def _maps(make: RandomInputs) -> list[Node]:
    x, row = make.new(7, 5, 36), make.new(36)
    results = [apply(name, x) for name in ("exp", "tanh", "sigmoid", "erf", "sin", "cos", "relu")]
    results += [apply(name, x * x + 1) for name in ("log", "sqrt")]
    results += [where(x > row, x / (row * row + 1), row), cast(x, DType.bfloat16)]
    return [*results, ops.permute(x, (2, 0, 1)) * 2, cast(x * 64, DType.int64) * 2**33]


def _short_reductions(make: RandomInputs) -> list[Node]:
    x, scores = make.new(37, 5, 3), make.new(19, 10)
    results = [ops.reduce(kind, x, [1]) for kind in ("sum", "max", "argmax", "variance")]
    return results + make.with_gradients(ops.log_softmax(scores, 1))


def _long_reductions(make: RandomInputs) -> list[Node]:
    rows, columns = make.new(3, 20_011), make.new(5003, 12)
    results = [ops.reduce(kind, rows, [1]) for kind in ("sum", "argmax")]
    return [*results, *ops.moments(columns + 1, [0])]


def _window(x: Node, size: int, stride: int = 1) -> ops.Window:
    padding = size // 2, size // 2
    return ops.slide(x.shape[2:], (size, size), (stride, stride), padding, padding, (1, 1))


def _windows(make: RandomInputs) -> list[Node]:
    x = make.new(2, 8, 9, 11)
    pools = ops.max_pool(x, _window(x, 3, 2)), ops.avg_pool(x, _window(x, 2), 4)
    return [node for pool in pools for node in make.with_gradients(pool)]


def _gather(make: RandomInputs) -> list[Node]:
    indices = make.fixed(make.random.integers(0, 70, (9, 41)), DType.int64)
    return make.with_gradients(ops.take(make.new(75, 12), indices))


def _random(make: RandomInputs) -> list[Node]:
    state = make.fixed(np.array([-123456789, 7]), DType.int32)
    kinds = typing.get_args(ops.RandomKind)
    return [Node(ops.Random(1, kind), (state,), (3, 17, 20), DType.float32) for kind in kinds]


def _segments(make: RandomInputs) -> ops.Segments:
    """Five sequences in 40 rows. One is empty, and there is filler between and after them."""
    starts, lengths = np.array([[0, 3, 5, 14, 15], [3, 0, 9, 1, 20]])
    return ops.Segments(make.fixed(starts, DType.int32), make.fixed(lengths, DType.int32), 40)


def _ragged(make: RandomInputs) -> list[Node]:
    x, sequences = make.new(40, 12), _segments(make)
    gapped, _ = ops.spaced(x, sequences, 3, 2, (1, 1))
    results = gapped, ops.segment_sum(x, sequences), ops.segment_max(x, sequences)
    return [node for result in results for node in make.with_gradients(result)]


def _scan(make: RandomInputs) -> list[Node]:
    operands = make.new(40, 4 * 6), make.new(4 * 6, 6) * 0.3, make.new(4 * 6), make.new(5, 2, 6)
    outputs, _ = ops.recur(ops.LSTM_CELL, *operands, _segments(make), reverse=False)
    return make.with_gradients(outputs)


def _passes(
    make: RandomInputs, weights: ops.Shape, *, stride: int = 1, groups: int = 1
) -> list[Node]:
    """A convolution, its input gradient and its weight gradient."""
    x, weight = make.new(2, weights[1] * groups, 11, 9), make.new(*weights, order=state_order(4))
    window = _window(x, weights[2], stride)
    return make.with_gradients(
        ops.conv(cast(x, make.precision.operands), weight, window, groups, make.precision)
    )


def _convolution(make: RandomInputs) -> list[Node]:
    """A convolution's passes with batch norm's sums. Tensor cores get 64 channels, for TMA."""
    on_tensor_cores = make.precision in make.device.target.tensor_cores
    y, dx, dw = _passes(make, (128, 64, 3, 3) if on_tensor_cores else (20, 12, 3, 3))
    return [y, dx, dw, *ops.moments(y, (0, 2, 3)), ops.reduce("sum", dx, (0, 2, 3))]


def _split_sums(make: RandomInputs) -> list[Node]:
    y = ops.matmul(make.new(21, 1600), ops.transposed(make.new(24, 1600)), make.precision)
    return [apply("relu", ops.add_bias(y, make.new(24)))]


def _batched_products(make: RandomInputs) -> list[Node]:
    """Heads that lie side by side, against keys that they share."""
    m, k, n = (136, 72, 200) if make.precision in make.device.target.tensor_cores else (19, 12, 21)
    heads = ops.permute(make.new(2, m, 3, k), (0, 2, 1, 3))
    keys = cast(make.new(2, 1, k, n), make.precision.operands)
    return make.with_gradients(ops.matmul(cast(heads, keys.dtype), keys, make.precision))


def _rows(make: RandomInputs) -> list[Node]:
    """A norm whose rows stay in registers, and a loss whose rows are read again."""
    labels = make.fixed(make.random.integers(0, 9000, (2, 1)), DType.int64)
    normed, *_ = ops.norm(make.new(21, 200), [1], make.new(1, 200), make.new(1, 200), 1e-5)
    results = normed, ops.cross_entropy(make.new(2, 9000), labels, 1)
    return [node for result in results for node in make.with_gradients(result)]


def _attention(make: RandomInputs) -> list[Node]:
    """Causal attention, with two query heads to each key head."""
    length, size = (150, 32) if make.precision.is_mixed else (70, 16)
    heads = (make.new(1, n, length, size, order=(0, 2, 1, 3)) for n in (2, 1, 1))
    q, k, v = (cast(each, make.precision.operands) for each in heads)
    return make.with_gradients(
        ops.scaled_attention(q, k, v, make.precision, scale=0.1, causal=True)
    )


def _thin_layers(make: RandomInputs) -> list[Node]:
    y, dx, dw = _passes(make, (24, 12, 3, 3))
    return [y, dx, dw, *ops.moments(y, (0, 2, 3))]


def _winograd(make: RandomInputs, *, fused: bool = False) -> list[Node]:
    for direct in _passes(make, (12, 8, 3, 3)):
        while not isinstance(direct.op, ops.ConvPass):
            (direct,) = direct.inputs
        whole = direct.over(direct.inputs, replace(direct.op, winograd=4))
        make.reference_of[whole if fused else winograd(direct, 4)] = direct
    return list(make.reference_of)


def _depthwise(make: RandomInputs) -> list[Node]:
    return _passes(make, (12, 1, 3, 3), stride=2, groups=12)


def _stem(make: RandomInputs) -> list[Node]:
    """A 7x7 convolution of stride 2 on three channels, which tensor cores take by pixel blocks."""
    return _passes(make, (64, 3, 7, 7), stride=2)


def _sparse_gradients(make: RandomInputs) -> list[Node]:
    y = _passes(make, (20, 16, 3, 3))[0]
    return make.with_gradients(ops.max_pool(y, _window(y, 2, 2)))


def _rare_gradients(make: RandomInputs) -> list[Node]:
    y = _passes(make, (3, 32, 3, 3))[0]
    return make.with_gradients(ops.max_pool(y, _window(y, 3, 7)))


@dataclass(frozen=True)
class Case:
    """A graph to test. Its products run on the main `loop`, with or without `split` sums.

    `tolerance` bounds each output's largest error, as a share of its largest value.
    """

    name: str
    build: Callable[[RandomInputs], list[Node]]
    precision: Precision = FLOAT32
    loop: str | None = None
    split: bool = False
    tolerance: float = 1e-5


def cases(device: Device) -> list[Case]:
    found = [
        Case("maps", _maps),
        Case("short reductions", _short_reductions),
        Case("long reductions", _long_reductions),
        Case("rows", _rows),
        Case("attention", _attention),
        Case("windows", _windows),
        Case("gather", _gather),
        Case("random", _random),
        Case("ragged", _ragged),
        Case("scan", _scan),
        Case("depthwise", _depthwise),
        Case("winograd", _winograd, tolerance=5e-5),
        Case("rare gradients", _rare_gradients),
    ]
    if not device.target.machine.gpu:
        found.append(Case("sparse gradients", _sparse_gradients))
        fused = functools.partial(_winograd, fused=True)
        found.append(Case("fused winograd", fused, tolerance=5e-5))
    for half in (each for each in device.target.tensor_cores if each.is_mixed):
        found.append(Case(f"stem ({half})", _stem, half))
        found.append(Case(f"thin layers ({half})", _thin_layers, half, loop="halo"))
        found.append(
            Case(f"attention ({half})", _attention, half, tolerance=2.0 ** (2 - half.digits))
        )
    for precision in dict.fromkeys([FLOAT32, BFLOAT16, *device.target.tensor_cores]):
        case = functools.partial(Case, precision=precision)
        for loop in _main_loops(device, precision):
            kind = f"{loop}, {precision.name}"
            found.append(case(f"convolution ({kind})", _convolution, loop=loop))
            found.append(case(f"split sums ({kind})", _split_sums, loop=loop, split=True))
            found.append(case(f"batched products ({kind})", _batched_products, loop=loop))
    return found


def _main_loops(device: Device, precision: Precision) -> list[str]:
    graph, _ = frozen_graph(_convolution(RandomInputs(device, precision, 0)))
    products = products_of(graph, device.target)
    return sorted({main_loop(plan) for each in products for plan in device.target.plans(each)})
