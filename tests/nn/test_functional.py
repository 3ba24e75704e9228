"""The functions of nn.functional give PyTorch's values and gradients, at odd sizes."""

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.beside_pytorch import compare, eagerly, normal, table, whole

pytestmark = [
    pytest.mark.oclgrind,
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]

ARRAYS = {
    "images": normal(2, 6, 9, 11),
    "sequences": normal(3, 6, 13),
    "filters": normal(4, 6, 3, 2),
    "grouped": normal(4, 3, 2, 3),
    "depthwise": normal(6, 1, 3, 3),
    "upward": normal(6, 2, 3, 4),
    "taps": normal(4, 6, 4),
    "dense": normal(4, 11),
    "bias": normal(4),
    "scale": normal(6),
    "shift": normal(6, seed=1),
    "columns": normal(2, 12, 15),
    "x": np.append(normal(31) * 3, np.float32([0, 6, -90, 90])),
    "scores": normal(7, 6) * 3,
    "others": normal(7, 6, seed=1),
    "labels": np.array([0, 5, 2, 2, 1, 4, 3]),
    "gaps": np.array([0, -100, 2, 2, -100, 4, 3]),
    "segments": whole(0, 6, 2, 9, 11),
    "shares": np.abs(normal(6, seed=2)) + 0.1,
    "tokens": whole(0, 7, 3, 5),
}


@table("""
    F.linear(images, dense, bias), F.linear(dense[0], dense)
    F.conv2d(images, filters, bias)
    F.conv2d(images, filters, None, (2, 3), (2, 0), (1, 2))
    F.conv2d(images, filters, padding='same', dilation=(2, 3))
    F.conv2d(images[0], grouped, bias, padding='valid', groups=2)
    F.conv2d(images, depthwise, shift, 2, 1, groups=6)
    F.conv1d(sequences, taps, bias, stride=2, padding=3, dilation=2)
    F.conv1d(sequences[0], taps, padding='same')
    F.conv_transpose2d(images, upward, bias[:2], 2, 1, (1, 0))
    F.conv_transpose2d(images[0], upward, bias, (1, 3), (2, 0), (1, 2), groups=2, dilation=2)
    F.unfold(images, (2, 3), dilation=2, padding=1, stride=(1, 2)), F.unfold(images[0], 2)
    F.fold(columns, (4, 9), (2, 3), padding=1, stride=2), F.fold(columns[0], (4, 6), 2)
    F.embedding(tokens, scores), F.embedding(tokens.int(), others, -2), F.one_hot(tokens, 9)
""")
def test_products(expression, device):
    compare(expression, ARRAYS, device)


@table("""
    F.max_pool2d(images, 2), F.max_pool2d(images[0], (3, 2), 2, 1, ceil_mode=True)
    F.max_pool2d(images.relu(), 3, 1, 1, (2, 1)), F.max_pool1d(sequences, 4, 3, 2, 1, True)
    F.avg_pool2d(images, 2), F.avg_pool2d(images, 3, 2, 1), F.avg_pool2d(images, 2, ceil_mode=True)
    F.avg_pool2d(images, (4, 3), 3, 1, True), F.avg_pool2d(images, (4, 3), 3, 1, True, False)
    F.avg_pool2d(images, 3, divisor_override=2), F.avg_pool1d(sequences, 3, 2, 1, False, False)
    F.adaptive_avg_pool2d(images, 1), F.adaptive_avg_pool2d(images, (3, None))
    F.adaptive_avg_pool2d(images, (4, 13)), F.adaptive_avg_pool1d(sequences, 5)
    F.adaptive_max_pool2d(images, 1), F.adaptive_max_pool1d(sequences[0], 1)
    F.adaptive_max_pool2d(images, (4, 3))
    F.pad(images, (1, 2)), F.pad(images, (0, -2, 3, 1, 1, 0), value=-1.5), F.pad(tokens, (-2, 9))
    F.pad(images, (2, 0, 1, 8), 'reflect'), F.pad(sequences, (3, -1), 'reflect')
    F.pad(images, (0, 12, -1, 2), 'replicate'), F.pad(images, (2, 11, 3, -1), 'circular')
    F.interpolate(images, scale_factor=2), F.interpolate(images, (20, 4))
    F.interpolate(images, scale_factor=(1.3, 0.7)), F.interpolate(images, 7, mode='nearest-exact')
    F.interpolate(images, scale_factor=(1.05, 2.05)), F.interpolate(sequences, 5)
    F.interpolate(images, scale_factor=(1.7, 1.05), mode='bilinear')
    F.interpolate(images, scale_factor=1.7, mode='bilinear')
    F.interpolate(images, (4, 20), mode='bilinear', align_corners=True)
    F.interpolate(sequences, scale_factor=0.6, mode='linear', recompute_scale_factor=True)
""")
def test_windows_and_sizes(expression, device):
    compare(expression, ARRAYS, device)


