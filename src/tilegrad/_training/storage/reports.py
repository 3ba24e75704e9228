"""What a run leaves for people to look at: its metrics as CSV, and pictures of them."""

import csv
import io
import warnings
from importlib.util import find_spec

from tilegrad._training.config import TrainingConfig
from tilegrad._training.loop.detector_trainer import box_feed
from tilegrad._training.metrics.average_precision import DetectionScore
from tilegrad._training.metrics.drawing import contact_sheet
from tilegrad._training.metrics.scores import History
from tilegrad._training.placement import Placement
from tilegrad._training.storage.folders import BATCH, CONFUSION, CURVES, METRICS, PRECISION_RECALL
from tilegrad.data._boxes.augmentation import with_size
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._sampler import shuffled

_IMAGES_SHOWN = 12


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
    columns = max(rows, key=len)  # A detector is not scored after every epoch.
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: f"{x:.7g}" for name, x in row.items()} for row in rows)
    return text.getvalue().encode()


def _batch(config: TrainingConfig, placement: Placement, seed: int) -> bytes:
    """Some of a detector's training images, augmented, with their boxes."""
    feed, samples = box_feed(config, placement, streamed=True), config.train
    [picks] = shuffled(len(samples), [_IMAGES_SHOWN], seed, 1)
    _, height, width = samples.shape
    [arguments] = feed.serve([with_size(picks, (height, width))])
    (images,), truths = placement.compile(feed.unpack)(*arguments)
    return contact_sheet(images.numpy(), truths.numpy(), samples.classes)


def files(
    history: History, config: TrainingConfig, placement: Placement, seed: int
) -> dict[str, bytes]:
    """The contents by name. There are plots only if matplotlib is installed."""
    found, valid = {METRICS: _metrics(history)}, config.valid
    if is_detector := isinstance(valid, BoxedPictures):
        found[BATCH] = _batch(config, placement, seed)
    if find_spec("matplotlib"):
        from tilegrad._training.metrics import plots

        with warnings.catch_warnings(action="ignore"):  # The font may lack a name's characters.
            found[CURVES] = plots.curves(history)
            if is_detector:
                score = DetectionScore.from_table(valid.classes, history.predictions)
                found[PRECISION_RECALL] = plots.precision_recall(score)
            elif valid.classes:
                found[CONFUSION] = plots.confusion(valid.classes, valid.labels, history.predictions)
    return found
