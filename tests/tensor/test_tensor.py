"""Tensor methods and free functions give PyTorch's values, types and gradients."""

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import compare, eagerly, normal, table, whole

pytestmark = pytest.mark.oclgrind

ARRAYS = {
    "x": normal(3, 5, 7),
    "y": normal(3, 5, 7, seed=1),
    "row": normal(7),
    "column": normal(5, 1),
    "matrix": normal(7, 4),
    "scalar": normal(),
    "empty": normal(0, 7),
    "positive": np.abs(normal(5, 7)) + 0.5,
    "ties": np.float32([[1, 1, 0, -2], [0, 0, 0, 0], [-1, 2.5, 2.5, -1]]),
    "halves": np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 2.4, 8388609]),
    "special": np.float32([np.nan, np.inf, -np.inf, 0, 1]),
    "n": whole(-9, 10, 5, 7),
    "small": whole(-9, 10, 5, 7).astype(np.int32),
    "pixels": whole(0, 256, 5, 7).astype(np.uint8),
    "mask": whole(0, 2, 5, 7).astype(bool),
    "i": np.array([2, 0, -1, 2]),
    "j": np.array([[0], [-2]]),
    "places": whole(0, 5, 2, 4, 6),
}


@table("""
    x + y, x - row, x * column, x / positive, -x, abs(x)
    2 + x, 2 - x, 2 * x, 2 / positive, x * scalar, np.float32(3) * x
    x.add(y, alpha=2), T.sub(x, 3, alpha=0.5), T.mul(x, y), T.div(x, 4)
    x**2, x**3, x**0, x**1, positive**-2, positive**0.5, positive**1.7, 2**x, positive**x
    n + 1, n * small, n / 2, n + 0.5, small * 2, n**3, small + scalar, pixels + pixels, pixels / 255
    n // 4, n % 4, n // -4, n % -4, 7 // (abs(n) + 1), x % 0.75, 3 % positive.detach()
    x > y, x >= 0, x < row, x <= 0.5, n == 1, n != small, n.eq(2), pixels > 99, 0 < x
    mask & (n > 0), mask | (n > 0), mask ^ True, ~mask, ~n, ~pixels, n & 3, mask * x, mask + mask
    x.exp(), x.expm1(), positive.log(), positive.log1p(), positive.sqrt(), positive.rsqrt()
    x.sin(), x.cos(), x.erf(), x.tanh(), x.sigmoid(), x.relu(), x.square(), n.exp() > 1
    halves.round(), halves.floor(), halves.ceil(), ties.sign(), n.sign(), n.floor(), n.abs()
    x.clamp(-0.5, 0.5), x.clamp(min=0), ties.clamp(0, 1), x.clamp(max=y)
    n.clamp(-2, 3), x.clamp(1, 0)
    special.isnan(), special.isinf(), special.isfinite(), special.detach().clamp(0, 1)
    T.maximum(x, y), T.minimum(x, row), x.max(y), T.min(x, y), T.maximum(ties, ties.flip(1))
    T.where(mask, x, y), T.where(mask, x, 0), T.where(mask, 1, n), x.masked_fill(mask, -3)
    x.long(), (x * 9).int(), n.float(), n.bool(), mask.float(), abs(n).byte(), n.type_as(x)
    x.clone() * x.detach(), x.contiguous().data, x.bfloat16().detach()
    x @ matrix, x @ row, row @ matrix, row @ row, x @ y.mT, T.matmul(column.T, x)
    positive.mm(matrix), x.bmm(y.transpose(1, 2)), x[:, None] @ y.mT, empty @ matrix
""")
def test_arithmetic(expression, device):
    compare(expression, ARRAYS, device)


@table("""
    x.sum(), x.sum(1), x.sum((0, -1), keepdim=True), scalar.sum(0), empty.sum(0)
    n.sum(), mask.sum(1), pixels.sum(), small.sum(0, dtype=T.int32), n.mean(dtype=T.float32)
    x.mean(), x.mean(-1), x.mean([0, 1], True), mask.float().mean()
    x.var(), x.var(1), x.var(False), x.var((0, 2), unbiased=False), x.var(0, correction=2)
    x.std(), x.std(2, keepdim=True), ties.std(1), (x + 100).std(correction=0)
    x.norm(), x.norm(1, 2), x.norm(3, dim=(0, 1)), x.norm(inf), x.norm(-inf, 1), ties.norm(dim=1)
    x.amax(), x.amax((0, 2)), x.amin(1, True), ties.amax(1), ties.max(), ties.min()
    x.argmax(), x.argmax(1), x.argmin(-1, keepdim=True), ties.argmax(1), x.argmax(keepdim=True)
    *x.max(1), *x.min(0, keepdim=True), *ties.max(1), *T.min(ties, 1), *column.max(1)
    n.amin(), *pixels.min(1), *small.max(0), mask.amin(0), special.argmax(), *scalar.max(0)
    mask.any(), mask.all(), mask.any(0), (n > -9).all(1, True), (empty > 0).all(), pixels.any()
    x.softmax(1), (x * 30).log_softmax(-1), x.logsumexp((0, 2)), scalar.softmax(0)
""")
def test_reductions(expression, device):
    compare(expression, ARRAYS, device)


