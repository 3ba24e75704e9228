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


def confusion(classes: Sequence[str], labels: Array, predictions: Array) -> bytes:
    """Shaded by the share of each true class. Of many classes, those most confused are shown."""
    wrong = labels != predictions
    mistakes = np.bincount([*labels[wrong], *predictions[wrong]], minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CLASSES_SHOWN])
    counts = np.array(
        [np.bincount(predictions[labels == x], minlength=len(classes)) for x in shown]
    )
    shares = (counts / np.maximum(1, counts.sum(1, keepdims=True)))[:, shown]
    names = [repr(classes[x])[1:-1] for x in shown]
    names = [x if len(x) <= _LONGEST_NAME else x[: _LONGEST_NAME - 1] + "…" for x in names]

    side = 3.2 + 0.3 * len(shown) + 0.06 * max(map(len, names))
    axes = (figure := Figure((side, side), layout="constrained")).subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts[:, shown]):
        if count:
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size=9)
    places = range(len(shown))
    axes.set_xticks(
        places, names, parse_math=False, rotation=45, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(places, names, parse_math=False)
    part = f": the {len(shown)} most confused of {len(classes):,} classes" * (
        len(shown) < len(classes)
    )
    axes.set(title=f"Held-out samples{part}", xlabel="Predicted class", ylabel="True class")
    return _png(figure)
