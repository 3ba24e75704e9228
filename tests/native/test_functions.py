"""Exported functions do what Python does, bit for bit."""

import copy
from typing import NamedTuple

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.native import libraries
from tests.native.libraries import (
    Failure,
    assert_same_bits,
    exported,
    needs,
    small_batch,
    small_classifier,
)
from tilegrad import nn
from tilegrad._backends.interface import OutOfMemory

pytestmark = needs("cc")


def rows(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape or (4, 5), np.float32)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("opencl", marks=pytest.mark.exhaustive)], indirect=True
)
def test_functions_share_their_state_and_follow_the_settings(device, tmp_path):
    python = small_classifier(device)
    session = exported(tmp_path, python.functions(*small_batch()), device=device)

    def step(seed):
        images, labels = small_batch(seed)
        assert_same_bits(session.call("train", images, labels), [python.train(images, labels)])
        for _ in range(2):  # The second time, its folded weights are at hand.
            assert_same_bits(session.call("predict", images), [python.predict(images)])

    step(0)
    for seed in 0, 12345, 2**64 - 1:
        tg.manual_seed(seed)
        session.set_seed(seed)
        step(1)
    python.optimizer.param_groups[1]["lr"] = 0.007
    session.set_learning_rate(0.007, group=1)
    session.set_threads(3)
    step(2)
    for group in python.optimizer.param_groups:
        group["lr"] = 0.3
    session.set_learning_rate(0.3)
    step(3)
    state = session.state()
    assert_same_bits(state["model"], python.model.state_dict())
    assert_same_bits(state["optimizer"]["state"], python.optimizer.state_dict()["state"])


def test_exporting_changes_nothing_in_python(tmp_path):
    python = small_classifier()
    before = copy.deepcopy(python.state())
    tg.native.export(tmp_path, python.functions(*small_batch()))
    assert_same_bits(python.state(), before)
    assert all(each.grad is None for each in python.model.parameters())
    assert all(each.training for each in python.model.modules())
    loss = python.train(*small_batch())
    assert loss.item() == small_classifier().train(*small_batch()).item()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda x: tg.optim.SGD(x, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
        lambda x: tg.optim.Adam(x, 0.1, amsgrad=True),
        lambda x: tg.optim.Adagrad(x, 0.1, lr_decay=0.1, initial_accumulator_value=0.3),
        lambda x: tg.optim.Adadelta(x),
        lambda x: tg.optim.RMSprop(x, momentum=0.5, centered=True),
        lambda x: tg.optim.Muon(x, 0.1),
    ],
    ids=["sgd", "adam", "adagrad", "adadelta", "rmsprop", "muon"],
)
@pytest.mark.spread(2)
def test_every_optimizer_starts_afresh_and_takes_a_new_rate(make, tmp_path):
    optimizer = make((model := nn.Linear(5, 3, bias=False)).parameters())

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    session = exported(tmp_path, {"step": (step, rows(0))})
    for number, rate in enumerate([0.05, 0.0123, 0]):
        optimizer.param_groups[0]["lr"] = rate
        session.set_learning_rate(rate)
        session.call("step", rows(number))
        tg.compile(step)(rows(number))
    assert_same_bits(session.state()["model"], model.state_dict())


def test_gradients_add_up_over_calls(tmp_path):
    optimizer = tg.optim.SGD((model := nn.Linear(5, 3)).parameters(), 0.1, momentum=0.9)

    def add(x):
        model(x).square().mean().backward()

    def apply():
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    session = exported(tmp_path, {"apply": apply, "add": (add, rows(0))})
    for number in range(4):
        session.call("add", rows(number))
        tg.compile(add)(rows(number))
        if number % 2:
            session.call("apply")
            apply()
    assert_same_bits(session.state()["model"], model.state_dict())


@pytest.mark.slow
def test_plain_tensors_learn_by_hand(tmp_path):
    weight, calls = tg.tensor(rows(9, 5, 2), requires_grad=True), tg.zeros((), dtype=tg.int64)
    scale = tg.tensor([2.0, 3.0])

    def step(x):
        ((x @ weight) * scale + tg.tensor([1.0, -1.0])).square().mean().backward()
        with tg.no_grad():
            weight.sub_(0.01 * weight.grad)
            weight.grad.zero_()
            calls.add_(1)

    session = exported(tmp_path, {"step": (step, rows(0))}, state={"weight": weight})
    for number in range(3):
        session.call("step", rows(number))
        tg.compile(step)(rows(number))
    assert_same_bits(session.state(), {"weight": weight, "tensor": calls})


