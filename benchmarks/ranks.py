#!/usr/bin/env python3
"""Time a step on one thread for each rank, at a fixed global batch.

Run it alone, and then under `mpiexec -n 2`.
"""

import argparse
import json
import statistics
import time
from typing import Any

from workloads import WORKLOADS, build

import tilegrad as tg
from tilegrad import distributed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    rank, size = distributed.get_rank(), distributed.get_world_size()
    device = distributed.get_device(options.device)
    tg.set_num_threads(1)
    model = build(options.workload, tg).to(device)
    distributed.broadcast_state(model)
    optimizer = tg.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    @tg.compile
    def step(inputs: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        loss = tg.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        distributed.average_gradients(model.parameters(), len(labels))
        optimizer.step()
        optimizer.zero_grad()
        return loss

    whole = WORKLOADS[options.workload].batch(options.batch)
    batch = [tg.tensor(each[rank::size], device=device) for each in whole]
    times = []
    for _ in range(8):
        start = time.perf_counter()
        step(*batch).item()
        times.append(time.perf_counter() - start)
    messages = [x.bytes for x in step.plan(*batch).launches if "all_reduce_start" in x.name]
    if rank == 0:
        sent = {"messages": len(messages), "bytes": sum(messages)}
        print(
            json.dumps({"ranks": size, "seconds": round(statistics.median(times[1:]), 4), **sent})
        )


if __name__ == "__main__":
    main()
