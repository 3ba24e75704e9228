"""The detection layers. In the network they pass their input on, and `decode` gives it meaning.

Each anchor has the channels x, y, width, height, objectness, and then one for each class.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tilegrad._tensor.factories import tensor
from tilegrad._tensor.functions import cat
from tilegrad._tensor.tensor import Tensor
from tilegrad.darknet._cfg import Section
from tilegrad.darknet._layers.base import Layer

LARGEST_EXPONENT = 40
"""Keeps a box's size finite in float32."""
_TO_CENTRE = {"center": 0, "left_top": 0.5, "right_bottom": -0.5}


class Head(Layer):
    # These serve training, or choose among ways to suppress overlaps.
    ignored_keys: ClassVar = (
        *("jitter", "resize", "random", "max", "max_delta", "thresh", "ignore_thresh"),
        *("truth_thresh", "iou_thresh", "iou_thresh_kind", "iou_loss", "iou_normalizer"),
        *("cls_normalizer", "obj_normalizer", "delta_normalizer", "label_smooth_eps"),
        *("focal_loss", "objectness_smooth", "counters_per_class", "show_details", "absolute"),
        *("bias_match", "rescore", "object_scale", "noobject_scale", "class_scale", "log"),
        *("coord_scale", "mask_scale", "classfix", "sqrt", "nms_kind", "beta_nms", "yolo_point"),
        "uc_normalizer",
    )
    anchors: tuple[tuple[float, float], ...]
    """This head's own, which `mask` picks from `all_anchors`."""
    box_channels: ClassVar = 4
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
        self.all_anchors = tuple((sizes[2 * x], sizes[2 * x + 1]) for x in range(count))
        self.mask = tuple(mask or range(count))
        self.anchors = tuple(self.all_anchors[number] for number in self.mask)
        if (needed := self.channels_for(self.classes)) != self.shape[0]:
            raise section.error(
                f"needs {needed} channels for {len(self.anchors)} anchors and {self.classes} "
                f"classes, but layer {self.index - 1} gives {self.shape[0]}; "
                f"set filters={needed} there, or correct classes",
                "classes",
            )

    def channels_for(self, classes: int) -> int:
        return len(self.anchors) * (self.box_channels + 1 + classes)

    def forward(self, x: Tensor) -> Tensor:
        return x

    def anchor_unit(self, grid: Sequence[int], image: Sequence[int]) -> tuple[float, float]:
        """The width and height in pixels of the anchors' unit. Both arguments are height first."""
        return 1, 1

    def _activated(self, x: Tensor) -> Tensor:
        return x if self.is_activated else x.sigmoid()

    def _boxes(self, offsets: Tensor, sides: Tensor, image: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Centres and sizes, from channels of [batch, anchors, rows, columns, 2]."""
        rows, columns = grid = offsets.shape[2:4]
        cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), 2)
        anchors = np.multiply(self.anchors, self.anchor_unit(grid, image)) / (image[1], image[0])
        origins, spacing, priors = (
            tensor(np.asarray(each, np.float32), device=offsets.device)
            for each in (cells - (self.stretch - 1) / 2, (columns, rows), anchors[:, None, None])
        )
        growth = 4 * sides * sides if self.is_activated else sides.clamp(max=LARGEST_EXPONENT).exp()
        return (origins + self._activated(offsets) * self.stretch) / spacing, growth * priors

    def _decoded(self, slots: Tensor, image: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The centres, sizes and scores of [batch, anchors, rows, columns, channels]."""
        classes = (
            slots[..., 5:].softmax(-1) if self.has_softmax else self._activated(slots[..., 5:])
        )
        scores = self._activated(slots[..., 4:5]) * classes
        return *self._boxes(slots[..., :2], slots[..., 2:4], image), scores

    def decode(self, raw: Tensor, image: Sequence[int]) -> Tensor:
        """A candidate for each anchor and cell, as [batch, candidates, 4 + classes].

        `raw` is this layer's input, and `image` the height and width that the network saw.
        A candidate is centre x, centre y, width and height, as shares of those, and then its score
        for each class.
        """
        batch, _, rows, columns = raw.shape
        slots = raw.reshape(batch, len(self.anchors), -1, rows, columns).permute(0, 1, 3, 4, 2)
        return cat(self._decoded(slots, image), 4).reshape(batch, -1, 4 + self.classes)


class Yolo(Head):
    """Anchors are in pixels. With `new_coords`, the layer before has applied the sigmoids."""

    unsupported_keys: ClassVar = {"map": "", "embedding_layer": ""}

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self._read_anchors(section, section.integers("mask"))
        self.stretch = section.number("scale_x_y", 1)
        self.is_activated = section.flag("new_coords")


class GaussianYolo(Head):
    """Each of a box's four channels is followed by its uncertainty, which lowers the scores.

    `yolo_point` says which point of the box the cell gives.
    """

    box_channels: ClassVar = 8
    unsupported_keys: ClassVar = {"map": ""}

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self._read_anchors(section, section.integers("mask"))
        self.stretch = section.number("scale_x_y", 1)
        self.to_centre = _TO_CENTRE[section.choice("yolo_point", "center", _TO_CENTRE)]

    def _decoded(self, slots: Tensor, image: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        points, sizes = self._boxes(slots[..., 0:4:2], slots[..., 4:8:2], image)
        certainty = 1 - slots[..., 1:8:2].sigmoid().mean(-1, keepdim=True)
        scores = slots[..., 8:9].sigmoid() * slots[..., 9:].sigmoid() * certainty
        return points + sizes * self.to_centre, sizes, scores


class Region(Head):
    """Anchors are in cells of the grid."""

    unsupported_keys: ClassVar = {"tree": "", "map": "", "background": 0, "coords": 4}

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self._read_anchors(section, ())
        self.has_softmax = section.flag("softmax")

    def anchor_unit(self, grid: Sequence[int], image: Sequence[int]) -> tuple[float, float]:
        return image[1] / grid[1], image[0] / grid[0]
