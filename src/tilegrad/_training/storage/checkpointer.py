"""When checkpoints are written: after each epoch, every few minutes, and on a signal to stop."""

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilegrad._training.data_parallel import all_gather
from tilegrad._training.storage import checkpoints
from tilegrad._training.storage.checkpoints import Checkpoint

SECONDS_BETWEEN_CHECKPOINTS = 180


class Stopped(Exception):
    """Training was stopped by the signal `number`, after a checkpoint was written."""

    def __init__(self, number: int) -> None:
        self.number = number


class Checkpointer:
    """Writes a run's checkpoints. All ranks call its methods together, and only one has a folder.

    `earlier` is the progress to resume from, and `steps` the updates in the last checkpoint.
    """

    def __init__(self, checkpoint: Checkpoint, folder: Path | None) -> None:
        self._initial, self._folder = replace(checkpoint, progress=None), folder
        self.earlier = checkpoint.progress
        self.steps: int = checkpoint.progress["steps"] if checkpoint.progress else 0
        self._last_tried = time.monotonic()
        self._signal = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Catch signals to stop. A new run first gets a checkpoint with only its options, which
        is removed again if training fails before it has saved any progress.
        """
        wrote_initial = not self.steps and self._write(self._initial)
        try:
            with self._catching_signals():
                yield
        except Exception:
            if self._folder and wrote_initial and not self.steps:
                checkpoints.drop_latest(self._folder)
            raise

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Record the first SIGINT or SIGTERM. A second one has its usual effect."""
        usual: dict[int, Any] = {}

        def restore() -> None:
            for number, handler in usual.items():
                signal.signal(number, handler)

        def note(number: int, frame: object) -> None:
            self._signal = number
            restore()

        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    usual[number] = signal.signal(number, note)
        try:
            yield
        finally:
            restore()

    def is_due(self) -> bool:
        waited = time.monotonic() - self._last_tried
        return any(all_gather(self._signal or waited >= SECONDS_BETWEEN_CHECKPOINTS))

    def save(self, progress: dict[str, Any]) -> None:
        if self._write(replace(self._initial, progress=progress)):
            self.steps = progress["steps"]
        if number := int(max(all_gather(self._signal))):
            raise Stopped(number)

    def _write(self, checkpoint: Checkpoint) -> bool:
        """Whether it was written. A failure is only a warning, since disk space may come free."""
        try:
            if self._folder:
                checkpoints.write(checkpoint, self._folder)
        except OSError as error:
            warnings.warn(
                f"cannot write a checkpoint to {self._folder} ({error.strerror or error}); "
                "make room there. Training goes on, and earlier checkpoints are safe",
                stacklevel=1,
            )
            return False
        finally:
            self._last_tried = time.monotonic()
        return bool(self._folder)
