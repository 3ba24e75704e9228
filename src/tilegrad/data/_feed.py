"""Batches that are made on the device, inside the compiled step.

The images stay there as bytes. The host uploads an order once an epoch, and each step advances a
cursor through it, so that a step takes no data from the host.
"""

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, apply, cast, reshape, where
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.storage import Array, Storage, leaf
from tilegrad._tensor.tensor import Tensor
from tilegrad.data._images import Images
from tilegrad.data._preprocessing import Preprocessing

SHIFT_DIVISOR = 8
"""An image moves by up to an eighth of its size: 4 pixels of 32."""


class Feed:
    """With `augment`, each image gets a random shift, mirrored at its borders, and flip.

    `length` is that of the orders that `restart` is given, if they repeat images.
    """

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        device: Device,
        *,
        augment: bool = False,
        length: int | None = None,
    ) -> None:
        self._device, self._preprocessing, self._augment = device, preprocessing, augment
        self._pixels = Storage.of(images.pixels, device)
        self._labels = Storage.of(images.labels, device)
        self._order = Cell.of(
            np.arange(length or len(images), dtype=np.int32) % len(images), device
        )
        self._cursor = Cell(device, (), DType.int32)

    def restart(self, order: Array | None = None) -> None:
        self._cursor.load(np.zeros((), np.int32))
        if order is not None:
            self._order.load(order)

    def next(self, size: int) -> tuple[Tensor, Tensor]:
        """The next images, as a model takes them, and their labels."""
        cursor = effects.read(self._cursor)
        rows = shapes.take(effects.read(self._order), cursor + shapes.iota((size,), 0))
        pixels = self._moved(rows) if self._augment else shapes.take(leaf(self._pixels), rows)
        labels = cast(shapes.take(leaf(self._labels), rows), DType.int64)
        effects.write({self._cursor: cursor + size})
        images = self._preprocessing.apply(pixels)
        return Tensor._result(images, self._device), Tensor._result(labels, self._device)

    def _moved(self, rows: Node) -> Node:
        count, height, width, channels = self._pixels.shape
        down, across, flip = (effects.draw((rows.size, 1, 1), self._device) for _ in range(3))
        y = _shifted(shapes.iota((height, 1), 0), height, down)
        x = _shifted(shapes.iota((width,), 0), width, across)
        x = where(flip < 0.5, width - 1 - x, x)
        table = reshape(leaf(self._pixels), (count * height * width, channels))
        return shapes.take(table, (reshape(rows, (rows.size, 1, 1)) * height + y) * width + x)


def _shifted(position: Node, size: int, uniform: Node) -> Node:
    reach = size // SHIFT_DIVISOR
    moved = apply("abs", position + (cast(uniform * (2 * reach + 1), DType.int32) - reach))
    return apply("minimum", moved, 2 * (size - 1) - moved)
