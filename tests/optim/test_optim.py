"""Optimizers and schedules follow PyTorch's, step for step."""

import itertools

import numpy as np
import pytest

import tilegrad as tg
from tilegrad import nn, optim

STEPS, SHAPES = 20, [(5,), (4, 3, 2, 2), ()]
# A step rounds some ten times, and both libraries are in float32.
TOLERANCE = {"rtol": STEPS * 10 * 2**-24, "atol": STEPS * 10 * 2**-24}

OPTIMIZERS = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.9), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]
SCHEDULES = [
    ("StepLR", {"step_size": 3, "gamma": 0.5}),
    ("MultiStepLR", {"milestones": [0, 4, 4, 11]}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("LinearLR", {"start_factor": 0.1, "end_factor": 0.8, "total_iters": 7}),
    ("CosineAnnealingLR", {"T_max": 7, "eta_min": 0.001}),
    ("LambdaLR", {"lr_lambda": [lambda step: 0.9**step, lambda step: 1 / (1 + step)]}),
    ("OneCycleLR", {"max_lr": [0.5, 0.1], "total_steps": STEPS}),
    ("OneCycleLR", {"max_lr": 1, "epochs": 4, "steps_per_epoch": 5, "three_phase": True}),
    ("OneCycleLR", {"max_lr": 1, "total_steps": 25, "anneal_strategy": "linear", "pct_start": 0.5}),
    ("OneCycleLR", {"max_lr": 1, "total_steps": STEPS, "cycle_momentum": False}),
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Descent:
    """Three parameters in two groups, whose gradients are the same numbers in either library."""

    def __init__(self, library, name, settings, device="cpu", compiled=False):
        self.library, self.device = library, device
        self.parameters = [library.nn.Parameter(each) for each in self.draw(0)]
        groups = [{"params": self.parameters[:2]}, {"params": self.parameters[2:], "lr": 0.03}]
        self.optimizer = getattr(library.optim, name)(groups, **settings)
        self.step = tg.compile(self.step) if compiled else self.step

    def draw(self, seed):
        random = np.random.default_rng(seed)
        arrays = [np.asarray(random.normal(size=shape), np.float32) for shape in SHAPES]
        return [self.library.tensor(each, device=self.device) for each in arrays]

    def step(self, slopes):
        self.optimizer.zero_grad()
        sum((x * slope).sum() for x, slope in zip(self.parameters, slopes, strict=True)).backward()
        self.optimizer.step()

    def run(self, seeds):
        for seed in seeds:
            self.step(self.draw(seed + 1))

    def state(self):
        return {"parameters": self.parameters, **self.optimizer.state_dict()}


def assert_same(ours, theirs, **tolerance):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, **tolerance)
    elif hasattr(theirs, "detach"):
        np.testing.assert_allclose(
            ours.detach().numpy(), theirs.detach().numpy(), **tolerance, strict=True
        )
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-12, abs=1e-15)
    else:
        assert ours == theirs


