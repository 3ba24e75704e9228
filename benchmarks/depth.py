#!/usr/bin/env python3
"""Time the first training step, with an empty cache, of a network and of one ten times as deep."""

import argparse
import json
import multiprocessing
import os
import tempfile
import time

from parts import parts

import tilegrad as tg
from tilegrad import nn

DEPTHS = 12, 120


def network(kind: str, depth: int) -> tuple[nn.Module, tg.Tensor]:
    def normed() -> list[nn.Module]:
        return [nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()]

    if kind == "residual":
        blocks = [parts(tg).Residual(normed() + normed()) for _ in range(depth)]
        return nn.Sequential(*blocks), tg.randn(4, 32, 16, 16)
    layer = nn.TransformerEncoderLayer(64, 2, 256, 0.0, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, depth), tg.randn(4, 64, 64)


def first_step_seconds(kind: str, depth: int, device: str) -> float:
    model, inputs = network(kind, depth)
    model, inputs = model.to(device), inputs.to(device)
    optimizer = tg.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    @tg.compile
    def step(inputs: tg.Tensor) -> tg.Tensor:
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    inputs.sum().item()
    start = time.perf_counter()
    step(inputs).item()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    for kind in "residual", "transformer":
        seconds = []
        for depth in DEPTHS:
            with tempfile.TemporaryDirectory() as os.environ["TILEGRAD_CACHE"]:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds.append(round(pool.apply(first_step_seconds, (kind, depth, device)), 2))
        ratio = round(seconds[1] / seconds[0], 1)
        print(json.dumps({"blocks": kind, "seconds": seconds, "ratio": ratio}), flush=True)


if __name__ == "__main__":
    main()
