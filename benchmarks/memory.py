#!/usr/bin/env python3
"""Compare a bfloat16 step's peak memory on a CUDA GPU with PyTorch's.

Each figure is the most that a library's tensors and workspaces held at once in a warm step.
PyTorch's is that of the thriftier of its eager and compiled modes. With --plain, both libraries run
an ordinary loop in float32.
"""

import argparse
import gc
import json
import weakref
from typing import Any
from unittest import mock

import torch
from versus import tilegrad_step, torch_step
from workloads import WORKLOADS, build

import tilegrad as tg
from tilegrad._backends import registry


def tilegrad_peak(name: str, precision: str, plain: bool) -> int:
    device, peak = registry.device("cuda"), 0
    allocate, held = device.allocate, weakref.WeakSet()

    def counted(nbytes: int) -> Any:
        nonlocal peak
        held.add(allocation := allocate(nbytes))
        peak = max(peak, sum(each.nbytes for each in held))
        return allocation

    batch = WORKLOADS[name].batch(WORKLOADS[name].gpu_batch)
    with mock.patch.object(device, "allocate", counted):
        step = tilegrad_step(tg, build(name, tg), batch, "cuda", precision, plain)
        for _ in range(4):
            peak = sum(each.nbytes for each in held)
            step().item()
    return peak


def torch_peak(name: str, precision: str, mode: str) -> int:
    batch = WORKLOADS[name].batch(WORKLOADS[name].gpu_batch)
    gc.collect()
    before = torch.cuda.memory_allocated()
    step = torch_step(build(name, torch), batch, "cuda", precision, mode)
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        step()
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("--plain", action="store_true", help="compile neither library's step")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = not options.plain
    name, precision = options.workload, "float32" if options.plain else "bfloat16"
    modes = ["eager"] if options.plain else ["channels_last", "channels_last compile"]
    ours = tilegrad_peak(name, precision, options.plain)
    theirs = {mode: torch_peak(name, precision, mode) for mode in modes}
    result = {
        "workload": name,
        "ratio": round(ours / min(theirs.values()), 3),
        "mib": {key: value >> 20 for key, value in {"tilegrad": ours, **theirs}.items()},
    }
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
