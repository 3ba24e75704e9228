#!/usr/bin/env python3
"""Time a float32 product of square matrices on the CPU beside NumPy's, and beside the peak.

The peak is a kernel of nothing but independent multiply-adds, on every thread.
"""

import argparse
import json

import numpy as np
from versus import race

import tilegrad as tg
from tilegrad import _lang as tl
from tilegrad._backends import registry
from tilegrad._backends.interface import Place, Step

TASKS, TURNS, CHAINS = 256, 50_000, 12
PAUSE = 0.25
"""Seconds between turns. OpenBLAS's threads spin for a tenth of one after each product."""


def peak_gflops() -> float:
    device = registry.device("cpu")
    lanes = device.target.machine.lanes
    numbers = tl.Buffer(tg.float32, TASKS * CHAINS * lanes, "numbers")
    with tl.kernel("peak", TASKS) as kernel:
        places = [(tl.group_index() * CHAINS + n) * lanes + tl.lane(lanes) for n in range(CHAINS)]
        sums = [tl.Variable(tl.load(numbers, place), "sum") for place in places]
        with tl.loop("turn", TURNS):
            for total in sums:
                total.set(tl.fma(total.get(), 0.5, 1))
        for place, total in zip(places, sums, strict=True):
            tl.store(numbers, place, total.get())
    place = {numbers: Place(0)}
    replay = device.record([Step(kernel, device.target.source(kernel, place), place, ())])
    allocation = device.allocate(numbers.nbytes)
    device.upload(allocation.memory, np.zeros(numbers.nbytes, np.uint8))
    replay.bind(0, allocation.memory)
    return 2 * numbers.size * TURNS / race({"peak": replay.run}, lambda: None)["peak"] / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="?", default=2048)
    size = parser.parse_args().size
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    left, right = tg.tensor(a), tg.tensor(b)
    np.testing.assert_allclose((left @ right).numpy(), a @ b, atol=1e-6 * size)
    peak = peak_gflops()
    product = tg.compile(tg.matmul)
    steps = {"tilegrad": lambda: product(left, right), "numpy": lambda: a @ b}
    times = race(steps, tg.synchronize, PAUSE)
    gflops = {name: round(2 * size**3 / ms / 1e6) for name, ms in times.items()}
    print(json.dumps({"gflops": {**gflops, "peak": round(peak)}}))


if __name__ == "__main__":
    main()
