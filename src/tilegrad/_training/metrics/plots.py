"""Pictures of a run, as PNG files' contents."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tilegrad._graph.dtypes import Array
from tilegrad._training.metrics.average_precision import RECALLS, DetectionScore
from tilegrad._training.metrics.scores import History

MOST_CLASSES_SHOWN, _LONGEST_NAME = 30, 24
_TITLES = {"loss": "Loss", "accuracy": "Accuracy", "rmse": "Root mean squared error"}
_TITLES |= dict.fromkeys(("map50", "map"), "Held-out mAP")
_LINES = {"map50": "IoU 0.5", "map": "IoU 0.5 to 0.95"}
_MOST_CURVES_NAMED = 10


def _png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=120)
    return file.getvalue()


def _series(history: History) -> dict[str, dict[str, dict[int, float]]]:
    """By a panel's title and a line's label, the value at each epoch that has one."""
    found: dict[str, dict[str, dict[int, float]]] = {"Loss": {}}
    for epoch, scores in enumerate(history.epochs, 1):
        for score, part in zip(scores, ("Training", "Held out"), strict=True):
            for name, value in score.figures.items():
                line = found.setdefault(_TITLES[name], {}).setdefault(_LINES.get(name, part), {})
                line[epoch] = value
    return found


def curves(history: History) -> bytes:
    """The loss and the accuracy, RMSE or mAP by epoch, with a mark at the epoch that was kept."""
    figure, kept = Figure((9, 3.6)), history.kept_epoch
    is_detector = "map" in history.held_out.figures
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.14, top=0.9, wspace=0.24)
    for axes, (title, lines) in zip(figure.subplots(1, 2), _series(history).items(), strict=True):
        for label, values in lines.items():
            marker = "o" if len(values) <= 30 else ""
            axes.plot(list(values), list(values.values()), marker=marker, ms=4, label=label)
            if label != "Training":
                axes.plot(kept, values[kept], "o", ms=10, mec="black", mfc="none")
        axes.axvline(kept, color="grey", linestyle=":", label=f"Kept: epoch {kept}")
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if title in (_TITLES["accuracy"], _TITLES["map"]):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        elif is_detector and max(losses := lines["Training"].values()) > 10 * min(losses):
            axes.set_yscale("log")
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    return _png(figure)


def _shortened(name: str) -> str:
    name = repr(name)[1:-1]
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"


def precision_recall(score: DetectionScore) -> bytes:
    """A curve for each class that has boxes, and their mean. Of many, the worst are named."""
    axes = (figure := Figure((8, 4.8), layout="constrained")).subplots()
    pairs = [pair for pair in zip(score.classes, score.curves, strict=True) if pair[0].boxes]
    lines, labels = [], []
    for rank, (each, curve) in enumerate(sorted(pairs, key=lambda pair: pair[0].ap50 or 0)):
        if rank < _MOST_CURVES_NAMED:
            lines += axes.plot(RECALLS, curve)
            labels.append(f"{_shortened(each.label)}: {each.ap50:.1%}")
        else:
            axes.plot(RECALLS, curve, color="lightgrey", linewidth=0.7, zorder=1)
    if len(pairs) > 1:
        lines += axes.plot(RECALLS, np.mean([x for _, x in pairs], 0), color="black", linewidth=2.5)
        labels.append(f"Mean: {np.mean([x.ap50 or 0 for x, _ in pairs]):.1%}")
    title = "Held-out boxes, at IoU 0.5"
    axes.set(title=title, xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    legend = figure.legend(lines, labels, loc="outside right upper", title="AP", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return _png(figure)


def _percent(share: float) -> str:
    """Only a share of exactly 1 reads 100%, and none reads 0%."""
    if share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def confusion_figure(classes: Sequence[str], labels: Array, predictions: Array) -> Figure:
    """A cell's colour and number both give its share of the true class's samples.

    Of many classes, those with the most mistakes are shown.
    """
    wrong = labels != predictions
    mistakes = np.bincount([*labels[wrong], *predictions[wrong]], minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CLASSES_SHOWN])
    counts = np.array(
        [np.bincount(predictions[labels == x], minlength=len(classes)) for x in shown]
    )
    totals = counts.sum(1)
    shares = counts[:, shown] / np.maximum(1, totals)[:, None]
    names = [_shortened(classes[x]) for x in shown]

    side = 2.8 + 0.4 * len(shown) + 0.06 * max(map(len, names))
    axes = (figure := Figure((side + 1.6, side), layout="compressed")).subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, format=PercentFormatter(1), label="Share of the true class")
    for (row, column), share in np.ndenumerate(shares):
        if share:
            colour = "white" if share > 0.6 else "black"
            axes.text(column, row, _percent(share), ha="center", va="center", color=colour, size=9)
    places = range(len(shown))
    axes.set_xticks(
        places, names, parse_math=False, rotation=45, ha="right", rotation_mode="anchor"
    )
    rows = [f"{name} ({total:,})" for name, total in zip(names, totals, strict=True)]
    axes.set_yticks(places, rows, parse_math=False)
    title = "Held-out samples"
    if len(shown) < len(classes):
        title += f": the {len(shown)} most confused of {len(classes):,} classes"
    axes.set(title=title, xlabel="Predicted class", ylabel="True class (samples)")
    return figure


def confusion(classes: Sequence[str], labels: Array, predictions: Array) -> bytes:
    return _png(confusion_figure(classes, labels, predictions))
