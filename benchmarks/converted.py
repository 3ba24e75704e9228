#!/usr/bin/env python3
"""A training step of ResNet-50 from tg.from_torch, beside tilegrad's own ResNet-50.

The PyTorch model has torchvision's layers, in-place operations and state keys, and both start from
its weights. `ratio` is the native time over the converted one's.
"""

import argparse
import json
from collections import Counter

import numpy as np
import torch
from torch import nn
from versus import race

import tilegrad as tg


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        inner = outputs // 4
        self.conv1, self.bn1 = normed(inputs, inner, 1, 1)
        self.conv2, self.bn2 = normed(inner, inner, 3, stride)
        self.conv3, self.bn3 = normed(inner, outputs, 1, 1)
        is_same = (inputs, stride) == (outputs, 1)
        self.downsample = nn.Sequential(*([] if is_same else normed(inputs, outputs, 1, stride)))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        y = self.bn3(self.conv3(y))
        y += self.downsample(x)
        return y.relu_()


def normed(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet50():
    model, inputs = nn.Sequential(), 64
    layers = dict(zip(["conv1", "bn1"], normed(3, 64, 7, 2), strict=True))
    layers |= {"relu": nn.ReLU(inplace=True), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for stage, depth in enumerate([3, 4, 6, 3]):
        first = Bottleneck(inputs, inputs := 256 << stage, 2 if stage else 1)
        others = [Bottleneck(inputs, inputs, 1) for _ in range(depth - 1)]
        layers[f"layer{stage + 1}"] = nn.Sequential(first, *others)
    layers |= {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    for name, layer in (layers | {"fc": nn.Linear(inputs, 1000)}).items():
        model.add_module(name, layer)
    return model


def stepper(model, precision):
    optimizer = tg.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    @tg.compile(precision=precision)
    def step(images, labels):
        optimizer.zero_grad()
        loss = tg.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--plan", action="store_true", help="compare launches, and time nothing")
    options = parser.parse_args()
    shape, random = (3, options.side, options.side), np.random.default_rng(0)
    images = random.standard_normal((options.batch_size, *shape), np.float32)
    batch = [
        tg.tensor(x).to(options.device) for x in (images, random.integers(1000, size=len(images)))
    ]

    torch.manual_seed(0)
    converted, native = tg.from_torch(resnet50(), images), tg.models.build("resnet50", shape, 1000)
    native.load_state_dict(converted.state_dict())
    models = {"native": native, "converted": converted}
    steps = {name: stepper(x.to(options.device), options.precision) for name, x in models.items()}
    plans = {name: step.plan(*batch) for name, step in steps.items()}
    first, second = (Counter(x.name for x in plan.launches) for plan in plans.values())
    row = {"device": str(batch[0].device), "precision": options.precision}
    row["launches"] = {name: len(plan.launches) for name, plan in plans.items()}
    row["only"] = {"native": first - second, "converted": second - first}
    row["peak_bytes"] = {name: plan.peak_bytes for name, plan in plans.items()}
    row["obstacles"] = {name: plan.obstacle for name, plan in plans.items()}
    if not options.plan:
        row["first_loss"] = {name: step(*batch).item() for name, step in steps.items()}
        runs = {name: lambda step=step: step(*batch) for name, step in steps.items()}
        row["ms"] = times = race(runs, tg.synchronize)
        row["ratio"] = round(times["native"] / times["converted"], 3)
    print(json.dumps(row))


if __name__ == "__main__":
    main()
