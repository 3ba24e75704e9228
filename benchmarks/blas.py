#!/usr/bin/env python3
"""Time gemm beside CLBlast or cuBLAS, and the routines that memory bounds beside a plain copy.

On OpenCL, the peer is the libclblast that the loader finds (Debian's libclblast1).
"""

import argparse
import ctypes
import json
from typing import Any

import numpy as np
from versus import Step, race

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import blas
from tilegrad._backends import registry

ROW_MAJOR, PLAIN = 101, 111


def clblast(a: np.ndarray, b: np.ndarray, device: Any) -> Step:
    import pyopencl as cl

    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(device.context, flags, hostbuf=each) for each in (a, b, a)]
    sgemm, size = ctypes.CDLL("libclblast.so.1").CLBlastSgemm, ctypes.c_size_t(len(a))
    first, second, out = ((ctypes.c_void_p(x.int_ptr), ctypes.c_size_t(0), size) for x in buffers)
    queue = ctypes.byref(ctypes.c_void_p(device.queue.int_ptr))
    product = ROW_MAJOR, PLAIN, PLAIN, size, size, size, ctypes.c_float(1), *first, *second

    def step(_alive: Any = buffers) -> None:
        if status := sgemm(*product, ctypes.c_float(0), *out, queue, None):
            raise SystemExit(f"CLBlast failed with status {status}")

    return step


def gemm(size: int, device: str) -> dict[str, Any]:
    a, b = np.random.default_rng(0).integers(-2, 3, (2, size, size)).astype(np.float32)
    on_cuda = device.startswith("cuda")
    dtype = tg.bfloat16 if on_cuda else tg.float32
    left, right = (tg.tensor(each, device=device, dtype=dtype) for each in (a, b))
    product = tg.compile(blas.gemm)
    np.testing.assert_allclose(product(left, right).float().numpy()[:8], a[:8] @ b, rtol=2**-8)
    steps = {"tilegrad": lambda: product(left, right)}
    if on_cuda:
        import torch

        theirs = [torch.tensor(each, device=device, dtype=torch.bfloat16) for each in (a, b)]
        steps["cuBLAS"] = lambda: theirs[0] @ theirs[1]
    elif device.startswith("opencl"):
        steps["CLBlast"] = clblast(a, b, registry.device(device))
    times = race(steps, lambda: (tg.synchronize(device), on_cuda and torch.cuda.synchronize()))
    return {name: round(2 * size**3 / ms / 1e9, 3) for name, ms in times.items()}


def bandwidths(size: int, device: str) -> dict[str, float]:
    """The bytes of each routine's arguments and result over its time, in GB/s."""
    matrix, vector = tg.rand(size, size, device=device), tg.rand(size, device=device)
    x, y = (tg.rand(size * size, device=device) for _ in range(2))
    images = tg.rand(size * size // 2**21 + 1, 64, 64, 64, device=device)
    routines = {
        "gemv": (blas.gemv, matrix, vector),
        "gemv transposed": (lambda a, x: blas.gemv(a, x, trans=True), matrix, vector),
        "dot": (blas.dot, x, y),
        "unfold": (lambda x: F.unfold(x, 3, padding=1), images),
        "fold": (lambda x: F.fold(x, 64, 3, padding=1), F.unfold(images, 3, padding=1)),
    }
    opened, nbytes = registry.device(device), 4 * size * size
    source, target = opened.allocate(nbytes), opened.allocate(nbytes)
    opened.upload(source.memory, np.ones(nbytes, np.uint8))
    steps: dict[str, Step] = {"copy": lambda: opened.copy(target.memory, source.memory, nbytes)}
    moved = {"copy": 2 * nbytes}
    for name, (function, *arguments) in routines.items():
        steps[name] = lambda run=tg.compile(function), given=arguments: run(*given)  # noqa: B008
        moved[name] = 4 * sum(each.numel() for each in (*arguments, steps[name]()))
    times = race(steps, lambda: tg.synchronize(device))
    return {name: round(moved[name] / ms / 1e6, 1) for name, ms in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--gemm", type=int, nargs="*", default=[1024, 4096])
    parser.add_argument("--side", type=int, default=12288, help="of gemv's matrix")
    options = parser.parse_args()
    device = registry.device(options.device).name
    for size in options.gemm:
        print(json.dumps({"gemm": size, "tflops": gemm(size, device)}), flush=True)
    print(json.dumps({"gbps": bandwidths(options.side, device)}))


if __name__ == "__main__":
    main()
