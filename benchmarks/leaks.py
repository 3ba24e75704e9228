#!/usr/bin/env python3
"""Watch the process's resident memory over many training steps, or many programs. Linux only.

Each of the programs has a kernel that no other has, is compiled with an empty cache, runs once and
is dropped. Growth is counted from the end of the first tenth, by when everything is loaded.
"""

import argparse
import gc
import json
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn, optim


def steps(device: str) -> Callable[[int], None]:
    """With all that a loop does on the host: new batches, a changing rate, and reading the loss."""
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 4)).to(device)
    optimizer, random = optim.AdamW(model.parameters()), np.random.default_rng(0)

    @tg.compile
    def step(inputs: tg.Tensor, labels: tg.Tensor) -> tg.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss

    def run(number: int) -> None:
        optimizer.param_groups[0]["lr"] = 1e-3 / (1 + number)
        loss = step(random.standard_normal((8, 16), np.float32), random.integers(0, 4, 8))
        if number % 100 == 0:
            loss.item()

    return run


def programs(device: str) -> Callable[[int], None]:
    def run(number: int) -> None:
        weight = nn.Parameter(tg.tensor(np.ones((64, 64), np.float32), device=device))
        program = tg.compile(lambda x: x * weight + number)
        assert program(np.ones(64, np.float32)).numpy()[0, 0] == number + 1

    return run


def resident_kib() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "programs"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, help="default: 100,000 steps or 1,000 programs")
    given = parser.parse_args()
    make, count = {"steps": (steps, 100_000), "programs": (programs, 1000)}[given.what]
    count = given.count or count
    with tempfile.TemporaryDirectory() as os.environ["TILEGRAD_CACHE"]:
        run, resident = make(given.device), []
        for number in range(1, count + 1):
            run(number)
            if number % (count // 10) == 0:
                resident.append(resident_kib())
    growth = {"growth_kib": resident[-1] - resident[0], "resident_kib": resident}
    print(json.dumps({given.what: count, "device": given.device, **growth}))


if __name__ == "__main__":
    main()
