"""Prints held-out results: by class, and beside a baseline."""

from collections.abc import Sequence

from tilegrad._cli.output import percent, rounded, say, say_table
from tilegrad._errors import listed
from tilegrad._training.metrics.average_precision import CONFIDENT, DetectionScore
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


def say_precisions(score: DetectionScore, most: int | None = None) -> None:
    """A detector's results. Of more than `most` classes, those with the lowest AP are shown."""
    classes = score.classes
    if most and len(classes) > most:
        say(f"The {most} of {len(classes):,} classes with the lowest AP:")
        classes = sorted(classes, key=lambda x: (x.ap50 is None, x.ap50))[:most]
    rows = (
        (x.label, f"{x.boxes:,}", *map(percent, (x.ap50, x.ap, x.recall, x.precision)))
        for x in classes
    )
    say_table(["Class"], ["Boxes", "AP50", "AP50-95", "Recall", "Precision"], rows)
    say(f"Recall and precision are at scores above {CONFIDENT}\n")
    say(f"By Darknet's rule, mAP is {score.map50:.2%} at IoU 0.5")
    if absent := sum(each.boxes == 0 for each in score.classes):
        say(f"That counts 0 for the classes without boxes: {absent} of {len(score.classes)}")
    say(f"By COCO's, it is {score.coco_map50:.2%} at 0.5, and {score.map:.2%} from 0.5 to 0.95")
