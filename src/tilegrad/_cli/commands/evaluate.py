"""`tilegrad eval`."""

import time
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from tilegrad._cli import networks, options
from tilegrad._cli.output import main_metric, messages, note, say, say_json
from tilegrad._cli.results import say_classes, say_precisions
from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._training.inference.detector import Detector
from tilegrad._training.metrics import average_precision
from tilegrad._training.metrics.average_precision import LEAST_SCORE
from tilegrad._training.metrics.evaluation import DETECTOR_BATCH_SIZE, Evaluator, by_class
from tilegrad._training.placement import Placement
from tilegrad._training.storage import saved_run
from tilegrad._training.storage.data_record import sample_hashes
from tilegrad.darknet._detection import Frame
from tilegrad.darknet._network import Network
from tilegrad.data._boxes.annotations import Annotations
from tilegrad.data._boxes.samples import BoxedPictures, subset
from tilegrad.data._boxes.sources import KINDS, locate
from tilegrad.data._images.formats import darknet
from tilegrad.data._samples import Samples
from tilegrad.data._sources import load_held_out
from tilegrad.models._catalogue import recipe_for


def _held_out_rows(run: saved_run.Run, samples: Samples) -> Array | None:
    """The positions of the samples to score, or None for all of them."""
    if run.data is None:
        return None
    if (rows := run.data.held_out_rows(hashes := sample_hashes(samples))) is not None:
        note(
            f"This is the run's own data, so only the {len(rows):,} {samples._noun} that were held "
            f"out are scored; --all scores all {len(samples):,}"
        )
    elif run.data.covers_training_set(hashes):
        warnings.warn(
            f"{samples.origin} holds {samples._noun} that the run was trained on, so this score is "
            "too good; give data that it has not seen",
            stacklevel=1,
        )
    return rows


def _classes_in(data: Path, run: saved_run.Run) -> tuple[str, ...]:
    """The classes of a cfg's classifier. Of all data, only a .data file gives their order."""
    if data.suffix.lower() != darknet.SUFFIX:
        raise InputError(
            f"{run.name} does not name its classes; give --names with a file that lists them in "
            "the order of its outputs"
        )
    if len(names := darknet.describe(data).names) != len(run.classes):
        raise InputError(
            f"{data} has {len(names)} classes, but {run.name} has {len(run.classes)}; "
            "give its own data, or --names with its classes in order"
        )
    return tuple(names)


def _evaluate_detector(
    network: Network,
    data: Annotations,
    frame: Frame,
    placement: Placement,
    batch_size: int | None,
    *,
    json: bool,
) -> None:
    detector = Detector(network, placement, frame)
    with messages.status("Scoring"):
        size = min(batch_size or DETECTOR_BATCH_SIZE, len(data.paths))
        list(detector.find(data.paths[:size], 1, size))  # Compiles, so that it is not timed.
        start = time.perf_counter()
        score = average_precision.score(data, detector.find(data.paths, LEAST_SCORE, size))
    speed, where = len(data.paths) / (time.perf_counter() - start), placement.device.name
    if json:
        counts = {"samples": len(data.paths), "background": data.background_count}
        say_json({**score.figures, **counts, "samples_per_second": speed, "device": where})
        return
    say_precisions(score)
    fitting = "letterboxed" if frame.letterbox else "stretched"
    say(f"Scored {data.summary}")
    say(f"They were {fitting} to {frame.width}x{frame.height}; {speed:,.0f} pictures/s on {where}")


def evaluate(
    source: options.RunOrCfg,
    data: Annotated[
        str, Option(metavar="PATH", help=f"{options.DATA_KINDS} For a detector, {KINDS}.")
    ],
    weights: options.CfgWeights = None,
    names: options.Names = None,
    letterbox: options.Letterbox = None,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="For a table of pictures, its column of labels.")
    ] = None,
    encoding: options.TextEncoding = None,
    everything: Annotated[
        bool, Option("--all", help="Of the run's own data, score the training samples too.")
    ] = False,
    device: options.Device = "auto",
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    trust_code: options.TrustCode = False,
    json: options.Json = False,
) -> None:
    """Score a run or a cfg on labelled data. Of a run's own data, the held-out part counts."""
    run = networks.load(source, weights, names, trust_code=trust_code)
    is_unnamed = weights and not names  # A cfg alone knows only how many classes it has.
    if network := run.detector:
        if label or encoding:
            raise InputError("--label and --encoding are not for a detector; leave them out")
        placement = Placement.choose(device, precision or "float32")
        with messages.status("Reading the data"):
            boxes = locate(data).held_out(len(run.classes) if is_unnamed else run.classes)
            rows = None if everything else _held_out_rows(run, BoxedPictures(boxes, network.shape))
        if rows is not None:
            boxes = subset(boxes, rows)
        frame = Frame.of(network, letterbox)
        _evaluate_detector(network, boxes, frame, placement, batch_size, json=json)
        return
    if letterbox is not None:
        raise InputError("--letterbox and --stretch are for a detector; leave them out")
    if is_unnamed:
        run = replace(run, classes=_classes_in(Path(data).expanduser(), run))
    placement = Placement.choose(device, precision)
    with messages.status("Reading the data") as status:
        samples = load_held_out(data, run.preprocessing, run.classes, encoding, label)
        rows = None if everything else _held_out_rows(run, samples)
        status.update("Scoring")
        model = run.model.to(placement.device.name)
        size = batch_size or recipe_for(model).batch_size
        evaluator = Evaluator(model, samples, run.preprocessing, placement, size, rows)
        score = evaluator.run()
    labels = samples.labels if rows is None else samples.labels[rows]
    classes = by_class(run.classes, labels, evaluator.predictions()) if run.classes else []
    speed, where = score.samples / score.seconds, placement.device.name
    if json:
        figures = {
            **score.figures,
            "samples": score.samples,
            "samples_per_second": speed,
            "device": where,
        }
        say_json(figures | ({"classes": [asdict(each) for each in classes]} if classes else {}))
        return
    say_classes(classes)
    noun = samples._noun if rows is None else f"held-out {samples._noun}"
    say(
        f"{' '.join(main_metric(score))} and loss {score.loss:.4f} on {score.samples:,} {noun} "
        f"from {samples.origin}; {speed:,.0f} {samples._noun}/s on {where}"
    )
