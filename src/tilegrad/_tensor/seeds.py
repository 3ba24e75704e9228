"""The seed, and the random numbers that are drawn on the host."""

import operator
from typing import ClassVar, Self

import numpy as np

from tilegrad._runtime.context import Context
from tilegrad._runtime.tape import flush, lock, needs_python


class Generator:
    """A stream of its own for shuffling and splitting data."""

    def __init__(self) -> None:
        self.manual_seed(0)

    def manual_seed(self, seed: int) -> Self:
        needs_python("the seed is set")
        self._stream = np.random.default_rng(operator.index(seed) % 2**64)
        return self


class HostRandom:
    """Draws initial weights and permutations, which are made once and need no kernel."""

    _generator: ClassVar["np.random.Generator | None"] = None

    @classmethod
    def generator(cls, own: Generator | None = None) -> "np.random.Generator":
        needs_python("random numbers are drawn on the host")
        if own is not None:
            return own._stream
        if cls._generator is None:
            cls._generator = np.random.default_rng()
        return cls._generator


def manual_seed(seed: int) -> None:
    """Seed initial weights, dropout and every other random draw, on all devices."""
    needs_python("the seed is set")
    seed = operator.index(seed) % 2**64
    HostRandom._generator = np.random.default_rng(seed)
    with lock:
        flush(every_thread=True)  # What has been recorded draws from the old seed.
        Context.seed(seed)
