"""Prints held-out results: by class, and beside a baseline."""

from collections.abc import Sequence

from tilegrad._cli.output import percent, rounded, say, say_table
from tilegrad._errors import listed
from tilegrad._training.metrics.baseline import CommonestClass, Mean
from tilegrad._training.metrics.evaluation import ClassScore
from tilegrad._training.metrics.scores import Score


def say_classes(classes: Sequence[ClassScore], most: int | None = None) -> None:
    """A row for each class. Of more than `most`, only those with the lowest recall are shown."""
    if not classes:
        return
    if most and len(classes) > most:
        say(f"The {most} of {len(classes):,} classes with the lowest recall:")
        classes = sorted(classes, key=lambda x: (x.recall is None, x.recall))[:most]
    rows = ((x.label, f"{x.samples:,}", percent(x.recall), percent(x.precision)) for x in classes)
    say_table(["Class"], ["Samples", "Recall", "Precision"], rows)
    say("")


def say_comparison(
    score: Score, baseline: CommonestClass | Mean, classes: Sequence[ClassScore]
) -> None:
    """The baseline's score, whether the model beats it, and the classes that it never finds."""
    if isinstance(baseline, CommonestClass):
        line = f"Always guessing {baseline.label!r} gives accuracy {baseline.accuracy:.2%}"
    else:
        line = f"Always guessing the mean gives RMSE {rounded(baseline.rmse, 5)}"
    say(line if baseline.is_beaten_by(score) else f"{line}, and the model does no better")
    if missed := [each.label for each in classes if each.recall == 0]:
        say(f"The model finds no held-out case of {listed(missed)}")
