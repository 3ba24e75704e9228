"""Right values on a device whose division is inexact, or whose multiply-add is not fused."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.engine.test_plans import opencl  # noqa: F401

pytestmark = pytest.mark.slow

FAULTS = """\
#pragma OPENCL FP_CONTRACT OFF
float off(float x) {{ return isnormal(x) ? as_float(as_int(x) + {ulps}) : x; }}
float unfused(float a, float b, float c) {{ return a * b + c; }}
"""


@pytest.fixture(params=[(-1, True), (2, True), (-2, False), (1, False)], ids=str)
def run(request, opencl, monkeypatch):  # noqa: F811
    """Runs a function with every float quotient and root so many ulps off, with or without fma."""
    (ulps, has_fma), target = request.param, opencl.target
    target.machine = replace(target.machine, has_fma=has_fma)

    def source(*arguments, faithful=target.source):
        text = re.sub(r"(?m)^(.*(?:const float|return).*)$", spoil, faithful(*arguments))
        assert "off(a / b)" in text
        return FAULTS.format(ulps=ulps) + text

    def spoil(line):
        quotients = r"(?:exact_fma\([^()]*\)|[\w.]+) / [\w.]+|\bsqrt\(\w+\)"
        return re.sub(quotients, r"off(\g<0>)", line[0]).replace("mad(", "unfused(")

    def run(function, *arrays):
        tensors = [tg.tensor(np.float32(each), device="opencl") for each in arrays]
        return [each.numpy() for each in tg.compile(function)(*tensors)]

    monkeypatch.setattr(target, "source", source)
    return run


def test_whole_quotients_and_roots_are_exact(run):
    whole, b = np.mgrid[-60:61, 1:200].reshape(2, -1)

    def results(a, b):
        return a // b, a % b, a / b, (a / b).floor(), (a / b).long(), (b * b).sqrt()

    floored, left, *quotients, root = run(results, whole * b, b)
    assert all((each == whole).all() for each in (floored, *quotients))
    assert (left == 0).all() and (root == b).all()


def test_other_quotients_and_roots_are_rounded_as_on_a_cpu(run):
    special = np.meshgrid(*[[0, -0.0, 1, -3, 0.1, 3e38, 1e-20, np.inf, -np.inf, np.nan]] * 2)
    drawn = np.random.default_rng(0).normal(size=(2, 4000)) * [[1000], [1]]
    a, b = np.float32(np.hstack([np.reshape(special, (2, -1)), drawn]))
    quotient, root, floored = run(lambda a, b: (a / b, a.sqrt(), a // b), a, b)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(quotient, a / b)
        zeros = quotient == 0
        np.testing.assert_array_equal(np.signbit(quotient[zeros]), np.signbit(a / b)[zeros])
        np.testing.assert_array_equal(root, np.sqrt(a))
    np.testing.assert_array_equal(floored[100:], np.floor(np.float64(a[100:]) / b[100:]))


def test_means_and_saturated_functions_are_exactly_one(run):
    def results(x):
        ones = x.mean(1), F.avg_pool1d(x[None], 41), x[:, :1].softmax(1)
        return *ones, (x * 50).sigmoid(), (x * 50).tanh(), (x * 41).var(1) + 1

    assert all((each == 1).all() for each in run(results, np.ones((3, 41))))


def test_functions_that_cancel_keep_their_accuracy(run):
    x, exponent = np.float32([np.linspace(1, 1e6, 999), np.linspace(-6, 6, 999)])
    sine, cosine, power = run(lambda x, y: (x.sin(), x.cos(), x**y), x, exponent)
    np.testing.assert_allclose(sine, np.sin(np.float64(x)), atol=3e-7)
    np.testing.assert_allclose(cosine, np.cos(np.float64(x)), atol=3e-7)
    np.testing.assert_allclose(power, np.float64(x) ** exponent, rtol=8e-7)
    assert run(lambda a, b: [a // b], [1], [0.1])[0] == 9
