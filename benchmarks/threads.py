#!/usr/bin/env python3
"""Time a workload's step on the CPU with several numbers of threads."""

import argparse

from launches import median_seconds, training_step

import tilegrad as tg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("threads", type=int, nargs="+")
    options = parser.parse_args()
    step, batch = training_step(options.workload, "cpu", "float32")
    step(*batch)
    first = None
    for threads in options.threads:
        tg.set_num_threads(threads)
        seconds = median_seconds(lambda: step(*batch), tg.synchronize)
        first = first or seconds
        print(f"{threads:3} threads: {seconds * 1e3:8.2f} ms a step, {first / seconds:5.2f}x")


if __name__ == "__main__":
    main()
