"""Strides and narrow integers, which tensors here do not really have, act as PyTorch's do."""

import copy
import io
import pickle
from itertools import permutations

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import eagerly, evaluate, table, torch

SOURCES = [
    "T.ones(2, 3, 4, 5).permute(3, 1, 0, 2)",
    "T.ones(2, 3, 4, 5).permute(0, 3, 1, 2)",
    "T.ones(2, 3, 4, 5).mT[:, 1:, ::2]",
    "T.ones(2, 3, 4, 5)[:, :, ::2]",
    "T.ones(2, 1, 4, 5).expand(2, 3, 4, 5).transpose(0, 3)",
    "T.ones(2, 3, 4, 5).mT * 2",
    "T.from_numpy(np.ones((2, 3, 4, 6), 'f')[..., ::2])",
    "T.from_dlpack(np.ones((2, 3, 4, 5), 'f').T)",
    "T.tensor(np.ones((2, 3, 4, 6), 'f')[..., ::2].T)",
]


def layout(library, y):
    """Which permutation is contiguous, and which reshapes are views."""

    def is_view(other):
        return other._cell is y._cell if library is tg else other.data_ptr() == y.data_ptr()

    orders = [(0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 3, 1), (2, 1, 3, 0), (3, 2, 1, 0), (3, 1, 2, 0)]
    permuted = [y.permute(order) for order in orders]
    reshaped = [x.flatten(start, start + 1) for x in permuted for start in range(3)]
    return [x.is_contiguous() for x in permuted], list(map(is_view, reshaped))


@table("""
    x, x * 2, 2 / x, x.exp(), x ** 3, x.clamp(0, 1), x.double(), x.clone(), x.round(), ~(x > 0)
    x + z, z + x, z[0] + x, z[:, :1] * x, x > z, z >= x, T.where(x > 0, z, z), x.lerp(z, 0.5)
    F.relu(x), F.gelu(x), F.dropout(x), F.l1_loss(x, z, reduction="none")
    T.zeros_like(x), T.randn_like(x), T.ones_like(x, memory_format=T.contiguous_format)
    x.flip(1), x.sort(1)[1], x.index_fill(0, T.tensor([0]), 1), copy.deepcopy(x), x.clone().add_(z)
    x.masked_fill(z > 0, 1), x.cumsum(1)
    x.repeat(1, 1, 1, 1), x.softmax(1), x.topk(2)[0], (x / 2).bernoulli()
    x.contiguous(), x.contiguous(memory_format=T.channels_last), x.to(memory_format=T.channels_last)
    x.clone(memory_format=T.channels_last), T.empty(x.shape, memory_format=T.channels_last)
""")
def test_results_have_pytorchs_strides(expression):
    def layouts(library, source):
        x = evaluate(source, library)
        results = evaluate(expression, library, x=x, z=library.ones(x.shape), copy=copy)
        return [layout(library, y) for y in results]

    for source in SOURCES:
        assert layouts(tg, source) == layouts(torch, source), source


IMAGES = [
    "T.ones(2, 4, 6, 8)",
    "T.ones(2, 6, 8, 4).permute(0, 3, 1, 2)",
    "T.ones(2, 12, 8, 5).permute(0, 3, 1, 2)[:, 1:, ::2]",
    "T.ones(2, 6, 8, 4).permute(0, 3, 1, 2)[:1]",
    "T.ones(6, 8, 4).permute(2, 0, 1)[None]",
    "T.from_numpy(np.ones((2, 6, 8, 1), 'B').transpose(0, 3, 1, 2)).float() / 255",
    "T.ones(2, 4, 8, 6).mT",
    "T.ones(2, 6, 4, 8).transpose(1, 2)",
    "T.ones(8, 6, 4, 2).permute(3, 2, 1, 0)",
]
SEQUENCES = ["T.ones(2, 4, 8)", "T.ones(2, 8, 4).mT", "T.ones(4, 2, 8).transpose(0, 1)"]
VOLUMES = ["T.ones(2, 4, 6, 8, 4).permute(0, 4, 1, 2, 3)", "T.ones(2, 4, 6, 8, 4).mT"]


