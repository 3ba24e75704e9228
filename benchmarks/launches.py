#!/usr/bin/env python3
"""Time a workload's step without PyTorch, and list its launches beside their floors.

A launch's floor is the larger of its arithmetic at `--tflops` and its buffers at `--gbps`.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

from workloads import WORKLOADS, build

import tilegrad as tg


def trainer(name: str, device: str, **options: Any) -> tuple[Any, Any]:
    """A workload's model, and its step compiled with `options`."""
    tg.manual_seed(0)
    model = build(name, tg).to(device)
    optimizer = tg.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    @tg.compile(**options)
    def step(inputs: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        loss = tg.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss

    return model, step


def training_step(name: str, device: str, precision: str) -> tuple[Any, tuple[Any, ...]]:
    workload = WORKLOADS[name]
    batch = workload.batch(workload.cpu_batch if device == "cpu" else workload.gpu_batch)
    _, step = trainer(name, device, precision=precision)
    return step, tuple(tg.tensor(array, device=device) for array in batch)


def median_seconds(
    run: Callable[[], object], finish: Callable[[], object], each: float = 0.05
) -> float:
    """Of five rounds that take about `each` seconds. `finish` waits for the device."""

    def seconds(repeats: int) -> float:
        finish()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        finish()
        return (time.perf_counter() - start) / repeats

    seconds(2)
    repeats = max(1, int(each / seconds(3)))
    return statistics.median(seconds(repeats) for _ in range(5))


def report(name: str, options: argparse.Namespace) -> None:
    step, batch = training_step(name, options.device, options.precision)
    start = time.perf_counter()
    step(*batch).item()
    first = time.perf_counter() - start
    seconds = median_seconds(lambda: step(*batch), lambda: tg.synchronize(options.device))
    plan = step.profile(*batch)
    floors = [
        max(each.operations / (options.tflops * 1e12), each.bytes / (options.gbps * 1e9))
        for each in plan.launches
    ]
    products = sum(each.seconds for each in plan.launches if each.operations)
    print(
        f"{name} {options.device} {options.precision}: {seconds * 1e3:.4f} ms a step, "
        f"floor {sum(floors) * 1e3:.4f}, products {products * 1e3:.4f}; "
        f"{len(floors)} launches, {plan.peak_bytes / 2**20:.0f} MiB, first step {first:.1f} s"
    )
    if options.list:
        print(f"{'us':>8} {'floor':>7} {'GFLOP':>7} {'MB':>6}  launch")
        for each, floor in zip(plan.launches, floors, strict=True):
            print(
                f"{each.seconds * 1e6:8.1f} {floor * 1e6:7.1f} {each.operations / 1e9:7.2f} "
                f"{each.bytes / 1e6:6.1f}  {each.name}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--precision", choices=["float32", "tf32", "bfloat16", "float16"], default="float32"
    )
    parser.add_argument("--tflops", type=float, default=0.2, help="the device's measured peak")
    parser.add_argument("--gbps", type=float, default=30, help="its measured copy bandwidth")
    parser.add_argument("--list", action="store_true", help="print every launch")
    options = parser.parse_args()
    for name in options.workloads:
        report(name, options)


if __name__ == "__main__":
    main()
