"""Pixels that are made only when they are needed, on several threads."""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilegrad._graph.dtypes import Array

MOST_BYTES_KEPT = 256_000_000
"""A larger set of pictures is decoded again in every epoch."""

_CHUNK, _BATCHES_AHEAD, _THREADS = 8, 2, min(os.cpu_count() or 1, 16)


@dataclass(frozen=True, eq=False)
class Stream:
    """Stands in for an array of bytes, [count, height, width, channels].

    `decode` makes one image from one of the `keys`. A subscript gives a shorter stream.
    """

    keys: Array
    decode: Callable[[Any], Array]
    image: tuple[int, int, int]

    dtype, ndim = np.dtype(np.uint8), 4

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Array | slice) -> "Stream":
        return replace(self, keys=self.keys[rows])

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        (pixels,) = self.batches([np.arange(len(self))])
        return pixels

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def kept_if_small(self) -> "Array | Stream":
        return np.asarray(self) if self.size <= MOST_BYTES_KEPT else self

    def batches(self, wanted: Iterable[Array]) -> Generator[Array, None, None]:
        """The images of each array of rows. The next few are decoded while one is in use."""

        def fill(pixels: Array, rows: Array) -> None:
            for place, key in enumerate(self.keys[rows]):
                pixels[place] = self.decode(key)

        def start(rows: Array) -> tuple[Array, Iterable[None]]:
            pixels = np.empty((len(rows), *self.image), np.uint8)
            cuts = range(_CHUNK, len(rows), _CHUNK)
            return pixels, threads.map(fill, np.split(pixels, cuts), np.split(rows, cuts))

        threads = ThreadPoolExecutor(_THREADS, "tilegrad-decode")
        try:
            started = map(start, wanted)
            waiting = deque(itertools.islice(started, _BATCHES_AHEAD))
            while waiting:
                pixels, chunks = waiting.popleft()
                waiting.extend(itertools.islice(started, 1))
                list(chunks)  # Waits for them, and raises what they raised.
                yield pixels
        finally:
            threads.shutdown(cancel_futures=True)
