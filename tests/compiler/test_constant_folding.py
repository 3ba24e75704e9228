"""What a program works out once from steady weights is worked out again when they change."""

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:.*has no bfloat16")

IMAGES = np.random.default_rng(0).normal(size=(8, 8, 8, 8)).astype(np.float32)


def network(seed, device):
    tg.manual_seed(seed)
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 24)
    return nn.Sequential(*layers).to(device).eval()


def inference(model, device, precision=None):
    @tg.compile(precision=precision)
    def scores(images):
        with tg.no_grad():
            return model(images)

    return scores


def mixed_inference(model, device):
    return inference(model, device, "bfloat16")


def fine_tuning(model, device):
    """A step that trains a head on the frozen network's scores, and returns those."""
    head = nn.Linear(24, 2).to(device)
    optimizer = optim.SGD(head.parameters(), lr=0.01)

    @tg.compile
    def step(images):
        with tg.no_grad():
            scores = model(images)
        optimizer.zero_grad()
        head(scores).square().mean().backward()
        optimizer.step()
        return scores

    return step


def training(model, device):
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    images, labels = tg.tensor(IMAGES, device=device), tg.arange(8, device=device)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


# Each of these returns a function that changes the weights whenever it is called.


def loading(model, device):
    states = [network(seed, "cpu").state_dict() for seed in range(1, 4)]
    return lambda: model.load_state_dict(states.pop())


def initialising(model, device):
    return lambda: nn.init.kaiming_normal_(model[0].weight)


def compiled_training(model, device):
    return tg.compile(training(model, device))


def updating_data(model, device):
    return lambda: model[1].weight.data.mul_(1.5)


def assigning_data(model, device):
    def assign():
        model[0].weight.data = model[0].weight.data * 2

    return assign


def gathering_statistics(model, device):
    @tg.compile
    def gather(images):
        with tg.no_grad():
            model.train()(images)
        model.eval()

    return lambda: gather(IMAGES)


def changing_elsewhere(model, device):
    def change():
        model.to("cpu")[1].weight.data.mul_(1.5)
        model.to(device)

    return change


CHANGES = [loading, initialising, training, compiled_training, updating_data, assigning_data]
CHANGES += [gathering_statistics, changing_elsewhere]


def latest_program(compiled):
    return compiled._jobs(IMAGES)[-1].program.executable.program


def scores_of_a_copy(use, model, device):
    copy = network(9, device)
    copy.load_state_dict({name: x.clone() for name, x in model.state_dict().items()})
    return use(copy, device)(IMAGES).numpy()


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("changing", CHANGES)
@pytest.mark.parametrize(
    "use", [inference, fine_tuning, pytest.param(mixed_inference, marks=pytest.mark.slow)]
)
def test_a_compiled_function_sees_every_change_of_weights(use, changing, device):
    """The later changes are plain replays, which tell the function nothing by tracing."""
    model = network(0, device)
    function, change = use(model, device), changing(model, device)
    function(IMAGES)
    for _ in range(3):
        before = function(IMAGES).numpy()
        change()
        after = function(IMAGES).numpy()
        assert not np.array_equal(before, after)
    assert latest_program(function).constant_folding
    np.testing.assert_array_equal(after, scores_of_a_copy(use, model, device))


@pytest.mark.slow_on("opencl")
def test_a_compiled_function_follows_its_model_to_another_device(device):
    model = network(0, "cpu")
    function = inference(model, "cpu")
    for place in "cpu", device, "cpu":
        model.to(place)[1].weight.data.mul_(1.5)
        scores = function(IMAGES)
        assert scores.device == place
        assert latest_program(function).constant_folding
        np.testing.assert_array_equal(scores.numpy(), scores_of_a_copy(inference, model, place))


@pytest.mark.parametrize("use", [inference, fine_tuning])
def test_weights_that_stand_still_are_not_prepared_again(use, monkeypatch):
    function = use(network(0, "cpu"), "cpu")
    first, _ = function(IMAGES).numpy(), function(IMAGES)
    executable = function._jobs(IMAGES)[-1].program.executable
    monkeypatch.setattr(executable, "fold_constants", lambda: pytest.fail("folded again"))
    np.testing.assert_array_equal(function(IMAGES).numpy(), first)


def test_programs_that_fold_alike_keep_one_copy_of_the_weights():
    layer, x = nn.Linear(64, 96), np.ones((2, 64), np.float32)
    functions = [tg.compile(tg.no_grad()(lambda x, f=f: f(layer(x)))) for f in (tg.neg, tg.abs)]
    for _ in range(3):
        for function, rule in zip(functions * 2, [np.negative, np.abs] * 2, strict=True):
            expected = rule(x @ layer.weight.numpy().copy().T + layer.bias.numpy().copy())
            np.testing.assert_allclose(function(x).numpy(), expected, atol=1e-4)
        layer.weight.data.mul_(2)
    first, second = (each._jobs(x)[0] for each in functions)
    assert first.program is not second.program and first.program.executable.program.kept
    assert first.program._workspace(first.inputs) is second.program._workspace(second.inputs)