@pytest.mark.exhaustive
def test_two_networks_train_each_other(tmp_path):
    maker, judge = nn.Linear(2, 5), nn.Linear(5, 1)
    first, second = (tg.optim.Adam(each.parameters(), 0.1) for each in (maker, judge))

    def train_maker():
        first.zero_grad()
        F.softplus(-judge(maker(tg.randn(4, 2)))).mean().backward()
        first.step()

    def train_judge(x):
        second.zero_grad()
        (F.softplus(judge(maker(tg.randn(4, 2)))) + F.softplus(-judge(x))).mean().backward()
        second.step()

    functions = {"maker": train_maker, "judge": (train_judge, rows(0))}
    session = exported(tmp_path, functions, state={"maker": maker, "judge": judge})
    for number in range(3):
        session.call("judge", rows(number))
        session.call("maker")
        tg.compile(train_judge)(rows(number))
        tg.compile(train_maker)()
    state = session.state()
    assert list(state) == ["maker", "judge", "optimizer", "optimizer_2", "random"]
    assert_same_bits([state["maker"], state["judge"]], [maker.state_dict(), judge.state_dict()])


class Pair(NamedTuple):
    left: tg.Tensor
    right: tg.Tensor


def test_arguments_and_results_may_nest_repeat_and_be_empty(tmp_path):
    def mixed(batch, factor, unused, *more):
        batch["x"].mul_(factor)
        x, (mask, nothing) = batch["x"], batch["rest"]
        return {"same": x, "parts": [x.T, x[1:, ::2], x], "pair": Pair(~mask, nothing), "no": None}

    x, mask, nothing = rows(0), np.array([True, False]), np.zeros((0, 3), np.int32)
    arguments = {"x": x.astype(float), "rest": (mask, nothing)}, 2.0, tg.ones(1), tg.ones(2).half()
    session = exported(tmp_path, {"mixed": (mixed, arguments), "idle": lambda: None})
    inputs, outputs = session.describe("mixed")
    assert inputs == [
        ("batch.x", tg.float32, (4, 5)),
        ("batch.rest.0", tg.bool, (2,)),
        ("batch.rest.1", tg.int32, (0, 3)),
        ("unused", tg.float32, (1,)),
        ("input.3", tg.float16, (2,)),
    ]
    names = "same parts.0 parts.1 parts.2 pair.left pair.right"
    assert [each[0] for each in outputs] == names.split()
    got = session.call("mixed", x, mask, nothing, np.ones(1, "f4"), np.ones(2, "f2"))
    assert_same_bits(got, [2 * x, 2 * x.T, 2 * x[1:, ::2], 2 * x, ~mask, nothing])
    assert_same_bits(x, rows(0))
    assert session.call("idle") == []
    with pytest.raises(Failure, match="no learning rate to set"):
        session.set_learning_rate(0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "x", "options"),
    [
        (lambda: nn.Conv2d(3, 8, 3), rows(0, 2, 3, 6, 7), {}),
        (lambda: nn.Conv2d(3, 8, 3), rows(0, 2, 3, 6, 7), {"precision": "bfloat16"}),
        (
            lambda: nn.Sequential(nn.Linear(5, 3), nn.Tanh()).double(),
            tg.tensor(rows(0)).double(),
            {},
        ),
        (lambda: nn.Sequential(nn.Embedding(9, 4), nn.GRU(4, 3)), np.arange(6).reshape(2, 3), {}),
        (
            lambda: nn.Sequential(nn.Upsample((5, 9), mode="bilinear"), nn.PReLU()),
            rows(0, 1, 2, 3, 4),
            {},
        ),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), rows(0, 5, 2, 8), {}),
    ],
    ids=["images", "bfloat16", "float64", "recurrent", "resizing", "transformer"],
)
@pytest.mark.filterwarnings("ignore:cpu has no bfloat16")
@pytest.mark.spread(5)
def test_other_layers_and_types(make, x, options, tmp_path):
    optimizer = tg.optim.AdamW((model := make()).parameters(), 0.1)

    @tg.compile(**options)
    def step(x):
        optimizer.zero_grad()
        y = model(x)
        (y := y[0] if isinstance(y, tuple) else y).square().mean().backward()
        optimizer.step()
        return y.detach()

    session = exported(tmp_path, {"step": (step, x)})
    optimizer.param_groups[0]["lr"] = 0.03
    session.set_learning_rate(0.03)
    for _ in range(3):
        assert_same_bits(session.call("step", x), [step(x)])
    assert_same_bits(session.state()["model"], model.state_dict())