@pytest.mark.oclgrind
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_a_compiled_optimizer_follows_pytorch(python_runs, torch, name, settings, device):
    ours, theirs = Descent(tg, name, settings, device, True), Descent(torch, name, settings)
    for descent in ours, theirs:
        descent.run(range(STEPS // 2))
        descent.optimizer.param_groups[0]["lr"] /= 2
        descent.run(range(STEPS // 2, STEPS))
    assert_same(ours.state(), theirs.state(), **TOLERANCE)
    assert len(python_runs) == (2 if "dampening" in settings else 1)


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_an_eager_optimizer_resumes_from_pytorchs_state(torch, name, settings):
    ours, theirs = Descent(tg, name, settings), Descent(torch, name, settings)
    theirs.run(range(3))
    saved = theirs.optimizer.state_dict()
    state = {n: {key: x.numpy() for key, x in each.items()} for n, each in saved["state"].items()}
    ours.optimizer.load_state_dict({**saved, "state": state})
    with tg.no_grad():
        for parameter, source in zip(ours.parameters, theirs.parameters, strict=True):
            parameter.copy_(tg.tensor(source.detach().numpy()))
    for descent in ours, theirs:
        descent.run(range(3, STEPS))
    assert_same(ours.state(), theirs.state(), **TOLERANCE)


@pytest.mark.parametrize(("name", "settings"), SCHEDULES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2], ids=["SGD", "AdamW"])
def test_a_schedule_follows_pytorch_without_retracing(
    python_runs, torch, optimizer, name, settings
):
    ours, theirs = Descent(tg, *optimizer, compiled=True), Descent(torch, *optimizer)
    schedules = [
        getattr(x.library.optim.lr_scheduler, name)(x.optimizer, **settings) for x in (ours, theirs)
    ]
    for step in range(STEPS):
        for descent, schedule in zip((ours, theirs), schedules, strict=True):
            descent.run([step])
            schedule.step()
        assert_same(*(each.get_last_lr() for each in schedules))
    assert_same(ours.state(), theirs.state(), **TOLERANCE)
    assert len(python_runs) == 1


@pytest.mark.parametrize(("name", "settings"), SCHEDULES[:5])
def test_a_run_resumed_from_a_file_repeats_exactly(name, settings, tmp_path):
    first, second = (Descent(tg, *OPTIMIZERS[1], compiled=True) for _ in range(2))
    schedules = [
        getattr(optim.lr_scheduler, name)(x.optimizer, **settings) for x in (first, second)
    ]

    def run(descent, schedule, seeds):
        for seed in seeds:
            descent.run([seed])
            schedule.step()

    run(first, schedules[0], range(3))
    saved = {"descent": first.state(), "schedule": schedules[0].state_dict()}
    tg.save(saved, tmp_path / "state.safetensors")
    run(first, schedules[0], range(3, 12))

    run(second, schedules[1], [99])
    saved = tg.load(tmp_path / "state.safetensors")
    second.optimizer.load_state_dict(saved["descent"])
    schedules[1].load_state_dict(saved["schedule"])
    with tg.no_grad():
        for parameter, value in zip(second.parameters, saved["descent"]["parameters"], strict=True):
            parameter.copy_(value)
    run(second, schedules[1], range(3, 12))
    assert_same(second.state(), first.state(), rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mode": "max", "cooldown": 2, "min_lr": [0.02, 0]},
        {"threshold": 0.2, "threshold_mode": "abs"},
    ],
)
def test_a_plateau_lowers_the_rates_as_in_pytorch(torch, settings):
    ours, theirs = (
        library.optim.lr_scheduler.ReduceLROnPlateau(
            Descent(library, "SGD", {"lr": 0.1}).optimizer, factor=0.3, patience=1, **settings
        )
        for library in (tg, torch)
    )
    for metric in np.random.default_rng(0).random(STEPS):
        ours.step(tg.tensor(metric))
        theirs.step(metric)
        ours.load_state_dict(ours.state_dict())
        assert ours.get_last_lr() == theirs.get_last_lr()
    assert ours.optimizer.param_groups[1]["lr"] < 0.03


def test_a_compiled_step_notices_changes_of_structure(torch):
    ours, theirs = (
        Descent(tg, "SGD", {"lr": 0.1}, compiled=True),
        Descent(torch, "SGD", {"lr": 0.1}),
    )
    changes = [{"momentum": 0.9}, {"weight_decay": 0.1}, {"nesterov": True}, {"dampening": 0.5}]
    changes += [{"momentum": 0, "lr": 0.2}, {"maximize": True}]
    for descent in ours, theirs:
        groups = descent.optimizer.param_groups
        for seed, change in enumerate(changes):
            descent.run([seed, seed + 10])
            groups[0].update(change)
        moved = groups[0]["params"].pop()
        descent.run([20])
        descent.optimizer.add_param_group({"params": moved, "lr": 0.5})
        descent.run([21, 22])
    assert_same(ours.state(), theirs.state(), **TOLERANCE)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad", "Adadelta", "RMSprop"])
def test_a_frozen_parameter_is_skipped_and_gets_no_state(name):
    descent = Descent(tg, name, {"weight_decay": 0.1}, compiled=True)
    frozen = descent.parameters[1].requires_grad_(False)
    before = frozen.numpy()
    descent.run(range(2))
    np.testing.assert_array_equal(frozen.numpy(), before)
    assert 1 not in descent.optimizer.state_dict()["state"]
    assert not descent.optimizer.state[frozen]


def test_planning_a_step_leaves_no_state():
    descent = Descent(tg, "Adam", {}, compiled=True)
    descent.step.plan(descent.draw(1))
    assert descent.optimizer.state_dict()["state"] == {}


@pytest.mark.parametrize("wrap", [lambda step: step, tg.compile], ids=["eager", "compiled"])
def test_zeroed_gradients_still_carry_momentum_and_closures_run(wrap):
    weight = nn.Parameter(tg.ones(2))
    optimizer = optim.SGD([weight], lr=1, momentum=0.5)
    assert wrap(lambda: optimizer.step(lambda: weight.sum().backward() or 7))() == 7
    wrap(lambda: (optimizer.zero_grad(set_to_none=False), optimizer.step()))()
    assert weight.grad.tolist() == [0, 0]
    assert weight.tolist() == [-0.5, -0.5]
    assert optimizer.state[weight]["momentum_buffer"].tolist() == [0.5, 0.5]


def test_state_follows_a_model_to_another_device(device):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = optim.SGD(model.parameters(), lr=1, momentum=0.5)

    @tg.compile
    def step():
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()

    for place in "cpu", device, "cpu":
        model.to(place)
        step()
    assert model.weight.item() == -(1 + 1.5 + 1.75)


def _warmed_up(library):
    optimizer = library.optim.SGD([library.nn.Parameter(library.ones(1))], 0.1)
    kinds = library.optim.lr_scheduler
    phases = [
        kinds.LinearLR(optimizer, 0.1, total_iters=3),
        kinds.CosineAnnealingLR(optimizer, 4),
        kinds.MultiStepLR(optimizer, [1.5, 2]),
    ]
    return kinds.SequentialLR(optimizer, phases, [2, 6])


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_schedules_take_turns_and_resume(torch, tmp_path):
    ours, theirs = _warmed_up(tg), _warmed_up(torch)
    for _ in range(10):
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr())
        tg.save([ours.optimizer.state_dict(), ours.state_dict()], tmp_path / "saved")
        ours, saved = _warmed_up(tg), tg.load(tmp_path / "saved")
        ours.optimizer.load_state_dict(saved[0])
        ours.load_state_dict(saved[1])
        ours.step()
        theirs.step()


TAKING_TURNS = [
    "StepLR(o, 2, 0.5)",
    "MultiStepLR(o, [0, 2])",
    "ExponentialLR(o, 0.9)",
    "LinearLR(o, 0.2, 1, 3)",
    "CosineAnnealingLR(o, 5)",
    "ConstantLR(o, 0.5, 2)",
    "ConstantLR(o, 0.5, 0)",
    "PolynomialLR(o, 6)",
    "LambdaLR(o, lambda n: 1 / (n + 2))",
    "MultiplicativeLR(o, lambda n: 0.9)",
    "CosineAnnealingWarmRestarts(o, 3)",
    "CyclicLR(o, 0.01, 0.3, 2)",
    "OneCycleLR(o, 0.5, 20)",
    "Halving(o)",
]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("first", TAKING_TURNS)
def test_any_schedule_follows_another_as_in_pytorch(torch, first):
    def settings(library, second, made_in_order):
        kinds = library.optim.lr_scheduler

        class Halving(kinds.LRScheduler):
            def get_lr(self):
                return [group["lr"] / 2 for group in self.optimizer.param_groups]

        optimizer = library.optim.SGD([library.nn.Parameter(library.ones(1))], 0.1)
        names, way = {**vars(kinds), "o": optimizer, "Halving": Halving}, 1 if made_in_order else -1
        parts = [eval(each, names) for each in (first, second)[::way]][::way]
        schedule = kinds.SequentialLR(optimizer, parts, [4])
        for _ in range(9):
            yield from (optimizer.param_groups[0][name] for name in ("lr", "momentum"))
            schedule.step()

    for case in itertools.product(TAKING_TURNS, (True, False)):
        assert list(settings(tg, *case)) == pytest.approx(list(settings(torch, *case))), case


def test_a_plateau_lowers_the_rate_of_a_group_that_was_added():
    optimizer = optim.SGD([nn.Parameter(tg.ones(1))], 1)
    schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, min_lr=0.5)
    optimizer.add_param_group({"params": [nn.Parameter(tg.ones(1))]})
    schedule.step(1)
    schedule.step(2)
    assert schedule.get_last_lr() == [0.5, 0.5]


