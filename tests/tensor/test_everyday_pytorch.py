"""What ordinary scripts use beside layers: sorting, einsum, devices, grad modes and hooks."""

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import compare, eagerly, table
from tests.tensor.test_tensor import ARRAYS
from tilegrad import nn


@pytest.mark.exhaustive_on("opencl")
@table("""
    *x.topk(3), *special.sort(descending=True), ties.argsort(stable=True), x.cumsum(1)
    x.scatter(2, places[:, :, :1], y[:2, :4, :1]), n.scatter(0, places[0], 1), x.prod(1)
""")
def test_ordering_and_scattering(expression, device):
    compare(expression, ARRAYS, device)


@table("""
    *x.topk(2, 1, largest=False), *n.sort(dim=0, stable=True), *scalar.sort(), *column.sort(1)
    *empty.sort(), mask.cumsum(0), empty.cumsum(1), scalar.cumsum(0), small.prod(0), x.prod()
    T.einsum('bij,jk->bki', x, matrix), T.einsum('...j,...j', x, row), T.einsum('ji', matrix)
    T.einsum('bij,bij,j->i', x, y, row), T.einsum('i,j', [row, row])
    T.einsum('ij,ij->', column, x[0]), x.detach().scatter(2, places[:, :, :1], y.detach())
    F.cosine_similarity(x, row, -1), F.conv_transpose1d(x[0], y.transpose(0, 1), stride=2)
    x.roll(2), x.roll((1, -8), (0, 2)), x.repeat_interleave(2, 1), row.repeat_interleave(3)
    x.clamp_min(0), x.clip(max=1), positive.reciprocal(), positive.log2(), positive.log10()
    n.logical_not(), n.logical_and(mask), mask.logical_or(n), n.new_ones(2), x.new_zeros((2, 1))
    (x * 1).exp_(), (x * 1).masked_fill_(mask, 2), T.zeros_like(n).scatter_(1, places[0], 1)
""")
def test_other_operations(expression):
    compare(expression, ARRAYS, "cpu")


@table("""
    x[i[1], :, i], x[None, :, j[1, 0], None, i], T.cat([T.tensor([]), n]), n.roll(1, ())
    n.any(dim=()), row.norm(None), row.flip(dims=[0]), T.permute(n, dims=(1, 0)), T.zeros(size=[2])
    T.pow(100, row), T.sub(1, row), T.sum(input=row), T.div(n, 2, rounding_mode='floor')
    T.outer(row, row), row.lerp(row * row, 0.75), row.lerp(row * 2, row.sigmoid())
    T.ones(5).clamp(min=special.detach()), T.arange(np.int32(3)), T.Tensor(np.int64(0))
    F.huber_loss(special[1:], special.new_zeros(4), 'none', 0.5)
    F.scaled_dot_product_attention(x[0], x[1], y[0], is_causal=True)
    F.scaled_dot_product_attention(x[0], x[1], y[0], mask[:, :5].tril(-1), scale=0.2)
""")
def test_corners(expression):
    compare(expression, ARRAYS, "cpu")


def test_logarithms_of_powers_are_whole():
    assert tg.tensor(2.0 ** np.arange(-99, 99)).log2().tolist() == list(range(-99, 99))
    assert tg.tensor(10.0 ** np.arange(-9, 11)).log10().tolist() == list(range(-9, 11))


def test_tensors_of_one_element_count_as_numbers():
    one = tg.ones(1, dtype=tg.long)
    assert tg.tensor([one, one]).shape == (2,) and tg.arange(one).tolist() == [0]
    assert 1 in one[None] and 2 not in one


@table("*T.where(mask), mask.nonzero(), *n.nonzero(as_tuple=True), *row.sort(), row.cumsum(0)")
def test_eager_operations(expression):
    compare(expression, ARRAYS, "cpu", eagerly)


def test_a_long_sort_is_stable():
    values = np.random.default_rng(0).integers(0, 50, 1001)
    np.testing.assert_array_equal(tg.tensor(values).argsort(), values.argsort(stable=True))


def test_samples_follow_their_weights():
    tg.manual_seed(0)
    weights = tg.tensor([1.0, 0, 3, 4])
    shares = np.bincount(weights.multinomial(4000, replacement=True).numpy()) / 4000
    assert shares == pytest.approx([1 / 8, 0, 3 / 8, 4 / 8], abs=0.03) and shares[1] == 0
    assert {tuple(sorted(row)) for row in weights.expand(9, 4).multinomial(3).tolist()} == {
        (0, 2, 3)
    }
    with pytest.raises(IndexError, match="weights from 0 up"):
        (weights - 1).multinomial(1).item()


def test_a_device_is_its_name_with_attributes(device):
    chosen = tg.device(device)
    x = tg.ones(1).to(chosen)
    assert x.device == chosen == device and x.new_zeros(2).device == device
    assert (x.device.type, x.is_cuda) == (device.partition(":")[0], device.startswith("cuda"))
    assert (tg.device("cuda", 1), tg.device("cuda:0"), tg.device("cuda:1").index) == (
        "cuda:1",
        "cuda",
        1,
    )
    assert tg.device("auto") in tg.devices()
    assert tg.cuda.device_count() == sum(name.startswith("cuda") for name in tg.devices())
    assert tg.cuda.is_available() == (tg.device("auto").type == "cuda")


def test_grad_modes():
    with tg.set_grad_enabled(False):
        assert not tg.is_grad_enabled()
    with tg.inference_mode():
        assert not (nn.Parameter(tg.ones(1)) * 2).requires_grad
    assert not tg.set_grad_enabled(False)(tg.is_grad_enabled)()
    assert not tg.inference_mode(tg.is_grad_enabled)() and tg.is_grad_enabled()


@pytest.mark.parametrize("wrap", [tg.compile, eagerly])
def test_hooks_change_inputs_and_outputs_until_they_are_removed(wrap):
    model = nn.Sequential(nn.Sequential(nn.ReLU()))
    run, x, layer = wrap(model), tg.tensor([-1.0, 2]), model.get_submodule("0.0")
    assert run(x).tolist() == [0, 2]
    handle = layer.register_forward_hook(lambda module, inputs, output: output + inputs[0])
    assert run(x).tolist() == [-1, 4]
    with layer.register_forward_pre_hook(lambda module, inputs: -inputs[0]):
        assert run(x).tolist() == [2, -2]
    handle.remove()
    assert run(x).tolist() == [0, 2]


@table("""
    tg.einsum('ii->i', x)
    tg.einsum('ij,jk->il', x, x)
    tg.einsum('ijk', x)
    x.topk(3)
    tg.zeros(2, pin_memory=True)
    x.div(2, rounding_mode='trunc')
    nn.Embedding(2, 2, sparse=True)
    nn.Linear(2, 2).register_forward_hook(print, always_call=True)
    nn.functional.interpolate(x[None], 4, antialias=True)
    tg.optim.Adam([nn.Parameter(x)], decoupled=True)
""")
def test_what_is_not_honoured_raises(expression):
    with pytest.raises((TypeError, ValueError, NotImplementedError)):
        eval(expression, {"tg": tg, "nn": nn, "x": tg.ones(2, 2, requires_grad=True)})
