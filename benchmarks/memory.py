#!/usr/bin/env python3
"""Compare a bfloat16 step's peak memory on a CUDA GPU with PyTorch's.

PyTorch's figure is the most that its tensors and workspaces ever held, in the thriftier of its
eager and compiled modes. Ours is the plan's. `taken_mib` is the fall in the driver's free memory,
which means something only if nothing else uses the GPU.
"""

import argparse
import gc
import json

import torch
from launches import training_step
from versus import torch_step
from workloads import WORKLOADS, build


def torch_peak(name: str, mode: str) -> int:
    batch = WORKLOADS[name].batch(WORKLOADS[name].gpu_batch)
    gc.collect()
    before = torch.cuda.memory_allocated()
    step = torch_step(build(name, torch), batch, "cuda", "bfloat16", mode)
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        step()
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    torch.backends.cudnn.benchmark = True
    name = parser.parse_args().workload
    free, _ = torch.cuda.mem_get_info()
    step, batch = training_step(name, "cuda", "bfloat16")
    step(*batch).item()
    taken, ours = free - torch.cuda.mem_get_info()[0], step.plan(*batch).peak_bytes
    theirs = {m: torch_peak(name, m) for m in ("channels_last", "channels_last compile")}
    result = {
        "workload": name,
        "ratio": round(ours / min(theirs.values()), 3),
        "mib": {key: value >> 20 for key, value in {"tilegrad": ours, **theirs}.items()},
        "taken_mib": taken >> 20,
    }
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
