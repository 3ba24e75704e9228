"""Strides and narrow integers, which tensors here do not really have, act as PyTorch's do."""

import copy
import io
import pickle

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import evaluate, table, torch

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
