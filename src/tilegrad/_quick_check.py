"""A program that trains a tiny network on the device that it is given, and on the CPU.

It ends with status 1 and a message if their results differ.
"""

import sys

import numpy as np

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn
from tilegrad._graph.dtypes import Array

TOLERANCE = 1e-3
"""The largest error allowed, as a share of a result's largest value."""


def _results(device: str) -> dict[str, Array]:
    """The loss and gradients of one step, which has products, reductions, windows and maps."""
    tg.manual_seed(0)
    features = nn.Conv2d(4, 12, 3, bias=False), nn.BatchNorm2d(12), nn.GELU(), nn.AvgPool2d(2)
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(12 * 4 * 4, 10)).to(device)

    @tg.compile(precision="float32")
    def step(images: tg.Tensor, labels: tg.Tensor) -> tg.Tensor:
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        return loss

    images = np.random.default_rng(0).standard_normal((19, 4, 10, 10), np.float32)
    loss = step(tg.tensor(images, device=device), tg.tensor(np.arange(19) % 10, device=device))
    results = {"the loss": loss.detach().numpy()}
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None
        results[f"the gradient of {name}"] = parameter.grad.numpy()
    return results


def main(device: str) -> None:
    results = _results(device)
    for name, expected in _results("cpu").items():
        if not np.abs(results[name] - expected).max() <= TOLERANCE * np.abs(expected).max():
            sys.exit(f"{name} differs from the CPU's")


if __name__ == "__main__":
    main(sys.argv[1])
