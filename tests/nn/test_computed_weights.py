"""Weight and spectral normalisation, parametrizations and the recurrent cells, beside PyTorch."""

import copy

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import assert_matches, eagerly, evaluate, normal, table, torch
from tilegrad import nn
from tilegrad.nn.utils import parametrizations, parametrize

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def pair(expression, device="cpu"):
    """The same module in both libraries, with the same state."""
    expression = expression.replace("U.", "nn.utils.").replace("P.", "nn.utils.parametrizations.")
    torch.manual_seed(0)
    ours, theirs = (evaluate(expression, T) for T in (tg, torch))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    return ours.to(device), theirs.double()


def assert_same_state(ours, theirs):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for key, expected in theirs.state_dict().items():
        assert_matches(ours.state_dict()[key], expected, key)


def follow(ours, theirs, run, device, wrap):
    """Both take steps in training and then one in evaluation, and must end alike."""
    for T, model in (tg, ours), (torch, theirs):
        optimizer, x = T.optim.SGD(model.parameters(), 0.1), T.tensor(normal(3, 4, 4))

        def step(x, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            run(model, x).sin().mean().backward()
            optimizer.step()

        x, step = (x.to(device), wrap(step)) if T is tg else (x.double(), step)
        for is_training in True, True, True, False:
            model.train(is_training)
            step(x)
    assert_same_state(ours, theirs)


@table("""
    U.weight_norm(nn.Conv1d(4, 2, 3))
    U.weight_norm(U.weight_norm(nn.Linear(4, 2), dim=None), "bias")
    U.spectral_norm(nn.Conv1d(4, 3, 2))
    U.spectral_norm(nn.ConvTranspose1d(4, 3, 2), n_power_iterations=2)
    P.weight_norm(nn.Conv1d(4, 2, 3), dim=1)
    P.spectral_norm(P.spectral_norm(nn.Linear(4, 3)), "bias")
    P.spectral_norm(P.weight_norm(nn.ConvTranspose1d(4, 3, 2)))
    U.parametrize.register_parametrization(nn.Linear(4, 2), "weight", nn.Tanh())
""")
@pytest.mark.parametrize("wrap", [eagerly, tg.compile])
@pytest.mark.slow
@pytest.mark.spread(3)
@pytest.mark.exhaustive_on("opencl")
def test_training_follows_pytorch(expression, wrap, device):
    follow(*pair(expression, device), lambda model, x: model(x) + model(x * 2), device, wrap)


@table("""
    nn.RNNCell(4, 3)
    nn.RNNCell(4, 3, False, "relu")
    nn.GRUCell(4, 3)
    nn.LSTMCell(4, 3)
""")
@pytest.mark.parametrize("wrap", [eagerly, tg.compile])
@pytest.mark.slow
@pytest.mark.spread(2)
@pytest.mark.exhaustive_on("opencl")
def test_cells_follow_pytorch(expression, wrap, device):
    def run(cell, x):
        batched, single = cell(x[1], cell(x[0])), cell(x[2, 1], cell(x[2, 0]))
        return sum(batched) + sum(single)

    follow(*pair(expression, device), run, device, wrap)


@pytest.mark.parametrize(
    ("expression", "removal"),
    [
        ("U.weight_norm", "remove_weight_norm(m)"),
        ("U.spectral_norm", "remove_spectral_norm(m)"),
        ("P.weight_norm", "parametrize.remove_parametrizations(m, 'weight')"),
        ("P.spectral_norm", "parametrize.remove_parametrizations(m, 'weight')"),
        ("P.spectral_norm", "parametrize.remove_parametrizations(m, 'weight', False)"),
    ],
)
@pytest.mark.slow
def test_removal_leaves_a_plain_layer(expression, removal):
    ours, theirs = pair(f"{expression}(nn.Linear(4, 3))")
    for T, model in (tg, ours), (torch, theirs):
        evaluate(f"nn.utils.{removal}", T, m=model)
    assert_same_state(ours, theirs)
    assert type(ours) is nn.Linear and ours.weight.requires_grad
    assert ours(tg.ones(4)).shape == (3,)


def test_weight_norm_keeps_the_weight_and_can_be_assigned_and_copied():
    layer = nn.Linear(3, 2)
    before = np.array(layer.weight)
    twin = copy.deepcopy(parametrizations.weight_norm(layer))
    layer.weight = tg.ones(2, 3)
    np.testing.assert_allclose(layer.weight.numpy(), 1, rtol=1e-6)
    parametrize.remove_parametrizations(layer, "weight")
    np.testing.assert_allclose(twin.weight.numpy(), before, rtol=1e-6)


@pytest.mark.slow
def test_a_compiled_step_skips_the_python_of_a_parametrization():
    layer = parametrizations.spectral_norm(nn.Linear(3, 2))
    step = tg.compile(lambda x: layer(x).sum().backward())
    step(tg.ones(3))
    assert step.plan(tg.ones(3)).skips_python
    assert np.linalg.norm(layer.weight.numpy(), 2) == pytest.approx(1, abs=0.05)


def test_initialising_after_spectral_norm_reaches_the_parameter():
    layer = nn.utils.spectral_norm(nn.Linear(1, 2))
    nn.init.ones_(layer.weight.data)
    assert layer.weight_orig.tolist() == [[1], [1]]
    assert "tensor" not in repr(layer)


@pytest.mark.parametrize("form", ["U", "P"])
@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_spectral_norm_takes_a_transposed_convolution_by_its_outputs(form, dimensions):
    ours, theirs = pair(f"{form}.spectral_norm(nn.ConvTranspose{dimensions}d(2, 3, 2))")
    x = normal(1, 2, *[2] * dimensions)
    assert_matches(ours(tg.tensor(x)), theirs(torch.tensor(x).double()), "output")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.utils.weight_norm(nn.ReLU()), "no parameter 'weight'"),
        (lambda: nn.utils.remove_weight_norm(nn.Linear(1, 1)), "not normalised"),
        (lambda: nn.utils.spectral_norm(nn.Linear(1, 1), n_power_iterations=0), "at least 1"),
        (
            lambda: parametrize.register_parametrization(nn.Linear(1, 1), "weight", nn.Flatten(0)),
            "unsafe=True",
        ),
        (lambda: nn.GRUCell(2, 3)(tg.ones(1, 1, 2)), r"takes \[batch, 2\]"),
        (lambda: nn.LSTMCell(2, 3)(tg.ones(1, 2), tg.ones(1, 3)), "a pair"),
        (lambda: nn.RNNCell(2, 3)(tg.ones(4, 2), tg.ones(1, 3)), r"\[4, 3\], not \[1, 3\]"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
