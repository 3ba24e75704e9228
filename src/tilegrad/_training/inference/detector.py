"""Runs a Darknet detector on pictures."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.placement import Placement, explaining_failures
from tilegrad.darknet._detection import Detections, Frame, Suppression, decoded
from tilegrad.darknet._network import Network
from tilegrad.data._images import pictures

_THREADS = 4


class NotFinite(InputError):
    """The weights are damaged, or come from training that diverged."""


class Detector:
    """Finds objects in pictures, with the network's weights as they are at each call."""

    def __init__(self, network: Network, placement: Placement, frame: Frame) -> None:
        self._network, self._frame = network.to(placement.device.name), frame
        self._suppression = Suppression.of(network)

        def step(images: Tensor) -> Tensor:
            with no_grad():
                return decoded(network, images)

        self._step = placement.compile(step)

    def _fitted(self, picture: Path | Image.Image) -> tuple[Array, tuple[int, ...]]:
        """The network's input, and the picture's height and width."""
        if isinstance(picture, Path):
            picture = pictures.upright(picture)
        mode = pictures.MODES[self._network.shape[0]]
        pixels = np.atleast_3d(np.asarray(picture.convert(mode)))
        return self._frame.fill(pixels), pixels.shape[:2]

    def _candidates(self, inputs: Sequence[Array], batch_size: int) -> Array:
        """The decoded boxes and scores. A short batch is padded, so one program serves all."""
        batch = np.zeros((batch_size, *self._network.shape), np.float32)
        batch[: len(inputs)] = inputs
        self._network.eval()
        with explaining_failures(batch_size):
            candidates: Array = self._step(batch).numpy()[: len(inputs)].astype(np.float64)
        if not np.isfinite(candidates).all():
            raise NotFinite("the network gives values that are not finite; use other weights")
        return candidates

    def find(
        self, sources: Iterable[Path | Image.Image], threshold: float, batch_size: int = 1
    ) -> Iterator[Detections]:
        """Each picture's detections above `threshold`. Decoding runs a batch ahead."""
        waiting = iter(sources)
        with ThreadPoolExecutor(_THREADS, "tilegrad-decode") as threads:
            ahead = threads.map(self._fitted, itertools.islice(waiting, batch_size))
            while batch := list(ahead):
                inputs, shapes = zip(*batch, strict=True)
                ahead = threads.map(self._fitted, itertools.islice(waiting, batch_size))
                for each, shape in zip(self._candidates(inputs, batch_size), shapes, strict=True):
                    boxes = self._frame.on_picture(each[:, :4], shape)
                    yield self._suppression.apply(boxes, each[:, 4:], threshold)
