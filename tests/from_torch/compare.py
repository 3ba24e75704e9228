"""Holds a converted model against its original."""

import copy

import numpy as np
import pytest

import tilegrad as tg

torch = pytest.importorskip("torch")


def tensors_in(result):
    if isinstance(result, dict | list | tuple):
        parts = result.values() if isinstance(result, dict) else result
        return [each for part in parts for each in tensors_in(part)]
    return [result] if isinstance(result, tg.Tensor | torch.Tensor) else []


def outcome(model, inputs, make):
    """By name: the outputs, the gradients for random ones of the outputs, and the buffers."""
    model.zero_grad()
    inputs = {name: make(x) for name, x in inputs.items()}
    floats = {name: x.requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
    outputs, random = tensors_in(model(**inputs)), np.random.default_rng(1)
    terms = [
        (y * make(random.standard_normal(tuple(y.shape)).astype(np.float32))).sum()
        for y in outputs
        if y.requires_grad
    ]
    sum(terms).backward()
    found = {f"output {n}": y for n, y in enumerate(outputs)} | dict(model.named_buffers())
    leaves = dict(model.named_parameters()) | floats
    found |= {f"{name}.grad": x.grad for name, x in leaves.items() if x.grad is not None}
    return {name: np.array(x.detach().cpu().numpy(), np.float64) for name, x in found.items()}


def assert_alike(ours, original, device="cpu", **inputs):
    """Beside float64's, ours may err by 2e-5 of the largest, or 10 times as PyTorch does."""
    wide = copy.deepcopy(original).double()
    exact = outcome(wide, inputs, lambda x: torch.tensor(x.astype(float) if x.dtype == "f4" else x))
    theirs = outcome(original, inputs, torch.tensor)
    found = outcome(ours, inputs, lambda x: tg.tensor(x, device=device))
    assert found.keys() == exact.keys()
    for name, expected in exact.items():
        assert found[name].shape == expected.shape, name
        rounding = np.abs(theirs[name] - expected).max(initial=0)
        tolerance = max(2e-5 * np.abs(expected).max(initial=0.1), 10 * rounding)
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=tolerance, err_msg=name)


def converted(original, device="cpu", **inputs):
    example = {name: torch.tensor(x) for name, x in inputs.items()}
    return tg.from_torch(original, **example).to(device)


def assert_alike_in_both_modes(original, device="cpu", **inputs):
    ours = converted(original, device, **inputs)
    assert list(ours.state_dict()) == list(original.state_dict())
    for mode in True, False:
        assert_alike(ours.train(mode), original.train(mode), device, **inputs)
        # Otherwise the next mode would start from statistics that were rounded differently.
        ours.load_state_dict({name: x.numpy() for name, x in original.state_dict().items()})


def assert_alike_in_float64(original, **inputs):
    ours, wide = converted(original, **inputs).double(), original.double()
    for mode in True, False:
        exact = outcome(wide.train(mode), inputs, lambda x: torch.tensor(x).double())
        found = outcome(ours.train(mode), inputs, lambda x: tg.tensor(x).double())
        assert found.keys() == exact.keys()
        for name, expected in exact.items():
            tolerance = 1e-10 * np.abs(expected).max(initial=0.1)
            np.testing.assert_allclose(found[name], expected, rtol=0, atol=tolerance, err_msg=name)
