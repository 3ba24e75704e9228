"""Loss scaling follows PyTorch's, stays on the device, and saves float16's small gradients."""

import math

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import eagerly, torch
from tilegrad import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:.*matrix instructions")


def overriding(library, parameters):
    class Halving(library.optim.SGD):
        def step(self):
            super().step()
            parameters[0].data.mul_(0.5)

    return Halving(parameters, 0.1)


OPTIMIZERS = {
    "adam": lambda library, parameters: library.optim.AdamW(parameters, 0.1),
    "damped": lambda library, parameters: library.optim.SGD(parameters, 0.1, 0.9, dampening=0.5),
    "overriding": overriding,
}


def history(library, name, device, wrap):
    """Two optimizers, of which the first meets gradients that are not finite."""
    a, b = (library.nn.Parameter(library.tensor([1.0, x], device=device)) for x in (-2.0, 3.0))
    first, second = OPTIMIZERS[name](library, [a]), library.optim.SGD([b], 0.1, momentum=0.5)
    scaler, seen = library.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3), []

    @wrap
    def step(x):
        first.zero_grad()
        second.zero_grad()
        scaler.scale((a * a * x + b * b).sum()).backward()
        scaler.unscale_(second)
        library.nn.utils.clip_grad_norm_([b], 4.0)
        scaler.step(first)
        scaler.step(second)
        scaler.update()

    for number, x in enumerate([math.inf, 1, 2, 1, 1, math.nan, 1e38, 1, 2, 1, 1, 1]):
        step(library.tensor([0.5, x], device=device))
        if number == 8:
            scaler.load_state_dict({**scaler.state_dict(), "growth_factor": 4.0, "scale": 2.0})
        state = scaler.state_dict()
        seen.append([*a.tolist(), *b.tolist(), scaler.get_scale(), state["_growth_tracker"]])
    return seen


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("wrap", [tg.compile, pytest.param(eagerly, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scaler_skips_and_grows_as_pytorchs_does(name, wrap, device):
    expected = history(torch, name, "cpu", eagerly)
    np.testing.assert_allclose(history(tg, name, device, wrap), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_a_scaled_step_reads_nothing_on_the_host():
    history(tg, "adam", "cpu", lambda step: tg.compile(step, fullgraph=True))


def test_a_scaler_that_is_not_enabled_changes_nothing():
    weight, scaler = nn.Parameter(tg.ones(1)), tg.cuda.amp.GradScaler(enabled=False)
    scaler.scale(weight * 2).backward()
    scaler.step(optim.SGD([weight], 1))
    scaler.update()
    assert (weight.item(), scaler.get_scale(), scaler.state_dict()) == (-1, 1, {})


def test_calls_out_of_order_are_refused():
    weight, scaler = nn.Parameter(tg.ones(1)), tg.amp.GradScaler()
    optimizer = optim.SGD([weight], 1)
    with pytest.raises(RuntimeError, match="follows step"):
        scaler.update()
    scaler.scale(weight).backward()
    scaler.step(optimizer)
    for again in scaler.step, scaler.unscale_:
        with pytest.raises(RuntimeError, match=r"call update\(\)"):
            again(optimizer)


@pytest.mark.slow_on("opencl")
def test_compiling_for_float16_keeps_small_gradients_and_skips_overflows(device):
    weight = nn.Parameter(tg.ones(2, 2, device=device))
    optimizer, x = optim.SGD([weight], 2.0**20, momentum=0.5), tg.ones(1, 2, device=device)

    def step(size):
        optimizer.zero_grad()
        ((x @ weight).float().sum() * size).backward()
        optimizer.step()

    small, large = (tg.tensor(each, device=device) for each in (2.0**-30, 2.0))
    tg.autocast("cuda")(step)(small)
    assert not weight.grad.any()
    scaled = tg.compile(step, precision="float16", fullgraph=True)
    scaled(small)
    assert (weight.grad == 2.0**-30).all() and (weight == 1 - 2.0**-10).all()
    for _ in range(2):  # The scale has to fall to 2 ** 14.
        scaled(large)
        assert not weight.grad.any() and (weight == 1 - 2.0**-10).all()
    scaled(large)
    assert (weight.grad == 2).all() and (weight < -(2.0**20)).all()


def test_hooks_see_true_gradients_under_a_scale():
    weight, seen = nn.Parameter(tg.ones(2)), []
    weight.register_hook(seen.append)

    @tg.compile(precision="float16")
    def step():
        h = weight * 3
        h.retain_grad()
        h.register_hook(lambda g: g + 1)
        h.sum().backward()
        return h.grad

    assert [x.tolist() for x in (step(), *seen, weight.grad)] == [[2, 2], [6, 6], [6, 6]]
