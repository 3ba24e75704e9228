"""Seeded programs of views, writes, rebinding and Python state give PyTorch's values and gradients.

Each is the body of a step, which is called many times while its surroundings are changed.
"""

import random

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import eagerly, torch

SETUP = """
import random, types
rng = random.Random(1)
def made(n):
    return T.tensor([[n, -1.0, 0.5], [2.0, n / 4, -0.5], [0.25, 1.0, -n]], device=device)
p, q = T.nn.Parameter(made(1)), T.nn.Parameter(made(2))
s = types.SimpleNamespace(a=made(0.5), b=made(-1), calls=0, scale=0.5, is_on=False)
optimizer = T.optim.SGD([p, q], lr=0.05, momentum=0.5)
"""
VIEWS = "{}", "{}.t()", "{}.view(9).view(3, 3)", "{}[:, :]", "{}[None][0]"
PARTS = "[0]", "[:, 1]", "[1:, :2]", "[::2]", "[2, 1]", ".t()[1]", ".view(9)[2:7]"
HELD = "s.a", "s.b", "x", "p.data", "q.detach()"
PURE = [
    "{held}{part}.mul_(s.scale)",
    "{held}{part} += x{part} * 0.25",
    "{held}{part} = 0.5",
    "{held}{part}.copy_({other}{part}.tanh())",
    "{view}.clamp_(-1, 1)",
    "{held}[T.tensor([2, 0, 2], device=device)] = {other}.sin()",
    "y = (y * {weight} + {view} * 1).tanh() * 1",
    "y = y + {weight} @ ({view} * 0.25)",
    "y{part} += {weight}.contiguous(){part}",
    "y{part} = {weight}.contiguous(){part} * s.scale",
    "v = y{part}; y = y * 1; y{part} -= v.sin()",
    "v = y.t(); y.mul_(0.5); y = y + v",
    "if s.is_on: y = y * 0.5 + {weight}",
]
IMPURE = [
    "s.calls += 1",
    "s.a = s.a * 0.5 + y.detach()",
    "s.a, s.b = s.b, s.a",
    "s.b = {other}.clone()",
    "if rng.random() < 0.2: {held}{part}.neg_()",
    "y = y * rng.uniform(0.5, 1)",
    "if s.calls % 7 == 6: y = y + 1",
    "if y.sum().item() > 1000: y = -y",
    "{held}[s.calls % 3] *= 0.5",
]
ENDINGS = [
    ["optimizer.zero_grad()", "y.mean().backward()", "optimizer.step()"],
    ["y.mean().backward()", "optimizer.step()", "optimizer.zero_grad()"],
    ["y.mean().backward()", "if s.is_on: optimizer.step(); optimizer.zero_grad(False)"],
    ["p.grad = None", "y.mean().backward()", "p.data -= 0.1 * p.grad"],
]
READ_FIRST = ["loss = y.tanh().mean()", "loss.item()", "loss.backward()", "optimizer.step()"]
BETWEEN = [
    "s.scale = -s.scale",
    "s.is_on = not s.is_on",
    "s.a = made(0.1)",
    "s.b[1] += 1",
    "p.data.mul_(0.5)",
    "optimizer.param_groups[0]['lr'] *= 0.5",
    "q.requires_grad = not q.requires_grad",
    "kept.append(p.grad)",
    "kept.append(s.b[0])",
]
CALLS = 24


def drawn(seed):
    """The step's source, and what is done before each call. Half the steps have no side effects.

    All writes to weights come before their first use, since PyTorch allows no others.
    """
    draw = random.Random(seed)
    lines = []
    for template in draw.choices(PURE + (IMPURE if seed % 2 else []), k=7):
        held, other = draw.sample(HELD, 2)
        view, weight = draw.choice(VIEWS).format(held), draw.choice(VIEWS).format(draw.choice("pq"))
        parts = {"held": held, "other": other, "view": view, "weight": weight}
        is_early = "y" not in template.replace("copy_", "") and held in HELD[3:]
        lines.append((not is_early, template.format(part=draw.choice(PARTS), **parts)))
    early, late = ([line for is_late, line in lines if is_late == each] for each in (False, True))
    ending = READ_FIRST if seed % 6 == 1 else draw.choice(ENDINGS)
    body = [*early, "y = p * (x * 1)", *late, *ending, "return y.detach(), s.a[0]"]
    between = [draw.choice(BETWEEN) if draw.random() < 0.25 else "" for _ in range(CALLS)]
    return "def step(x):\n    " + "\n    ".join(body), between


def outcome(library, wrap, device, source, between):
    names = {"T": library, "device": device, "kept": [], "__name__": "drawn"}
    exec(SETUP + source, names)
    step, kept = wrap(names["step"]), names["kept"]
    for number, line in enumerate(between):
        exec(line, names)
        x = names["made"](number / CALLS)
        kept += *step(x), x
    state = names["s"].a, names["s"].b, names["p"], names["q"], names["p"].grad, names["q"].grad
    return [None if each is None else each.detach().cpu().numpy() for each in (*kept, *state)]


def seeds(quick, count):
    slow = pytest.mark.slow
    return [pytest.param(n, marks=[] if n < quick else slow) for n in range(count)]


@pytest.mark.slow_on("opencl")
@pytest.mark.spread(20)
@pytest.mark.parametrize("seed", seeds(2, 60))
def test_a_drawn_program_gives_pytorchs_values_and_gradients(seed, device):
    source, between = drawn(seed)
    expected = outcome(torch, eagerly, "cpu", source, between)
    for wrap in eagerly, tg.compile:
        for ours, theirs in zip(outcome(tg, wrap, device, source, between), expected, strict=True):
            assert (ours is None) == (theirs is None), source
            if theirs is not None:
                np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=source)


@pytest.mark.slow
def test_the_drawn_programs_without_side_effects_are_replayed(python_runs):
    for seed in 0, 2, 4:
        outcome(tg, tg.compile, "cpu", *drawn(seed))
    assert len(python_runs) < CALLS
