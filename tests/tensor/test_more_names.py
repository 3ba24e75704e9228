"""Less common functions, older spellings and settings, beside PyTorch."""

import importlib

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import compare, eagerly, evaluate, normal, table, torch, whole
from tilegrad import _missing, nn

ARRAYS = {"x": normal(3, 5), "y": normal(5), "k": whole(0, 3, 2, 4)}
FUNCTIONS = ["acos", "asin", "atan", "atanh", "cosh", "erfinv", "sinh", "tan"]


@table("""
    T.atan(x), T.atan2(x, y), T.sinh(x), T.cosh(x), T.tan(x.tanh())
    T.asin(x.tanh() * 0.9), T.acos(x.tanh() * 0.9), T.atanh(x.tanh() * 0.9), (y / 4).erfinv_()
    T.cumprod(x, 1), (x * (x > 0)).cumprod(0), (k + 1).cumprod(1), x[0, 0].cumprod(0), x.cumsum(1)
    T.diff(x), x.diff(2, 0), x.diff(prepend=x[:, :1], append=x), k.diff(), (x > 0).diff(), y.diff(9)
    *T.meshgrid(y, x[:, 0], y[0], indexing="ij"), *T.meshgrid([y, x[:, 0]], indexing="xy")
    T.addcmul(x, x, y, value=2), T.addcdiv(x, x, y), x.new_tensor([1, 2]), k.new_empty(0, 2)
    x.scatter_add(0, k, x[1:, 1:]), T.index_add(x, 1, k[0], x[:, 1:], alpha=2), T.cdist(x, x * y)
    k.scatter_add(1, k, k + 2**40), k.int().index_add_(1, k[0], k.int()), T.cdist(x[None], x, 1)
    F.embedding(k, x, 1, None, 2.0, True, False)
    F.embedding(k[:, :1], w := x * 1, max_norm=1.5), w, F.embedding(k, x * 1, None, 3, 1)
    x[None, None].to(memory_format=T.channels_last).contiguous(memory_format=T.contiguous_format)
    x.clone(memory_format=T.preserve_format), T.ones_like(x, memory_format=T.preserve_format)
""")
@pytest.mark.parametrize("wrap", [eagerly, tg.compile])
@pytest.mark.slow
@pytest.mark.spread(3)
@pytest.mark.exhaustive_on("opencl")
def test_values_and_gradients_are_pytorchs(expression, wrap, device):
    compare(expression, ARRAYS, device, wrap)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
def test_functions_are_accurate_over_their_range(dtype, device):
    eps = np.finfo(dtype).eps
    sizes = [
        np.linspace(0, 1, 999),
        1 - np.geomspace(eps / 2, 1, 999),
        np.geomspace(1e-30, 89, 999),
    ]
    x = np.concatenate([*sizes, [np.inf, np.nan]]).astype(dtype)
    x = np.concatenate([x, -x])
    for name in FUNCTIONS:
        actual = getattr(tg.tensor(x, device=device), name)().numpy()
        expected = getattr(torch.tensor(x).double(), name)()
        if name == "erfinv":  # PyTorch's own is less exact in the tails.
            tail = -torch.special.ndtri((1 - abs(torch.tensor(x).double())) / 2) / 2**0.5
            expected = torch.where(expected.abs() > 0.5, tail * expected.sign(), expected)
        units = 300 if (name, dtype) == ("erfinv", np.float64) else 8
        np.testing.assert_allclose(actual, expected.numpy(), rtol=units * eps, err_msg=name)


@pytest.mark.slow
def test_atan2_on_the_axes_and_at_infinity():
    edges = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan], np.float32)
    actual = tg.atan2(tg.tensor(edges[:, None]), tg.tensor(edges)).numpy()
    np.testing.assert_allclose(actual, np.arctan2(edges[:, None], edges), rtol=1e-6)


@table("""
    T.FloatTensor([[1, 2]]), T.LongTensor((1, 2)), T.DoubleTensor(np.ones(2)), T.BoolTensor([True])
    T.FloatTensor(2, 3).zero_(), T.IntTensor(T.Size([1, 2])).fill_(3), T.ByteTensor()
    T.ones(2).type(T.LongTensor), T.tensor(isinstance(T.ones(1), T.FloatTensor))
    T.tensor(isinstance(T.ones(1), T.IntTensor)), nn.init.eye_(T.ones(2, 3))
    nn.init.dirac_(T.ones(6, 2, 3, 2), 2), nn.init.dirac_(T.ones(2, 3, 1))
""")
def test_tensors_are_made_as_in_pytorch(expression):
    ours, theirs = (
        [(x.tolist(), str(x.dtype).partition(".")[2]) for x in evaluate(expression, T)]
        for T in (tg, torch)
    )
    assert ours == theirs


def test_settings_are_accepted(monkeypatch):
    monkeypatch.setattr(tg.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(tg.backends.cuda.matmul, "allow_tf32", True)
    tg.use_deterministic_algorithms(True)
    tg.set_float32_matmul_precision("high")
    layer = nn.Conv2d(1, 1, 1)
    assert layer.to(memory_format=tg.channels_last) is layer
    assert (tg.accelerator.current_accelerator() or "cpu") == tg.device("auto")
    assert tg.accelerator.is_available() == (tg.accelerator.device_count() > 0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tg.jit, "PyTorch has it, and tilegrad does not; use tg.compile"),
        (lambda: nn.RReLU, "PyTorch has it, and tilegrad does not$"),
        (lambda: nn.functional.rrelu, "only a part of PyTorch's names"),
        (lambda: tg.cuda.set_device(1), "cuda:1"),
        (lambda: nn.Embedding(1, 1, sparse=True), "leave out sparse"),
        (lambda: tg.ones(1).to(memory_format="last"), "tg.channels_last"),
        (lambda: nn.Embedding(2, 1, max_norm=1)(tg.ragged([[1]])), "padded batch"),
        (lambda: tg.meshgrid(tg.ones(1, 1)), "vectors or scalars"),
        (lambda: tg.FloatTensor(1.5), "whole sizes"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((AttributeError, NotImplementedError, TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize("module", _missing._ADVICE)
@pytest.mark.filterwarnings("ignore")
def test_names_with_advice_are_pytorchs_and_not_ours(module):
    ours, theirs = (
        importlib.import_module(module.replace("tilegrad", x)) for x in ("tilegrad", "torch")
    )
    for name in " ".join(_missing._ADVICE[module]).split():
        assert hasattr(theirs, name) or importlib.util.find_spec(f"{theirs.__name__}.{name}"), name
        with pytest.raises(AttributeError, match="PyTorch has it"):
            getattr(ours, name)
