"""Each of ATen's operations in the table gives PyTorch's values and gradients."""

# ruff: noqa: E501

import pytest

from tests.beside_pytorch import normal, whole
from tests.from_torch.compare import assert_alike, converted, torch

pytestmark = pytest.mark.slow
nn, F = torch.nn, torch.nn.functional
INPUTS = {"x": normal(2, 4, 5, 6), "m": normal(4, 4), "n": whole(0, 4, 4)}
GROUPS = {
    "arithmetic": """
        x.abs().add(m[0, 0], alpha=2).sqrt().log().sub(1, alpha=3).neg().exp().rsqrt().log1p()
        m.tanh().asin() + m.tanh().acos() * m.atan() + (m / 9).atanh() + m.atan2(m.t()) + m.tan()
        m.sin() + m.cos() * m.sinh() + m.cosh() + m.erf() + (m / 9).erfinv() + m.expm1()
        m.floor() + m.ceil() * m.round() + m.sign() + m.square().log2() + m.abs().log10()
        m.clamp(-0.5, 1) + m.clamp(max=m.t() / 2) + m.clip(0) + m.clamp_min(0) * m.clamp_max(0.5)
        2**m + m**3 + m.abs() ** m + (1 - m) + 2 / m + torch.rsub(m, 2, alpha=3) + m.reciprocal()
        m % 0.7 + m.detach() // 0.7 + m.div(0.3, rounding_mode="trunc") + m.true_divide(2) + n // 2 + n / 3
        m.lerp(m.t(), 0.3) + m.addcmul(m, m, value=2) + m.addcdiv(m, m.exp()) + m.sigmoid().relu()
        m.maximum(m[0]) + m.minimum(m[1]) + torch.max(m, m[2]) + torch.min(m, m[3])
        torch.where(m > 0, m, 2.0) + torch.where(n == 1, 1.0, m) + m.where(m <= m.t(), m * 2)
        ((m < 0) & (n != 1) | ~(m >= 1) ^ m.isnan()).logical_or(m.isinf()).logical_and(m.isfinite())
        m.masked_fill((n > 1).logical_not(), 3) + torch.where(m > 0, 1.0, 2.0)
        m.mm(m) @ m[0] + torch.addmm(m[0], m, m) + torch.addmm(m, m, m, beta=2, alpha=3)
        m[None].bmm(m[None]) + torch.baddbmm(m, m[None], m[None], beta=0) + m[0].outer(m[1])
        torch.einsum("bchw,dc->bdhw", x, m)
    """,
    "reductions": """
        x.sum(), x.sum((0, 2), True), x.mean(), x.mean(-1), x.amax((1, 2)), x.amin(), n.sum(0)
        x.var(), x.var(1, False), x.var((1, 2), correction=2, keepdim=True), x.std(2), x.std(False)
        x.max(), x.max(1), x.min(2, True), x.argmax(), x.argmin(1), (m > 0).all(1), (m > 0).any()
        m.prod(), m.prod(1), m.cumsum(1), m.cumprod(0), m.diff(), m.logsumexp(1), m.softmax(0)
        m.log_softmax(1), m.topk(2), m.sort(0, True), m.argsort(), m.norm(), F.normalize(x, 1, 2)
    """,
    "movement": """
        x[1], x[:, -1, 1:4:2], x[..., None, :-1], m[n], x[:, n, :, n], m.T, x.mT, m.t(), m[...]
        x.permute(1, 0, 3, 2).flatten(1), x.swapaxes(0, 2), x.movedim(1, -1), x.unflatten(3, (2, 3))
        x.view(8, -1), x.reshape(-1).view_as(x), m[None, :1].squeeze(), m[None, :1].squeeze((0, 2))
        x.chunk(2, 1), x.split(4, 3), x.split([1, 3], 1), m.unbind(1), x.narrow(2, 1, 3)
        m.expand(2, -1, -1), m[0].expand_as(m), m.broadcast_to(2, 4, 4), m.repeat(2, 1, 2)
        torch.broadcast_tensors(m[:, :1], m[0]), torch.meshgrid(m[0], m[1], indexing="xy")
        x.flip(1, 2), x.roll((1, -2), (1, 3)), m.roll(3), m.tril(), m.triu(1), m.clone().detach()
        m.gather(1, n[None]), m.index_select(1, n), m.scatter(1, n[:, None], m[:, :1]), m.scatter(0, n[None], 2)
        m.repeat_interleave(2, 1), torch.cat([m, m], 1), torch.concat([m, m]), torch.stack([m, m], 2)
        m.index_put((n[:1],), m[0]), x.transpose(1, 2).contiguous(), m.long(), n.to(m), n.type_as(m)
        n.to("cpu", torch.int32), m.to("cpu"), F.one_hot(n, 5)
    """,
    "new tensors": """
        m + torch.zeros(4) + torch.ones(4, 1) + torch.full((4,), 2) + torch.eye(4) + torch.arange(4)
        torch.arange(1, 3, 0.5), torch.linspace(0, 1, 5), torch.tensor([1, 2]), torch.full((2,), True)
        torch.zeros_like(n), torch.ones_like(m), torch.full_like(n, 3), torch.zeros(2, dtype=torch.long)
        n.new_zeros(2), m.new_ones(2, dtype=torch.bool), m.new_full((2,), 3), torch.scalar_tensor(2)
        torch.empty_like(m).fill_(2), m.new_empty(3).zero_(), torch.empty(4).copy_(n)
        m.new_empty(3).bernoulli_(1.0), torch.rand(3).floor(), torch.rand_like(m).floor()
        torch.randint(2, 3, (4,)), torch.randn(3) * 0, torch.randn_like(m) * 0
        (y := m * 2).add_(1).mul_(3)[1:].relu_(), (m * 2).unsqueeze_(0), (m > 0).__iand__(n > 1)
        (y := m * 2).__setitem__((slice(1, 3), 0), m[0, :2]), y.__setitem__(n[:1], 5.0), y
    """,
    "activations and losses": """
        F.gelu(m), F.gelu(m, approximate="tanh"), F.silu(m), F.mish(m), F.leaky_relu(m, 0.2)
        F.relu6(m * 9), F.hardtanh(m * 9, 0, 6), F.hardtanh(m), F.hardswish(m), F.hardsigmoid(m)
        F.elu(m, 0.5), F.softplus(m, 2), F.prelu(m, m[0]), F.glu(m), F.logsigmoid(m)
        F.cross_entropy(m, n, m[0].detach().abs(), ignore_index=1, label_smoothing=0.1)
        F.nll_loss(m, n, reduction="none"), F.mse_loss(m, m.T), F.l1_loss(m, m.T + 1, reduction="sum")
        F.smooth_l1_loss(m, m.T, beta=0.5), F.huber_loss(m, m.T, delta=0.3)
        F.kl_div(m, m.T, reduction="sum", log_target=True), F.cosine_similarity(m, m.T)
        F.binary_cross_entropy(m.sigmoid(), (m.T > 0).to(m))
        F.binary_cross_entropy_with_logits(m, (m.T > 0).to(m), pos_weight=m[0].detach().abs())
    """,
    "layers": """
        F.conv2d(x, m.view(2, 2, 2, 2), m[0, :2], 2, 1, 1, 2), F.conv2d(x, m[..., None, None], padding="same")
        F.conv1d(x[..., 0], m.view(2, 4, 2)), F.conv_transpose1d(x[..., 0], m.view(4, 2, 2), stride=2)
        F.conv_transpose2d(x, m.view(4, 1, 2, 2), None, 2, 0, 1), F.pixel_shuffle(x, 2)
        F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[0], 2)
        F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, False, False), F.avg_pool1d(x[0], 2, padding=1)
        F.adaptive_avg_pool2d(x, (2, 4)), F.adaptive_avg_pool1d(x[0], 2), F.dropout2d(x, 0.0)
        F.layer_norm(m, [4], m[0], m[1]), F.group_norm(x, 2, m[0]), F.rms_norm(m, [4], m[0], 1e-3)
        F.pad(x, (1, 0, 2, -1), value=2), F.pad(x, (1, 1, 2, 2), "reflect"), F.embedding(n, m, 1)
        F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 4), mode="bilinear", align_corners=True)
        F.interpolate(x[0], 9), F.interpolate(x[0], scale_factor=1.5, mode="linear")
        F.fold(F.unfold(x, 2, padding=1), (5, 6), 2, padding=1), torch._weight_norm(m, m[:, :1])
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, scale=0.3, enable_gqa=True)
    """,
    "volumes and grids": """
        F.conv3d(x, m.view(1, 2, 2, 2, 2)), F.conv_transpose3d(x, m.view(2, 1, 2, 2, 2), None, 2)
        F.max_pool3d(x, 2), F.avg_pool3d(x, 2), F.adaptive_avg_pool3d(x, 2), F.alpha_dropout(x)
        F.max_pool2d(x, 2, return_indices=True), F.adaptive_max_pool2d(x, 2)
        F.instance_norm(x, weight=m[0], bias=m[1]), F.interpolate(x, 7, mode="bicubic")
        F.interpolate(x[None], 3), F.interpolate(x[None], 3, mode="trilinear")
        F.grid_sample(x, F.affine_grid(m[:3].view(2, 2, 3), x.shape, True), "bilinear", "border", True)
        m.index_add(0, n, m), m.scatter_add(1, n[None], m[:1])
    """,
}


class Expressions(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.lines = lines

    def forward(self, **inputs):
        return [eval(line, {"torch": torch, "F": F, **inputs}) for line in self.lines]


@pytest.mark.spread(2)
@pytest.mark.parametrize("group", GROUPS)
def test_functions(group):
    original = Expressions([line.strip() for line in GROUPS[group].strip().splitlines()])
    assert_alike(converted(original, **INPUTS), original, **INPUTS)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)
        self.gru, self.rnn = nn.GRU(6, 4, bias=False), nn.RNN(4, 4, nonlinearity="relu")
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, 0.0)

    def forward(self, x):
        y, last = self.lstm(x)
        return self.encoder(self.rnn(self.gru(y)[0])[0]), last


@pytest.mark.exhaustive
def test_recurrent_layers_and_an_encoder():
    original, x = Sequences(), normal(2, 5, 4)
    assert_alike(converted(original, x=x), original, x=x)


@pytest.mark.parametrize(("name", "dim"), [("weight", -2), ("weight", None), ("bias", 0)])
def test_weight_norm_along_any_dimension(name, dim):
    original = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), name, dim)
    x = normal(2, 2, 5)
    assert_alike(converted(original, input=x), original, input=x)
