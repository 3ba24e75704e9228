"""What cannot be exported is refused, with the reason, and nothing is written."""

import inspect

import numpy as np
import pytest

import tilegrad as tg
from tilegrad import nn
from tilegrad._errors import InputError

X = np.ones((2, 3), np.float32)
model, losses = nn.Linear(3, 1), []
optimizer = tg.optim.SGD(model.parameters(), 0.1)
schedule = tg.optim.lr_scheduler.StepLR(tg.optim.SGD(model.parameters(), 0.1), 1)


def reads(x):
    y = model(x).sum()
    return y if y.item() > 0 else -y  # Here.


def prints(x):
    print("", end="")  # Here.
    return model(x)


def remembers(x):
    losses.append(1)  # Here.
    return model(x)


def draws_on_the_host(x):
    return x[tg.randperm(2, generator=tg.Generator())]  # Here.


@pytest.mark.parametrize("function", [reads, prints, remembers, draws_on_the_host])
@pytest.mark.parametrize("wrap", [lambda function: function, tg.compile], ids=["plain", "compiled"])
def test_python_that_cannot_be_skipped_is_named_by_its_line(function, wrap, tmp_path):
    lines, first = inspect.getsourcelines(function)
    line = next(n for n, text in enumerate(lines, first) if "# Here." in text)
    with pytest.raises(
        InputError, match=rf"test_refusals.py, line {line}: .* 'it' cannot run with"
    ):
        tg.native.export(tmp_path / "out", {"it": (wrap(function), X)})
    assert not any(tmp_path.iterdir())


def test_a_refused_step_leaves_the_weights_alone(tmp_path):
    def step(x):
        optimizer.zero_grad()
        (loss := model(x).sum()).backward()
        optimizer.step()
        return loss.item()

    before = model.weight.tolist()
    with pytest.raises(InputError, match="value is read"):
        tg.native.export(tmp_path, {"step": (step, X)})
    assert (model.weight.tolist(), model.weight.grad) == (before, None)


def test_a_first_step_that_is_unlike_the_others_must_be_taken_first(tmp_path):
    damped = tg.optim.SGD((own := nn.Linear(3, 1)).parameters(), 0.1, momentum=0.9, dampening=0.5)

    def step(x):
        damped.zero_grad()
        own(x).sum().backward()
        damped.step()

    with pytest.raises(InputError, match="take that one in Python"):
        tg.native.export(tmp_path, {"step": (step, X)})
    step(tg.tensor(X))
    tg.native.export(tmp_path, {"step": (step, X)})
    assert list(tg.load(tmp_path / "state.safetensors")["optimizer"]["state"]) == [0, 1]


def accumulate(x):
    model(x).sum().backward()


def update():
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("functions", "options", "error", "message"),
    [
        ({"a": (accumulate, X), "b": update}, {}, InputError, r"zero_grad\(set_to_none=False\)"),
        ({"a": schedule.step}, {}, InputError, "it changes"),
        ({"a": (lambda x: (x, 3), X)}, {}, InputError, "returns a int"),
        ({"a": (model, tg.ragged([[1.0]]))}, {}, InputError, "ragged batch"),
        ({"a": (X, model)}, {}, TypeError, "function with its example arguments"),
        ({"a\0": (model, X)}, {}, TypeError, "without NUL"),
        ({}, {}, TypeError, "must be a dict"),
        ({"a": (model, X)}, {"target": "ios"}, InputError, "use one of 'host', 'linux-x86_64'"),
        ({"a": (model, X)}, {"device": "cuda"}, InputError, "'cpu' or 'opencl', not on 'cuda'"),
        ({"a": (model, X)}, {"memory_limit": -1}, ValueError, "positive number of bytes"),
        ({"a": (model, X)}, {"state": {"b": 3}}, TypeError, "modules, optimizers or tensors"),
        ({"a": (model, X)}, {"state": {"random": model}}, InputError, "another name"),
        ({"a": (model, X)}, {"state": {"b\0": model}}, InputError, "no NUL"),
        ({"a": (model, X)}, {"state": {"b": model.weight[0]}}, InputError, "'b' is a view"),
        ({"a": (model, X)}, {"state": {"m": model, "m.bias": tg.ones(1)}}, InputError, "distinct"),
    ],
)
def test_mistakes_are_named(functions, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        tg.native.export(tmp_path / "out", functions, **options)
    assert not any(tmp_path.iterdir())


def test_files_are_only_replaced_when_asked(tmp_path):
    for name in "Makefile", "notes.txt":
        (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        tg.native.export(tmp_path, {"a": (model, X)})
    with pytest.raises(InputError, match="is a file"):
        tg.native.export(tmp_path / "notes.txt", {"a": (model, X)}, overwrite=True)
    assert (tmp_path / "Makefile").read_text() == "mine"
    tg.native.export(tmp_path, {"a": (model, X)}, overwrite=True)
    assert "kernels.o" in (tmp_path / "Makefile").read_text()
    assert (tmp_path / "notes.txt").read_text() == "mine"
