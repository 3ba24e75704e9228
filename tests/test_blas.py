"""tg.blas beside the same mathematics in PyTorch, and on inputs that BLAS ports have got wrong."""

import math

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import (
    assert_matches,
    assert_same_gradients,
    backward_from,
    normal,
    to_tilegrad,
    to_torch,
    torch,
)
from tests.engine.harness import dirty_memory
from tilegrad import blas
from tilegrad._backends import registry

ARRAYS = {"a": normal(9, 13), "b": normal(13, 9), "x": normal(13), "y": normal(9), "s": normal()}
ALIKE = {
    "gemm(a, b, a[:, 2:11], alpha=2, beta=-0.5)": "2 * a @ b - 0.5 * a[:, 2:11]",
    "gemm(a[1:, ::2], b[:4, :8], trans_a=True, trans_b=True)": "a[1:, ::2].T @ b[:4, :8].T",
    "gemm(a[:1], b[:, :1], alpha=s)": "s * a[:1] @ b[:, :1]",
    "gemm(a[:, :0], b[:0], b[:9])": "a[:, :0] @ b[:0] + b[:9]",
    "gemm(a[:0], b)": "a[:0] @ b",
    "gemv(a, x, y, alpha=3, beta=s)": "3 * a @ x + s * y",
    "gemv(a[:, 1::2], y, trans=True)": "a[:, 1::2].T @ y",
    "gemv(a[:, :0], x[:0], y)": "a[:, :0] @ x[:0] + y",
    "dot(a[2], b[:, 3])": "a[2] @ b[:, 3]",
    "dot(x[:0], y[:0])": "x[:0] @ y[:0]",
    "axpy(s, x[:9], y)": "s * x[:9] + y",
    "scal(-2, a)": "-2 * a",
    "nrm2(x)": "x.norm()",
    "nrm2(x * 0)": "(x * 0).norm()",
}


@pytest.fixture
def tensor(device):
    with dirty_memory(registry.device(device)):
        yield lambda values: tg.tensor(np.asarray(values, np.float32), device=device)


@pytest.mark.oclgrind
def test_values_and_gradients(device):
    ours = {name: to_tilegrad(np.asarray(x), device) for name, x in ARRAYS.items()}
    theirs = {name: to_torch(np.asarray(x)) for name, x in ARRAYS.items()}
    expected = [eval(each, dict(theirs)) for each in ALIKE.values()]
    backward_from(expected, torch.tensor)

    @tg.compile
    def run():
        results = [eval(each, {**vars(blas), **ours}) for each in ALIKE]
        backward_from(results, lambda array: tg.tensor(array, device=device))
        return results

    for what, *pair in zip(ALIKE, run(), expected, strict=True):
        assert_matches(*pair, what)
    assert_same_gradients(ours, theirs)


def test_a_beta_of_zero_keeps_nan_out(tensor):
    a, nan = tensor(np.ones((2, 3))), tensor([math.nan] * 2)
    for zero in 0, tensor(0):
        assert blas.gemv(a, tensor([1, 1, 1]), nan, beta=zero).tolist() == [3, 3]
    assert blas.gemm(a, tensor(np.ones((3, 1))), nan[:, None], beta=0).tolist() == [[3], [3]]


@pytest.mark.parametrize("shape", [(3, 700), (700, 3)])
@pytest.mark.parametrize("trans", [False, True])
def test_a_skinny_gemv_writes_every_output_and_no_more(tensor, shape, trans):
    random = np.random.default_rng(0)
    a, x = random.integers(-3, 4, shape), random.integers(-3, 4, shape[not trans])
    expected = (a.T if trans else a) @ x
    assert blas.gemv(tensor(a), tensor(x), trans=trans).tolist() == expected.tolist()


def test_dot_is_the_same_on_every_call(tensor):
    ones = tensor(np.ones(16))
    assert [blas.dot(ones, ones).item() for _ in range(3)] == [16] * 3


@pytest.mark.parametrize("length", [1 << 22, 1 << 24])
def test_a_long_dot_does_not_drift(tensor, length):
    """Added one by one in float32, these come out 4% too large or worse."""
    x = tensor(np.full(length, 0.1))
    assert blas.dot(x, tg.ones_like(x)).item() == pytest.approx(0.1 * length, rel=2e-6)


@pytest.mark.parametrize("shape", [(2048, 8), (2047, 3), (1 << 18, 16), (256, 4096)])
def test_sums_down_columns_do_not_drift_on_a_cpu(shape):
    sums = tg.tensor(np.full(shape, 0.1, np.float32)).sum(0)
    assert sums.tolist() == pytest.approx([0.1 * shape[0]] * shape[1], rel=2e-6)


@pytest.mark.parametrize("size", [1e-37, 1e-22, 1e-12, 1, 1e18, 1e30, 6e37, math.inf, math.nan])
def test_a_norm_neither_overflows_nor_underflows(tensor, size):
    found = blas.nrm2(tensor([3 * size, 0, 4 * size])).item()
    assert found == pytest.approx(5 * size, rel=1e-6, abs=0, nan_ok=True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: blas.gemm(tg.ones(2, 3), tg.ones(2, 3)), r"\[2, 3\] and \[2, 3\]"),
        (lambda: blas.gemm(tg.ones(2, 3), tg.ones(3, 2), tg.ones(2)), "product and c"),
        (lambda: blas.gemm(tg.ones(3), tg.ones(3, 2)), "a must be a matrix"),
        (lambda: blas.gemv(tg.ones(2, 3), tg.ones(2)), "vector of 3, not 2"),
        (lambda: blas.dot(tg.ones(2), tg.ones(1)), r"\[2\] and \[1\]"),
        (lambda: blas.axpy(1, tg.ones(2), tg.ones(3)), "one shape"),
        (lambda: blas.scal(tg.ones(2), tg.ones(2)), "single numbers"),
        (lambda: blas.nrm2(tg.arange(3)), r"\.float\(\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
