"""float16 and float64, and functions at the far ends of float32."""

import functools
import math
import platform
from dataclasses import replace

import numpy as np
import pytest

import tilegrad as tg
from tests.engine import harness, table
from tilegrad._backends import registry
from tilegrad._backends.cpu import jit
from tilegrad._backends.cpu.device import CpuDevice
from tilegrad._backends.interface import DeviceError
from tilegrad._graph import ops, reference
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import cast, detach
from tilegrad._graph.ops import apply
from tilegrad._graph.precision import FLOAT16, FLOAT64

pytestmark = pytest.mark.slow_on("opencl")


def test_sine_and_cosine_are_right_for_any_float(device):
    random = np.random.default_rng(0)
    sizes = random.uniform(1, 2, 4096) * 2.0 ** random.integers(18, 128, 4096)
    x = np.array([*(sizes * random.choice([-1, 1], 4096)), 1.7e9, 2**22, 1, 0], np.float32)
    graph = harness.Graph(lambda g: [apply(name, g.fixed(x)) for name in ("sin", "cos")])
    for got, function in zip(harness.run(graph, device), (np.sin, np.cos), strict=True):
        np.testing.assert_allclose(got, function(x.astype(float)), rtol=3e-7, atol=1e-7)


def test_every_float16_converts_both_ways_as_in_numpy(device):
    _convert_every_float16(device)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86")
def test_float16_converts_on_a_processor_without_f16c(monkeypatch):
    plain = replace(jit.host(), processor="x86-64-v2", features="", converts_float16=False)
    monkeypatch.setattr(jit, "host", lambda: plain)
    _convert_every_float16(CpuDevice())


def _convert_every_float16(device):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        ties = np.append((exact[:-1] + exact[1:]) / 2, np.float32(65520))
        singles = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2)])
        graph = harness.Graph(
            lambda g: [
                cast(g.fixed(halves, DType.float16), DType.float32),
                cast(g.fixed(singles), DType.float16),
            ]
        )
        widened, narrowed = harness.run(graph, device)
        np.testing.assert_array_equal(widened, exact)
        np.testing.assert_array_equal(narrowed, singles.astype(np.float16))


def test_float16_products_round_their_operands(device):
    build = functools.partial(table.conv, *table.CONVOLUTIONS["stride"], FLOAT16)
    harness.check(harness.Graph(build), device)


def _functions(new):
    x, positive = new(5, 12), apply("abs", new(5, 12)) + 0.1
    results = [apply(name, x) for name in table.UNARY]
    results += [apply(name, positive) for name in table.POSITIVE]
    return results + [apply(name, positive, x) for name in [*table.BINARY, "pow", "floordiv"]]


def _reductions(new):
    x = new(7, 300) + 1.7e9
    kinds = "sum", "max", "argmax", "mean"
    results = [ops.reduce(kind, x, [axis]) for kind in kinds for axis in (0, 1)]
    layers = ops.softmax(new(4, 50), 1), ops.norm(new(4, 50), [1], new(50), new(50), 1e-5)[0]
    results += map(detach, ops.moments(new(7, 300), [1]))
    return [*results, *layers, ops.take(new(3, 5), ops.iota((7,), 0))]


def _products(new):
    x = new(2, 6, 7, 8)
    y = ops.conv(x, new(9, 2, 3, 2), table.slide(x, (3, 2), 2, 1), 3, FLOAT64)
    return [y, ops.matmul(new(3, 5, 40), new(3, 40, 6), FLOAT64)]


@pytest.mark.parametrize("build", [_functions, _reductions, _products])
def test_float64_keeps_its_digits(build, device):
    graph = harness.Graph(lambda g: build(functools.partial(g.new, dtype=DType.float64)))
    expected = reference.evaluate(graph.outputs, graph.given)
    for got, value in zip(harness.run(graph, device), expected, strict=True):
        np.testing.assert_allclose(got, value, rtol=1e-13, atol=1e-13)


def test_a_device_without_float64_says_so(monkeypatch):
    target = registry.device("cpu").target
    monkeypatch.setattr(target, "machine", replace(target.machine, has_float64=False))
    with pytest.raises(DeviceError, match="no float64"):
        harness.run(harness.Graph(lambda g: g.new(3, dtype=DType.float64) * 2), "cpu")


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])
def test_the_cheaper_activations_of_bfloat16_differ_only_by_rounding(name, device):
    values = np.append(np.linspace(-9, 9, 2001), [1e30, -1e30] if name != "gelu_tanh" else [])

    def graph_of(dtype):
        rounded = reference.held_as(values, DType.bfloat16)
        graph = harness.Graph(lambda g: ops.activation(name, g.variable(rounded, dtype)))
        graph.given[graph.upstream[graph.results[0]]][:] = 1
        return graph

    exact, got = graph_of(DType.float32), harness.run(graph_of(DType.bfloat16), device)
    for own, value in zip(got, reference.evaluate(exact.outputs, exact.given), strict=True):
        np.testing.assert_allclose(own.astype(float), value, rtol=2**-8, atol=2e-6)


@pytest.mark.parametrize(("dtype", "error"), [(tg.float32, 1e-6), (tg.bfloat16, 2**-6)])
def test_gelu_and_two_of_its_derivatives_are_those_of_the_error_function(dtype, error, device):
    values = np.arange(-96, 97) / 16
    x = tg.tensor(values, dtype=dtype, device=device, requires_grad=True)
    found = [tg.nn.functional.gelu(x)]
    for _ in range(2):
        found += tg.autograd.grad(found[-1].sum(), x, create_graph=True)
    below = (1 + np.vectorize(math.erf)(values / math.sqrt(2))) / 2
    density = np.exp(-(values**2) / 2) / math.sqrt(2 * math.pi)
    expected = values * below, below + values * density, (2 - values**2) * density
    for own, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(own.detach().float().numpy(), exact, rtol=error, atol=error)
