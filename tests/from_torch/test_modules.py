"""A converted model is a module like any other, and what cannot be converted is refused."""

import copy
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import normal
from tests.from_torch.compare import assert_alike, converted, torch

pytestmark = pytest.mark.slow
X = normal(4, 3, 6, 6)


def network(library):
    nn = library.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            unit = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
            self.body = nn.Sequential(*unit, nn.MaxPool2d(2))
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
            self.second.weight = self.first.weight
            self.register_buffer("scale", library.full((8,), 2.0), persistent=False)

        def forward(self, x):
            x = self.body(x).mean((2, 3))
            x += self.first(x * 2)
            return self.second(x) * self.scale

    library.manual_seed(0)
    return Network()


def calling(function):
    class Calling(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return function(self, *args, **kwargs)

    return Calling()


def test_it_takes_any_size_and_each_layer_has_its_mode():
    original = network(torch)
    ours = converted(original, x=X)
    assert ours.second.weight is ours.first.weight
    for model in ours, original:
        model.body[1].eval()
        model.body[0].requires_grad_(False)
    assert_alike(ours, original, x=normal(1, 3, 7, 5))


@pytest.mark.exhaustive_on("opencl")
def test_it_trains_compiled_and_its_state_loads_back(device):
    original = network(torch)
    twin, ours = copy.deepcopy(original), converted(original, device, x=X)

    def stepper(library, model):
        optimizer = library.optim.SGD(model.parameters(), 0.05, momentum=0.9)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return step

    step, theirs, before = tg.compile(stepper(tg, ours)), stepper(torch, twin), copy.deepcopy(ours)
    for seed, size in enumerate([4, 4, 4, 2, 2, 2, 4]):
        step(x := normal(size, 3, 6, 6, seed=seed))
        theirs(torch.tensor(x))
    assert step.plan(X).skips_python
    np.testing.assert_array_equal(before.first.weight.numpy(), original.first.weight.detach())
    original.load_state_dict({k: torch.tensor(x.numpy()) for k, x in ours.state_dict().items()})
    torch.testing.assert_close(original.state_dict(), twin.state_dict())
    assert_alike(before.eval(), network(torch).eval(), device, x=X)


def test_it_has_the_launches_of_a_native_model():
    def launches(model):
        optimizer = tg.optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        return Counter(each.name for each in tg.compile(step).plan(X).launches)

    assert launches(converted(network(torch), x=X)) == launches(network(tg))


def test_dropout_draws_anew_and_only_in_training():
    ours, x = tg.from_torch(torch.nn.Dropout(0.25), torch.ones(4000)), tg.ones(4000)
    first, second = ours(x).numpy(), ours(x).numpy()
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03) and (first != second).any()
    assert first.max() == pytest.approx(4 / 3) and ours.eval()(x).tolist() == x.tolist()


def test_an_overridden_train_is_followed():
    class Frozen(torch.nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            self[1].negative_slope = 0.5 if mode else 0.0
            return self

    original = Frozen(torch.nn.BatchNorm2d(3, eps=1e-12), torch.nn.LeakyReLU())
    ours = tg.from_torch(original, torch.tensor(X))
    assert [each.training for each in ours.train().modules()] == [True, False, True]
    np.testing.assert_allclose(ours(X).numpy(), np.maximum(X, X / 2), 1e-6)


def test_arguments_and_results_keep_their_structure():
    @dataclass
    class Result:
        total: object
        rest: object

    def forward(self, pair, *, times=1):
        with torch.no_grad():
            still = pair[0] + self.offset
        return Result(pair[0] * times + pair[1]["b"], [still, None, 3, object()])

    original = calling(forward)
    original.offset = torch.tensor([1.0, 2.0])
    ours = tg.from_torch(original, (torch.ones(2), {"b": torch.ones(2)}))
    result = ours((tg.ones(2, requires_grad=True), {"b": np.ones(2, np.float32)}), times=3)
    assert result.total is result["total"] is result[0] and result.total.tolist() == [4, 4]
    still, *plain, left_out = result.rest
    assert (still.tolist(), still.requires_grad, plain) == ([2, 3], False, [None, 3])
    with tg.no_grad():
        assert not ours((tg.ones(2, requires_grad=True), {"b": tg.ones(2)})).total.requires_grad
    for wrong, message in (left_out, "object"), (torch.ones(2), "torch Tensor.*from_dlpack"):
        with pytest.raises(TypeError, match=message):
            ours(wrong)


def test_all_that_is_lacking_is_named_at_once():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, g: -g)

    def forward(self, x):
        y = Reversed.apply(x * self.weight).lgamma() + x.round(decimals=2) + x[x > 0].sum()
        return y.digamma() if self.training else torch.linalg.inv(y)

    original = calling(forward)
    original.weight = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(NotImplementedError) as refusal:
        tg.from_torch(original, torch.ones(2, 2))
    names = "lgamma", "digamma", "linalg_inv", "with decimals", "Function Reversed", "on values"
    assert [name for name in names if name not in str(refusal.value)] == []


def test_mistakes_get_messages(monkeypatch):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        tg.from_torch(tg.nn.ReLU())
    with pytest.raises(TypeError, match="on meta"):
        tg.from_torch(torch.nn.Linear(2, 2, device="meta"), torch.ones(2))
    with pytest.raises(RuntimeError, match="depend on tensors' values"):
        tg.from_torch(calling(lambda _, x: x if x.sum() > 0 else -x), torch.ones(2))
    ours = converted(network(torch), x=X)
    with pytest.raises(RuntimeError, match=r"Network for float32 \[4, 2, 6, 6\]"):
        ours(X[:, :2])
    with pytest.raises(TypeError, match="only as a whole"):
        ours.body(X)
    with pytest.raises(TypeError, match="only as a whole"):
        ours.body.register_forward_hook(print)
    ours.second.weight = tg.nn.Parameter(tg.ones(8, 8))
    with pytest.raises(RuntimeError, match="weight' has been replaced"):
        ours(X)
    ours.first = tg.nn.Linear(8, 8)
    with pytest.raises(RuntimeError, match="'first' has been replaced"):
        ours(X)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="torch extra"):
        tg.from_torch(None)
