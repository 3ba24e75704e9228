"""From a picture to a detector's input, and from its raw outputs to boxes on the picture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad.darknet._heads import Head

OVERLAP = 0.45
"""Of two boxes of one class whose intersection over union is larger, the weaker one goes."""


@dataclass(frozen=True)
class Detection:
    """`box` is centre x, centre y, width and height, in the picture's pixels."""

    label: int
    score: float
    box: tuple[float, ...]


def _inner_size(picture: Sequence[int], frame: Sequence[int]) -> tuple[int, int]:
    """The largest height and width with the picture's proportions that fit the frame."""
    (height, width), (rows, columns) = picture, frame
    if columns * height < rows * width:
        return max(1, height * columns // width), columns
    return rows, max(1, width * rows // height)


def _resized(pixels: Array, axis: int, size: int) -> Array:
    """As Darknet does it: linearly, with the corners aligned and without smoothing."""
    last = pixels.shape[axis] - 1
    places = np.linspace(0, last, size)
    below = places.astype(int)
    share = (places - below).astype(np.float32).reshape(-1, *[1] * (pixels.ndim - 1 - axis))
    first, second = (pixels.take(np.minimum(below + ahead, last), axis) for ahead in range(2))
    return np.asarray(first * (1 - share) + second * share)


def letterbox(pixels: Array, frame: Sequence[int]) -> Array:
    """Bytes of [height, width, channels], centred on grey as [channels, *frame] from 0 to 1."""
    height, width = _inner_size(pixels.shape[:2], frame)
    top, left = (frame[0] - height) // 2, (frame[1] - width) // 2
    boxed = np.full((pixels.shape[2], *frame), 0.5, np.float32)
    inner = _resized(_resized(pixels, 0, height), 1, width) / 255
    boxed[:, top : top + height, left : left + width] = inner.transpose(2, 0, 1)
    return boxed


def _non_max_suppression(boxes: Array, scores: Array) -> Iterator[int]:
    """The indices of the boxes to keep, the best first."""
    low, high = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2
    areas, waiting = boxes[:, 2] * boxes[:, 3], np.argsort(-scores, kind="stable")
    while waiting.size:
        best, rest = waiting[0], waiting[1:]
        yield best
        sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
        shared = sides.clip(min=0).prod(1)
        waiting = rest[shared <= OVERLAP * (areas[best] + areas[rest] - shared)]


def detections(
    outputs: Sequence[tuple[Head, Array]],
    picture: Sequence[int],
    frame: Sequence[int],
    threshold: float,
) -> list[Detection]:
    """What the heads found in one letterboxed picture, the best first."""
    decoded = [head.decode(raw, frame, threshold) for head, raw in outputs]
    boxes, scores = (np.concatenate(parts) for parts in zip(*decoded, strict=True))
    outer, inner = np.flip(frame), np.flip(_inner_size(picture, frame))
    centres, sizes = boxes[:, :2] * outer - (outer - inner) / 2, boxes[:, 2:] * outer
    boxes = np.concatenate([centres, sizes], 1) * np.tile(np.flip(picture) / inner, 2)
    found = []
    for label, column in enumerate(scores.T):
        rows = np.flatnonzero(column > threshold)
        for row in rows[list(_non_max_suppression(boxes[rows], column[rows]))]:
            found.append(Detection(label, float(column[row]), tuple(boxes[row].tolist())))
    return sorted(found, key=lambda each: -each.score)
