"""The seed, and the random numbers that are drawn on the host."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._runtime.context import Context
from tilegrad._runtime.tape import flush, lock, needs_python
from tilegrad._tensor import devices


class Generator:
    """A stream of random numbers of its own. It draws on the host, for any `device`."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = devices.device(device)
        self.manual_seed(0)

    def manual_seed(self, seed: int) -> Self:
        needs_python("the seed is set")
        self._seed = operator.index(seed) % 2**64
        self._stream = np.random.default_rng(self._seed)
        return self

    def initial_seed(self) -> int:
        return self._seed


class HostRandom:
    """Draws initial weights and permutations, which are made once and need no kernel."""

    _generator: ClassVar["np.random.Generator | None"] = None

    @classmethod
    def generator(cls, own: Generator | None = None) -> "np.random.Generator":
        needs_python("random numbers are drawn on the host")
        if own is not None:
            if not isinstance(own, Generator):
                raise TypeError(f"generator must be a tg.Generator, not {type(own)}")
            return own._stream
        if cls._generator is None:
            cls._generator = np.random.default_rng()
        return cls._generator

    @classmethod
    def floats(cls, own: Generator, shape: Sequence[int], *, normal: bool = False) -> Array:
        """Float32 numbers like a kernel's: uniform in [0, 1), or standard normal."""
        stream = cls.generator(own)
        return np.asarray((stream.standard_normal if normal else stream.random)(shape, np.float32))


class RandomState:
    """The states of the host's and the devices' streams, after all that has run so far."""

    def __init__(self) -> None:
        self._host = HostRandom.generator().bit_generator.state
        self._devices = [(each.random, each.random.copy()) for each in Context.opened()]

    def _restore(self) -> None:
        with lock:
            flush()
            HostRandom.generator().bit_generator.state = self._host
            for random, saved in self._devices:
                random.prepare_to_write()
                random.device.copy(random.allocation.memory, saved.allocation.memory, saved.nbytes)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Draw from these states for a while, and then go on from the present ones."""
        flush()
        present = RandomState()
        self._restore()
        try:
            yield
        finally:
            present._restore()


def manual_seed(seed: int) -> Generator:
    """Seed initial weights, dropout and every other random draw, on all devices.

    Returns the generator of the draws that are made on the host.
    """
    needs_python("the seed is set")
    generator = Generator().manual_seed(seed)
    HostRandom._generator = generator._stream
    with lock:
        flush(every_thread=True)  # What has been recorded draws from the old seed.
        Context.seed(generator.initial_seed())
    return generator
