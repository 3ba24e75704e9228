"""Training's progress on standard error: a line for each epoch and, on a terminal, a bar."""

import time

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from tilegrad._cli._output import messages, note
from tilegrad.training._fit import Observer
from tilegrad.training._scores import Score


class Display(Observer):
    def __init__(self, epochs: int, samples: int) -> None:
        self._epochs, self._samples, self._began = epochs, samples, time.perf_counter()
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[score]}"),
            TimeRemainingColumn(compact=True),
            console=messages,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not messages.is_terminal,
        )
        self._task = self.bar.add_task("Compiling", total=None, score="")

    def compiled(self) -> None:
        note(f"Compiled in {time.perf_counter() - self._began:.1f} s")
        note("Epoch    Loss  Accuracy  Held-out loss  Accuracy   Seconds   Images/s", style="bold")
        self.bar.reset(self._task, total=self._epochs * self._samples)

    def advanced(self, epoch: int, so_far: Score) -> None:
        self.bar.update(
            self._task,
            description=f"Epoch {epoch}/{self._epochs}",
            completed=(epoch - 1) * self._samples + min(so_far.samples, self._samples),
            score=f"loss {so_far.loss:.4f}  accuracy {so_far.accuracy:.1%}",
        )

    def finished(self, epoch: int, trained: Score, held_out: Score) -> None:
        note(
            f"{epoch:5} {trained.loss:7.4f} {trained.accuracy:9.2%} "
            f"{held_out.loss:14.4f} {held_out.accuracy:9.2%} "
            f"{trained.seconds:9.3f} {trained.samples / trained.seconds:10,.0f}"
        )
