"""The examples of ragged batches, BLAS and Rodinia's backprop reach the right answers."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import tilegrad as tg

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, device, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, device])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
def test_the_text_cnn_learns(device, monkeypatch):
    assert run("ragged_text_cnn.py", device, monkeypatch)["accuracy"].item() > 0.95


@pytest.mark.exhaustive_on("opencl")
def test_conjugate_gradients_converge(device, monkeypatch):
    names = run("blas_on_opencl.py", device, monkeypatch)
    np.testing.assert_allclose(names["x"].numpy(), names["wanted"], atol=1e-4)


def delta_rule(weights, pattern, steps):
    """Rumelhart's rule in float64, at rate 0.3 and momentum 0.3. The target is 0.1."""
    changes, errors = [0] * 4, []
    for _ in range(steps):
        first, first_bias, second, second_bias = weights
        hidden = 1 / (1 + np.exp(-(first @ pattern + first_bias)))
        output = 1 / (1 + np.exp(-(second @ hidden + second_bias)))
        late = output * (1 - output) * (0.1 - output)
        early = hidden * (1 - hidden) * (second.T @ late)
        pushes = np.outer(early, pattern), early, np.outer(late, hidden), late
        changes = [0.3 * push + 0.3 * old for push, old in zip(pushes, changes, strict=True)]
        weights = [each + change for each, change in zip(weights, changes, strict=True)]
        errors.append(((0.1 - output) ** 2).sum() / 2)
    return weights, errors


@pytest.mark.exhaustive_on("opencl")
def test_rodinias_backprop_follows_the_delta_rule(device):
    example = runpy.run_path(str(EXAMPLES / "rodinia_backprop.py"))
    tg.manual_seed(0)
    model, pattern = example["network"](device), tg.rand(1, 65536)
    before = [each.numpy().astype(float) for each in model.parameters()]
    assert abs(before[0].mean()) < 1e-4 and abs(before[0]).max() < 0.01
    expected, errors = delta_rule(before, pattern.numpy()[0].astype(float), 10)
    np.testing.assert_allclose(example["train"](model, pattern, 10), errors, rtol=1e-3)
    for found, wanted, start in zip(model.parameters(), expected, before, strict=True):
        assert abs(found.numpy() - wanted).max() < 1e-3 * abs(wanted - start).max()
