"""How bytes become a model's input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.node import Node, constant, where, widen
from tilegrad.data._images.images import Images, ImageShape

LONGEST_SIDE = 1 << 16
_SURVEYED_BYTES = 8 << 20


@dataclass(frozen=True)
class Preprocessing:
    """A model sees (pixel / 255 - mean) / std, with a mean and a deviation for each channel."""

    shape: ImageShape
    mean: tuple[float, ...]
    std: tuple[float, ...]

    scale = None
    """Images are only classified, so they have no scale of values as an `Encoding` may."""

    @staticmethod
    def measure(images: Images) -> "Preprocessing":
        """Each channel's mean and deviation, in evenly spaced images. A constant one gets 1."""
        sample = np.asarray(images.pixels[:: -(-images.pixels.size // _SURVEYED_BYTES)])
        channels = [sample[..., channel] / 255 for channel in range(sample.shape[3])]
        mean = tuple(round(float(np.mean(each)), 4) for each in channels)
        std = tuple(round(float(np.std(each)), 4) or 1.0 for each in channels)
        return Preprocessing(images.shape, mean, std)

    @staticmethod
    def plain(shape: ImageShape) -> "Preprocessing":
        """The preprocessing that only scales pixels to run from 0 to 1."""
        return Preprocessing(shape, (0.0,) * shape[0], (1.0,) * shape[0])

    @staticmethod
    def from_dict(given: Mapping[str, Any]) -> "Preprocessing":
        """The inverse of `dataclasses.asdict`."""
        channels, height, width = map(int, given["shape"])
        mean, std = (tuple(map(float, given[key])) for key in ("mean", "std"))
        usable = all(map(math.isfinite, mean + std)) and all(each > 0 for each in std)
        if not usable or channels not in (1, 3) or not channels == len(mean) == len(std):
            raise ValueError("there must be 1 or 3 channels, each with a mean and a positive std")
        if not 0 < min(height, width) <= max(height, width) <= LONGEST_SIDE:
            raise ValueError(f"an image must have 1 to {LONGEST_SIDE:,} pixels a side")
        return Preprocessing((channels, height, width), mean, std)

    def apply(self, pixels: Node) -> Node:
        """From bytes, [count, height, width, channels], to float32 with channels second."""
        factor = _by_channel([1 / (255 * std) for std in self.std])
        offset = _by_channel([mean / std for mean, std in zip(self.mean, self.std, strict=True)])
        return ops.permute(widen(pixels) * factor - offset, (0, 3, 1, 2))


IMAGENET = Preprocessing((3, 224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def _by_channel(values: list[float]) -> Node:
    channel, result = ops.iota((len(values),), 0), constant(values[0])
    for number, value in enumerate(values[1:], 1):
        result = where(channel >= number, value, result)
    return result
