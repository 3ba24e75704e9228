"""Training's progress on standard error: a line for each epoch and, on a terminal, a bar."""

import time

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from tilegrad._cli.output import main_metric, messages, note, percent
from tilegrad._training.loop.epochs import Callbacks
from tilegrad._training.metrics.scores import Score
from tilegrad.data._samples import Samples


class ProgressDisplay(Callbacks):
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

    def _headings(self) -> str:
        return f"   Loss {self._metric_name:>9}  Held-out loss {self._metric_name:>9}"

    def _columns(self, trained: Score, held_out: Score) -> str:
        return (
            f"{trained.loss:7.4f} {main_metric(trained)[1]:>9} "
            f"{held_out.loss:14.4f} {main_metric(held_out)[1]:>9}"
        )

    def _status(self, so_far: Score) -> str:
        return f"loss {so_far.loss:.4f}  {' '.join(main_metric(so_far)).lower()}"

    def on_compiled(self) -> None:
        note(f"Compiled in {time.perf_counter() - self._began:.1f} s")
        note(f"Epoch {self._headings()}   Seconds  Samples/s", style="bold")
        self.bar.reset(self._task, total=self._epochs * self._samples)

    def on_progress(self, epoch: int, so_far: Score) -> None:
        self.bar.update(
            self._task,
            description=f"Epoch {epoch}/{self._epochs}",
            completed=(epoch - 1) * self._samples + min(so_far.samples, self._samples),
            score=self._status(so_far),
        )

    def on_epoch_end(self, epoch: int, trained: Score, held_out: Score) -> None:
        note(
            f"{epoch:5} {self._columns(trained, held_out)} "
            f"{trained.seconds:9.3f} {trained.samples / trained.seconds:10,.0f}"
        )


class DetectorProgress(ProgressDisplay):
    def _headings(self) -> str:
        return "      Loss  Held-out mAP50  mAP50-95"

    def _columns(self, trained: Score, held_out: Score) -> str:
        return f"{trained.loss:10.3f} {percent(held_out.map50):>15} {percent(held_out.map):>9}"

    def _status(self, so_far: Score) -> str:
        return f"loss {so_far.loss:.3f}"