def assert_same_orders(expression, sources):
    def orders(library, source):
        x = evaluate(source, library)
        names = {"x": x, "z": library.ones(x.shape), "c": x.shape[1], "ones": library.ones}
        results = evaluate(f"[{expression}]", library, i=library.tensor([0, 0, 0]), **names)
        return [
            [order for order in permutations(range(y.ndim)) if y.permute(order).is_contiguous()]
            for y in results
        ]

    for source in sources:
        assert orders(tg, source) == orders(torch, source), source


@table("""
    F.conv2d(x, ones(5, c, 3, 3)), F.conv_transpose2d(x, ones(c, 5, 3, 3)), nn.Conv2d(c, 5, 1)(x[0])
    nn.Conv2d(c, 5, 3, padding=1, padding_mode="circular")(x), nn.Conv2d(c, c, 3, groups=c)(x)
    nn.Conv2d(c, 5, 3).to(memory_format=T.channels_last)(x)
    nn.Conv2d(c, 5, 1).to(memory_format=T.channels_last)(x)
    *F.max_pool2d(x, 2, return_indices=True), F.avg_pool2d(x, 2), F.lp_pool2d(x, 2, 2)
    F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 3), F.avg_pool3d(x, (1, 2, 2))
    F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
    nn.BatchNorm2d(c)(x), nn.BatchNorm2d(c).eval()(x), F.group_norm(x, num_groups=1)
    nn.InstanceNorm2d(c, track_running_stats=True).eval()(x), F.instance_norm(x)
    F.layer_norm(x, [8]), F.normalize(x, dim=-1), F.prelu(x, ones(c)), F.logsigmoid(x), 2**x
    F.rms_norm(x, [8])  # since 2.13
    F.interpolate(x, scale_factor=2), F.interpolate(x, 3, mode="area"), F.interpolate(x, (6, 8))
    F.pad(x, (1, 1)), F.pad(x, pad=(-1, 0)), F.pad(x, (1, 1, 1, 1), mode="reflect")
    F.pixel_shuffle(F.pixel_unshuffle(x, 2), 2), F.channel_shuffle(T.cat([x, x], 1), 2)
    T.cat([x, x]), T.cat([x, z], 1), T.stack([x, x]), T.stack([x, x], 2), T.stack([x, x], -1)
    x.roll(1, 2), x.roll(1), x.diff(), x.diff(prepend=x), x.nonzero()
    x[i], x[:, i], x[..., i], x[i, :, i], x[:, :, i[:, None], i], z[0, 0, 0][x.long()]
    x.to(memory_format=T.channels_last), x.to(memory_format=T.contiguous_format)
    F.scaled_dot_product_attention(x, z, z), F.scaled_dot_product_attention(x, z, z, dropout_p=0.1)
    F.kl_div(z, x, reduction="none"), F.binary_cross_entropy_with_logits(x, z, reduction="none")
    F.gaussian_nll_loss(z, z, x, reduction="none"), F.margin_ranking_loss(x, z, z, reduction="none")
    T.einsum("bchw,dc->bdhw", x, ones(5, c)), T.einsum("dc,bchw->bdhw", ones(5, c), x)
    T.einsum("bchw,c->bchw", x, ones(c)), T.einsum("bhid,bhjd->bijh", x, x), T.einsum("bchw->wb", x)
    T.utils.data.default_collate([x, x]), T.utils.data.default_collate([x[0], x[0]])
""")
def test_layers_on_images_have_pytorchs_strides(expression):
    assert_same_orders(expression, IMAGES)


@table("""
    nn.Conv1d(c, 5, 3)(x), nn.Conv1d(1, 5, 3)(ones(2, 8, 1).mT), nn.BatchNorm1d(c)(x)
    F.max_pool1d(x, 2), F.max_pool1d(x.requires_grad_(), 2), F.avg_pool1d(x, 2)
    nn.GRU(8, 3)(x)[0], nn.LSTM(8, 3, batch_first=True)(x)[0], *nn.LSTM(8, 3, 2)(x)[1]
    nn.MultiheadAttention(8, 2, batch_first=True)(x, x, x)[0], nn.utils.rnn.pad_sequence(list(x))
    nn.MultiheadAttention(8, 2, batch_first=True).eval().requires_grad_(False)(x, x, x)[0]
    nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_sequence(list(x)), batch_first=True)[0]
    T.utils.data.default_collate([np.ones((6, 8, 3)).transpose(2, 0, 1)] * 2)
""")
def test_layers_on_sequences_have_pytorchs_strides(expression):
    assert_same_orders(expression, SEQUENCES)


