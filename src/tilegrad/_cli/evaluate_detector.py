"""`tilegrad eval` for a detector."""

import time
from dataclasses import asdict

from tilegrad._cli.output import messages, percent, say, say_json, say_table
from tilegrad._training.inference.detector import Detector
from tilegrad._training.metrics import average_precision
from tilegrad._training.metrics.average_precision import CONFIDENT, LEAST_SCORE, DetectionScore
from tilegrad._training.placement import Placement
from tilegrad.darknet._detection import Frame
from tilegrad.darknet._network import Network
from tilegrad.data._boxes import sources
from tilegrad.data._boxes.annotations import Annotations, Classes

_BATCH_SIZE = 8


def described(data: Annotations) -> str:
    return (
        f"{data.box_count:,} boxes in {len(data.paths):,} pictures from {data.origin}, "
        f"of which {data.background_count:,} are background"
    )


def _show(score: DetectionScore) -> None:
    rows = (
        (x.label, f"{x.boxes:,}", *map(percent, (x.ap50, x.ap, x.recall, x.precision)))
        for x in score.classes
    )
    say_table(["Class"], ["Boxes", "AP50", "AP50-95", "Recall", "Precision"], rows)
    say(f"Recall and precision are at scores above {CONFIDENT}\n")
    say(f"By Darknet's rule, mAP is {score.map50:.2%} at IoU 0.5")
    if absent := sum(each.boxes == 0 for each in score.classes):
        say(f"That counts 0 for the classes without boxes: {absent} of {len(score.classes)}")
    say(f"By COCO's, it is {score.coco_map50:.2%} at 0.5, and {score.map:.2%} from 0.5 to 0.95")


def evaluate_detector(
    network: Network,
    classes: Classes,
    source: str,
    frame: Frame,
    placement: Placement,
    batch_size: int | None,
    *,
    json: bool,
) -> None:
    detector = Detector(network, placement, frame)
    with messages.status("Reading the data") as status:
        data = sources.locate(source).held_out(classes)
        status.update("Scoring")
        size = min(batch_size or _BATCH_SIZE, len(data.paths))
        list(detector.find(data.paths[:size], 1, size))  # Compiles, so that it is not timed.
        start = time.perf_counter()
        score = average_precision.score(data, detector.find(data.paths, LEAST_SCORE, size))
    speed, where = len(data.paths) / (time.perf_counter() - start), placement.device.name
    if json:
        counts = {"samples": len(data.paths), "background": data.background_count}
        say_json({**asdict(score), **counts, "samples_per_second": speed, "device": where})
        return
    _show(score)
    fitting = "letterboxed" if frame.letterbox else "stretched"
    say(f"Scored {described(data)}")
    say(f"They were {fitting} to {frame.width}x{frame.height}; {speed:,.0f} pictures/s on {where}")