@table("""
    F.relu(x), F.relu6(x), F.leaky_relu(x), F.leaky_relu(x, 0.2), F.hardswish(x), F.hardsigmoid(x)
    F.gelu(x), F.gelu(x, approximate='tanh'), F.silu(x), F.mish(x), F.elu(x, 0.5)
    F.softplus(x), F.softplus(x, 2, 3), F.logsigmoid(x), F.sigmoid(x), F.tanh(x)
    F.softmax(images, 1), F.log_softmax(images, dim=-2), F.normalize(scores), F.normalize(x, 1, 0)
    F.dropout(x, 0.5, training=False), F.dropout(x, 0), F.dropout(x, 1)
    F.batch_norm(images, None, None, scale, shift, True)
    F.batch_norm(scores, None, None, training=True)
    F.batch_norm(sequences, shift.detach(), shares.detach(), scale, eps=0.1)
    F.layer_norm(scores, [6], scale, shift), F.layer_norm(images, (9, 11), eps=0.1)
    F.group_norm(images, 2, scale, shift), F.group_norm(sequences, 6)
    F.group_norm(scores, 1, scale)
""")
def test_activations_and_normalisations(expression, device):
    compare(expression, ARRAYS, device)


@table("""
    F.cross_entropy(scores, labels), F.cross_entropy(scores[0], labels[1])
    F.cross_entropy(scores, gaps)
    F.cross_entropy(scores, labels, ignore_index=2, reduction='none')
    F.cross_entropy(scores, gaps, shares.detach(), label_smoothing=0.2)
    F.cross_entropy(scores, gaps, label_smoothing=0.1, reduction='sum')
    F.cross_entropy(images, segments, shares.detach()), F.cross_entropy(scores, labels.byte())
    F.cross_entropy(scores, others.softmax(1), shares.detach(), label_smoothing=0.1)
    F.cross_entropy(scores.masked_fill(F.one_hot(labels, 6).flip(1) > 0, -inf), labels)
    F.nll_loss(scores, gaps, shares.detach()), F.nll_loss(images, segments, reduction='none')
    F.mse_loss(scores, others), F.l1_loss(scores, others, reduction='sum')
    F.smooth_l1_loss(scores, others, beta=2, reduction='none'), F.smooth_l1_loss(scores, others)
    F.binary_cross_entropy(others.sigmoid(), scores.sigmoid(), shares.detach())
    F.binary_cross_entropy((others > 0).type_as(others), scores.detach().sigmoid())
    F.binary_cross_entropy_with_logits(x, x.flip(0).sigmoid(), reduction='none')
    F.binary_cross_entropy_with_logits(scores, others.sigmoid(), pos_weight=shares.detach())
""")
def test_losses(expression, device):
    compare(expression, ARRAYS, device)


@table("""
    F.max_pool2d(F.conv2d(images, filters, bias).relu(), 2)
    F.cross_entropy(F.batch_norm(scores, None, None, scale, shift, True), gaps)
    F.layer_norm(F.embedding(tokens, scores, 0), [6]), F.interpolate(sequences, 5, mode='linear')
""")
def test_eager_mode(expression, device):
    compare(expression, ARRAYS, device, eagerly)


