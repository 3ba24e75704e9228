#!/usr/bin/env python3
"""Draw convolutions at random, time their three passes, and list those furthest from their floor.

A pass's floor is the larger of its arithmetic at `--tflops` and its three tensors at `--gbps`.
With --torch, PyTorch's kernel for the same pass is timed too, channels last: oneDNN's on the CPU,
and otherwise cuDNN's, in a CUDA graph.
"""

import argparse
import copy
import functools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from launches import median_seconds

import tilegrad as tg

PASSES = "forward", "input_grad", "weight_grad"
WIDTHS = 3, 8, 12, 16, 24, 32, 40, 48, 64, 72, 80, 96, 100, 128, 144, 192, 256, 320, 384, 512, 960


@dataclass(frozen=True)
class Layer:
    batch: int
    inputs: int
    outputs: int
    side: int
    window: int
    stride: int
    dilation: int
    groups: int
    transposed: bool

    @staticmethod
    def draw(random: np.random.Generator, elements: int) -> "Layer":
        """Its larger tensor has about so many `elements`."""

        def pick(*choices: int) -> int:
            return int(random.choice(choices))

        inputs = pick(*WIDTHS)
        outputs = pick(*(x for x in WIDTHS if inputs <= 8 * x <= 128 * inputs))
        window, stride = pick(1, 1, 2, 3, 3, 3, 3, 4, 5, 7), pick(1, 1, 1, 2)
        groups = math.gcd(inputs, outputs, pick(1, 1, 1, 1, 2, 4, 32))
        if window > 1 and random.random() < 0.15:
            outputs = groups = inputs
        dilation = pick(1, 1, 1, 2, 4) if window == 3 and stride == 1 else 1
        transposed, width = stride > 1 and random.random() < 0.4, max(inputs, outputs)
        side = pick(
            *(x for x in (7, 13, 14, 20, 28, 32, 56, 64, 112) if 800 < x * max(width, 8) < 16000)
        )
        batch = max(1, elements // (width * side**2))
        side //= stride if transposed else 1
        return Layer(batch, inputs, outputs, side, window, stride, dilation, groups, transposed)

    def module(self, nn: Any) -> Any:
        return (nn.ConvTranspose2d if self.transposed else nn.Conv2d)(
            self.inputs,
            self.outputs,
            self.window,
            self.stride,
            (self.window - 1) * self.dilation // 2,
            groups=self.groups,
            dilation=self.dilation,
            bias=False,
        )


def tilegrad_passes(layer: Layer, device: str, dtype: Any) -> tuple[list[Any], int, int]:
    """The passes, and the operations and bytes of each. Unused results are never computed."""
    module = layer.module(tg.nn).to(device).to(dtype)
    x = tg.randn(layer.batch, layer.side, layer.side, layer.inputs, device=device).to(dtype)
    _, _, *image = module(x.permute(0, 3, 1, 2)).shape
    gradient = tg.randn(layer.batch, *image, layer.outputs, device=device).to(dtype)

    def compiled(name: str) -> Any:
        own = copy.deepcopy(module).requires_grad_(name == "weight_grad")
        images = x.detach().requires_grad_(name == "input_grad")

        def run() -> Any:
            images.grad = own.weight.grad = None
            y = own(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            return y if name == "forward" else y.backward(gradient)

        return tg.compile(run, fullgraph=True)

    windows = layer.batch * (layer.side**2 if layer.transposed else math.prod(image))
    nbytes = sum(each.numel() for each in (x, gradient, module.weight)) * dtype.itemsize
    return list(map(compiled, PASSES)), 2 * windows * module.weight.numel(), nbytes


def torch_seconds(layer: Layer, device: str, precision: str) -> list[float]:
    import torch
    import versus

    torch.backends.cudnn.benchmark = True
    versus.allow_tf32(False)
    place = "cpu" if device == "cpu" else "cuda", getattr(torch, precision)
    conv = layer.module(torch.nn).to(*place, memory_format=torch.channels_last)
    conv.requires_grad_(False)
    x = (
        torch.randn(layer.batch, layer.side, layer.side, layer.inputs)
        .to(*place)
        .permute(0, 3, 1, 2)
    )
    geometry = conv.stride, conv.padding, conv.dilation, layer.transposed, (0, 0), layer.groups
    backward = functools.partial(
        torch.ops.aten.convolution_backward, conv(x), x, conv.weight, None, *geometry
    )
    passes: list[Callable[[], object]] = [lambda: conv(x)]
    passes += [functools.partial(backward, (mask, not mask, False)) for mask in (True, False)]
    if device == "cpu":
        return [median_seconds(x, lambda: None, 0.002) for x in passes]
    return [median_seconds(versus.captured(x), torch.cuda.synchronize, 0.002) for x in passes]


def measure(layer: Layer, options: argparse.Namespace) -> list[dict[str, Any]]:
    device, dtype = options.device, getattr(tg, options.precision)
    passes, operations, nbytes = tilegrad_passes(layer, device, dtype)
    floor = max(operations / (options.tflops * 1e12), nbytes / (options.gbps * 1e9))
    peers = torch_seconds(layer, device, options.precision) if options.torch else [math.nan] * 3
    finish = functools.partial(tg.synchronize, device)
    time.sleep(0.02)  # Lets PyTorch's threads stop spinning.
    return [
        {"ours": median_seconds(run, finish, 0.002), "floor": floor, "torch": peer}
        | {"name": f"{name} of {layer}"}
        for name, run, peer in zip(PASSES, passes, peers, strict=True)
    ]


def report(rows: list[dict[str, Any]], against: str, count: int) -> None:
    rows = sorted(rows, key=lambda row: row[against] / row["ours"])
    median = statistics.median(row[against] / row["ours"] for row in rows)
    print(f"Median of {against} over our time, in {len(rows)} passes: {median:.2f}")
    print(f"The worst that take over 50 us:\n{'us':>8} {'floor':>7} {'PyTorch':>7}")
    for row in [row for row in rows if row["ours"] > 50e-6][:count]:
        print(*(f"{row[each] * 1e6:7.0f}" for each in ("ours", "floor", "torch")), row["name"])


def parse() -> tuple[list[Layer], argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--precision", choices=["float32", "bfloat16", "float16"], default="float32"
    )
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worst", type=int, default=30, help="how many passes to list")
    parser.add_argument("--tflops", type=float, default=0.2, help="the device's measured peak")
    parser.add_argument("--gbps", type=float, default=30, help="its measured copy bandwidth")
    parser.add_argument("--torch", action="store_true")
    options = parser.parse_args()
    random, elements = (
        np.random.default_rng(options.seed),
        1 << (20 if options.device == "cpu" else 24),
    )
    return [Layer.draw(random, elements) for _ in range(options.layers)], options


def main() -> None:
    layers, options = parse()
    rows = [row for layer in layers for row in measure(layer, options)]
    report(rows, "torch" if options.torch else "floor", options.worst)


if __name__ == "__main__":
    main()