@table("""
    nn.Conv3d(c, 5, 3)(x), nn.BatchNorm3d(c)(x), F.max_pool3d(x, 2), F.avg_pool3d(x, 2)
    F.interpolate(x, scale_factor=2), F.pad(x, (1, 1)), T.cat([x, x], 1)
""")
def test_layers_on_volumes_have_pytorchs_strides(expression):
    assert_same_orders(expression, VOLUMES)


@pytest.mark.parametrize("wrap", [eagerly, tg.compile])
def test_writes_after_a_channels_last_convolution_alias_as_in_pytorch(wrap):
    def written(library, wrap):
        def step(x):
            y = library.nn.functional.conv2d(x.permute(0, 3, 1, 2), library.ones(2, 3, 1, 1))
            y.reshape(2, -1).add_(1)
            y.permute(0, 2, 3, 1).contiguous().mul_(5)
            library.einsum("bchw->cbhw", y)[0].zero_()
            return y

        step = wrap(step)
        return [step(library.ones(2, 4, 4, 3)).tolist() for _ in range(3)]

    assert written(tg, wrap) == written(torch, eagerly)


@table("""
    x.new(x)
    x[np.array(1)]
    x[:, np.array(1)]
""")
def test_these_are_views(expression):
    def written(library):
        x = library.zeros(2, 3)
        evaluate(expression, library, x=x).add_(1)
        return x.tolist()

    assert written(tg) == written(torch)


def test_a_module_trains_alike_in_either_format():
    def trained(memory_format):
        tg.manual_seed(0)
        model = tg.nn.Sequential(tg.nn.Conv2d(3, 4, 3), tg.nn.BatchNorm2d(4), tg.nn.Flatten())
        optimizer = tg.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        model.to(memory_format=memory_format)
        for _ in range(3):
            optimizer.zero_grad()
            model(tg.randn(2, 3, 5, 5)).sin().mean().backward()
            optimizer.step()
        assert model[0].weight.is_contiguous(memory_format=memory_format)
        return model[0].weight.numpy()

    np.testing.assert_allclose(trained(tg.channels_last), trained(tg.contiguous_format), atol=1e-6)


def test_channels_last_needs_four_dimensions():
    assert not tg.ones(2, 3).is_contiguous(memory_format=tg.channels_last)
    with pytest.raises(RuntimeError, match="4 dimensions"):
        tg.ones(2, 3).contiguous(memory_format=tg.channels_last)


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.max, limits.min, 100, -3], dtype)


@table("""
    a + a, a - 100, 5 - a, a * a, -a, a.abs(), a ** 3, a // -1, ~a, a.add(a, alpha=3), (a * 2) // 2
    b * b, a * b, a * u, a * i, a * i[2], a[0] * a[2], a * 0.5, a * a.long(), a.int() * a, a + a > 0
    a[1:] * 3, a[T.tensor([0, 0])] * 3, T.cat([a, a]) * 3, T.cat([a, b]) * 3, a.max(0)[0] + 1
    a.sum(), a.cumsum(0), a.sum(dtype=T.int32) * 999, a.clamp(0, 120) * 3, T.where(a > 0, a, 7) * 3
    a.clone().mul_(3), a.clone().add_(i * 99), a.clone().copy_(i * 99), T.ones_like(a) * 100 * 3
    copy.deepcopy(a) * 3, T.tensor(a) * 3, T.as_tensor(a, dtype=T.int32) * 3, a.to("cpu") * 3
    T.utils.data.default_collate([b, b]) * 3, pickle.loads(pickle.dumps(b)) * 3
""")
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_narrow_integers_wrap_around(expression):
    def values(library):
        arrays = {"a": np.int8, "b": np.int16}
        names = {name: library.from_numpy(extremes(dtype)) for name, dtype in arrays.items()}
        names["u"] = library.tensor([255, 255, 200, 1], dtype=library.uint8)
        names["i"] = library.tensor([1, 2, 3, 4], dtype=library.int32)
        results = evaluate(expression, library, copy=copy, pickle=pickle, **names)
        return [each.tolist() for each in results]

    assert values(tg) == values(torch)


def test_narrow_integers_keep_their_width_in_files_and_on_devices(device):
    array, file = extremes(np.int16), io.BytesIO()
    tg.save(tg.tensor(array), file)
    file.seek(0)
    assert (tg.load(file).to(device) * 3).tolist() == (array * 3).tolist()
