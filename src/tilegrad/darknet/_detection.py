"""From a picture to a detector's input, and from its decoded outputs to boxes on the picture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilegrad._errors import InputError, format_shape
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.functions import cat
from tilegrad._tensor.tensor import Tensor
from tilegrad.darknet._network import Network
from tilegrad.data._boxes import geometry

OVERLAP = 0.45
"""Of two boxes of one class that overlap by more, the weaker one goes."""


class Detections(NamedTuple):
    """What was found in one picture, the best first.

    A box is centre x, centre y, width and height, as shares of the picture.
    """

    boxes: Array
    labels: Array
    scores: Array


def check_takes_pictures(network: Network) -> None:
    if network.shape[0] not in (1, 3):
        raise network.net.error(
            f"gives an input of {format_shape(network.shape)}, which is not a picture; "
            "set width and height, and channels to 1 or 3",
            "channels",
        )


def class_count(network: Network) -> int:
    """A detector's number of classes. Raises unless it takes pictures and its heads agree."""
    if not (heads := network.heads):
        raise InputError(
            f"{network.net.origin} has no [yolo] or [region] layer; give a detector's cfg"
        )
    for head in heads:
        if head.classes != heads[0].classes:
            problem = f"must be {heads[0].classes}, as in {heads[0].title}"
            raise head.section.error(problem, "classes")
    check_takes_pictures(network)
    return heads[0].classes


def decoded(network: Network, images: Tensor) -> Tensor:
    """Every head's candidates, as [batch, candidates, 4 + classes]. See `Head.decode`."""
    pairs = zip(network.heads, network(images), strict=True)
    return cat([head.decode(raw.float(), images.shape[2:]) for head, raw in pairs], 1)


def _resized(pixels: Array, axis: int, size: int) -> Array:
    """As Darknet does it: linearly, with the corners aligned and without smoothing."""
    last = pixels.shape[axis] - 1
    places = np.linspace(0, last, size)
    below = places.astype(int)
    share = (places - below).astype(np.float32).reshape(-1, *[1] * (pixels.ndim - 1 - axis))
    first, second = (pixels.take(np.minimum(below + ahead, last), axis) for ahead in range(2))
    return np.asarray(first * (1 - share) + second * share)


@dataclass(frozen=True)
class Frame:
    """A network's input. A picture is stretched to fill it or, with `letterbox`, scaled to fit."""

    height: int
    width: int
    letterbox: bool

    @staticmethod
    def of(network: Network, letterbox: bool | None = None) -> "Frame":
        """The network's frame. If nothing sets `letterbox`, it follows the weights' fork."""
        if letterbox is None and "letter_box" in network.net.entries:
            letterbox = network.net.flag("letter_box")
        if letterbox is None:
            letterbox = network.header.version < (0, 2, 5)
        return Frame(*network.shape[1:], letterbox)

    def inner_size(self, height: int, width: int) -> tuple[int, int]:
        """The height and width that a picture of this size takes in the frame."""
        if not self.letterbox:
            return self.height, self.width
        if self.width * height < self.height * width:
            return max(1, height * self.width // width), self.width
        return self.height, max(1, width * self.height // height)

    def fill(self, pixels: Array) -> Array:
        """From bytes of [height, width, channels] to channels first, from 0 to 1, on grey."""
        height, width = self.inner_size(*pixels.shape[:2])
        top, left = (self.height - height) // 2, (self.width - width) // 2
        framed = np.full((pixels.shape[2], self.height, self.width), 0.5, np.float32)
        inner = _resized(_resized(pixels, 0, height), 1, width) / 255
        framed[:, top : top + height, left : left + width] = inner.transpose(2, 0, 1)
        return framed

    def on_picture(self, boxes: Array, picture: Sequence[int]) -> Array:
        """From shares of the frame to shares of a picture of this height and width."""
        growth = np.divide((self.width, self.height), self.inner_size(*picture)[::-1])
        return np.concatenate([(boxes[:, :2] - 0.5) * growth + 0.5, boxes[:, 2:] * growth], 1)


@dataclass(frozen=True)
class Suppression:
    """Non-maximum suppression. With an `exponent`, it is DIoU's, which counts distance."""

    exponent: float | None = None

    @staticmethod
    def of(network: Network) -> "Suppression":
        """The kind that the last head's `nms_kind` names. Darknet's `greedynms` is DIoU too."""
        section = network.heads[-1].section
        match section.choice("nms_kind", "default", ("default", "greedynms", "diounms")):
            case "greedynms":
                return Suppression(0.6)
            case "diounms":
                return Suppression(section.number("beta_nms", 0.6))
        return Suppression()

    def _survivors(self, boxes: Array) -> Iterator[int]:
        """The indices of the boxes to keep, of boxes that come the best first."""
        (left, top), (right, bottom) = (each.T.copy() for each in geometry.corners(boxes))
        areas, is_left = geometry.area(boxes), np.ones(len(boxes), bool)
        for best in range(len(boxes)):
            if not is_left[best]:
                continue
            yield best
            rest = slice(best + 1, None)
            width = np.minimum(right[rest], right[best]) - np.maximum(left[rest], left[best])
            height = np.minimum(bottom[rest], bottom[best]) - np.maximum(top[rest], top[best])
            shared = np.maximum(width, 0) * height
            union = areas[rest] + areas[best] - shared
            near = best + 1 + np.flatnonzero(shared > OVERLAP * union)
            if near.size and self.exponent is not None:
                distance = geometry.centre_distance(boxes[best], boxes[near]) ** self.exponent
                near = near[geometry.iou(boxes[best], boxes[near]) - distance > OVERLAP]
            is_left[near] = False

    def apply(self, boxes: Array, scores: Array, threshold: float) -> Detections:
        """Each pair of a box and a class that passes `threshold`, less the suppressed ones."""
        rows, labels = np.nonzero(scores > threshold)
        order = np.argsort(-scores[rows, labels], kind="stable")
        rows, labels, kept = rows[order], labels[order], np.zeros(len(order), bool)
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            kept[members[list(self._survivors(boxes[rows[members]]))]] = True
        return Detections(boxes[rows[kept]], labels[kept], scores[rows[kept], labels[kept]])
