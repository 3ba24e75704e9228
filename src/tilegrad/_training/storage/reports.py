"""What a run leaves for people to look at: its metrics as CSV, and pictures of them."""

import csv
import io
import warnings
from importlib.util import find_spec

from tilegrad._training.metrics.scores import History
from tilegrad._training.storage.folders import CONFUSION, CURVES, METRICS
from tilegrad.data._samples import Samples


def _metrics(history: History) -> bytes:
    rows = [
        {
            "epoch": epoch,
            **{f"train_{name}": x for name, x in trained.figures.items()},
            **{f"valid_{name}": x for name, x in held_out.figures.items()},
            "seconds": trained.seconds,
            "samples_per_second": trained.samples / trained.seconds,
        }
        for epoch, (trained, held_out) in enumerate(history.epochs, 1)
    ]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([list(rows[0]), *([f"{x:.7g}" for x in row.values()] for row in rows)])
    return text.getvalue().encode()


def files(history: History, valid: Samples) -> dict[str, bytes]:
    """The contents by name. There are pictures only if matplotlib is installed."""
    found = {METRICS: _metrics(history)}
    if find_spec("matplotlib"):
        from tilegrad._training.metrics import plots

        with warnings.catch_warnings(action="ignore"):  # The font may lack a name's characters.
            found[CURVES] = plots.curves(history)
            if valid.classes:
                found[CONFUSION] = plots.confusion(valid.classes, valid.labels, history.predictions)
    return found
