"""A compiled function skips its Python where that is safe, and nowhere else."""

import contextlib
import copy
import dataclasses
import functools
import math
import re
import subprocess
import sys
import types

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad._runtime.programs import TapeProgram
from tilegrad._trace.watching import Watcher

ONE = np.ones((1, 1), np.float32)
SCALE = 2


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shifts = 2, [0]

    def forward(self, x):
        return x * self.scale + self.shifts[0]


def descent():
    """A weight, its optimizer, and a function that lowers the weight by the learning rate."""
    weight = nn.Parameter(tg.zeros(()))
    optimizer = optim.SGD([weight], lr=1)

    def step():
        optimizer.zero_grad()
        weight.backward()
        optimizer.step()

    return weight, optimizer, step


def test_side_effects_happen_at_every_call(capsys):
    shout = tg.compile(lambda x: print("called"))
    for _ in range(30):
        shout(ONE)
    assert capsys.readouterr().out == "called\n" * 30


def test_the_learning_rate_changes_without_the_python_running(python_runs):
    weight, optimizer, step = descent()
    compiled = tg.compile(lambda x: step())
    for lr, x in (1, ONE), (2, ONE[0]), (1, ONE), (4, ONE[0]), (4, ONE):
        optimizer.param_groups[0]["lr"] = lr
        compiled(x)
    assert weight.item() == -12
    assert len(python_runs) == 2


def test_a_learning_rate_that_the_function_reads_is_never_stale():
    _, optimizer, _ = descent()
    scaled = tg.compile(lambda x: x * optimizer.param_groups[0]["lr"])
    for lr in 1, 3:
        optimizer.param_groups[0]["lr"] = lr
        assert scaled(ONE).item() == lr


def test_switching_mode_and_back_reuses_both_programs(python_runs):
    model = nn.Sequential(nn.Sequential(nn.Dropout(1.0)))
    run = tg.compile(lambda x: model(x))
    for training in True, False, True, False:
        model.train(training)
        assert run(ONE).item() == (not training)
    assert len(python_runs) == 2


def test_freezing_and_thawing_a_parameter():
    first, second = nn.Parameter(tg.zeros(())), nn.Parameter(tg.zeros(()))
    optimizer = optim.SGD([first, second], lr=1)
    step = tg.compile(
        lambda: (optimizer.zero_grad(), (first + second).backward(), optimizer.step())
    )
    for wanted in True, False, False, True, False:
        second.requires_grad = wanted
        step()
        assert (second.grad is not None) == wanted
    assert (first.item(), second.item()) == (-5, -2)


def test_arguments_that_are_not_tensors_count_by_value_and_type():
    scaled = tg.compile(lambda x, options: x * options["scale"])
    for scale in 1, 1.0, True, 0.0, -0.0, 3:
        got, expected = scaled(np.ones(1, np.int64), {"scale": scale}), tg.tensor([1]) * scale
        assert got.numpy().tobytes() == expected.numpy().tobytes()


def test_scalars_in_modules_count():
    model = nn.Sequential(Scaled())
    run = tg.compile(model)
    assert run(ONE).item() == 2
    model[0].scale = 3
    assert run(ONE).item() == 3
    model[0].shifts[0] = 10
    assert run(ONE).item() == 13


def test_replaced_layers_and_parameters_count():
    model = nn.Sequential(nn.Identity())
    run = tg.compile(lambda x: model(x))
    assert run(ONE).item() == 1
    model.append(nn.Linear(1, 1, bias=False))
    for value in 5.0, 7.0:
        model[1].weight = nn.Parameter(tg.tensor([[value]]))
        assert run(ONE).item() == value
    model = Scaled()
    assert run(ONE).item() == 2


