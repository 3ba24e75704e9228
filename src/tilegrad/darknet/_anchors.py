"""Fits anchors to the sizes of boxes, by k-means with IoU as the measure of nearness."""

import numpy as np

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad.darknet._detection import Frame
from tilegrad.data._boxes.annotations import Annotations
from tilegrad.data._images import pictures

MOST_ANCHORS = 100
_MOST_BOXES, _RESTARTS, _MOST_ROUNDS = 20_000, 8, 100


def box_sizes(data: Annotations, frame: Frame) -> Array:
    """The width and height of each box that must be found, in the pixels of the network's input."""
    sizes = []
    for path, truth in zip(data.paths, data.truths, strict=True):
        width, height = pictures.upright_size(path) if frame.letterbox else (1, 1)
        sizes.append(truth.boxes[~truth.ignored, 2:] * frame.inner_size(height, width)[::-1])
    return np.concatenate(sizes)


def _ious(sizes: Array, anchors: Array) -> Array:
    """[sizes, anchors], with the centres together."""
    widths, heights = (np.minimum.outer(sizes[:, axis], anchors[:, axis]) for axis in range(2))
    shared = widths * heights
    return np.asarray(shared / (np.add.outer(sizes.prod(1), anchors.prod(1)) - shared))


def mean_iou(sizes: Array, anchors: Array) -> float:
    """The mean of each box's IoU with the anchor that suits it best."""
    return float(_ious(sizes, anchors).max(1).mean())


def _k_means(sizes: Array, count: int, random: np.random.Generator) -> Array:
    """One run, from the starting points of k-means++."""
    anchors = sizes[random.integers(len(sizes), size=1)]
    while len(anchors) < count:
        odds = np.square(1 - _ious(sizes, anchors).max(1)) + 1e-12
        anchors = np.vstack([anchors, sizes[random.choice(len(sizes), p=odds / odds.sum())]])
    for _ in range(_MOST_ROUNDS):
        nearest, before = _ious(sizes, anchors).argmax(1), anchors.copy()
        for number in np.unique(nearest):
            anchors[number] = np.median(sizes[nearest == number], 0)
        if np.array_equal(anchors, before):
            break
    return anchors


def fit(sizes: Array, count: int, seed: int = 0) -> Array:
    """`count` widths and heights, from the smallest area to the largest."""
    if (distinct := len(np.unique(sizes.round(3), axis=0))) < count:
        raise InputError(
            f"the boxes have only {distinct} different sizes, too few for {count} anchors; "
            "label more pictures, or give a smaller --count"
        )
    random = np.random.default_rng(seed)
    sample = random.permutation(sizes)[:_MOST_BOXES]
    runs = (_k_means(sample, count, random) for _ in range(_RESTARTS))
    best = max(runs, key=lambda anchors: mean_iou(sample, anchors))
    return best[np.argsort(best.prod(1), kind="stable")]
