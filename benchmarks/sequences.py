#!/usr/bin/env python3
"""Time training steps on a ragged batch, beside the same batch padded, in tilegrad and PyTorch.

The lengths are drawn so that their mean is a quarter of the longest.
"""

import argparse
import json
from typing import Any

import numpy as np
import torch
from versus import race, tilegrad_step, torch_step
from workloads import build

import tilegrad as tg
import tilegrad.nn.functional as F

LONGEST = 256


def network(name: str, lib: Any) -> Any:
    if name == "textcnn":
        return build(name, lib)

    class Recurrent(lib.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed, self.head = lib.nn.Embedding(20_000, 128), lib.nn.Linear(256, 6)
            self.layer = getattr(lib.nn, name.upper())(128, 256, batch_first=True)

        def forward(self, tokens: Any) -> Any:
            _, last = self.layer(self.embed(tokens))
            return self.head((last[0] if name == "lstm" else last)[0])

    return Recurrent()


def ragged_step(name: str, batch: Any, labels: Any, device: str) -> Any:
    model = network(name, tg).to(device)
    optimizer = tg.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def logits(tokens: Any) -> Any:
        if name != "textcnn":
            return model(tokens)
        x = model.embed(tokens)
        return model.head(tg.cat([F.max_over_time(conv(x).relu()) for conv in model.convs], 1))

    @tg.compile
    def step(tokens: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        F.cross_entropy(logits(tokens), labels).backward()
        optimizer.step()

    arguments = tg.ragged(batch, device), tg.tensor(labels, device=device)
    return lambda: step(*arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["textcnn", "lstm", "gru"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=64, help="how many sequences")
    options = parser.parse_args()
    device, peer = options.device, "cpu" if options.device == "cpu" else "cuda"
    random, count = np.random.default_rng(0), options.batch
    shares = random.dirichlet(np.full(count - 1, 4))
    lengths = [LONGEST, *random.multinomial(LONGEST * count // 4 - LONGEST, shares)]
    padded = random.integers(0, 20_000, (count, LONGEST)), random.integers(0, 6, count)
    cut = [row[:length] for row, length in zip(padded[0], lengths, strict=True)]

    def finish() -> None:
        tg.synchronize(device)
        if peer == "cuda":
            torch.cuda.synchronize()

    for name in options.networks:
        steps = {
            "ragged": ragged_step(name, cut, padded[1], device),
            "padded": tilegrad_step(tg, network(name, tg), padded, device, "float32"),
            "pytorch padded": torch_step(network(name, torch), padded, peer, "float32", ""),
        }
        times = race(steps, finish)
        share = round(times["ragged"] / times["padded"], 2)
        print(json.dumps({"network": name, "share_of_padded": share, "ms": times}), flush=True)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # Gradients fade along a sequence, and must not slow PyTorch.
    main()
