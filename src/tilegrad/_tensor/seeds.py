"""The seed, and the random numbers that are drawn on the host."""

import operator
from typing import ClassVar, Self

import numpy as np

from tilegrad._runtime.context import Context
from tilegrad._runtime.trace import refuse_while_tracing


class Generator:
    """A stream of its own for shuffling and splitting data."""

    def __init__(self) -> None:
        self.manual_seed(0)

    def manual_seed(self, seed: int) -> Self:
        self._stream = np.random.default_rng(operator.index(seed) % 2**64)
        return self


class HostRandom:
    """Draws initial weights and permutations, which are made once and need no kernel."""

    _generator: ClassVar["np.random.Generator | None"] = None

    @classmethod
    def generator(cls, own: Generator | None = None) -> "np.random.Generator":
        refuse_while_tracing("random numbers are drawn on the host", "Use tg.rand or tg.randn.")
        if own is not None:
            return own._stream
        if cls._generator is None:
            cls._generator = np.random.default_rng()
        return cls._generator


def manual_seed(seed: int) -> None:
    """Seed initial weights, dropout and every other random draw, on all devices."""
    refuse_while_tracing("the seed is set", "Set it before the call.")
    seed = operator.index(seed) % 2**64
    HostRandom._generator = np.random.default_rng(seed)
    Context.seed(seed)
