"""A persistent pool of threads. A whole step is one native call on each; see pool.ll."""

import atexit
import ctypes
import os
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._backends.cpu import jit

MOST_RANGES = 16
"""More threads share ranges of tasks, so that looking through all of them stays cheap."""
PATIENCE = 3000
"""Idle turns, about a millisecond, before a helper leaves native code to sleep."""


class Memory:
    """Bytes aligned to a cache line."""

    __slots__ = ("address", "bytes")

    def __init__(self, nbytes: int) -> None:
        block = np.empty(nbytes + 64, np.uint8)
        start = -block.ctypes.data % 64
        self.bytes = block[start : start + nbytes]
        self.address: int = self.bytes.ctypes.data


def runtime_source(instructions: jit.InstructionSet) -> str:
    family = "x86" if instructions.triple.startswith("x86") else "arm"
    files = Path(__file__).with_name("pool.ll"), Path(__file__).with_name(f"pool_{family}.ll")
    return "\n".join(file.read_text() for file in files)


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


class _Helper(threading.Thread):
    def __init__(self, pool: "Pool", home: int) -> None:
        super().__init__(name="tilegrad helper", daemon=True)
        self.pool, self.home, self.scratch = pool, home, Memory(pool.scratch_bytes)
        self.wanted, self.dismissed = threading.Event(), False
        self.start()

    def run(self) -> None:
        pool = self.pool
        while self.wanted.wait() and not self.dismissed:
            pool.help(
                pool.state.address, self.home, PATIENCE, self.scratch.address, pool.offer_core
            )
            if not pool.running.locked():
                self.wanted.clear()
                if self.dismissed or pool.running.locked():
                    self.wanted.set()


class Pool:
    """The calling thread leads, and `threads - 1` others help."""

    def __init__(self, threads: int) -> None:
        self.library = jit.Library(runtime_source(jit.host()), "lead", "help")
        pointer, number = ctypes.c_void_p, ctypes.c_int64
        self.lead = ctypes.CFUNCTYPE(None, pointer, number, pointer, number, pointer, pointer)(
            self.library["lead"]
        )
        self.help = ctypes.CFUNCTYPE(None, pointer, number, number, pointer, pointer)(
            self.library["help"]
        )
        self.offer_core = _yield_function()
        self.threads, self.scratch_bytes = threads, 1 << 20
        self._start_afresh()
        atexit.register(self._dismiss)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self.state, self.scratch = Memory(192 + 64 * MOST_RANGES), Memory(self.scratch_bytes)
        self.state.bytes[:] = 0
        self.running = threading.Lock()
        self.helpers: list[_Helper] = []

    def _dismiss(self) -> None:
        helpers, self.helpers = self.helpers, []
        for helper in helpers:
            helper.dismissed = True
            helper.wanted.set()
        for helper in helpers:
            helper.join()

    def run(self, launches: int, count: int, scratch_bytes: int, *, shared: bool) -> None:
        """Run `count` launches from the table at the address `launches`."""
        if scratch_bytes > self.scratch_bytes or len(self.helpers) >= self.threads:
            self._dismiss()
            self.scratch_bytes = max(scratch_bytes, self.scratch_bytes)
            self.scratch = Memory(self.scratch_bytes)
        with self.running:
            if shared:
                while len(self.helpers) < self.threads - 1:
                    self.helpers.append(_Helper(self, len(self.helpers) + 1))
                for helper in self.helpers:
                    if not helper.wanted.is_set():
                        helper.wanted.set()
            state, ranges = self.state.address, min(self.threads, MOST_RANGES)
            self.lead(state, ranges, launches, count, self.scratch.address, self.offer_core)
