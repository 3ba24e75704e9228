"""Darknet's augmentation for classifiers: scaled, stretched and rotated crops, recoloured."""

from dataclasses import dataclass, field

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._trace.purity import Immutable
from tilegrad.data._images.images import Images
from tilegrad.data._images.warping import COLOUR, MATRIX, VIEW_SIZE, ColourJitter, random_scales
from tilegrad.data._sampler import uniforms
from tilegrad.data._warping_feed import WarpBatch


@dataclass(frozen=True, kw_only=True)
class Crops(Immutable):
    """An image is stretched by up to the factor `aspect`, and grows by a factor within `zoom`.

    A window of its old size is cut anywhere within it, turned by up to `angle` degrees.
    """

    zoom: tuple[float, float] = 1, 1
    aspect: float = 1
    angle: float = 0
    colour: ColourJitter = field(default_factory=ColourJitter)


@dataclass(frozen=True, eq=False)
class CropAugmenter(Immutable):
    images: Images
    crops: Crops
    flip: bool

    fills_with_mean = False

    @property
    def recolours(self) -> bool:
        return bool(self.crops.colour)

    def draw(self, picks: Array) -> WarpBatch:
        crops, (_, height, width), drawn = self.crops, self.images.shape, uniforms(picks, 9)
        aspect, sides = random_scales(crops.aspect, drawn[:, 0]), np.array([width, height])
        zoom = crops.zoom[0] + drawn[:, 1] * (crops.zoom[1] - crops.zoom[0])
        growth = np.stack([1 / aspect, np.ones_like(aspect)], 1)
        growth *= (zoom / growth.min(1))[:, None]
        angle = np.radians((2 * drawn[:, 2] - 1) * crops.angle)
        cos, sin = np.cos(angle), np.sin(angle)
        turn = np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2) * sides / sides[:, None]
        linear = turn / growth[:, :, None]
        shift = (drawn[:, 3:5] - 0.5) * np.maximum(growth - 1, 0)
        centre = 0.5 + (linear @ shift[:, :, None])
        if self.flip:
            linear[drawn[:, 5] < 0.5, :, 0] *= -1
        views = np.zeros((len(picks), 1, VIEW_SIZE), np.float32)
        offset = centre - linear.sum(2, keepdims=True) / 2
        views[:, 0, MATRIX] = np.concatenate([linear, offset], 2).reshape(-1, 6)
        views[:, 0, COLOUR] = crops.colour.drawn(drawn[:, 6:])
        labels = self.images.labels[picks[:, 0]].astype(np.int64)
        return WarpBatch(picks[:, :1].copy(), views, (height, width), labels)
