"""Runs a Darknet detector on picture files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tilegrad import no_grad
from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.placement import Placement, explaining_failures
from tilegrad.darknet._detection import Detections, Frame, Suppression, decoded
from tilegrad.darknet._network import Network
from tilegrad.data._images import pictures

_THREADS = 4


class Detector:
    """It uses the network's weights as they are at each call, so training may go on between."""

    def __init__(self, network: Network, placement: Placement, frame: Frame) -> None:
        self._network, self._frame = network.to(placement.device.name), frame
        self._suppression = Suppression.of(network)

        def step(images: Tensor) -> Tensor:
            with no_grad():
                return decoded(network, images)

        self._step = placement.compile(step)

    def _read(self, path: Path) -> tuple[Array, tuple[int, ...]]:
        """The network's input, and the picture's height and width."""
        picture = pictures.upright(path)
        if self._network.shape[0] == 1:
            picture = picture.convert("L")
        pixels = np.atleast_3d(np.asarray(picture))
        return self._frame.fill(pixels), pixels.shape[:2]

    def _candidates(self, inputs: Sequence[Array], batch_size: int) -> Array:
        """A short batch is filled up, so that one program serves all."""
        batch = np.zeros((batch_size, *self._network.shape), np.float32)
        batch[: len(inputs)] = inputs
        self._network.eval()
        with explaining_failures(batch_size):
            candidates: Array = self._step(batch).numpy()[: len(inputs)].astype(np.float64)
        if not np.isfinite(candidates).all():
            raise InputError("the network gives values that are not finite; use other weights")
        return candidates

    def find(
        self, paths: Sequence[Path], threshold: float, batch_size: int = 1
    ) -> Iterator[Detections]:
        """What scores above `threshold` in each picture."""
        size = min(batch_size, len(paths))
        with ThreadPoolExecutor(_THREADS, "tilegrad-decode") as threads:
            ahead = threads.map(self._read, paths[:size])
            for end in range(size, len(paths) + size, size):
                inputs, shapes = zip(*ahead, strict=True)
                ahead = threads.map(self._read, paths[end : end + size])
                for each, shape in zip(self._candidates(inputs, size), shapes, strict=True):
                    boxes = self._frame.on_picture(each[:, :4], shape)
                    yield self._suppression.apply(boxes, each[:, 4:], threshold)