def test_scalars_in_the_closure_count():
    scale, settings, options, offset = 1, types.SimpleNamespace(scale=1), {"scale": 1}, tg.zeros(())
    run = tg.compile(lambda x: x * scale * settings.scale * options["scale"] + offset)
    assert run(ONE).item() == 1
    scale = 2
    assert run(ONE).item() == 2
    settings.scale = 3
    assert run(ONE).item() == 6
    options["scale"] = 5
    assert run(ONE).item() == 30
    offset = tg.ones(())
    assert run(ONE).item() == 31
    offset.add_(1)
    assert run(ONE).item() == 32


def _scaled_by_a_global(x):
    return x * SCALE


class WithHelper(nn.Module):
    def forward(self, x):
        return self.helper(x)

    def helper(self, x):
        return x * SCALE


class WithProperty:
    @property
    def factor(self):
        return SCALE

    def __call__(self, x):
        return x * self.factor


READERS_OF_A_GLOBAL = {
    "own": _scaled_by_a_global,
    "called": lambda x: _scaled_by_a_global(x),
    "decorated": tg.no_grad()(_scaled_by_a_global),
    "partial": functools.partial(_scaled_by_a_global),
    "method": WithHelper(),
    "property": WithProperty(),
}


@pytest.mark.parametrize("function", READERS_OF_A_GLOBAL.values(), ids=READERS_OF_A_GLOBAL)
def test_scalars_in_globals_count(function, monkeypatch):
    inner = tg.compile(function)
    for run in inner, tg.compile(lambda x: inner(x)):
        for scale in 2, 5:
            monkeypatch.setitem(globals(), "SCALE", scale)
            assert run(ONE).item() == scale


def test_scalars_in_python_modules_classes_and_private_attributes_count():
    class Settings:
        shared = 1

    config, settings = types.ModuleType("config"), Settings()
    config.factor = settings._own = 1
    run = tg.compile(lambda x: x * config.factor * settings.shared * settings._own)
    assert run(ONE).item() == 1
    config.factor = 2
    assert run(ONE).item() == 2
    Settings.shared = 3
    assert run(ONE).item() == 6
    settings._own = 5
    assert run(ONE).item() == 30


def test_a_global_that_only_shares_an_attributes_name_causes_no_new_run(python_runs):
    script = {"sum": 0}
    exec("def total(x): return x.sum()", script)
    total = tg.compile(script["total"])
    for script["sum"] in range(3):
        assert total(ONE).item() == 1
    assert len(python_runs) == 1


def test_a_call_that_needs_its_python_names_the_line():
    log, rng = [], np.random.default_rng(0)
    functions = {
        "value is read": lambda x: x.item(),
        "changes 'log'": lambda x: log.append(1),
        "calls print": lambda x: print(end=""),
        "'rng', a Generator": lambda x: x * rng.random(),
        "drawn on the host": lambda x: tg.randperm(3),
    }
    for reason, function in functions.items():
        place = rf"test_skipping\.py, line {function.__code__.co_firstlineno}: .*{reason}"
        plan = tg.compile(function).plan(ONE)
        assert not plan.skips_python and re.search(place, plan.obstacle)
        with pytest.raises(RuntimeError, match=f"{place}.*fullgraph"):
            tg.compile(function, fullgraph=True)(ONE)


@dataclasses.dataclass(slots=True)
class Settings:
    width: int = 4
    smoothing: float = 0.1


class Block(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings, self.norm = settings, nn.LayerNorm(settings.width)
        self.layers = nn.ModuleList(nn.Linear(settings.width, settings.width) for _ in range(2))
        self.register_buffer("mask", tg.ones(settings.width, settings.width).tril())

    def forward(self, x):
        parts = []
        for number, layer in enumerate(self.layers):
            parts.append(F.gelu(layer(self.norm(x))) / math.sqrt(number + np.pi))
        with contextlib.nullcontext(), tg.no_grad():
            positions = tg.arange(x.size(-1), device=x.device)
        return getattr(F, "dropout")(sum(parts) @ self.mask + positions, 0.1, self.training)  # noqa: B009


@pytest.mark.slow_on("opencl")
def test_an_ordinary_step_skips_its_python_under_a_schedule(device, python_runs):
    settings = Settings()
    model = nn.Sequential(Block(settings), nn.BatchNorm1d(4)).to(device)
    average, criterion = copy.deepcopy(model), nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20)

    @tg.compile(fullgraph=True, mode="reduce-overhead", dynamic=False)
    def step(batch):
        x, labels = (batch[key].to(device) for key in ("x", "labels"))
        loss = criterion(model(x), labels) * (1 + settings.smoothing)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.1)
        return {"loss": loss.detach()}

    data, labels = tg.randn(40, 4), tg.arange(40) % 4
    for start in range(0, 40, 4):
        assert step({"x": data[start : start + 4], "labels": labels[start : start + 4]})["loss"] > 0
        schedule.step()
    assert len(python_runs) == 1


