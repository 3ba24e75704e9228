#!/usr/bin/env python3
"""Train a 3x3 network on Fashion-MNIST with and without Winograd's algorithm, for some seeds."""

import argparse
import gzip
import statistics
from pathlib import Path
from typing import Any

import numpy as np

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn, optim

BATCH = 100


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8)
        for kind in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 1, 28, 28) / np.float32(255), labels[8:].astype(np.int64)


def network() -> nn.Module:
    def unit(inputs: int, outputs: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = [*unit(1, 64), nn.MaxPool2d(2), *unit(64, 128), nn.MaxPool2d(2), *unit(128, 128)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 49, 10))


def accuracy(data: list[Any], device: str, seed: int, *, winograd: bool) -> float:
    (images, labels), (test_images, test_labels) = data
    tg.manual_seed(seed)
    model = network().to(device)
    batches = np.random.default_rng(seed).permutation(len(labels)).reshape(-1, BATCH)
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=len(batches))

    @tg.compile(winograd=winograd)
    def step(images: Any, labels: Any) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    launches = step.plan(images[:BATCH], labels[:BATCH]).launches
    assert any("winograd" in each.name for each in launches) == winograd
    for batch in batches:
        step(images[batch], labels[batch])
        schedule.step()
    model.eval()
    predict = tg.compile(tg.no_grad()(lambda x: model(x).argmax(1)), winograd=winograd)
    predicted = [predict(part).numpy() for part in test_images.reshape(-1, BATCH, 1, 28, 28)]
    return float(np.mean(np.concatenate(predicted) == test_labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    data = [read(options.data, part) for part in ("train", "t10k")]
    for winograd in True, False:
        runs = [accuracy(data, options.device, n, winograd=winograd) for n in range(options.seeds)]
        print(f"winograd={winograd}: mean {statistics.mean(runs):.4f} of {runs}", flush=True)


if __name__ == "__main__":
    main()
