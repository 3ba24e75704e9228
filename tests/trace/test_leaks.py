"""Steps, and programs that are dropped, leave nothing behind. benchmarks/leaks.py counts bytes."""

import gc
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad._backends import registry
from tilegrad._backends.cpu import jit

pytestmark = pytest.mark.oclgrind


def census():
    """The objects of each of our classes, and the total length of all containers."""
    gc.collect()
    things = gc.get_objects()
    ours = Counter(x for x in map(type, things) if str(x.__module__).startswith("tilegrad"))
    return ours, sum(len(x) for x in things if type(x) in (list, dict, set))


def assert_flat(action, device, rounds):
    for number in range(3):
        action(number)
    opened = registry.device(device)
    with mock.patch.object(opened, "reserve", wraps=opened.reserve) as reserve:
        objects, items = census()
        for number in range(3, 3 + rounds):
            action(number)
        objects_after, items_after = census()
    assert (objects_after - objects, reserve.call_count) == ({}, 0)
    assert items_after - items < len(objects) + rounds // 2  # The census itself, and slack.


def test_steps_leave_nothing_behind(device):
    model = nn.Linear(4, 3).to(device)
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    @tg.compile
    def step(inputs, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss

    def train(number):
        optimizer.param_groups[0]["lr"] = 1 / (10 + number)
        step(np.ones((2, 4), np.float32), np.arange(2)).item()

    assert_flat(train, device, 1000 if device == "cpu" else 30)


@pytest.mark.slow
def test_dropped_programs_leave_nothing_behind(device):
    def compile_and_drop(number):
        weight = nn.Parameter(tg.tensor(np.ones(5, np.float32), device=device))
        assert tg.compile(lambda x: x * weight + number)(np.ones(5, np.float32)).numpy()[0] > number
        gc.collect()

    assert_flat(compile_and_drop, device, 4)


def test_a_linker_goes_when_its_code_has_gone_and_not_before(monkeypatch):
    monkeypatch.setattr(jit, "_libraries", iter([10**6, 10**7]))
    source = "define i32 @f() { ret i32 7 }"
    cycle = [jit.Library(source, "f")]
    cycle.append(cycle)
    linker = weakref.ref(jit._linker(10**6 // jit.LIBRARIES_PER_LINKER))
    jit.Library(source, "f")
    gc.collect()
    assert linker() is not None
    del cycle
    gc.collect()
    assert linker() is None
