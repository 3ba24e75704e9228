"""Pictures of a run, as PNG files' contents."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tilegrad._graph.dtypes import Array
from tilegrad._training.metrics.scores import History

MOST_CLASSES_SHOWN, _LONGEST_NAME = 30, 24
_TITLES = {"loss": "Loss", "accuracy": "Accuracy", "rmse": "Root mean squared error"}


def _png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=120)
    return file.getvalue()


def curves(history: History) -> bytes:
    """The loss and the accuracy or RMSE by epoch, with a mark at the epoch that was kept."""
    figure, epochs = Figure((9, 3.6)), range(1, len(history.epochs) + 1)
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.14, top=0.9, wspace=0.24)
    for axes, name in zip(figure.subplots(1, 2), reversed(history.held_out.figures), strict=True):
        parts = zip(*history.epochs, strict=True)
        for scores, label in zip(parts, ("Training", "Held out"), strict=True):
            marker = "o" if len(epochs) <= 30 else ""
            axes.plot(epochs, [x.figures[name] for x in scores], marker=marker, ms=4, label=label)
        kept = history.kept_epoch
        axes.axvline(kept, color="grey", linestyle=":", label=f"Kept: epoch {kept}")
        axes.plot(kept, history.held_out.figures[name], "o", ms=10, mec="black", mfc="none")
        axes.set(title=_TITLES[name], xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if name == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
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
    names = [repr(classes[x])[1:-1] for x in shown]
    names = [x if len(x) <= _LONGEST_NAME else x[: _LONGEST_NAME - 1] + "…" for x in names]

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