def test_denormal_numbers_are_flushed_in_kernels_alone(tmp_path):
    x = np.full(1 << 18, 2.0**-100, np.float32)
    session = exported(tmp_path, {"square": (lambda x: x * 2.0**-30, x)})
    session.set_threads(4)
    assert not session.call("square", x)[0].any()
    assert x[0] * np.float32(2.0**-30) > 0


@pytest.mark.slow
def test_a_frozen_backbone_stays_and_a_memory_limit_changes_no_bit(tmp_path):
    blocks = [x for _ in range(6) for x in (nn.Linear(64, 64), nn.Tanh())]
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), *blocks)
    python = libraries.Classifier(model, tg.optim.SGD(model[1:].parameters(), 0.1))
    x, labels, frozen = rows(0, 2048, 64), np.arange(2048) % 64, model[0].weight.clone()
    functions = python.functions(x, labels)
    free = exported(tmp_path / "free", functions)
    with pytest.raises(OutOfMemory, match="raise the limit to") as refusal:
        tg.native.export(tmp_path / "none", functions, memory_limit=1000)
    assert not (tmp_path / "none").exists()

    least = refusal.value.least
    functions["predict"] = tg.compile(python.predict, memory_limit=least), x
    tight = exported(tmp_path / "tight", functions)
    scratch = tight.planned_bytes(2) - tight.planned_bytes(1)
    assert tight.planned_bytes() - scratch <= least < 0.8 * free.planned_bytes()
    for _ in range(2):
        python.train(x, labels)
        free.call("train", x, labels)
        tight.call("train", x, labels)
    assert tight.state_bytes() == free.state_bytes()
    assert_same_bits(tight.state()["model"], model.state_dict())
    assert_same_bits(tight.state()["model"]["0.weight"], frozen)


def swapping():
    a, b = tg.randn(4, 5), tg.randn(4, 5)

    def step(x):
        old = a.clone()
        a.copy_(b.flip(0))
        b[1:3] += old[:2] + x[2:]
        return a, b, old

    return step


def tied_and_clipped():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    optimizer = tg.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return norm, model[2].weight[1], model[0].weight.grad

    return step


def fading_gradients():
    optimizer = tg.optim.Adam((model := nn.Linear(5, 2)).parameters(), 0.1)

    def step(x):
        model(x).square().sum().backward()
        for each in model.parameters():
            each.grad = each.grad * 0.5
        optimizer.step()
        return model(x), model.bias.grad

    return step


def constants():
    shared, plain = tg.from_numpy(rows(5)), rows(6)

    def step(x):
        made = tg.tensor([1.0, 2, 3, 4, 5])
        made += x[0]
        return made, x * shared + shared + plain, tg.arange(3), x

    return step


@pytest.mark.slow
@pytest.mark.parametrize("make", [swapping, tied_and_clipped, fading_gradients, constants])
@pytest.mark.spread(2)
def test_tensors_alias_as_in_python(make, tmp_path):
    session = exported(tmp_path, {"step": (step := tg.compile(make()), rows(0))})
    for number in range(3):
        assert_same_bits(session.call("step", rows(number)), step(tg.tensor(rows(number))))


def test_names_stay_text(tmp_path):
    name = 'a"); */ /* ??/\n#error \\ %s%n $(shell touch oops) @NAME@ é\U0001f600\\'
    model = nn.ModuleDict({name: nn.Linear(2, 2)})

    def function(é):
        return {name: model[name](é)}

    folder = tmp_path / "9 $(lives) `é`; *"
    session = exported(folder, {name: (function, x := rows(0, 1, 2))}, state={name: model})
    assert session.describe(name) == [[("é", tg.float32, (1, 2))], [(name, tg.float32, (1, 2))]]
    assert_same_bits(session.call(name, x), [function(tg.tensor(x))[name]])
    assert_same_bits(session.state(), {name: model.state_dict()})
    assert (folder / "tilegrad_9_lives.h").is_file()
    assert "shell" not in (folder / "Makefile").read_text()
