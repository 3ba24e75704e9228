"""Idioms that lean on what PyTorch's tensors share, and what they do not, give its results."""

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import eagerly, torch
from tilegrad import nn


def weights_are_swapped_and_restored(library, p):
    kept = p.data
    p.data = kept * 3
    used = p.data + kept
    p.data = kept
    return used


def data_follows_updates_in_place(library, p):
    data = p.data
    p.data -= 1
    return data + p.data


def a_gradient_outlives_its_replacement(library, p):
    (p * p).sum().backward()
    first = p.grad
    p.grad = first * 3
    second = p.grad
    p.grad = None
    p.sum().backward()
    return first + second + p.grad


def a_change_under_no_grad_keeps_the_history(library, p):
    y = p * 3
    y.data = y.data.sign()
    with library.no_grad():
        y += 1
        y[0] = 5
    (y * y).sum().backward()
    return y.detach()


def a_weight_frozen_before_backward_gets_no_gradient(library, p):
    p.grad = library.ones(2)
    loss = p.sum()
    p.requires_grad_(False)
    loss.backward()
    p.requires_grad_(True)
    return p.grad


@pytest.mark.parametrize("wrap", [eagerly, tg.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "idiom",
    [
        weights_are_swapped_and_restored,
        data_follows_updates_in_place,
        a_gradient_outlives_its_replacement,
        a_change_under_no_grad_keeps_the_history,
        a_weight_frozen_before_backward_gets_no_gradient,
    ],
)
def test_as_in_pytorch(idiom, wrap):
    def twice(library, wrap):
        p = library.nn.Parameter(library.tensor([1.0, -2.0]))
        run = wrap(lambda: idiom(library, p))
        return [run().tolist(), run().tolist(), p.tolist(), p.grad is None or p.grad.tolist()]

    assert twice(tg, wrap) == twice(torch, eagerly)


def test_every_augmented_assignment_updates_state():
    state = alias = nn.Parameter(tg.tensor([29]), requires_grad=False)
    alias //= 2
    alias %= 8
    alias |= 8
    alias &= 13
    alias ^= 1
    assert state.item() == (29 // 2 % 8 | 8) & 13 ^ 1


def test_an_update_reaches_the_model_through_any_alias():
    model = nn.LayerNorm(2)
    for view in model.state_dict()["weight"], model.weight.detach(), model.weight.data.view(1, 2):
        view *= 2
    model.weight.data[0] *= 2
    assert model.weight.tolist() == [16, 8]


def test_freezing_and_thawing_within_a_step_needs_one_run(python_runs):
    p, q = nn.Parameter(tg.ones(2)), nn.Parameter(tg.ones(2))

    @tg.compile
    def step():
        p.grad = q.grad = None
        p.requires_grad_(False)
        (p * q).sum().backward()
        p.requires_grad_(True)

    for value in range(3):
        nn.init.constant_(p, value)
        step()
        np.testing.assert_array_equal(q.grad, [value] * 2)
    assert len(python_runs) == 1 and p.grad is None
    p.requires_grad_(False)
    step()
    assert p.requires_grad
