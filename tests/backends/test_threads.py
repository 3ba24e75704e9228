"""The CPU's results depend neither on its own threads nor on those that call it."""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad._backends import registry
from tilegrad._backends.cpu import jit
from tilegrad._backends.cpu.device import CpuTarget
from tilegrad._compiler.rules import convolution


@pytest.fixture
def cpu(monkeypatch):
    """The device, with work cut up for eight cores. Its thread count is put back afterwards."""
    device = registry.device("cpu")
    monkeypatch.setattr(device, "target", CpuTarget(jit.host(), cores=8))
    monkeypatch.setattr(device.pool, "threads", device.pool.threads)
    return device


@pytest.mark.parametrize(
    ("sparse", "window", "fused"),
    [("sparse", 2, True), pytest.param("rare", 4, False, marks=pytest.mark.slow)],
)
def test_winograd_sparse_passes_and_split_sums_have_the_same_bits_on_any_threads(
    sparse, window, fused, cpu, monkeypatch
):
    def choose_tile(node, op, machine):
        return 4 if op.window.size == (3, 3) else None

    def plan_product(product, choose=cpu.target.plan_product):
        plans.append(choose(product))
        return plans[-1]

    plans = []
    monkeypatch.setattr(convolution, "choose_tile", choose_tile)
    monkeypatch.setattr(convolution, "is_better_fused", lambda *_: fused)
    monkeypatch.setattr(cpu.target, "plan_product", plan_product)
    model = nn.Sequential(
        *(nn.Conv2d(4, 16, 1), nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4), nn.ReLU(), nn.MaxPool2d(window)),
        *(nn.Flatten(), nn.Linear(32 * (29 // window) ** 2, 10)),
    )
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    start = {name: x.clone() for name, x in model.state_dict().items()}
    images = np.random.default_rng(0).normal(size=(32, 4, 32, 32)).astype(np.float32)
    labels = np.arange(32) % 10

    @tg.compile
    def step(images, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def train(threads):
        tg.set_num_threads(threads)
        model.load_state_dict(start)
        for _ in range(3):
            step(images, labels)
        assert len(cpu.pool.helpers) == threads - 1
        return [each.numpy().tobytes() for each in model.state_dict().values()]

    names = " ".join(launch.name for launch in step.plan(images, labels).launches)
    winograd = "winograd_conv_weight_grad" if fused else "winograd_output"
    for kind in winograd, f"{sparse}_input_grad", f"{sparse}_weight_grad":
        assert kind in names
    assert any(plan.splits > 1 for plan in plans)
    alone = train(1)
    assert alone != [each.numpy().tobytes() for each in start.values()]
    for threads in 2, 3, 8:
        assert train(threads) == alone, f"{threads} threads"


@pytest.fixture
def hasty_switches():
    """The interpreter changes threads as often as it can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def at_once(*functions):
    barrier = threading.Barrier(len(functions))

    def call(function):
        barrier.wait(timeout=60)
        return function()

    with ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(call, functions))


def layer(x, weight):
    return ((x @ weight).relu() @ weight).sum(0)


def count_wrong(function, size, seed, calls=100):
    """Small integers keep the sums exact."""
    x, weight = np.random.default_rng(seed).integers(-1, 2, (2, size, size)).astype(np.float32)
    tensors, expected = (
        (tg.tensor(x), tg.tensor(weight)),
        (np.maximum(x @ weight, 0) @ weight).sum(0),
    )
    return sum(not np.array_equal(function(*tensors).numpy(), expected) for _ in range(calls))


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
def test_python_threads_may_call_different_compiled_functions_at_once(warm, cpu, hasty_switches):
    sizes = (128, 144) if warm else (136, 152)
    callers = [functools.partial(count_wrong, tg.compile(layer), size, size) for size in sizes]
    if warm:
        assert [caller(calls=2) for caller in callers] == [0, 0]
    assert at_once(*callers) == [0, 0]


@pytest.mark.parametrize("wrap", [tg.compile, lambda f: f], ids=["compiled", "eager"])
def test_python_threads_may_share_one_program(wrap, cpu, hasty_switches):
    function = wrap(layer)
    assert count_wrong(function, 128, 0, calls=1) == 0
    callers = [functools.partial(count_wrong, function, 128, seed) for seed in range(3)]
    assert at_once(*callers) == [0, 0, 0]
