"""Builds a case's graph with its gradients, runs it in dirty memory, and compares."""

import contextlib
from unittest import mock

import numpy as np

from tests.engine import bounds
from tilegrad._backends import registry
from tilegrad._compiler.frozen import freeze, state_order
from tilegrad._compiler.layouts import CHANNELS_LAST
from tilegrad._graph import dtypes, gradients, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, toposort
from tilegrad._runtime.executable import Executable, compute
from tilegrad._runtime.storage import Storage, leaf

GUARD_BYTES = 256


class Graph:
    """`build(graph)` makes inputs with the methods here, and returns one node or a list.

    Each of `results` gets a random upstream gradient. `outputs` are the results and then, for each
    result, the gradient of every input. With `whole`, all numbers drawn are small integers.
    """

    def __init__(self, build, *, whole=False, seed=0):
        self.random, self.whole = np.random.default_rng(seed), whole
        self.given, self.orders = {}, {}
        made = build(self)
        self.results = [made] if isinstance(made, Node) else list(made)
        self.upstream, self.gradients = {}, {}
        for result in dict.fromkeys(each for each in self.results if each.tracked):
            order = CHANNELS_LAST if result.rank == 4 else None
            seed = self.fixed(self._draw(result.shape), result.dtype, order)
            self.upstream[result] = seed
            found = gradients.backward(result, seed)
            self.gradients[result] = {x.inputs[0]: part for x, part in found.items()}
        parts = [part for each in self.gradients.values() for part in each.values()]
        self.outputs = self.results + parts

    def _draw(self, shape):
        return self.random.integers(-2, 3, shape) if self.whole else self.random.normal(size=shape)

    def fixed(self, values, dtype=DType.float32, order=None):
        """An input that has no gradient."""
        array = np.asarray(values).astype(dtypes.to_numpy(dtype))
        node = Node(ops.Input(), (), array.shape, dtype)
        self.given[node], self.orders[node] = array, order
        return node

    def variable(self, values, dtype=DType.float32, order=None):
        node = self.fixed(values, dtype, order)
        return Node(ops.RequiresGrad(None), (node,), node.shape, dtype)

    def new(self, *shape, dtype=DType.float32, order=None):
        return self.variable(self._draw(shape), dtype, order)

    def images(self, *shape, dtype=DType.float32):
        """Laid out as a convolution leaves them."""
        return self.new(*shape, dtype=dtype, order=CHANNELS_LAST)

    def weights(self, *shape):
        """Laid out as parameters are."""
        return self.new(*shape, order=state_order(len(shape)))

    def between(self, low, high, *shape):
        return self.variable(self.random.uniform(low, high, shape))

    def integers(self, low, high, *shape, dtype=DType.int64):
        return self.fixed(self.random.integers(low, high, shape), dtype)


@contextlib.contextmanager
def dirty_memory(device):
    """All new memory reads as NaN, and the bytes after each allocation must stay as they are."""
    allocate, made = device.allocate, []

    def dirty(nbytes):
        allocation = allocate(nbytes + GUARD_BYTES)
        device.upload(allocation.memory, np.full(nbytes + GUARD_BYTES, 255, np.uint8))
        made.append((allocation, nbytes))
        return allocation

    with mock.patch.object(device, "allocate", dirty):
        yield
    for allocation, nbytes in made:
        device.download(allocation.memory, content := np.empty(nbytes + GUARD_BYTES, np.uint8))
        assert (content[nbytes:] == 255).all(), f"a kernel wrote past a buffer of {nbytes} bytes"


def _on_device(graph, device):
    """A copy of the graph's outputs, whose inputs have data."""
    made = {}
    for x, array in graph.given.items():
        made[x] = leaf(
            Storage.empty(device, x.shape, x.dtype, graph.orders[x] or tuple(range(x.rank)))
        )
        made[x].data.upload(array)
    for node in toposort(graph.outputs):
        if node not in made:
            made[node] = Node(node.op, [made[x] for x in node.inputs], node.shape, node.dtype)
    return [made[each] for each in graph.outputs]


def run(graph, device, *, winograd=False):
    """The outputs, from one program. `device` is a device or its name."""
    device = registry.device(device) if isinstance(device, str) else device
    with dirty_memory(device):
        frozen, inputs = freeze(_on_device(graph, device), [], lambda data: data.order)
        executable = Executable(frozen._replace(winograd=winograd), device)
        return [each.download() for each in executable.run_once(inputs)]


def run_unfused(graph, name):
    """The outputs, from a program for each operation that computes something."""
    device = registry.device(name)
    outputs = _on_device(graph, device)
    for node in toposort(outputs):
        computes = ops.Elementwise | ops.Contraction | ops.Reduce | ops.Composite | ops.Output
        if not isinstance(node.op, ops.MultiOutput) and (
            node in outputs or isinstance(node.op, computes)
        ):
            node.data = node.data or compute([node], device)[0]
    return [each.data.download() for each in outputs]


def check(graph, device, *, sharp=True, run=run):
    """With `sharp`, the bounds must also be tight enough for the comparison to mean something."""
    expected = bounds.evaluate(graph.outputs, graph.given)
    for number, (got, (value, bound)) in enumerate(zip(run(graph, device), expected, strict=True)):
        node = graph.outputs[number]
        assert (got.shape, got.dtype) == (node.shape, dtypes.to_numpy(node.dtype))
        got = got.astype(value.dtype)
        right = (got == value) | np.isinf(bound)
        if node.dtype.is_floating_point:
            with np.errstate(invalid="ignore"):
                right |= (abs(got - value) <= bound) | (np.isnan(got) & np.isnan(value))
        wrong = np.argwhere(~right)
        assert not len(wrong), f"output {number}, {node}: {len(wrong)} wrong, such as " + ", ".join(
            f"{list(map(int, at))} is {got[at]} for {value[at]} +- {bound[at]:.2g}"
            for at in map(tuple, wrong[:8])
        )
        if sharp and (finite := np.isfinite(value)).any():
            scale = np.sqrt(np.mean(value[finite] ** 2.0))
            assert np.median(bound[finite]) <= 0.05 * scale + 1e-30, (
                f"output {number} has loose bounds"
            )