def test_a_module_compiled_in_place_skips_without_gradients_and_learns_with_them(python_runs):
    model = nn.Linear(1, 1)
    model.compile(fullgraph=True)
    twin = copy.deepcopy(model)
    for _ in range(2):
        model(tg.ones(1)).backward()
    assert (model.bias.grad.item(), twin.bias.grad) == (2, None)
    nn.init.zeros_(model.weight)
    python_runs.clear()
    with tg.no_grad():
        assert [model(ONE).item() for _ in range(5)] == [model.bias.item()] * 5
        assert len(python_runs) == 1
        assert twin(ONE).item() == pytest.approx(twin.weight.item() + twin.bias.item())


def test_a_plan_changes_no_tensor_even_if_values_are_read():
    weight, optimizer, step = descent()
    plan = tg.compile(lambda: (step(), weight.item(), weight.data.mul_(2))).plan()
    assert len(plan.launches) >= 2
    assert (weight.item(), weight.grad, dict(optimizer.state)) == (0, None, {})


def test_a_function_that_never_skips_is_watched_ever_more_rarely(monkeypatch):
    watches, real = [], Watcher.watching
    monkeypatch.setattr(Watcher, "watching", lambda self: watches.append(1) or real(self))
    function = tg.compile(lambda x: x.item())
    assert sum(function(ONE) for _ in range(1000)) == 1000
    assert len(watches) < 20


def test_a_context_manager_without_state_may_decorate_a_function_that_skips():
    @contextlib.contextmanager
    def frozen():
        with tg.no_grad():
            yield

    assert tg.compile(frozen()(lambda x: x + 1)).plan(ONE).obstacle is None


def test_a_plan_runs_nothing_unless_the_function_keeps_a_tensor(monkeypatch):
    kept = []
    tg.compile(lambda x: kept.append(x + 1)).plan(ONE)
    assert kept[0].item() == 2
    monkeypatch.setattr(TapeProgram, "run", lambda *_: pytest.fail("a program ran"))
    assert not tg.compile(lambda x: kept.append(None) or x + 1).plan(ONE).skips_python


@pytest.mark.slow
def test_a_part_of_tilegrad_may_be_loaded_by_the_first_call():
    script = """
import sys
import tilegrad as tg

step = tg.compile(lambda x: tg.nn.functional.relu(x), fullgraph=True)
assert "tilegrad.nn" not in sys.modules
assert [step(tg.tensor([n - 1.0])).item() for n in range(3)] == [0, 0, 1]
assert tg.compile(lambda x: x + tg.distributions.Normal(x, 1.0).mean).plan(tg.ones(1)).skips_python
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("clears", [True, False])
def test_replays_give_a_leaf_new_gradients_and_leave_the_old_ones_alone(clears):
    x = tg.ones(3, requires_grad=True)

    @tg.compile(fullgraph=True)
    def differentiate(factor):
        if clears:
            x.grad = None
        (x * factor).sum().backward()

    factors, kept = [tg.full((3,), float(n)) for n in range(1, 9)], []
    for factor in factors[:6]:
        differentiate(factor)
    for factor in factors[6:]:
        kept.append(x.grad if clears else x.grad.clone())
        differentiate(factor)
    assert [each[0].item() for each in (*kept, x.grad)] == ([6, 7, 8] if clears else [21, 28, 36])
