"""Least squares by conjugate gradients, with tg.blas on an OpenCL device."""

import sys

import numpy as np

import tilegrad as tg
from tilegrad import blas

device = sys.argv[1] if len(sys.argv) > 1 else "opencl"
random = np.random.default_rng(0)
matrix, wanted = random.standard_normal((512, 64)), random.standard_normal(64)
a, b = tg.tensor(matrix, device=device), tg.tensor(matrix @ wanted, device=device)

normal = blas.gemm(a, a, trans_a=True)
residual = direction = blas.gemv(a, b, trans=True)
x = tg.zeros(64, device=device)


@tg.compile  # The calls also work one by one. Compiled, they share kernels.
def improve(x, residual, direction):
    image, before = blas.gemv(normal, direction), blas.dot(residual, residual)
    length = before / blas.dot(direction, image)
    x, residual = blas.axpy(length, direction, x), blas.axpy(-length, image, residual)
    return x, residual, blas.axpy(blas.dot(residual, residual) / before, direction, residual)


for number in range(1, 13):
    x, residual, direction = improve(x, residual, direction)
    print(f"step {number}: residual {blas.nrm2(residual).item():.2e}")
print(f"largest error on {x.device}: {abs(x.numpy() - wanted).max():.1e}")
