"""Training's progress on standard error: a line for each epoch and, on a terminal, a bar."""

import time

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from tilegrad._cli.output import main_metric, messages, note
from tilegrad._training.loop.epochs import Observer
from tilegrad._training.metrics.scores import Score
from tilegrad.data._samples import Samples


class ProgressDisplay(Observer):
    def __init__(self, epochs: int, train: Samples) -> None:
        self._epochs, self._samples, self._began = epochs, len(train), time.perf_counter()
        self._metric_name = "Accuracy" if train.classes else "RMSE"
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
        scores = f"Loss {self._metric_name:>9}  Held-out loss {self._metric_name:>9}"
        note(f"Epoch    {scores}   Seconds  Samples/s", style="bold")
        self.bar.reset(self._task, total=self._epochs * self._samples)

    def advanced(self, epoch: int, so_far: Score) -> None:
        self.bar.update(
            self._task,
            description=f"Epoch {epoch}/{self._epochs}",
            completed=(epoch - 1) * self._samples + min(so_far.samples, self._samples),
            score=f"loss {so_far.loss:.4f}  {' '.join(main_metric(so_far)).lower()}",
        )

    def finished(self, epoch: int, trained: Score, held_out: Score) -> None:
        note(
            f"{epoch:5} {trained.loss:7.4f} {main_metric(trained)[1]:>9} "
            f"{held_out.loss:14.4f} {main_metric(held_out)[1]:>9} "
            f"{trained.seconds:9.3f} {trained.samples / trained.seconds:10,.0f}"
        )
