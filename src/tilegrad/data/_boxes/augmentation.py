"""The augmentation of AlexeyAB's Darknet for detectors: where each tile looks, and its boxes.

A tile shows a window of its picture, whose four sides have each moved inwards by a share of the
picture, or outwards if the move is negative. Arrays are [images, tiles, ...], with x before y.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._trace.purity import Immutable
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._images import pictures
from tilegrad.data._images.warping import COLOUR, CUT, MATRIX, VIEW_SIZE, ColourJitter
from tilegrad.data._sampler import DRAWS, uniforms
from tilegrad.data._warping_feed import WarpBatch

_NARROWEST_WINDOW = 1 / 32
_CUT_RANGE = 0.2, 0.8
_IS_AFTER_CUT = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)
_DRAWS_FOR_AN_IMAGE, _DRAWS_FOR_A_TILE = 3, 12


@dataclass(frozen=True, kw_only=True)
class Jitter(Immutable):
    """The fields are a cfg's keys. `most_boxes` is its `max`, for each image."""

    jitter: float = 0
    resize: float = 1
    colour: ColourJitter = field(default_factory=ColourJitter)
    mosaic: bool = False
    mosaic_bound: bool = False
    letter_box: bool = False
    most_boxes: int = 200


class _MosaicTiles(NamedTuple):
    """A place in the image is `slope` times that plus `offset` in the tile's picture.

    Its boxes are clipped to `low` and `high`.
    """

    slope: Array
    offset: Array
    low: Array
    high: Array
    is_shown: Array


def with_size(picks: Array, size: tuple[int, int]) -> Array:
    """The picks of a batch whose images get this height and width."""
    return np.concatenate([picks, np.tile(np.array(size, np.int32), (len(picks), 1))], 1)


class BoxAugmenter(Immutable):
    """Draws a detector's batches. Targets are [images, boxes, 5]: box and class, zero-padded."""

    fills_with_mean = True

    def __init__(self, samples: BoxedPictures, settings: Jitter, flip: bool) -> None:
        data, self._settings, self._flip = samples.annotations, settings, flip
        self._tiles, self._counts = 4 if settings.mosaic else 1, samples.labels
        self._starts = np.cumsum(self._counts) - self._counts
        rows = [np.column_stack([x.boxes, x.labels])[~x.ignored] for x in data.truths]
        self._boxes, self._longest = np.concatenate(rows), int(self._counts.max())
        if settings.letter_box:
            self._sizes = np.array([pictures.upright_size(path) for path in data.paths])

    @property
    def recolours(self) -> bool:
        return bool(self._settings.colour)

    def _moves(self, rows: Array, drawn: Array, size: Array) -> tuple[Array, Array]:
        """How far each window's left and top sides move inwards, and its right and bottom."""
        resize, jitter = self._settings.resize, self._settings.jitter
        least, most = ((1 - resize) / 2, (1 - 1 / resize) / 2)
        if resize < 1:
            least, most = most, 0
        zooms = least + drawn[..., 4:6] * (most - least)
        moves = (2 * drawn[..., :4] - 1) * jitter + zooms.repeat(2, 2)
        if self._settings.letter_box:
            fits = self._sizes[rows] / size
            moves -= np.tile((fits.max(2, keepdims=True) / fits - 1) / 2, 2)
        near, far = moves[..., :2], moves[..., 2:]
        excess = np.maximum(near + far - (1 - _NARROWEST_WINDOW), 0) / 2
        return near - excess, far - excess

    def _targets(self, rows: Array, tiles: _MosaicTiles, keys: Array, size: Array) -> Array:
        """The boxes in each image, shuffled by `keys`, without those under a pixel wide."""
        numbers = np.arange(self._longest)
        boxes = self._boxes.take(self._starts[rows][..., None] + numbers, 0, mode="clip")
        slope, offset, low, high, is_shown = (each[:, :, None] for each in tiles)
        centres, halves = (boxes[..., :2] - offset) / slope, boxes[..., 2:4] / np.abs(slope) / 2
        near, far = np.clip(centres - halves, low, high), np.clip(centres + halves, low, high)
        is_kept = is_shown & (numbers < self._counts[rows][..., None])
        is_kept &= ((far - near) * size >= 1).all(3)
        moved = np.concatenate([(near + far) / 2, far - near, boxes[..., 4:]], 3)
        moved = np.where(is_kept[..., None], moved, 0).reshape(len(rows), -1, 5)
        order = np.argsort(np.where(is_kept, keys, 1).reshape(len(rows), -1), kind="stable")
        most = order[:, : self._settings.most_boxes, None]
        return np.take_along_axis(moved, most, 1).astype(np.float32)

    def draw(self, picks: Array) -> WarpBatch:
        """The batch for `picks`, which come from `with_size`."""
        settings, count, size = self._settings, len(picks), picks[0, :DRAWS:-1]
        drawn = uniforms(
            picks, _DRAWS_FOR_AN_IMAGE + self._tiles * (_DRAWS_FOR_A_TILE + self._longest)
        )
        own, drawn = drawn[:, None, :_DRAWS_FOR_AN_IMAGE], drawn[:, _DRAWS_FOR_AN_IMAGE:]
        drawn = drawn.reshape(count, self._tiles, -1)
        is_mosaic = settings.mosaic & (own[..., :1] < 0.5)
        is_after = _IS_AFTER_CUT[: self._tiles]
        cut = np.where(is_mosaic, _CUT_RANGE[0] + own[..., 1:] * np.ptp(_CUT_RANGE), 1)
        is_other = is_mosaic[..., 0] & is_after.any(1)
        rows = np.where(is_other, drawn[..., 6] * len(self._counts), picks[:, :1]).astype(np.int32)

        near, far = self._moves(rows, drawn, size)
        slide = np.where(is_mosaic & (drawn[..., 7:8] < 0.5), np.where(is_after, far, -near), 0)
        near, far = near + slide, far - slide
        # A tile's corner lies on the cut, or past it by what its window has outside the picture.
        hidden = np.where(is_after, np.clip(-near, 0, cut), np.clip(-far, 0, 1 - cut))
        shift = np.where(is_after, cut - hidden, cut - 1 + hidden)
        slope = 1 - near - far
        offset = near - slope * shift
        is_mirrored = self._flip & (drawn[..., 8:9] < 0.5) & np.array([True, False])
        slope = np.where(is_mirrored, -slope, slope)
        offset = np.where(is_mirrored, 1 - offset, offset)

        views, zero = np.zeros((count, self._tiles, VIEW_SIZE), np.float32), np.zeros(rows.shape)
        matrix = slope[..., 0], zero, offset[..., 0], zero, slope[..., 1], offset[..., 1]
        views[..., MATRIX], views[..., CUT] = np.stack(matrix, 2), cut
        views[..., COLOUR] = settings.colour.drawn(drawn[..., 9:_DRAWS_FOR_A_TILE])

        low, high = np.clip(shift, 0, 1), np.clip(shift + 1, 0, 1)
        if settings.mosaic_bound:
            low, high = np.where(is_after, cut, low), np.where(is_after, high, cut)
        tiles = _MosaicTiles(slope, offset, low, high, is_other | ~is_after.any(1))
        targets = self._targets(rows, tiles, drawn[..., _DRAWS_FOR_A_TILE:], size)
        return WarpBatch(rows, views, (int(size[1]), int(size[0])), targets)
