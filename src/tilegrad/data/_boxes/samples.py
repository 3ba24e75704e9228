"""Pictures with boxes, as the samples that a detector is trained and scored on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad.data._boxes.annotations import Annotations
from tilegrad.data._images import pictures
from tilegrad.data._images.images import ImageShape
from tilegrad.data._images.stream import Stream
from tilegrad.data._samples import HELD_OUT_PERCENT, Samples

_MOST_DETAIL = 2


def usual_size(paths: Sequence[Path]) -> tuple[int, int]:
    """The median width and height."""
    sizes = [pictures.upright_size(path) for path in pictures.spread(paths)]
    width, height = np.median(sizes, 0).astype(int).tolist()
    return width, height


def subset(data: Annotations, rows: Array) -> Annotations:
    return replace(
        data, paths=[data.paths[row] for row in rows], truths=[data.truths[row] for row in rows]
    )


def hold_out(data: Annotations, seed: int) -> tuple[Annotations, Annotations]:
    """The pictures for training, and a tenth of those with boxes and of the background."""
    has_boxes = np.array([not truth.ignored.all() for truth in data.truths])
    if has_boxes.sum() < 2:
        raise InputError(
            f"{data.origin} has boxes in only one picture, so none can be held out; "
            "label more, or give validation data"
        )
    random, held = np.random.default_rng(seed), np.zeros(len(has_boxes), bool)
    for members, least in (np.flatnonzero(has_boxes), 1), (np.flatnonzero(~has_boxes), 0):
        count = max(least, round(len(members) * HELD_OUT_PERCENT / 100))
        held[random.permutation(members)[:count]] = True
    origin = f"{data.origin}: {HELD_OUT_PERCENT}%, held out with seed {seed}"
    held_out = replace(subset(data, np.flatnonzero(held)), origin=origin)
    return subset(data, np.flatnonzero(~held)), held_out


class BoxedPictures(Samples):
    """A detector's samples. `shape` is its input's, and `labels` count each picture's boxes."""

    def __init__(self, annotations: Annotations, shape: ImageShape) -> None:
        self.annotations, self._shape = annotations, shape
        self.classes, self.origin, self._column_uses = annotations.classes, annotations.origin, {}
        self.labels = np.array([np.sum(~truth.ignored) for truth in annotations.truths], np.int32)

    @property
    def shape(self) -> ImageShape:
        return self._shape

    @property
    def _noun(self) -> str:
        return "pictures"

    def pixels(self) -> Stream:
        """The pictures, stretched to their median size or, if less, twice the network's."""
        channels, *sides = self.shape
        usual = usual_size(self.annotations.paths)
        width, height = (min(x, _MOST_DETAIL * y) for x, y in zip(usual, sides[::-1], strict=True))

        def decode(path: Path) -> Array:
            picture = pictures.upright(path, pictures.MODES[channels], max(width, height))
            resized = picture.resize((width, height), Image.Resampling.BILINEAR)
            return np.asarray(resized).reshape(height, width, channels)

        return Stream(np.array(self.annotations.paths, object), decode, (height, width, channels))
