"""Attention on a ragged batch gives each sequence what it would get alone."""

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("causal", [False, True])
def test_an_encoder_treats_each_sequence_as_if_it_were_alone(causal, device):
    tg.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).to(device)
    items = [tg.randn(length, 16, device=device) for length in (70, 0, 3)]
    weights = tg.randn(16, device=device)

    def gradients(loss):
        encoder.zero_grad()
        loss.backward()
        return [each.grad.cpu().numpy() for each in encoder.parameters()]

    def alone(x):
        mask = nn.Transformer.generate_square_subsequent_mask(len(x), device) if causal else None
        return encoder(x, mask, is_causal=causal)

    together, apart = encoder(tg.ragged(items), is_causal=causal), [*map(alone, items[::2])]
    for got, expected in zip(together.tolist()[::2], apart, strict=True):
        np.testing.assert_allclose(got, expected.detach().cpu().numpy(), atol=1e-5)
    found = gradients((F.mean_over_time(together) * weights).sum())
    wanted = gradients(sum((x.mean(0) * weights).sum() for x in apart))
    for got, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_batches_that_do_not_line_up_are_refused():
    first, second = (tg.ragged([tg.randn(n, 2, 4), tg.randn(5 - n, 2, 4)]) for n in (1, 2))
    with pytest.raises(ValueError, match="from one batch"):
        F.scaled_dot_product_attention(first, second, second)
    with pytest.raises(ValueError, match="no mask"):
        F.scaled_dot_product_attention(first, first, first, tg.ones(5, 5))
