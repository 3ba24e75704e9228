"""Feeds a step with pictures that are augmented on the device, by views that the host draws."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.tensor import Tensor, from_host, record
from tilegrad.data._feed import Arguments, Feed, room_on, take_rows
from tilegrad.data._images.stream import Stream
from tilegrad.data._images.warping import FILL, warped
from tilegrad.data._sampler import DRAWS

MOST_BYTES_DECODED = 1 << 30
"""A larger set of pictures is decoded again whenever it is used."""


class WarpBatch(NamedTuple):
    """One batch: the arguments of `warped`, and the `targets` to learn from it."""

    rows: Array
    views: Array
    size: tuple[int, int]
    targets: Array


class Augmenter(Protocol):
    @property
    def recolours(self) -> bool: ...

    @property
    def fills_with_mean(self) -> bool:
        """Whether a picture lies on its mean colour, and not on black."""

    def draw(self, picks: Array) -> WarpBatch:
        """The batch for these picks. It depends on nothing else."""


def _mean_colours(pixels: Array) -> Array:
    step = max(1, min(pixels.shape[1:3]) // 32)
    return np.asarray(pixels[:, ::step, ::step].mean((1, 2), np.float32))


class WarpingFeed(Feed):
    """Serves `WarpBatch`es, each with its pictures unless all of them stay on the device."""

    def __init__(
        self,
        pixels: Array | Stream,
        augmenter: Augmenter,
        device: Device,
        *,
        streamed: bool,
    ) -> None:
        """With `streamed`, pictures are neither decoded ahead nor kept on the device."""
        room = 0 if streamed else room_on(device)
        if isinstance(pixels, Stream) and pixels.size <= min(room, MOST_BYTES_DECODED):
            pixels = np.asarray(pixels)
        self._augmenter, self._recolours = augmenter, augmenter.recolours
        self._shape = pixels.shape[1:]
        self._source: Array | Stream | None = pixels
        self._resident: Tensor | None = None
        if not isinstance(pixels, Stream) and pixels.nbytes <= room:
            self._source, self._resident = None, from_host(pixels, device)
            self._means = _mean_colours(pixels)

    def _filled(self, draw: WarpBatch, means: Array) -> WarpBatch:
        if self._augmenter.fills_with_mean:
            draw.views[..., FILL] = means[draw.rows]
        return draw

    def serve(self, batches: Sequence[Array]) -> Generator[Arguments, None, None]:
        draws: Iterable[WarpBatch] = map(self._augmenter.draw, batches)
        if (source := self._source) is None:
            yield from (tuple(self._filled(draw, self._means)) for draw in draws)
            return
        draws, ahead = itertools.tee(draws)
        with take_rows(source, (np.unique(draw.rows) for draw in ahead)) as decoded:
            for draw, pixels in zip(draws, decoded, strict=True):
                rows = np.unique(draw.rows, return_inverse=True)[1].astype(np.int32)
                arguments = self._filled(draw._replace(rows=rows), _mean_colours(pixels))
                if unused := rows.size - len(pixels):  # So that every batch has the same shape.
                    pixels = np.pad(pixels, [(0, unused), (0, 0), (0, 0), (0, 0)])
                yield *arguments, pixels

    def examples(self, batches: Sequence[Array]) -> Iterable[tuple[int, Arguments]]:
        kinds = {(len(picks), *picks[0, 1 + DRAWS :]): picks for picks in batches}
        for picks in kinds.values():
            draw = self._augmenter.draw(picks)
            blank = np.zeros((draw.rows.size, *self._shape), np.uint8)
            yield len(picks), (*draw,) if self._source is None else (*draw, blank)

    def unpack(self, *arguments: Any) -> tuple[Arguments, Tensor]:
        rows, views, size, targets, *given = arguments
        (pixels,) = given or (self._resident,)
        return (record(warped, pixels, rows, views, size, self._recolours),), targets
