"""The detection layers. In the network they pass their input on, and `decode` gives it meaning.

Each anchor has the channels x, y, width, height, objectness, and then one for each class.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._tensor.tensor import Tensor
from tilegrad.darknet._cfg import Section
from tilegrad.darknet._layer import Layer


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


class Head(Layer):
    # These serve training, or choose among ways to suppress overlaps.
    harmless: ClassVar = (
        *("jitter", "resize", "random", "max", "max_delta", "thresh", "ignore_thresh"),
        *("truth_thresh", "iou_thresh", "iou_thresh_kind", "iou_loss", "iou_normalizer"),
        *("cls_normalizer", "obj_normalizer", "delta_normalizer", "label_smooth_eps"),
        *("focal_loss", "objectness_smooth", "counters_per_class", "show_details", "absolute"),
        *("bias_match", "rescore", "object_scale", "noobject_scale", "class_scale", "log"),
        *("coord_scale", "mask_scale", "classfix", "sqrt", "nms_kind", "beta_nms", "yolo_point"),
    )
    anchors: tuple[tuple[float, float], ...]
    stretch, is_activated, has_softmax = 1.0, False, False

    def _read_anchors(self, section: Section, mask: Sequence[int]) -> None:
        section.require("anchors")
        self.classes, count = section.integer("classes", 20), section.integer("num", 1)
        if len(sizes := section.numbers("anchors")) < 2 * count or min(sizes) <= 0:
            raise section.error(
                f"must hold a positive width and height for each of num={count} anchors", "anchors"
            )
        if not all(0 <= number < count for number in mask):
            raise section.error(f"is out of range; with num={count}, use 0 to {count - 1}", "mask")
        self.anchors = tuple((sizes[2 * x], sizes[2 * x + 1]) for x in mask or range(count))
        if (needed := len(self.anchors) * (5 + self.classes)) != self.shape[0]:
            raise section.error(
                f"needs {needed} channels for {len(self.anchors)} anchors and {self.classes} "
                f"classes, but layer {self.index - 1} gives {self.shape[0]}; "
                f"set filters={needed} there, or correct classes",
                "classes",
            )

    def forward(self, x: Tensor) -> Tensor:
        return x

    def _anchor_unit(self, grid: Array, image: Array) -> Array:
        """How many of the anchors' units the input is wide and high."""
        return image

    def decode(self, raw: Array, image: Sequence[int], threshold: float) -> tuple[Array, Array]:
        """The boxes whose objectness passes `threshold`, and each one's score for every class.

        `raw` is one image's input to this layer, and `image` the height and width that the network
        saw. A box is centre x, centre y, width and height, as fractions of those.
        """
        squash = np.asarray if self.is_activated else _sigmoid
        cells = raw.reshape(len(self.anchors), -1, *raw.shape[1:])
        anchor, row, column = np.nonzero(squash(cells[:, 4]) > threshold)
        found = cells[anchor, :, row, column].astype(np.float64)
        grid = np.array(raw.shape[:0:-1])

        offsets = squash(found[:, :2]) * self.stretch - (self.stretch - 1) / 2
        centres = (np.stack([column, row], 1) + offsets) / grid
        sides = found[:, 2:4]
        growth = (2 * sides) ** 2 if self.is_activated else np.exp(sides.clip(max=80))
        sizes = growth * np.array(self.anchors)[anchor] / self._anchor_unit(grid, np.flip(image))

        if self.has_softmax:
            powers = np.exp(found[:, 5:] - found[:, 5:].max(1, keepdims=True))
            classes = powers / powers.sum(1, keepdims=True)
        else:
            classes = squash(found[:, 5:])
        return np.concatenate([centres, sizes], 1), squash(found[:, 4:5]) * classes


class Yolo(Head):
    """Anchors are in pixels. With `new_coords`, the layer before has applied the sigmoids."""

    unsupported: ClassVar = {"map": "", "embedding_layer": ""}

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self._read_anchors(section, section.integers("mask"))
        self.stretch = section.number("scale_x_y", 1)
        self.is_activated = section.flag("new_coords")


class Region(Head):
    """Anchors are in cells of the grid."""

    unsupported: ClassVar = {"tree": "", "map": "", "background": 0, "coords": 4}

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self._read_anchors(section, ())
        self.has_softmax = section.flag("softmax")

    def _anchor_unit(self, grid: Array, image: Array) -> Array:
        return grid
