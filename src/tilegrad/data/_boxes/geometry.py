"""How boxes overlap. The last axis is centre x, centre y, width and height; others broadcast."""

import numpy as np

from tilegrad._graph.dtypes import Array

_TINY = np.finfo(np.float64).tiny


def corners(boxes: Array) -> tuple[Array, Array]:
    return boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2


def area(boxes: Array) -> Array:
    return np.asarray(boxes[..., 2] * boxes[..., 3])


def intersection(first: Array, second: Array) -> Array:
    (low, high), (other_low, other_high) = corners(first), corners(second)
    sides = np.maximum(np.minimum(high, other_high) - np.maximum(low, other_low), 0)
    return np.asarray(sides[..., 0] * sides[..., 1])


def iou(first: Array, second: Array) -> Array:
    """Intersection over union."""
    shared = intersection(first, second)
    return np.asarray(shared / np.maximum(area(first) + area(second) - shared, _TINY))


def share_inside(first: Array, second: Array) -> Array:
    """How much of the first box lies in the second."""
    return np.asarray(intersection(first, second) / np.maximum(area(first), _TINY))


def centre_distance(first: Array, second: Array) -> Array:
    """The squared distance between the centres, over the enclosing box's squared diagonal."""
    (low, high), (other_low, other_high) = corners(first), corners(second)
    diagonal = np.square(np.maximum(high, other_high) - np.minimum(low, other_low)).sum(-1)
    distance = np.square(first[..., :2] - second[..., :2]).sum(-1)
    return np.asarray(distance / np.maximum(diagonal, _TINY))
