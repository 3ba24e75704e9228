#!/usr/bin/env python3
"""Time a step under memory limits, given as shares of its usual peak, and compare its weights."""

import argparse
import json
import statistics
import time

import numpy as np
from launches import trainer
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("shares", nargs="+", type=float)
    parser.add_argument("--batch", type=int, default=48)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    batch = WORKLOADS[options.workload].batch(options.batch)
    runs = {1.0: trainer(options.workload, options.device)}
    usual = runs[1.0][1].plan(*batch).peak_bytes
    runs |= {
        x: trainer(options.workload, options.device, memory_limit=int(x * usual))
        for x in options.shares
    }
    times: dict[float, list[float]] = {share: [] for share in runs}
    for _ in range(6):
        for share, (_, step) in runs.items():
            start = time.perf_counter()
            step(*batch).item()
            times[share].append(time.perf_counter() - start)
    seconds = {share: statistics.median(each[1:]) for share, each in times.items()}
    for share, (model, step) in runs.items():
        pairs = zip(model.parameters(), runs[1.0][0].parameters(), strict=True)
        result = {
            "share": share,
            "peak_mib": step.plan(*batch).peak_bytes >> 20,
            "seconds": round(seconds[share], 3),
            "slowdown": round(seconds[share] / seconds[1.0], 3),
            "same_bits": all(np.array_equal(a.numpy(), b.numpy()) for a, b in pairs),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
