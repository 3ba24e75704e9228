#!/usr/bin/env python3
"""Compare the peak resident memory of a process that trains on the CPU with PyTorch's. Linux only.

Each library gets a fresh process, which imports it and takes 20 steps. PyTorch runs eagerly.
"""

import argparse
import json
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

from workloads import WORKLOADS, build


def peak_mib(library: str, name: str) -> int:
    batch = WORKLOADS[name].batch(WORKLOADS[name].cpu_batch)
    if library == "tilegrad":
        from launches import trainer

        step, arguments = trainer(name, "cpu")[1], batch
    else:
        import torch
        from versus import torch_step

        step, arguments = torch_step(build(name, torch), batch, "cpu", "float32", ""), ()
    for _ in range(20):
        step(*arguments)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="lenet")
    name, peaks = parser.parse_args().workload, {}
    for library in "tilegrad", "pytorch":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks[library] = fresh.submit(peak_mib, library, name).result()
    print(json.dumps({"workload": name, "mib": peaks}))


if __name__ == "__main__":
    main()
