"""Distributions have PyTorch's values and gradients, and draw what they describe."""

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import compare, eagerly, normal, table, torch, whole
from tilegrad.distributions import Bernoulli, Categorical, Independent, Normal, kl_divergence

pytestmark = pytest.mark.slow_on("opencl")
ARRAYS = {"x": normal(2, 3), "y": normal(3), "z": normal(4, 2, 3), "k": whole(0, 3, 4, 2)}


def described(d, value):
    return [d.log_prob(value), d.entropy(), d.mode]


@table("""
    *described(d := D.Normal(x, y.exp()), z), d.cdf(z), d.variance, d.stddev, d.mean
    *described(D.Normal(x, 2), y), D.kl_divergence(D.Normal(x, y.exp()), D.Normal(y, 3))
    *described(d := D.Categorical(logits=x), k), d.probs, d.logits, d.perplexity()
    *described(d := D.Categorical(x.abs()), k[0, 0]), d.probs, d.logits
    *described(D.Categorical(logits=x.masked_fill(x < -0.5, -inf)), x.argmax(-1))
    D.kl_divergence(D.Categorical(logits=x), D.Categorical(z.exp()))
    *described(d := D.Bernoulli(logits=x), (z > 0).to(x.dtype)), d.mean, d.variance, d.stddev
    *described(d := D.Bernoulli(x.sigmoid()), (y > 0).to(x.dtype)), d.logits
    D.kl_divergence(D.Bernoulli(logits=x), D.Bernoulli(z[0].sigmoid()))
    *described(d := D.Independent(D.Normal(z, y.exp()), 2), x), d.mean, d.stddev
    D.kl_divergence(D.Independent(D.Normal(x, 1), 1), D.Independent(D.Normal(z, 2), 1))
""")
@pytest.mark.parametrize("wrap", [eagerly, tg.compile])
@pytest.mark.slow
@pytest.mark.spread(3)
def test_values_and_gradients_are_pytorchs(expression, wrap, device):
    compare(expression.replace("D.", "T.distributions."), ARRAYS, device, wrap, described=described)


def test_impossible_outcomes_are_as_in_pytorch():
    def results(T):
        D, p, q = T.distributions, T.tensor([0, 1, 0.5, 0]), T.tensor([0, 0, 1, 0.5])
        coins = D.kl_divergence(D.Bernoulli(p), D.Bernoulli(q))
        dice = D.kl_divergence(D.Categorical(T.stack([p, p])), D.Categorical(T.stack([p, q])))
        return [*coins.tolist(), *dice.tolist(), *D.Bernoulli(p).mode.tolist()]

    np.testing.assert_allclose(results(tg), results(torch), atol=1e-6)


@pytest.mark.slow
def test_samples_follow_their_distribution(device):
    tg.manual_seed(0)
    probs = tg.tensor([[0.2, 0, 0.8], [0.5, 0.4, 0.1]], device=device, requires_grad=True)
    classes = Categorical(probs).sample((100, 100))
    assert (classes.shape, classes.dtype) == ((100, 100, 2), tg.int64)
    shares = (classes.numpy()[..., None] == np.arange(3)).mean((0, 1))
    coins, bell = (x.sample([10000]) for x in (Bernoulli(probs), Normal(probs, 0.5)))
    assert not (coins.requires_grad or bell.requires_grad or shares[0, 1])
    for means in shares, coins.numpy().mean(0), bell.numpy().mean(0):
        np.testing.assert_allclose(means, probs.numpy(), atol=0.02)
    np.testing.assert_allclose(bell.numpy().std(0), 0.5, atol=0.02)


def test_rsample_has_a_gradient():
    loc, scale = tg.zeros(3, requires_grad=True), tg.ones(3, requires_grad=True)
    (draws := Independent(Normal(loc, scale), 1).rsample()).sum().backward()
    assert (loc.grad.tolist(), scale.grad.tolist()) == ([1, 1, 1], draws.tolist())


@pytest.mark.slow
def test_a_compiled_policy_learns_without_its_python(device):
    tg.manual_seed(0)
    logits = tg.zeros(3, device=device, requires_grad=True)
    optimizer = tg.optim.SGD([logits], 1)

    @tg.compile(fullgraph=True)
    def step():
        policy = Categorical(logits=logits)
        actions = policy.sample((32,))
        optimizer.zero_grad()
        (-policy.log_prob(actions) * (actions == 2)).mean().backward()
        optimizer.step()

    for _ in range(40):
        step()
    assert logits.softmax(0)[2].item() > 0.9


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Normal(0, -1).entropy().item(), "scale above 0"),
        (lambda: Bernoulli(1.5).entropy().item(), "from 0 to 1"),
        (lambda: Bernoulli(0.5).log_prob(tg.tensor(0.5)).item(), "0 or 1"),
        (lambda: Categorical(tg.tensor([-1.0, 2])).probs.tolist(), "from 0 up"),
        (lambda: Categorical(tg.ones(2)).log_prob(tg.tensor(0.5)).item(), "whole values"),
        (lambda: Categorical(), "either probs or logits"),
        (lambda: Categorical(tg.tensor(1.0)), "must hold classes"),
        (lambda: Bernoulli(0.5).rsample(), "no rsample"),
        (lambda: Independent(Normal(0, 1), 1), "no 1 last"),
        (lambda: kl_divergence(Normal(0, 1), Bernoulli(0.5)), "Normal and Bernoulli"),
    ],
)
@pytest.mark.slow
def test_mistakes_are_named(mistake, message):
    with pytest.raises((IndexError, ValueError, NotImplementedError), match=message):
        mistake()


def test_checks_can_be_left_out():
    assert Normal(0, -1, validate_args=False).stddev.item() == -1