@table("""
    x.reshape(-1, 7), x.view((5, 3, 7)), x.flatten(), x.flatten(1), scalar.flatten(), x.view_as(y)
    x.unflatten(1, (1, -1)), column.squeeze(), column.squeeze(0), column.squeeze(())
    x.unsqueeze(-1), x.unsqueeze(1)
    x.permute(2, 0, 1), x.transpose(0, -1).reshape(7, -1), matrix.T, matrix.t(), row.t()
    column.expand(2, -1, 3), row.expand_as(x), column.repeat(2, 2, 3), x.flip(0, 2), x.flip([])
    x.tril(), x.triu(2), mask.tril(-1), x.narrow(2, -3, 2)
    *x.split(3, 2), *x.split([1, 4], 1), *x.chunk(2), *row.chunk(6), *x.unbind(1), *column
    T.cat([x, y]), T.cat((x, y[:, :2]), -2), T.cat([positive, n, empty.detach()])
    T.stack([x, y], 2)
    T.stack([scalar, row.sum()]), T.cat([T.tensor([]).to(row), positive])
    x[1], x[-1, 2], x[0, 1, -1], x[:, 1:4], x[..., ::3], x[None, :, None, 2]
    x[:, 9:], x[-2:, :-1]
    x[i], x[:, i], x[..., j], x[[0, 2]], x[np.array([1, 1])], x[i[0]], x[[]]
    x[i, i], x[:, j, i], x[j, :, i], x[1, :, i], x[i, None, 1:, j], positive[T.arange(4), i]
    x.gather(1, places), x.index_select(2, abs(i)), n.gather(0, places[0])
""")
def test_shapes_and_subscripts(expression, device):
    compare(expression, ARRAYS, device)


def assigned(target, key, value):
    target = target.clone()
    target[key] = value
    return target


@table("""
    put(x, 1, 5), put(x, np.s_[:, 1:4:2], row), put(x, np.s_[..., None, 0], column[None, None])
    put(x, x > 0, 0), put(positive, mask, scalar), put(n, np.s_[1:3], 2.7), put(x, np.s_[2:2], 1)
    put(x, i, 1), put(x, [2, 0], y[:2]), put(x, (j, slice(1, 3), i[:2]), y[:2, :2, :2])
    put(x, (slice(None), j, i[:2]), row[:2]), put(n, ([0, 4], [6, 1]), n[0, :2] * 2**40)
    x.clone().add_(y, alpha=2).mul_(3).sub_(row).div_(2), x.clone().clamp_(0, 1).lerp_(y, 0.25)
    x.clone().copy_(row).detach(), x.detach().clone().zero_(), n.clone().fill_(3)
""")
def test_assignment(expression, device):
    compare(expression, ARRAYS, device, put=assigned)


@table("""
    x[x > 0], x[:, mask], positive[mask[:, 0]], x[x > 99]
    (x @ matrix).relu().softmax(1).clone(), *x.max(2), x[i, 1:].std(), x.reshape(3, 5, 7)
    F.one_hot(abs(n)), T.cat([x, y]).clone().mul_(row)
""")
def test_eager_mode(expression, device):
    compare(expression, ARRAYS, device, eagerly)


@pytest.mark.parametrize("wrap", [eagerly, tg.compile])
@table("""
    T.zeros(2, 3), T.ones((2,), dtype=T.long), T.full((2,), 7), T.full([], 0.5), T.full((1,), True)
    T.arange(5), T.arange(1, 2, 0.25), T.arange(5, -1, -2, dtype=T.float), T.arange(0), T.eye(2, 3)
    T.tensor([1, 2]), T.tensor([[1.5]]), T.tensor(True), T.tensor([1.9], dtype=T.int), T.Tensor([1])
    T.zeros_like(n), T.ones_like(x), T.full_like(n, 2.5, dtype=T.float), T.linspace(0, 1, 4)
""")
def test_factories(expression, wrap):
    compare(expression, ARRAYS, "cpu", wrap)


@pytest.mark.oclgrind
def test_whole_powers_of_two_are_exact(device):
    exponents = np.arange(-126, 128, dtype=np.float32)
    assert (2.0 ** tg.tensor(exponents, device=device)).tolist() == (2.0**exponents).tolist()
