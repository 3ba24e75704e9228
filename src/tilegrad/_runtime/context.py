"""What each device keeps for all of its programs: scratch memory and the random state."""

import hashlib
import os
import weakref
from typing import ClassVar

import numpy as np

from tilegrad._backends.interface import Allocation, Device
from tilegrad._graph.dtypes import DType
from tilegrad._runtime.storage import Storage, counter


class Scratch:
    """Arenas that grow to fit the largest program. Programs run in turn, so they can share.

    `serial` changes whenever an arena is replaced.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.serial = device, next(counter)
        self.arenas: dict[int, Allocation] = {}

    def fit(self, sizes: list[int]) -> list[Allocation]:
        for number, size in enumerate(sizes):
            if number not in self.arenas or self.arenas[number].nbytes < size:
                self.serial = next(counter)
                self.arenas.pop(number, None)
                self.arenas[number] = self.device.allocate(size)
        return [self.arenas[number] for number in range(len(sizes))]


class Context:
    """`random` is [key, draws so far]."""

    _all: ClassVar[dict[Device, "Context"]] = {}
    _key: ClassVar[bytes] = os.urandom(4)
    _draws: ClassVar[dict[str, int]] = {}
    """By name, where each device's stream starts."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.random = Storage.zeros(device, (2,), DType.int32, (0,))
        self._scratch: weakref.ref[Scratch] | None = None
        self._restart_random()

    @classmethod
    def of(cls, device: Device) -> "Context":
        if device not in cls._all:
            cls._all.setdefault(device, Context(device))
        return cls._all[device]

    @classmethod
    def opened(cls) -> list["Context"]:
        return list(cls._all.values())

    @classmethod
    def seed(cls, seed: int) -> None:
        cls.set_state(hashlib.sha256(str(seed).encode()).digest()[:4], {})

    @classmethod
    def state(cls) -> tuple[bytes, dict[str, int]]:
        """The key, and by each device's name how often it has drawn."""
        opened = {x.device.name: int(x.random.download()[1]) for x in cls._all.values()}
        return cls._key, cls._draws | opened

    @classmethod
    def set_state(cls, key: bytes, draws: dict[str, int]) -> None:
        cls._key, cls._draws = key, draws
        for context in cls._all.values():
            context._restart_random()

    def _restart_random(self) -> None:
        (key,) = np.frombuffer(self._key, "<i4")
        self.random.upload(np.array([key, self._draws.get(self.device.name, 0)], np.int32))

    def scratch(self) -> Scratch:
        """It lives as long as the models and compiled functions that have used it."""
        scratch = self._scratch() if self._scratch else None
        if scratch is None:
            scratch = Scratch(self.device)
            self._scratch = weakref.ref(scratch)
        return scratch