def _load_other_shapes(weight):
    other = optim.Adam([nn.Parameter(tg.ones(3))])
    state = {
        "state": {0: {"exp_avg": np.ones(3)}},
        "param_groups": other.state_dict()["param_groups"],
    }
    optim.Adam([weight]).load_state_dict(state)


def _step_past_the_cycle(weight):
    schedule = optim.lr_scheduler.OneCycleLR(optim.SGD([weight]), 1, total_steps=5)
    for _ in range(6):
        schedule.step()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: optim.SGD([]), "no parameters"),
        (lambda w: optim.SGD(w), "list of tensors"),
        (lambda w: optim.SGD([w, w]), "twice"),
        (lambda w: optim.SGD([w * 2]), "only a leaf"),
        (lambda w: optim.SGD([w], lr=-1), "lr must be at least 0"),
        (lambda w: optim.SGD([w], lr=tg.tensor(0.1)), "Python number"),
        (lambda w: optim.SGD([w], nesterov=True), "needs a momentum"),
        (lambda w: optim.SGD([w], amsgrad=True), "no argument 'amsgrad'"),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), "less than 1"),
        (lambda w: optim.Adam([w], differentiable=True), "no gradient"),
        (lambda w: optim.Adam([w]).load_state_dict(optim.SGD([w]).state_dict()), "not Adam's"),
        (lambda w: optim.lr_scheduler.OneCycleLR(optim.Adagrad([w]), 1, 9), "cycle_momentum=False"),
        (lambda w: type("Own", (optim.Optimizer,), {})([w], {}).step(), "define its step"),
        (_load_other_shapes, r"shape \[3\], not \[2\]"),
        (_step_past_the_cycle, "raise total_steps"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        mistake(nn.Parameter(tg.ones(2)))


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_schedule_resumes_whether_it_is_made_before_or_after_the_optimizer_loads(loads_first):
    def scheduled(optimizer):
        schedules = optim.lr_scheduler
        parts = schedules.LinearLR(optimizer, 0.1, 1, 3), schedules.CosineAnnealingLR(optimizer, 9)
        return schedules.SequentialLR(optimizer, parts, [3])

    def rates(optimizer, schedule, steps):
        for _ in range(steps):
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            schedule.step()

    for stop in 2, 5:
        first, second = (optim.SGD([tg.nn.Parameter(tg.ones(1))], 1.0) for _ in range(2))
        list(rates(first, schedule := scheduled(first), stop))
        if loads_first:
            second.load_state_dict(first.state_dict())
        resumed = scheduled(second)
        if not loads_first:
            second.load_state_dict(first.state_dict())
        resumed.load_state_dict(schedule.state_dict())
        assert list(rates(second, resumed, 6)) == list(rates(first, schedule, 6))


@pytest.mark.parametrize("last_epoch", [1, 4, 9])
def test_warm_restarts_resume_at_last_epoch_as_in_pytorch(torch, last_epoch):
    def rates(library):
        group = {"params": [library.nn.Parameter(library.ones(1))], "initial_lr": 1.0}
        optimizer = library.optim.SGD([group], 1.0)
        kind = library.optim.lr_scheduler.CosineAnnealingWarmRestarts
        schedule = kind(optimizer, 2, 2, last_epoch=last_epoch)
        for _ in range(8):
            yield schedule.get_last_lr()[0]
            optimizer.step()
            schedule.step()

    assert list(rates(tg)) == pytest.approx(list(rates(torch)))


@pytest.mark.parametrize("name", ["LambdaLR", "MultiplicativeLR"])
def test_a_resumed_schedule_of_functions_saves_no_weights_and_resumes_again(name):
    def started(state=None):
        optimizer = optim.SGD([nn.Parameter(tg.ones(1))], 1.0)
        if state is not None:
            optimizer.load_state_dict(state)
        return optimizer, getattr(optim.lr_scheduler, name)(optimizer, lambda step: 0.5**step)

    first, _ = started()
    optimizer, schedule = started(first.state_dict())
    schedule.step()
    assert "_loaded" not in schedule.state_dict()
    last, resumed = started(optimizer.state_dict())
    resumed.load_state_dict(schedule.state_dict())
    assert last.param_groups[0]["lr"] == 0.5
