"""What each device keeps for all of its programs: scratch, the error flag and the random state."""

import hashlib
import os
import weakref
import zlib
from typing import ClassVar

import numpy as np

from tilegrad._backends.interface import Allocation, Device
from tilegrad._graph.dtypes import DType
from tilegrad._runtime.cell import Cell, Changes


class Scratch:
    """Arenas that grow to fit the largest program. Programs run in turn, so they can share."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.arenas: dict[int, Allocation] = {}

    def fit(self, sizes: list[int]) -> list[Allocation]:
        for number, size in enumerate(sizes):
            if number not in self.arenas or self.arenas[number].nbytes < size:
                Changes.note()
                self.arenas.pop(number, None)
                self.arenas[number] = self.device.allocate(size)
        return [self.arenas[number] for number in range(len(sizes))]


class Context:
    """`flag` is zero, or the code of a check that failed. `random` is [key, draws so far].

    `updates` counts the programs that have written to cells.
    """

    _all: ClassVar[dict[Device, "Context"]] = {}
    _key: ClassVar[bytes] = os.urandom(4)
    _messages: ClassVar[dict[int, str]] = {}

    def __init__(self, device: Device) -> None:
        self.device = device
        self.flag = Cell(device, (), DType.int32)
        self.random = Cell(device, (2,), DType.int32)
        self.unchecked = False
        self.updates = 0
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
        cls._key = hashlib.sha256(str(seed).encode()).digest()[:4]
        for context in cls._all.values():
            context._restart_random()

    @classmethod
    def code_for(cls, message: str) -> int:
        code = zlib.crc32(message.encode()) >> 1 | 1
        cls._messages[code] = message
        return code

    def _restart_random(self) -> None:
        self.random.load(np.frombuffer(self._key + bytes(4), "<i4"))

    def scratch(self) -> Scratch:
        """It lives as long as some compiled function holds it."""
        scratch = self._scratch() if self._scratch else None
        if scratch is None:
            scratch = Scratch(self.device)
            self._scratch = weakref.ref(scratch)
        return scratch

    def raise_failed_check(self) -> None:
        if self.unchecked:
            self.unchecked = False
            if code := int(self.flag.storage.download()):
                self.flag.load(np.zeros((), np.int32))
                raise IndexError(f"{self._messages[code]}. No state has been updated since.")
