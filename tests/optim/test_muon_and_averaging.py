"""Muon and averaged models, beside PyTorch's."""

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import eagerly, evaluate, normal, table, torch
from tests.nn.test_computed_weights import assert_same_state, pair

pytestmark = pytest.mark.exhaustive_on("opencl")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.5},
        {"ns_steps": 2, "ns_coefficients": (2, -1.5, 0.5), "weight_decay": 0},
    ],
)
@pytest.mark.parametrize("wrap", [eagerly, tg.compile(fullgraph=True)])
@pytest.mark.slow
@pytest.mark.spread(3)
def test_muon_follows_pytorch(options, wrap, device):
    shapes = (9, 5), (4, 6)

    def trained(T, device, wrap):
        weights = [T.tensor(normal(*x), device=device, requires_grad=True) for x in shapes]
        optimizer = T.optim.Muon(weights, 0.1, **options)
        schedule = T.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        @wrap
        def step(gradients):
            optimizer.zero_grad()
            sum((x * g).sum() for x, g in zip(weights, gradients, strict=True)).backward()
            optimizer.step()

        for seed in range(1, 5):
            step([T.tensor(normal(*x, seed=seed), device=device) for x in shapes])
            schedule.step()
        return [np.array(x.tolist()) - normal(*x.shape) for x in weights], optimizer.state_dict()

    (ours, our_state), (theirs, their_state) = (
        trained(tg, device, wrap),
        trained(torch, "cpu", eagerly),
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)
    assert our_state["param_groups"] == their_state["param_groups"]
    momenta = (x["state"][0]["momentum_buffer"].tolist() for x in (our_state, their_state))
    np.testing.assert_allclose(*momenta, atol=1e-6)


def test_muon_names_mistakes():
    with pytest.raises(ValueError, match=r"only matrices.*\[2\].*AdamW"):
        tg.optim.Muon(tg.nn.Linear(3, 2).parameters())
    with pytest.raises(ValueError, match="adjust_lr_fn"):
        tg.optim.Muon([tg.ones(1, 1)], adjust_lr_fn="other")


@table("""
    S.AveragedModel(m)
    S.AveragedModel(m, multi_avg_fn=S.get_ema_multi_avg_fn(0.7), use_buffers=True)
    S.AveragedModel(m, avg_fn=S.get_ema_avg_fn(0.7))
    S.AveragedModel(m, avg_fn=lambda old, new, count: old * count + new)
""")
@pytest.mark.slow
def test_averages_are_pytorchs(expression, device):
    models, averages = pair("nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))", device), []
    for T, model in zip((tg, torch), models, strict=True):
        average = evaluate(expression, T, S=T.optim.swa_utils, m=model)
        optimizer = T.optim.SGD(model.parameters(), 0.1)
        batches = [T.tensor(normal(5, 4, seed=n)).to(model[1].weight) for n in range(3)]
        for batch in batches:
            model(batch).square().mean().backward()
            optimizer.step()
            average.update_parameters(model)
        averages.append(average.eval())
    assert_same_state(*averages)
    for T, average in zip((tg, torch), averages, strict=True):
        loader = [[T.tensor(normal(5, 4, seed=n)).to(average.module[1].weight)] for n in (7, 8)]
        T.optim.swa_utils.update_bn(loader, average)
        assert (average.training, average.module[0].momentum) == (False, 0.1)
    assert_same_state(*averages)