@pytest.mark.parametrize("wrap", [eagerly, tg.compile])
def test_dropout_scales_what_it_keeps_and_its_gradient_uses_the_same_mask(wrap, device):
    x = tg.ones(200, 101, device=device, requires_grad=True)

    @wrap
    def step():
        x.grad = None
        y = F.dropout(x, 0.25)
        y.sum().backward()
        return y

    tg.manual_seed(1)
    first, second = step().numpy(), step().numpy()
    assert set(first.flat) == {0, np.float32(4 / 3)}
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.015)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.01)
    np.testing.assert_array_equal(x.grad.numpy(), second)
    tg.manual_seed(1)
    np.testing.assert_array_equal(F.dropout(tg.ones(200, 101), 0.25).numpy(), first)


def test_scores_that_share_a_random_counter_are_dropped_independently():
    tg.manual_seed(0)
    zeros, picks = tg.zeros(16, 4, 64, 64), tg.eye(64).expand(16, 4, 64, 64)
    weights = F.scaled_dot_product_attention(zeros, zeros, picks, dropout_p=0.25)
    dropped = weights.numpy() == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.004)
    for shift in (0, 0, 1), (0, 0, 8), (0, 8, 0), (0, 8, 8), (1, 0, 0):
        both = dropped & np.roll(dropped, shift, (1, 2, 3))
        assert both.mean() == pytest.approx(0.25**2, abs=0.003)


def test_dropout2d_drops_whole_channels():
    y = F.dropout2d(tg.ones(8, 9, 3, 2)).numpy().reshape(72, 6)
    assert {tuple(channel) for channel in y} == {(0,) * 6, (2,) * 6}


def test_bfloat16_stays_through_layers_and_the_loss_is_float32():
    x = tg.tensor(ARRAYS["images"], dtype=tg.bfloat16)
    scale = tg.tensor(ARRAYS["scale"])

    def layers(x):
        normed = F.batch_norm(x, None, None, scale, scale, True), F.group_norm(x, 2, scale)
        resized = F.avg_pool2d(x, 2), F.interpolate(x, 5, mode="bilinear")
        return *normed, *resized, F.gelu(x), F.dropout(x, 1), F.mse_loss(x, x * 2)

    narrow, wide = tg.compile(layers)(x), tg.compile(layers)(x.float())
    assert [each.dtype for each in narrow] == [tg.bfloat16] * 6 + [tg.float32]
    for ours, exact in zip(narrow, wide, strict=True):
        np.testing.assert_allclose(np.float32(ours.numpy()), exact.numpy(), rtol=2**-8, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*no bfloat16 matrix instructions")
def test_mixed_precision_keeps_sums_and_probabilities_in_float32():
    @tg.compile(precision="bfloat16")
    def types(x):
        y = F.linear(x, x)
        return [each.dtype for each in (y, y.amax(), y.sum(), y.mean(), y.std(), y.log_softmax(1))]

    assert types(tg.ones(2, 2)) == [tg.bfloat16] * 2 + [tg.float32] * 4


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.filterwarnings("ignore:cpu has no bfloat16")
def test_a_layer_much_wider_than_its_batch_is_exact_when_the_cpu_turns_it(precision):
    random = np.random.default_rng(0)
    x, w, g = (random.integers(-1, 2, x).astype("f") for x in [(64, 260), (270, 260), (64, 270)])
    shift, weight = tg.nn.Parameter(tg.zeros(x.shape)), tg.nn.Parameter(tg.tensor(w))

    @tg.compile(precision=precision)
    def step(inputs, upstream):
        (y := F.linear(inputs + shift, weight).relu().float()).backward(upstream)
        return y

    names = [launch.name for launch in step.plan(x, g).launches]
    assert {"matmul_270x64x260", "matmul_260x64x270"} <= set(names)
    np.testing.assert_array_equal(step(x, g).numpy(), np.maximum(x @ w.T, 0))
    np.testing.assert_array_equal(shift.grad.numpy(), (g * (x @ w.T > 0)) @ w)
    np.testing.assert_array_equal(weight.grad.numpy(), (g * (x @ w.T > 0)).T @ x)
