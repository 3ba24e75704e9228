"""A compiled function never runs a program that its surroundings have outdated."""

import functools
import inspect
import types
import warnings

import numpy as np
import pytest

import tilegrad as tg
from tilegrad import nn, optim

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


def test_other_side_effects_happen_only_while_tracing(capsys):
    shout = tg.compile(lambda x: print("traced"))
    for _ in range(3):
        shout(ONE)
    assert capsys.readouterr().out == "traced\n"


def test_a_function_may_count_or_log_its_own_traces():
    log, count = [], 0

    @tg.compile
    def step(x):
        nonlocal count
        count += 1
        log.append("traced")
        return x + 1

    assert [step(ONE).item() for _ in range(3)] == [2] * 3
    assert (count, log) == (1, ["traced"])


def test_the_learning_rate_changes_without_a_new_trace(capsys):
    weight, optimizer, step = descent()
    compiled = tg.compile(lambda x: (step(), print("traced")))
    for lr, x in (1, ONE), (2, ONE[0]), (1, ONE), (4, ONE[0]), (4, ONE):
        optimizer.param_groups[0]["lr"] = lr
        compiled(x)
    assert weight.item() == -12
    assert capsys.readouterr().out.count("traced") == 2


def test_a_learning_rate_that_the_function_reads_is_never_stale():
    _, optimizer, _ = descent()
    scaled = tg.compile(lambda x: x * optimizer.param_groups[0]["lr"])
    for lr in 1, 3:
        optimizer.param_groups[0]["lr"] = lr
        assert scaled(ONE).item() == lr


def test_switching_mode_and_back_reuses_both_programs(capsys):
    model = nn.Sequential(nn.Sequential(nn.Dropout(1.0)))
    run = tg.compile(lambda x: print("traced") or model(x))
    for training in True, False, True, False:
        model.train(training)
        assert run(ONE).item() == (not training)
    assert capsys.readouterr().out.count("traced") == 2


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


def test_repeated_retracing_warns():
    scaled = tg.compile(lambda x, scale: scale)
    with warnings.catch_warnings(action="error"):
        for scale in [1, 2, 3] * 20:
            scaled(ONE, scale)
    with pytest.warns(UserWarning, match="Pass such numbers as tensors"):
        for scale in range(20):
            scaled(ONE, scale)


def test_a_global_that_only_shares_an_attributes_name_causes_no_new_trace():
    script = {"sum": 0}
    exec("def total(x): return x.sum()", script)
    total = tg.compile(script["total"])
    for script["sum"] in range(3):
        assert total(ONE).item() == 1
    assert total._count == 1


def test_schedulers_and_settings_refuse_to_change_inside_a_trace():
    weight, optimizer, step = descent()
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)
    for change in schedule.step, lambda: optimizer.param_groups[0].update(lr=3):
        with pytest.raises(RuntimeError, match=r"test_stale_traces\.py, line \d+"):
            tg.compile(lambda change: (step(), change()))(change)
    assert (schedule.last_epoch, optimizer.param_groups[0]["lr"], weight.item()) == (0, 1, 0)


@pytest.mark.parametrize(
    "read",
    [lambda x: x.item(), lambda x: x.numpy(), lambda x: 1 if x > 0 else 0, lambda x: float(x)],
    ids=["item", "numpy", "if", "float"],
)
def test_reading_a_value_inside_a_trace_names_the_line(read):
    line = inspect.getsourcelines(read)[1]
    with pytest.raises(RuntimeError, match=rf"test_stale_traces\.py, line {line}: .* is read"):
        tg.compile(read)(ONE)


def test_a_tensor_that_escapes_a_trace_cannot_be_used():
    escaped = []
    tg.compile(lambda x: escaped.append(x + 1))(ONE)
    with pytest.raises(RuntimeError, match="return it from the function"):
        escaped[0].item()
